// Package echo5 puts a Redis lock around echo v5 routes. For echo v4, use
// package echolock.
//
//	e.POST("/orders/:id/pay", pay, echo5.New(locker, "order:<param.id>"))
//
// Requests that give the same key run one at a time, across every replica. The
// lock is held until the handler returns, and c.Request().Context() is
// cancelled if it is lost. A refusal goes to echo's central error handler as an
// error in which errors.As finds an *echo.HTTPError and errors.Is the cause:
// 409 when the key is busy, 400 when the request gives no key, and 503 when
// Redis is unavailable.
//
// Add the middleware to a route, to a group or with Use. Under Pre, path
// parameters and the route are not known yet.
package echo5

import (
	"errors"

	"github.com/labstack/echo/v5"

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
	Skipper func(*echo.Context) bool

	// Values feed <ctx.name>. A name that is not here is read with c.Get.
	Values map[string]func(*echo.Context) string

	// KeyFunc gives the keys in place of Key; build them with core.Key. An
	// error is a 400 if it wraps core.ErrBadKey, and otherwise a 500, unless
	// it is an *echo.HTTPError.
	KeyFunc func(*echo.Context) ([]string, error)

	// ErrorHandler answers a refusal, or returns an error for echo's central
	// handler. The default is DefaultErrorHandler.
	ErrorHandler func(*echo.Context, error) error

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
func New(locker *core.Locker, template string, opts ...core.Option) echo.MiddlewareFunc {
	return NewWithConfig(Config{Locker: locker, Key: template, Options: opts})
}

// NewWithConfig is New with the settings that need echo's own types.
func NewWithConfig(cfg Config) echo.MiddlewareFunc { return middleware(cfg, nil) }

func middleware(cfg Config, rules *guard.Idempotency) echo.MiddlewareFunc {
	g := guard.New("echo5", guard.Config[*echo.Context]{
		Locker: cfg.Locker, Key: cfg.Key, Options: cfg.Options, Values: cfg.Values, KeyFunc: cfg.KeyFunc,
		MaxBodyBytes: cfg.MaxBodyBytes, MaxUploadBytes: cfg.MaxUploadBytes, Idempotency: rules,
	})
	if cfg.ErrorHandler == nil {
		cfg.ErrorHandler = DefaultErrorHandler
	}
	return func(next echo.HandlerFunc) echo.HandlerFunc {
		return func(c *echo.Context) error {
			if unmatched(c) || cfg.Skipper != nil && cfg.Skipper(c) {
				return next(c)
			}
			x := &exchange{c: c, next: next, w: guard.Writer{To: c.Response()}}
			if err := g.Serve(c, x, &x.w); err != nil {
				return cfg.ErrorHandler(c, guard.Join(err, x.err))
			}
			return x.err
		}
	}
}

// DefaultErrorHandler turns a refusal into an error that echo's default
// handler renders as application/problem+json. A custom ErrorHandler can call
// it for the errors that it leaves alone.
func DefaultErrorHandler(c *echo.Context, err error) error {
	if echo.StatusCode(err) != 0 && !errors.Is(err, core.ErrLost) {
		return err // from KeyFunc, or from echo's BodyLimit
	}
	problem := guard.Explain(err, c.Response().Header())
	return &refusal{problem, echo.NewHTTPError(problem.Status, problem.String()).Wrap(err)}
}

// SkipSafeMethods is a Skipper that leaves GET, HEAD, OPTIONS, TRACE and QUERY unlocked.
func SkipSafeMethods(c *echo.Context) bool { return guard.Safe(c.Request().Method) }

// FromContext returns the lock that the handler runs under. It reports false
// for a request that was skipped or gave no key, or that runs unlocked by
// core.FailOpen.
// Once the lock has ended it reports false too, but still returns the lock.
func FromContext(c *echo.Context) (*core.Lock, bool) { return core.FromContext(c.Request().Context()) }
