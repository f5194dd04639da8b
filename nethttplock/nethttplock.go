// Package nethttplock puts a Redis lock around net/http handlers, on
// http.ServeMux, chi, or any router that sets Request.PathValue.
//
//	lock := nethttplock.New(locker, "order:<param.id>")
//	mux.Handle("POST /orders/{id}/pay", lock(http.HandlerFunc(pay))) // ServeMux
//	r.With(lock).Post("/orders/{id}/pay", pay)                       // chi
//
// Requests that give the same key run one at a time, across every replica. The
// lock is held until the handler returns. r.Context() is cancelled if the lock
// is lost, and core.FromContext finds the lock in it. A refusal is answered
// with application/problem+json: 409 when the key is busy, 400 when the request
// gives no key, and 503 when Redis is unavailable.
//
// Path parameters exist only once the router has matched, so <param.x> needs
// the middleware on the route: not around a whole ServeMux, nor in chi's
// top-level Use. On fiber use package fiberlock: through fiber's
// adaptor.HTTPMiddleware every request gets 500, as the handler would run unlocked.
package nethttplock

import (
	"net/http"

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
	Skipper func(*http.Request) bool

	// Values feed <ctx.name>. Every such name needs a function here, since a
	// request's context has typed keys.
	Values map[string]func(*http.Request) string

	// KeyFunc gives the keys in place of Key; build them with core.Key. An
	// error is a 400 if it wraps core.ErrBadKey, and otherwise a 500.
	KeyFunc func(*http.Request) ([]string, error)

	// ErrorHandler answers a refusal. The default is DefaultErrorHandler.
	ErrorHandler func(http.ResponseWriter, *http.Request, error)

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
func New(locker *core.Locker, template string, opts ...core.Option) func(http.Handler) http.Handler {
	return NewWithConfig(Config{Locker: locker, Key: template, Options: opts})
}

// NewWithConfig is New with the settings that need net/http's own types.
func NewWithConfig(cfg Config) func(http.Handler) http.Handler { return middleware(cfg, nil) }

func middleware(cfg Config, rules *guard.Idempotency) func(http.Handler) http.Handler {
	g := guard.New("nethttplock", guard.Config[*http.Request]{
		Locker: cfg.Locker, Key: cfg.Key, Options: cfg.Options, Values: cfg.Values, KeyFunc: cfg.KeyFunc,
		MaxBodyBytes: cfg.MaxBodyBytes, MaxUploadBytes: cfg.MaxUploadBytes, Idempotency: rules, NoStore: true,
	})
	if cfg.ErrorHandler == nil {
		cfg.ErrorHandler = DefaultErrorHandler
	}
	return func(next http.Handler) http.Handler {
		if inFiberAdaptor(next) {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				cfg.Locker.Logger().ErrorContext(r.Context(), errFiberAdaptor.Error(), "template", cfg.Key)
				cfg.ErrorHandler(w, r, errFiberAdaptor)
			})
		}
		mux, _ := next.(*http.ServeMux)
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			pattern := r.Pattern
			if mux != nil {
				_, pattern = mux.Handler(r)
			}
			if mux != nil && pattern == "" || cfg.Skipper != nil && cfg.Skipper(r) {
				next.ServeHTTP(w, r)
				return
			}
			x := &exchange{r: r, next: next, pattern: pattern, mux: mux != nil, w: guard.Writer{To: w}}
			if err := g.Serve(r, x, &x.w); err != nil {
				cfg.ErrorHandler(w, r, err)
			}
		})
	}
}

// DefaultErrorHandler answers a refusal with application/problem+json. A
// custom ErrorHandler can call it for the errors that it leaves alone.
func DefaultErrorHandler(w http.ResponseWriter, _ *http.Request, err error) { guard.Refuse(w, err) }

// SkipSafeMethods is a Skipper that leaves GET, HEAD, OPTIONS, TRACE and QUERY unlocked.
func SkipSafeMethods(r *http.Request) bool { return guard.Safe(r.Method) }
