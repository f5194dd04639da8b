// Package guard is the life of a locked request, written once for every
// framework: read the keys, acquire, run the handler, release, and only then
// let the response finish. An adapter supplies an Exchange and answers
// refusals in its framework's way.
package guard

import (
	"cmp"
	"errors"
	"fmt"
	"mime/multipart"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"sync"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/key"
	"github.com/routelock/routelock/internal/spec"
)

// The default limits on a body that is read for its keys.
const (
	DefaultMaxBodyBytes   = 10 << 20 // as net/http has for a form
	DefaultMaxUploadBytes = 128 << 20
)

// Exchange is one request and its response, as a framework presents them.
type Exchange interface {
	Request() *http.Request
	// Pattern is the route's pattern, or "" before the router has chosen one.
	Pattern() string
	// Param is a path parameter as the router gives it, decoded or not.
	Param(name string) (value string, ok bool)
	// Value is what earlier middleware stored under name, or nil.
	Value(name string) any
	// Next runs the rest of the chain with r and the Writer given to Serve,
	// and puts the framework's own back, also after a panic. It reports
	// whether the handler returned or recorded an error.
	Next(r *http.Request) (failed bool)
	// Answer sends r in place of the rest of the chain. r.Header is the whole
	// header, with what outer middleware has set.
	Answer(r Response)
}

// Buffered is an Exchange whose framework keeps the response until the chain has
// returned. Its Writer only carries the status, and Answer may also follow Next.
type Buffered interface {
	// Response is the response so far, with a copy of its header. It is not whole
	// if the body is a stream, or the connection has been hijacked.
	Response() (r Response, whole bool)
}

// Committed is an Exchange whose framework notes that the response has begun
// before the Writer gets it.
type Committed interface {
	// Uncommit lets another response follow one that the Writer has dropped.
	Uncommit()
}

// BodyCache is an Exchange whose framework may have set the body aside.
type BodyCache interface {
	CachedBody() []byte
}

// Unrouted is an Exchange that may come before its router has run.
type Unrouted interface {
	// ServeMiss sends the router's 404 or 405, if that is the request's due.
	ServeMiss() bool
}

// Prefixed is an Exchange whose Pattern may be only the start of the route.
type Prefixed interface {
	// Fix says how the program can make the whole route known, or is "" if it is.
	Fix() string
}

// Parser is an Exchange whose framework does not parse requests with net/http.
// The key must come from the parsers that the handler will use. Its Request has
// no Body and needs only the Guard's Headers, and its Param has been decoded exactly once.
type Parser interface {
	// Target is the path and the query, as they were sent.
	Target() string
	Query() url.Values
	Cookies() url.Values
	// Body is the body that a binder would get. Of a longer one than limit, it
	// may return an *http.MaxBytesError instead, and so may Form.
	Body(limit int64) ([]byte, error)
	// Form is a multipart or urlencoded body.
	Form(isMultipart bool, limit int64) (*multipart.Form, error)
}

// Config is an adapter's Config, for the framework's context type C.
type Config[C any] struct {
	Locker         *core.Locker
	Key            string
	Options        []core.Option
	Values         map[string]func(C) string
	KeyFunc        func(C) ([]string, error)
	MaxBodyBytes   int64
	MaxUploadBytes int64
	// NoStore says that Exchange.Value never has anything.
	NoStore bool
	// Idempotency, if set, makes the Guard store responses and replay them.
	Idempotency *Idempotency
}

// Guard locks requests by one Config.
type Guard[C any] struct {
	cfg       Config[C]
	opts      spec.Options
	templates []template // Key, unless there is a KeyFunc, then each AlsoLock
	paths     jsonPaths  // of all the templates
	headers   []string   // the request headers that it reads

	mu     sync.RWMutex
	routes map[routeID][]core.Option
}

type routeID struct{ method, pattern string }

// New panics, in the adapter's name, if cfg cannot work.
func New[C any](adapter string, cfg Config[C]) *Guard[C] {
	g := &Guard[C]{cfg: cfg, opts: spec.Defaults(), routes: map[routeID][]core.Option{}}
	if err := g.compile(); err != nil {
		panic(fmt.Errorf("%s: %w", adapter, err))
	}
	return g
}

func (g *Guard[C]) compile() error {
	cfg := &g.cfg
	switch {
	case cfg.Locker == nil:
		return errors.New("the Locker is nil: pass the one from core.New")
	case cfg.KeyFunc != nil && cfg.Key != "":
		return fmt.Errorf("both Key %q and KeyFunc are set: keep one", cfg.Key)
	case cfg.MaxBodyBytes < 0 || cfg.MaxUploadBytes < 0:
		return errors.New("MaxBodyBytes and MaxUploadBytes may not be negative: use 0 for the default")
	}
	g.headers = []string{"Content-Type", "Content-Encoding", "Accept-Encoding"}
	cfg.MaxBodyBytes = cmp.Or(cfg.MaxBodyBytes, DefaultMaxBodyBytes)
	cfg.MaxUploadBytes = cmp.Or(cfg.MaxUploadBytes, DefaultMaxUploadBytes)
	if cfg.Idempotency != nil {
		if err := cfg.Idempotency.compile(); err != nil {
			return err
		}
		cfg.Options = append(slices.Clip(cfg.Options), replaying)
		g.headers = append(g.headers, cfg.Idempotency.Header)
	}
	if err := cfg.Locker.Validate(cfg.Options...); err != nil {
		return fmt.Errorf("options of %q: %w", cmp.Or(cfg.Key, "KeyFunc"), err)
	}
	for _, option := range cfg.Options {
		option(&g.opts)
	}
	sources := g.opts.Also
	if cfg.KeyFunc == nil {
		sources = slices.Concat([]string{cfg.Key}, sources)
	}
	g.opts.Also, g.opts.Label = nil, cmp.Or(g.opts.Label, cfg.Key)

	reads := map[key.Source]bool{}
	for _, source := range sources {
		t, err := g.add(source)
		if err != nil {
			return err
		}
		if cfg.Idempotency != nil && len(t.fields) == 0 {
			return fmt.Errorf("template %q has no placeholder, so one user could get another's response: "+
				"say whose keys these are, as in %q", source, source+":<ctx.user>")
		}
		for _, f := range t.fields {
			if f.Many() && g.opts.Keep > 0 {
				return fmt.Errorf("template %q: %w", source, spec.ErrSeveralKeys)
			}
			if reads[f.Source] = true; f.Source == key.Header {
				g.headers = append(g.headers, f.header)
			}
			if f.Source == key.Ctx && cfg.NoStore && cfg.Values[f.Name] == nil {
				return fmt.Errorf("template %q: nothing feeds <%s>: add %q to Config.Values", source, f, f.Name)
			}
		}
	}
	if reads[key.JSON] && reads[key.Form] {
		return fmt.Errorf("templates %q: a body is JSON or a form, not both: use KeyFunc to accept either", sources)
	}
	return nil
}

// Headers returns the canonical names of the request headers that the Guard reads.
func (g *Guard[C]) Headers() []string { return g.headers }

// Serve runs x's handler under the lock. An error is a refusal that the
// adapter has yet to answer: nothing has been written.
func (g *Guard[C]) Serve(c C, x Exchange, w *Writer) error {
	in := input{x: x, r: x.Request(), maxBody: g.cfg.MaxBodyBytes, maxUpload: g.cfg.MaxUploadBytes}
	in.parser, _ = x.(Parser)
	defer in.close()
	var keys keySet
	var work *once // nil on an ordinary route
	var err error
	if g.opts.Keep > 0 {
		work = &once{x: x, w: w, rules: g.cfg.Idempotency}
		keys, err = g.onceKey(c, &in, work)
	} else {
		keys, err = g.keys(c, &in)
	}
	if err == nil && keys.first == "" { // nothing to lock, as when an optional value is absent
		w.finish()
		x.Next(in.r)
		return nil
	}
	var lock *core.Lock
	if err == nil {
		lock, err = g.acquire(keys, &in, work)
	}
	if err == nil && work != nil {
		return work.run(g.cfg.Locker, lock)
	}
	if err == nil {
		return run(lock, x, w)
	}
	if done, ok := errors.AsType[*spec.Done](err); ok && work != nil {
		return work.replay(done.Result)
	}
	if router, ok := x.(Unrouted); ok && router.ServeMiss() {
		return nil
	}
	if classify(err) == &internalError {
		g.cfg.Locker.Logger().ErrorContext(in.r.Context(), "routelock: cannot lock the route",
			"route", routeName(routeOf(x)), "template", g.cfg.Key, "error", err)
	}
	return err
}

func (g *Guard[C]) acquire(keys keySet, in *input, work *once) (*core.Lock, error) {
	opts := g.options(routeOf(in.x))
	if also, aliases := keys.also, keys.aliases; len(also)+len(aliases) > 0 {
		opts = []core.Option{opts[0], func(o *spec.Options) { o.Also, o.Aliases = also, aliases }}
	}
	if work != nil {
		opts = append(slices.Clip(opts), work.option)
	}
	if g.opts.Wait > 0 {
		in.readAhead()
	}
	ctx := in.r.Context()
	lock, err := g.cfg.Locker.Acquire(ctx, keys.first, opts...)
	if err == nil && ctx.Err() != nil { // the client left as its turn came
		_ = lock.Release() // the engine logs a failure
		return nil, ctx.Err()
	}
	return lock, err
}

// run returns ErrLost if the lock was lost and the handler gave no answer.
func run(lock *core.Lock, x Exchange, w *Writer) (err error) {
	outer := x.Request()
	inner := outer.WithContext(lock.Context())
	defer func() {
		handBack(outer, inner)
		w.endGrace()
		lost := lock.Release()
		w.finish()
		if w.Code == 0 && errors.Is(lost, core.ErrLost) {
			err = lost
		}
	}()
	x.Next(inner)
	return nil
}

// handBack gives what the chain did to its copy to the request that the server
// and outer middleware hold. The server removes the multipart files of its own
// request only, and outer may be a copy too, so they are removed here.
func handBack(outer, inner *http.Request) {
	if inner.MultipartForm != nil && inner.MultipartForm != outer.MultipartForm {
		_ = inner.MultipartForm.RemoveAll()
	}
	if inner.Form != nil {
		outer.Form, outer.PostForm, outer.MultipartForm = inner.Form, inner.PostForm, inner.MultipartForm
	}
	if inner.Pattern != outer.Pattern {
		outer.Pattern = inner.Pattern
	}
}

// options returns the one Option for a route, built on its first request.
func (g *Guard[C]) options(id routeID) []core.Option {
	g.mu.RLock()
	opts := g.routes[id]
	g.mu.RUnlock()
	if opts == nil {
		resolved := g.opts
		resolved.Route = routeName(id)
		resolved.Label = cmp.Or(resolved.Label, resolved.Route)
		opts = []core.Option{func(o *spec.Options) { *o = resolved }}
		g.mu.Lock()
		g.routes[id] = opts
		g.mu.Unlock()
	}
	return opts
}

// safeMethods are those of RFC 9110, and QUERY from RFC 10008.
var safeMethods = []string{http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, "QUERY"}

// Methods are the standard HTTP methods.
var Methods = slices.Concat(safeMethods, []string{http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodConnect})

// Safe reports whether a method is read-only by definition.
func Safe(method string) bool { return slices.Contains(safeMethods, method) }

// routeOf has few values, whatever methods clients make up.
func routeOf(x Exchange) routeID {
	id := routeID{x.Request().Method, x.Pattern()}
	if !slices.Contains(Methods, id.method) {
		id.method = "OTHER"
	}
	return id
}

func routeName(id routeID) string {
	if before, _, _ := strings.Cut(id.pattern, "/"); strings.ContainsAny(before, " \t") {
		return id.pattern // a ServeMux pattern that names its method
	}
	return strings.TrimSpace(id.method + " " + id.pattern)
}
