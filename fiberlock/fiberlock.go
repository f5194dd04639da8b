// Package fiberlock puts a Redis lock around fiber v3 routes.
//
//	app.Post("/orders/:id/pay", fiberlock.New(locker, "order:<param.id>"), pay)
//
// Requests that give the same key run one at a time, across every replica. The
// lock is held until the rest of the chain returns. A refusal is answered with
// application/problem+json: 409 when the key is busy, 400 when the request
// gives no key, and 503 when Redis is unavailable.
//
// c.Context() is cancelled if the lock is lost. Pass that on, not c, which is
// never cancelled. fiber sends a body stream after the chain has returned, so
// the function given to SendStreamWriter does not run under the lock.
package fiberlock

import (
	"errors"
	"net/http"
	"strings"

	"github.com/gofiber/fiber/v3"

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
	Skipper func(fiber.Ctx) bool

	// Values feed <ctx.name>. A name that is not here is read with c.Locals.
	Values map[string]func(fiber.Ctx) string

	// KeyFunc gives the keys in place of Key; build them with core.Key. An
	// error is a 400 if it wraps core.ErrBadKey, and otherwise a 500, unless
	// it is a *fiber.Error.
	KeyFunc func(fiber.Ctx) ([]string, error)

	// ErrorHandler answers a refusal, or returns an error for the app's own
	// handler. The default is DefaultErrorHandler.
	ErrorHandler func(fiber.Ctx, error) error

	// MaxBodyBytes limits a JSON or urlencoded body that the key is read from.
	// The default is 10 MiB. The app's BodyLimit comes first.
	MaxBodyBytes int64

	// MaxUploadBytes limits a multipart body that the key is read from. The
	// default is 128 MiB.
	MaxUploadBytes int64
}

// New returns middleware that locks the key that template gives for each
// request. It panics on a bad template or options that conflict.
func New(locker *core.Locker, template string, opts ...core.Option) fiber.Handler {
	return NewWithConfig(Config{Locker: locker, Key: template, Options: opts})
}

// NewWithConfig is New with the settings that need fiber's own types.
func NewWithConfig(cfg Config) fiber.Handler { return middleware(cfg, nil) }

func middleware(cfg Config, rules *guard.Idempotency) fiber.Handler {
	g := guard.New("fiberlock", guard.Config[fiber.Ctx]{
		Locker: cfg.Locker, Key: cfg.Key, Options: cfg.Options, Values: cfg.Values, KeyFunc: copying(cfg.KeyFunc),
		MaxBodyBytes: cfg.MaxBodyBytes, MaxUploadBytes: cfg.MaxUploadBytes, Idempotency: rules,
	})
	if cfg.ErrorHandler == nil {
		cfg.ErrorHandler = DefaultErrorHandler
	}
	return func(c fiber.Ctx) error {
		if cfg.Skipper != nil && cfg.Skipper(c) {
			return c.Next()
		}
		x := newExchange(c, g.Headers())
		defer x.recycle()
		if err := g.Serve(c, x, &x.w); err != nil {
			if c.Request().IsBodyStream() {
				c.Response().SetConnectionClose() // or the unread body is taken for the next request
			}
			return cfg.ErrorHandler(c, guard.Join(err, x.err))
		}
		return x.err
	}
}

// copying copies the keys. fiber reuses the bytes behind its strings once the
// request has ended, and a release that Redis did not answer outlives it.
func copying(keyFunc func(fiber.Ctx) ([]string, error)) func(fiber.Ctx) ([]string, error) {
	if keyFunc == nil {
		return nil
	}
	return func(c fiber.Ctx) (copies []string, err error) {
		keys, err := keyFunc(c)
		for _, key := range keys {
			copies = append(copies, strings.Clone(key))
		}
		return copies, err
	}
}

// DefaultErrorHandler answers a refusal with application/problem+json. A
// custom ErrorHandler can call it for the errors that it leaves alone.
func DefaultErrorHandler(c fiber.Ctx, err error) error {
	if own, ok := errors.AsType[*fiber.Error](err); ok && !errors.Is(err, core.ErrLost) {
		return own // from KeyFunc
	}
	header := http.Header{}
	problem := guard.Explain(err, header)
	for name := range header {
		c.Set(name, header.Get(name))
	}
	return c.Status(problem.Status).JSON(problem, guard.ProblemType)
}

// SkipSafeMethods is a Skipper that leaves GET, HEAD, OPTIONS, TRACE and QUERY unlocked.
func SkipSafeMethods(c fiber.Ctx) bool { return guard.Safe(c.Method()) }

// FromContext returns the lock that the handler runs under. It reports false
// for a request that was skipped or gave no key, or that runs unlocked by
// core.FailOpen.
// Once the lock has ended it reports false too, but still returns the lock.
func FromContext(c fiber.Ctx) (*core.Lock, bool) { return core.FromContext(c.Context()) }
