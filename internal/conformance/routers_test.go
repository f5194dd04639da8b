package conformance

import (
	"context"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/go-chi/chi/v5"
	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/adaptor"
	"github.com/gofiber/fiber/v3/middleware/timeout"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/fiberlock"
	"github.com/routelock/routelock/nethttplock"
)

func netKey(w http.ResponseWriter, r *http.Request) {
	lock, _ := core.FromContext(r.Context())
	showKeys(call{w: w, lock: lock})
}

func fiberKey(c fiber.Ctx) error {
	lock, _ := fiberlock.FromContext(c)
	showKeys(call{w: writerOf(c), lock: lock})
	return nil
}

// wantFix checks for a 500 whose log line has the fix.
func (e *env) wantFix(h http.Handler, r *http.Request, fix string) {
	e.Helper()
	before := len(e.log.String())
	e.wantProblem(do(h, r), http.StatusInternalServerError, "internal", "")
	if line := e.log.String()[before:]; !strings.Contains(line, fix) {
		e.Errorf("the log lacks %q: %s", fix, line)
	}
}

func mounted(pattern string, h http.Handler) http.Handler {
	mux := http.NewServeMux()
	mux.Handle(pattern, h)
	return mux
}

func TestUnknownRouteNamesTheRealFix(t *testing.T) {
	e := newEnv(t, framework{})
	for _, template := range []string{order, "<route>"} {
		lock := nethttplock.New(e.locker, template)
		silent := lock(http.HandlerFunc(netKey)) // as on a router that sets nothing in the request
		e.wantFix(silent, post("/orders/7"), "does not set Request.PathValue")
		e.wantFix(mounted("/", silent), post("/orders/7"), "does not set Request.PathValue")
		e.wantFix(mounted("/orders/", silent), post("/orders/7"), "/orders/{rest...}")

		early := chi.NewRouter()
		early.Use(lock)
		early.Post("/orders/{id}", netKey)
		e.wantFix(early, post("/orders/7"), "put the middleware on the route")
		e.wantFix(mounted("/", early), post("/orders/7"), "put the middleware on the route")

		app := fiber.New()
		app.Use(fiberlock.New(e.locker, template))
		app.Post("/orders/:id", fiberKey)
		e.wantFix(serving(app), post("/orders/7"), "put the middleware on the route")
	}

	route := nethttplock.New(e.locker, "<route>")
	onChi := chi.NewRouter()
	onChi.With(route).Post("/", netKey)
	onChi.With(route).Post("/orders/{id}", netKey)
	e.wantOK(do(mounted("/", onChi), post("/")), "/")
	e.wantOK(do(mounted("/", onChi), post("/orders/7")), "/orders/{id}")
	e.wantOK(do(mounted("POST /orders/", route(http.HandlerFunc(netKey))), post("/orders/7")), "/orders/")
}

func TestFiberAdaptorNeverRunsAHandlerUnlocked(t *testing.T) {
	e := newEnv(t, framework{})
	lock := nethttplock.New(e.locker, "k")
	other := func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(w, r) })
	}
	for _, middleware := range []func(http.Handler) http.Handler{
		lock,
		chi.Chain(other, lock, other).Handler,
		func(next http.Handler) http.Handler {
			return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { lock(next).ServeHTTP(w, r) })
		},
	} {
		app := fiber.New()
		app.Post("/", adaptor.HTTPMiddleware(middleware), func(fiber.Ctx) error {
			e.Error("the handler ran")
			return nil
		})
		e.wantFix(serving(app), post("/"), "use package fiberlock")
	}

	// A whole net/http handler does run inside its middleware.
	app := fiber.New()
	app.Use(adaptor.HTTPMiddleware(other))
	app.Post("/", func(c fiber.Ctx) error { return adaptor.HTTPHandler(lock(http.HandlerFunc(netKey)))(c) })
	e.wantOK(e.send(e.listen(serving(app)), post("/")), "k")
}

func TestFiberRoutesAndSettings(t *testing.T) {
	e := newEnv(t, framework{})
	for _, unescape := range []bool{false, true} {
		app := fiber.New(fiber.Config{UnescapePath: unescape})
		app.Post("/one/:id", fiberlock.New(e.locker, "<param.id>"), fiberKey)
		app.Post("/typed/:id<int>/:part?", fiberlock.New(e.locker, "<param.id>", core.AlsoLock("p:<param.part|optional>")), fiberKey)
		app.Post("/rest/+", fiberlock.New(e.locker, "<param.+>"), fiberKey)
		app.Group("/shops/:shop", fiberlock.New(e.locker, "<param.shop>")).Post("/pay", fiberKey)
		app.Post("/cookie", fiberlock.New(e.locker, "<cookie.c>"), fiberKey)
		app.Post("/query", fiberlock.New(e.locker, "<query.q>"), fiberKey)
		h := serving(app)
		for target, want := range map[string]string{
			"/one/%34%32": "42", "/one/%c3%a9": "é", "/one/%2534": "%2534", "/one/%25%33%34": "%2534", "/ONE/Ab/": "Ab",
			"/typed/07": "7", "/typed/7/x": "7 p:x", "/rest/a/b": "a/b", "/shops/07/pay": "7", "/query?q=a;b%": "a;b%25",
		} {
			e.wantOK(do(h, post(target)), want)
		}
		// net/http would drop the second value of each, but fiber's binders take it.
		e.wantBadKey(do(h, post("/query?q=7&q=8;")), "more than once")
		e.wantBadKey(do(h, post("/cookie", "Cookie", "c=7; C=8")), "more than once")
	}
}

func TestFiberStreamedRequestIsBounded(t *testing.T) {
	e := newEnv(t, framework{})
	app := fiber.New(fiber.Config{StreamRequestBody: true, BodyLimit: 200})
	app.Post("/orders/1", fiberlock.NewWithConfig(fiberlock.Config{Locker: e.locker, Key: "<json.id>", MaxBodyBytes: 100}), func(c fiber.Ctx) error {
		lock, _ := fiberlock.FromContext(c)
		return c.SendString(lock.Key() + " " + string(c.Body()))
	})
	app.Post("/default", fiberlock.New(e.locker, "<json.id>"), fiberKey)
	server, small := e.listen(serving(app)), `{"id":7,"note":"small"}`
	e.wantOK(e.send(server, postJSON(small)), "7 "+small)
	e.wantOK(e.send(server, chunked(postJSON(small))), "7 "+small)
	large := small + strings.Repeat(" ", 100)
	for _, r := range []*http.Request{postJSON(large), chunked(postJSON(large))} {
		e.wantProblem(e.send(server, r), http.StatusRequestEntityTooLarge, "body-too-large", "limit of 100 bytes")
	}
	huge := func() *http.Request {
		return request("POST", "/default", large+large, "Content-Type", "application/json")
	}
	for _, r := range []*http.Request{huge(), chunked(huge())} {
		e.wantProblem(e.send(server, r), http.StatusRequestEntityTooLarge, "body-too-large", "limit of 200 bytes")
	}
}

func TestFiberTimeoutAroundTheLockKeepsItHeld(t *testing.T) {
	e := newEnv(t, framework{})
	entered, finish := make(chan bool), make(chan bool)
	_ = e.hold("k").Release() // so that a cold start does not use up the timeout
	app := fiber.New()
	app.Post("/", timeout.New(fiberlock.New(e.locker, "k"), timeout.Config{Timeout: time.Second}), func(fiber.Ctx) error {
		close(entered)
		await(e, finish, "the test")
		return nil
	})
	got := e.send(e.listen(serving(app)), post("/"))
	await(e, entered, "the handler")
	if got.status != http.StatusServiceUnavailable || !e.held("k") {
		t.Errorf("got %v; held %v", got, e.held("k"))
	}
	close(finish)
	if err := e.locker.Do(t.Context(), "k", func(context.Context) error { return nil }, core.Wait(patience)); err != nil {
		t.Error(err)
	}
}

func TestFiberKeysOutliveTheRequestsBytes(t *testing.T) {
	e := newEnv(t, framework{})
	var locks []*core.Lock
	app := fiber.New()
	app.Post("/:id", fiberlock.NewWithConfig(fiberlock.Config{Locker: e.locker, KeyFunc: func(c fiber.Ctx) ([]string, error) {
		if c.Params("id") == "gone" {
			return nil, fiber.ErrGone
		}
		return []string{c.Params("id")}, nil
	}}), func(c fiber.Ctx) error {
		lock, _ := fiberlock.FromContext(c)
		locks = append(locks, lock)
		return nil
	})
	h := serving(app)
	for _, id := range []string{"a", "b", "c"} {
		e.wantOK(do(h, post("/"+id)), "")
	}
	if got := locks[0].Key() + locks[1].Key() + locks[2].Key(); got != "abc" {
		t.Errorf("the keys became %q", got)
	}
	if got := do(h, post("/gone")); got.status != http.StatusGone {
		t.Errorf("fiber's own error became %v", got)
	}
}
