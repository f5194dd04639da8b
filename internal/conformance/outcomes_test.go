package conformance

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

const order = "order:<param.id>"

func TestHandlerRunsUnderTheLock(t *testing.T) {
	onEach(t, func(e *env) {
		var last int64
		h := e.route(func(c call) {
			info, err := e.locker.Inspect(e.Context(), "order:7")
			if err != nil || len(info.Holders) != 1 || info.Holders[0].Fence != c.lock.Fence() {
				e.Fatalf("Redis has %+v, %v", info, err)
			}
			if route := info.Holders[0].Route; route != "POST /orders/{id}" && route != "POST /orders/:id" {
				e.Errorf("the holder's route is %q", route)
			}
			if c.lock.Fence() <= last {
				e.Errorf("fence %d follows %d", c.lock.Fence(), last)
			}
			last = c.lock.Fence()
			showKeys(c)
		}, order)
		for range 2 {
			e.wantOK(do(h, post("/orders/7")), "order:7")
			e.wantFree("order:7")
		}
	})
}

func TestBusy(t *testing.T) {
	onEach(t, func(e *env) {
		holder := e.hold("order:7")
		e.wantBusy(do(e.route(e.never, order), post("/orders/7")))
		e.wantBusy(do(e.route(e.never, order, core.Wait(20*time.Millisecond)), post("/orders/7")))
		e.wantOK(do(e.route(nil, order), post("/orders/8")), "order:8")

		queue := e.route(nil, order, core.Wait(patience), core.MaxWaiters(1))
		e.awaitWaiters(0)
		waiter := async(queue, post("/orders/7"))
		e.awaitWaiters(1)
		e.wantBusy(do(queue, post("/orders/7")))
		_ = holder.Release()
		e.wantOK(await(e, waiter, "the waiter"), "order:7")
	})
}

func TestErrorHandlerCanMapDoneTo200(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.site(site{locks: []config{{key: order, opts: []core.Option{core.KeepOnSuccess(time.Hour)},
			onError: func(w http.ResponseWriter, err error) bool {
				if errors.Is(err, core.ErrDone) {
					_, _ = io.WriteString(w, "again")
				}
				return errors.Is(err, core.ErrDone)
			}}}})
		e.wantOK(do(h, post("/orders/7")), "order:7")
		e.wantOK(do(h, post("/orders/7")), "again")
		e.hold("order:8")
		e.wantBusy(do(h, post("/orders/8")))
	})
}

func TestMistakesInTheTemplateAreLogged500s(t *testing.T) {
	onEach(t, func(e *env) {
		fixes := map[string]string{"order:<param.number>": "has no path parameter"}
		if e.native {
			fixes["order:<ctx.user>"] = "put the middleware that sets it before the lock"
			fixes["order:<ctx.float>"] = "store a string, an integer or a TextMarshaler"
			fixes["order:<ctx.none>"] = `nothing is stored under \"none\"`
		}
		for template, fix := range fixes {
			h := e.site(site{handler: e.never, locks: []config{{key: template}}, stored: map[string]any{"float": 1.5, "none": (*time.Time)(nil)}})
			e.wantProblem(do(h, post("/orders/7")), http.StatusInternalServerError, "internal", "")
			if log := e.log.String(); !strings.Contains(log, fix) || !strings.Contains(log, template) {
				e.Errorf("%s: the log lacks %q: %s", template, fix, log)
			}
		}
	})
}

func TestBadConfigPanicsAtStartUp(t *testing.T) {
	keys := func(*http.Request) ([]string, error) { return nil, nil }
	onEach(t, func(e *env) {
		configs := map[string]config{
			"it is empty":           {},
			"unknown source":        {key: "order:<id>"},
			"is not closed":         {key: order, opts: []core.Option{core.AlsoLock("user:<query.u")}},
			"conflicts":             {key: order, opts: []core.Option{core.Shared(), core.MaxHolders(2)}},
			"keep one":              {key: order, keyFunc: keys},
			"not be negative":       {key: order, maxBody: -1},
			"a single key":          {key: "event:<json[].id>", opts: []core.Option{core.KeepOnSuccess(time.Hour)}},
			"call Do for each":      {key: "event:<query.ids[]>", rules: &rules{}},
			"middleware of its own": {key: order, opts: []core.Option{core.KeepOnSuccess(time.Hour), core.AlsoLock("account:<query.a>")}},
			"take a second key":     {key: order, rules: &rules{}, opts: []core.Option{core.AlsoLock("account:<query.a>")}},
			"has no placeholder":    {key: "charges", rules: &rules{}},
			"name of a header":      {key: order, rules: &rules{Header: "Key: "}},
			"MaxResponseBytes":      {key: order, rules: &rules{MaxResponseBytes: -1}},
			"needs an exclusive":    {key: order, rules: &rules{}, opts: []core.Option{core.Shared()}},
			"not both":              {key: "<json.a>:<form.b>"},
		}
		if !e.native {
			configs["Config.Values"] = config{key: "<ctx.user>"}
		}
		panicOf := func(locker *core.Locker, cfg config) (message string) {
			defer func() { message = fmt.Sprint(recover()) }()
			e.on(locker, site{locks: []config{cfg}})
			return ""
		}
		for want, cfg := range configs {
			if got := panicOf(e.locker, cfg); !strings.Contains(got, want) {
				e.Errorf("the panic is %q, want %q in it", got, want)
			}
		}
		if got := panicOf(nil, config{key: order}); !strings.Contains(got, "core.New") {
			e.Errorf("without a locker the panic is %q", got)
		}
	})
}

func TestUnavailable(t *testing.T) {
	onEach(t, func(e *env) {
		proxy := redistest.Proxy(e, e.addr)
		proxy.Cut()
		defer proxy.Heal()
		e.locker = e.newLocker(proxy.Addr, core.WithTimeout(50*time.Millisecond))
		e.wantProblem(do(e.route(e.never, order), post("/orders/7")), http.StatusServiceUnavailable, "unavailable", "")
		e.wantOK(do(e.route(nil, order, core.FailOpen()), post("/orders/8")), "unlocked")
		_ = e.locker.Close()
		e.wantProblem(do(e.route(e.never, order, core.FailOpen()), post("/orders/9")), http.StatusServiceUnavailable, "unavailable", "")
	})
}

func TestLostLock(t *testing.T) {
	onEach(t, func(e *env) {
		lose := func(id string, then func(call)) reply {
			return do(e.route(func(c call) {
				if err := e.locker.Revoke(e.Context(), c.lock.Key(), c.lock.Fence()); err != nil {
					e.Error(err)
				}
				await(e, c.r.Context().Done(), "the cancellation")
				if cause := context.Cause(c.r.Context()); !errors.Is(cause, core.ErrLost) {
					e.Errorf("the cause is %v", cause)
				}
				then(c)
			}, order, core.TTL(3*time.Second), core.KeepOnSuccess(time.Hour)), post("/orders/"+id))
		}
		e.wantProblem(lose("1", func(call) {}), http.StatusServiceUnavailable, "lost", "")
		e.wantOK(lose("2", showKeys), "order:2")
		e.wantFree("order:1")
		e.wantProblem(do(e.route(e.never, order), post("/orders/2")), http.StatusConflict, "done", "")
		if e.native {
			e.wantProblem(lose("3", func(c call) { c.fail(c.r.Context().Err()) }), http.StatusServiceUnavailable, "lost", "")
		}
	})
}

func TestPanicReleasesAndReachesRecovery(t *testing.T) {
	onEach(t, func(e *env) {
		if got := do(e.route(func(call) { panic("boom") }, order), post("/orders/7")); got.status != recovered {
			e.Errorf("got %d, want the recovery middleware's %d", got.status, recovered)
		}
		e.wantFree("order:7")
	})
}

func TestOuterMiddlewareKeepsItsContext(t *testing.T) {
	onEach(t, func(e *env) {
		seen := 0
		for _, handler := range []func(call){showKeys, func(call) { panic("boom") }} {
			do(e.site(site{handler: handler, locks: []config{{key: order}}, after: func(r *http.Request) {
				seen++
				if _, locked := core.FromContext(r.Context()); locked || r.Context().Err() != nil {
					e.Errorf("after the handler: locked %v, error %v", locked, r.Context().Err())
				}
			}}), post("/orders/7"))
		}
		if seen != 2 {
			e.Errorf("the outer middleware ran %d times", seen)
		}
	})
}

func TestMissesStayAsTheyAre(t *testing.T) {
	onEach(t, func(e *env) {
		e.hold("all")
		unlocked := &config{key: "unused", skipSafe: true}
		for _, template := range []string{"all", order, "<header.X-Absent>"} {
			if e.name == "fiber" { // its Use cannot know of a miss, so there a refusal stays one
				template = "free"
			}
			cfg := &config{key: template}
			for prefix, pair := range map[string][2]site{
				"":   {{global: cfg, handler: e.never}, {}},
				"/g": {{group: cfg, handler: e.never}, {group: unlocked}},
			} {
				locked, bare := e.site(pair[0]), e.site(pair[1])
				for _, miss := range [][2]string{
					{"POST", "/nothing"}, {"POST", prefix + "/nothing/7"},
					{"GET", prefix + "/orders/7"}, {"OPTIONS", prefix + "/orders/7"},
				} {
					got, want := do(locked, request(miss[0], miss[1], "")), do(bare, request(miss[0], miss[1], ""))
					if fmt.Sprint(got) != fmt.Sprint(want) || want.status == http.StatusOK {
						e.Errorf("%s, %v: got %v, want %v", template, miss, got, want)
					}
				}
				if e.log.String() != "" {
					e.Errorf("a miss was logged: %s", e.log.String())
				}
				if template == "all" {
					e.wantBusy(do(locked, post(prefix+"/orders/7")))
				}
			}
		}
	})
}

func TestCatchAllRoutesAreNotTakenForMisses(t *testing.T) {
	onEach(t, func(e *env) {
		e.hold("all")
		cfg := &config{key: "all"}
		e.wantBusy(do(e.site(site{pattern: "/{rest...}", group: cfg, handler: e.never}), post("/g/a/b")))
		e.wantBusy(do(e.site(site{pattern: "/{rest...}", global: cfg, handler: e.never}), post("/a/b")))
		e.wantBusy(do(e.site(site{pattern: "/", global: cfg, handler: e.never}), post("/")))
	})
}

func TestSkipSafeMethods(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.site(site{methods: []string{"GET", "QUERY", "DELETE"}, locks: []config{{key: order, skipSafe: true}}})
		e.wantOK(do(h, request("GET", "/orders/7", "")), "unlocked")
		e.wantOK(do(h, request("QUERY", "/orders/7", "{}")), "unlocked")
		e.wantOK(do(h, request("DELETE", "/orders/7", "")), "order:7")
	})
}

func TestReentry(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.site(site{group: &config{key: "order:7"}, locks: []config{{key: order}}, handler: func(c call) {
			err := e.locker.Do(c.r.Context(), "order:07", func(context.Context) error { return nil })
			if err != nil || !e.held("order:7") {
				e.Errorf("after an inner Do: %v, held %v", err, e.held("order:7"))
			}
			showKeys(c)
		}})
		e.wantOK(do(h, post("/g/orders/7")), "order:7")
		e.wantFree("order:7")

		upgrade := e.site(site{locks: []config{{key: order, opts: []core.Option{core.Shared()}}, {key: order}}, handler: e.never})
		e.wantProblem(do(upgrade, post("/orders/7")), http.StatusInternalServerError, "internal", "")
		e.wantFree("order:7")
	})
}
