package main

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"sync"
	"time"

	sdk "go.opentelemetry.io/otel/sdk/metric"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/core/otellock"
	"github.com/routelock/routelock/internal/redistest"
)

// A workload measures one library at a site.
type workload func(s *scope, lib library, at site, length time.Duration) sample

func enter(work workload, at site, libraries ...library) (entrants []entrant) {
	for _, lib := range libraries {
		entrants = append(entrants, entrant{lib.name, func(s *scope, length time.Duration) sample { return work(s, lib, at, length) }})
	}
	return entrants
}

// onOneServer enters the libraries on a new server, a round trip away.
func onOneServer(work workload, callers int, roundTrip time.Duration, libraries ...library) func(*scope) []entrant {
	return func(s *scope) []entrant {
		server := redistest.Real(s)
		at := site{addrs: []string{delayed(s, server.Addr, roundTrip)}, callers: callers, metered: server.Client()}
		return enter(work, at, libraries...)
	}
}

// cancellable returns a context that can be cancelled, as a request's can.
func cancellable(s *scope) context.Context {
	ctx, cancel := context.WithCancel(background)
	s.Cleanup(cancel)
	return ctx
}

// uncontended has each caller lock and unlock a key of its own.
func uncontended(s *scope, lib library, at site, length time.Duration) sample {
	lock := lib.open(s, at)
	return load(at.callers, length, at.metered, func(int) func() {
		ctx, key := cancellable(s), freshKey()
		return func() { expect(lock(ctx, key, false, nothing), "a free key") }
	})
}

// onEngine has each caller use routelock's engine, on a key of its own.
func onEngine(use func(ctx context.Context, l *core.Locker, key string)) workload {
	return func(s *scope, _ library, at site, length time.Duration) sample {
		l := newLocker(s, at.clients(s))
		return load(at.callers, length, nil, func(int) func() {
			ctx, key := cancellable(s), freshKey()
			return func() { use(ctx, l, key) }
		})
	}
}

func succeed(context.Context) error { return nil }

// withJob starts an empty job, and is over when the key is free again.
func withJob(ctx context.Context, l *core.Locker, key string) {
	lock, ran := must(l.Acquire(ctx, key, core.Wait(patience))), make(chan struct{})
	lock.Go(func(context.Context) error { close(ran); return nil })
	<-ran
	check(lock.Release())
}

func parkAndResume(ctx context.Context, l *core.Locker, key string) {
	token := must(must(l.Acquire(ctx, key)).Park(patience))
	check(must(l.Resume(ctx, token)).Release())
}

func leadOnce(ctx context.Context, l *core.Locker, key string) { check(l.Lead(ctx, key, succeed)) }

func readers(s *scope, _ library, at site, length time.Duration) sample {
	key := freshKey()
	read := func(ctx context.Context, l *core.Locker, _ string) { check(l.Do(ctx, key, succeed, core.Shared())) }
	return onEngine(read)(s, ours, at, length)
}

// handOffsWithNoHold has callers on three lockers queue for one key.
func handOffsWithNoHold(s *scope, lib library, at site, length time.Duration) sample {
	key, locks := freshKey(), []lockFunc{lib.open(s, at), lib.open(s, at), lib.open(s, at)}
	return load(at.callers, length, nil, func(i int) func() {
		ctx := cancellable(s)
		return func() { expect(locks[i%len(locks)](ctx, key, true, nothing), "a turn") }
	})
}

// handOffEntrants sets a library's hand-offs against a lone caller's lock and unlock.
func handOffEntrants(at site, lib library) []entrant {
	alone, peer := at, redislockPeer
	alone.callers, peer.name = 1, "redislock, 1 caller"
	return slices.Concat(enter(handOffsWithNoHold, at, lib), enter(uncontended, alone, peer))
}

// hotKey has callers on four lockers queue for one key, and hold it for 1 ms.
// Its p99 is that of the wait.
func hotKey(s *scope, lib library, at site, length time.Duration) sample {
	key, locks := freshKey(), []lockFunc{lib.open(s, at), lib.open(s, at), lib.open(s, at), lib.open(s, at)}
	var inside sync.Mutex
	var waits []time.Duration
	var granted float64
	var end time.Time
	var alarm redistest.Alarm // time.Sleep can take 2 ms
	defer alarm.Close()
	ops := make([]func(), at.callers)
	for i := range ops {
		ops[i] = func() {
			start := time.Now()
			expect(locks[i%len(locks)](background, key, true, func() {
				expect(inside.TryLock(), "one holder")
				defer inside.Unlock()
				if waits = append(waits, time.Since(start)); time.Now().Before(end) {
					granted++ // not those who drain from the queue afterwards
				}
				alarm.Sleep(time.Millisecond)
			}), "a turn")
		}
	}
	spin(ops, length/10)
	waits, end = nil, time.Now().Add(length)
	spin(ops, length)
	return sample{rate: granted / length.Seconds(), p99: percentile99(waits)}
}

func refusals(s *scope, lib library, at site, length time.Duration) (result sample) {
	key, lock := freshKey(), lib.open(s, at)
	lock(background, key, false, func() {
		result = load(at.callers, length, nil, func(int) func() {
			return func() { expect(!lock(background, key, false, nothing), "a refusal") }
		})
	})
	return result
}

func overSockets(r router) workload {
	return func(s *scope, lib library, at site, length time.Duration) sample {
		var handler http.Handler
		if lib.name == ours.name {
			handler = r.adapted(route{locker: newLocker(s, at.clients(s)), template: "order:<param.id>", depth: 1})
		} else {
			handler = r.byHand(lib.open(s, at))
		}
		return sample{rate: requestRate(s, listen(s, handler), length, at.callers)}
	}
}

// listen serves handler with its framework's own server, and returns the address.
func listen(s *scope, handler http.Handler) string {
	if app, ok := handler.(fiberApp); ok {
		return app.listen(s)
	}
	server := httptest.NewServer(handler)
	s.Cleanup(server.Close)
	return server.Listener.Addr().String()
}

// headlines are the experiments of the chart.
func headlines() (all []experiment) {
	for _, callers := range []int{1, 48, 384} {
		all = append(all, experiment{
			name:     strings.Replace(fmt.Sprint(callers, " callers"), "1 callers", "1 caller", 1),
			entrants: onOneServer(uncontended, callers, 0, everyone...), lines: []line{{rate, nil}, {redisCPU, nil}},
		})
	}
	all = append(all,
		experiment{name: "256 callers, volatile-lru", lines: []line{{rate, nil}}, entrants: func(s *scope) []entrant {
			server := redistest.Real(s, "--maxmemory", "1gb", "--maxmemory-policy", "volatile-lru")
			return enter(uncontended, site{addrs: []string{server.Addr}, callers: 256}, everyone...)
		}},
		experiment{name: "256 callers, with a replica", lines: []line{{rate, nil}}, entrants: func(s *scope) []entrant {
			return enter(uncontended, replicatedSite(s, 256), everyone...)
		}},
		experiment{name: "hot key", length: 2, entrants: onOneServer(hotKey, 64, 0, everyone...), lines: []line{{p99, nil}, {rate, nil}}},
	)
	for _, r := range routers {
		if r.byHand != nil {
			all = append(all, experiment{
				name: r.name + " over sockets", entrants: onOneServer(overSockets(r), 256, 0, everyone...), lines: []line{{rate, nil}},
			})
		}
	}
	return append(all, replays()...)
}

// paths compare each further path with the plainest work of its kind.
func paths() []experiment {
	versus := func(name string, entrants func(at site) []entrant) experiment {
		return experiment{name: name, lines: []line{{rate, nil}}, entrants: func(s *scope) []entrant {
			return entrants(site{addrs: []string{redistest.Real(s).Addr}, callers: 48})
		}}
	}
	plain := func(name string, work workload) experiment {
		return versus(name, func(at site) []entrant {
			return slices.Concat(enter(work, at, ours), enter(uncontended, at, variant("exclusive locks on their own keys", nil)))
		})
	}
	return []experiment{
		plain("48 readers on one key", readers),
		versus("hand-offs, 48 waiters on 3 lockers", func(at site) []entrant { return handOffEntrants(at, ours) }),
		plain("48 callers, Go", onEngine(withJob)),
		plain("48 callers, Park and Resume", onEngine(parkAndResume)),
		plain("48 callers, Lead", onEngine(leadOnce)),
		threeKeysFromJSON(),
	}
}

func links() (all []experiment) {
	const ms = time.Millisecond
	for _, roundTrip := range []time.Duration{ms, 5 * ms} {
		for _, callers := range []int{16, 256} {
			all = append(all, experiment{
				name:     fmt.Sprintf("%d callers, +%v", callers, roundTrip),
				entrants: onOneServer(uncontended, callers, roundTrip, everyone...), lines: []line{{rate, nil}, {p99, nil}},
			})
		}
	}
	return append(all,
		experiment{name: "hot key, +1ms", length: 2, entrants: onOneServer(hotKey, 64, ms, everyone...), lines: []line{{rate, nil}}},
		experiment{name: "refusals", length: 0.5, entrants: onOneServer(refusals, 64, 0, everyone...), lines: []line{{rate, nil}}},
	)
}

func clusterSite(s *scope, callers int) site {
	return site{addrs: redistest.Cluster(s, 3, 0).Addrs(), cluster: true, callers: callers}
}

func quorumSite(s *scope, callers int) (site, *redistest.Server) {
	last := redistest.Real(s)
	return site{addrs: []string{redistest.Real(s).Addr, redistest.Real(s).Addr, last.Addr}, callers: callers}, last
}

func replicatedSite(s *scope, callers int) site {
	master := redistest.Real(s)
	redistest.Replica(s, master)
	return site{addrs: []string{master.Addr}, callers: callers}
}

func topologies() []experiment {
	all := []experiment{
		{name: "cluster of 3, 256 callers", lines: []line{{rate, nil}, {rate, []string{redislockPeer.name}}},
			entrants: func(s *scope) []entrant { return enter(uncontended, clusterSite(s, 256), everyone...) }},
		{name: "quorum of 3, 256 callers", lines: []line{{rate, nil}}, entrants: func(s *scope) []entrant {
			at, _ := quorumSite(s, 256)
			return enter(uncontended, at, ours, redsyncPeer)
		}},
		{name: "quorum with a frozen node, 64 callers", length: 2, lines: []line{{p99, nil}}, entrants: func(s *scope) []entrant {
			at, last := quorumSite(s, 64)
			frozen := library{"frozen", func(s *scope, at site) lockFunc {
				lock := ours.open(s, at)
				lock(background, freshKey(), false, last.Freeze)
				s.Cleanup(last.Thaw)
				return lock
			}}
			return enter(uncontended, at, frozen, variant("healthy", nil))
		}},
	}
	for _, callers := range []int{1, 256} {
		all = append(all, experiment{
			name: fmt.Sprintf("replica acknowledgement, %d at a time", callers), lines: []line{{rate, nil}},
			entrants: func(s *scope) []entrant {
				return enter(uncontended, replicatedSite(s, callers), ours, variant("WithReplicas(0)", []core.Setting{core.WithReplicas(0)}))
			},
		})
	}
	return all
}

func costs() []experiment {
	provider := sdk.NewMeterProvider(sdk.WithReader(sdk.NewManualReader()))
	observed := func(o core.Observer) library { return variant("observed", []core.Setting{core.WithObserver(o)}) }
	versus := func(name string, lib library, base library) experiment {
		return experiment{name: name, entrants: onOneServer(uncontended, 256, 0, lib, base), lines: []line{{rate, nil}}}
	}
	none := variant("none", nil)
	return []experiment{
		versus("an empty observer", observed(func(context.Context, core.Event) {}), none),
		versus("OpenTelemetry metrics", observed(otellock.New(otellock.WithMeterProvider(provider))), none),
		versus("a shared lock or a queue on another key", library{"beside a line", func(s *scope, at site) lockFunc {
			reader := must(newLocker(s, at.clients(s)).Acquire(background, freshKey(), core.Shared(), core.TTL(300*time.Millisecond)))
			s.Cleanup(func() {
				_ = reader.Release()
				time.Sleep(300 * time.Millisecond) // until the clock says again that there is no line
			})
			return ours.open(s, at)
		}}, none),
		versus("holder details, a 50-byte route", variant("route", nil, core.Label(strings.Repeat("x", 50))), variant("no route", nil, core.Label(""))),
	}
}
