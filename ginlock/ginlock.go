// Package ginlock puts a Redis lock around gin routes.
//
//	r.POST("/orders/:id/pay", ginlock.New(locker, "order:<param.id>"), pay)
//
// Requests that give the same key run one at a time, across every replica. The
// lock is held until the rest of the chain returns. A refusal aborts the chain,
// is recorded with c.Error, and is answered with application/problem+json:
// 409 when the key is busy, 400 when the request gives no key, and 503 when
// Redis is unavailable.
//
// c.Request.Context() is cancelled if the lock is lost. Pass that on, not c,
// which ignores cancellation unless the engine has ContextWithFallback.
package ginlock

import (
	"github.com/gin-gonic/gin"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/guard"
)

// Config configures NewWithConfig. It needs Locker, and Key or KeyFunc.
type Config struct {
	Locker *core.Locker

	// Key is a template, such as "order:<param.id>".
	Key string

	// Options are the lock's options, such as core.Wait.
	Options []core.Option

	// Skipper picks requests that run without the lock. See SkipSafeMethods.
	Skipper func(*gin.Context) bool

	// Values feed <ctx.name>. A name that is not here is read with c.Get.
	Values map[string]func(*gin.Context) string

	// KeyFunc gives the keys in place of Key; build them with core.Key. An
	// error is a 400 if it wraps core.ErrBadKey, and otherwise a 500.
	KeyFunc func(*gin.Context) ([]string, error)

	// ErrorHandler answers a refusal, after the chain has been aborted and the
	// error recorded. The default is DefaultErrorHandler.
	ErrorHandler func(*gin.Context, error)

	// MaxBodyBytes limits a JSON or urlencoded body that the key is read from.
	// The default is 10 MiB.
	MaxBodyBytes int64

	// MaxUploadBytes limits a multipart body that the key is read from. The
	// default is 128 MiB.
	MaxUploadBytes int64
}

// New returns middleware that locks the key that template gives for each
// request. It panics on a bad template or options that conflict.
//
// The handler's context ends if the lock is lost, and also when the client hangs
// up, perhaps between two steps that belong together. With core.KeepOnSuccess a
// hang-up cancels nothing.
func New(locker *core.Locker, template string, opts ...core.Option) gin.HandlerFunc {
	return NewWithConfig(Config{Locker: locker, Key: template, Options: opts})
}

// NewWithConfig is New with the settings that need gin's own types.
func NewWithConfig(cfg Config) gin.HandlerFunc { return middleware(cfg, nil) }

func middleware(cfg Config, rules *guard.Idempotency) gin.HandlerFunc {
	g := guard.New("ginlock", guard.Config[*gin.Context]{
		Locker: cfg.Locker, Key: cfg.Key, Options: cfg.Options, Values: cfg.Values, KeyFunc: cfg.KeyFunc,
		MaxBodyBytes: cfg.MaxBodyBytes, MaxUploadBytes: cfg.MaxUploadBytes, Idempotency: rules,
	})
	if cfg.ErrorHandler == nil {
		cfg.ErrorHandler = DefaultErrorHandler
	}
	return func(c *gin.Context) {
		if unmatched(c) || cfg.Skipper != nil && cfg.Skipper(c) {
			c.Next()
			return
		}
		x := &exchange{c: c, ResponseWriter: c.Writer, w: guard.Writer{To: c.Writer}}
		if err := g.Serve(c, x, &x.w); err != nil {
			c.Abort()
			_ = c.Error(err)
			cfg.ErrorHandler(c, err)
		}
	}
}

// DefaultErrorHandler answers a refusal with application/problem+json. A
// custom ErrorHandler can call it for the errors that it leaves alone.
func DefaultErrorHandler(c *gin.Context, err error) { guard.Refuse(c.Writer, err) }

// SkipSafeMethods is a Skipper that leaves GET, HEAD, OPTIONS, TRACE and QUERY unlocked.
func SkipSafeMethods(c *gin.Context) bool { return guard.Safe(c.Request.Method) }

// FromContext returns the lock that the handler runs under. It reports false
// for a request that was skipped or gave no key, or that runs unlocked by
// core.FailOpen.
// Once the lock has ended it reports false too, but still returns the lock.
func FromContext(c *gin.Context) (*core.Lock, bool) { return core.FromContext(c.Request.Context()) }
