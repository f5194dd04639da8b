package scenario

// A promoted replica pauses unless it surely has every grant, and the master that
// it replaces stops.

import (
	"sync/atomic"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

// briefOutage is the most that a fault may cost if it loses no grant.
const briefOutage = 5 * time.Second

func TestSplitBrainAdmitsNoSecondHolder(t *testing.T) {
	on(t, []topology{sentinel, replicatedCluster}, func(w *world) {
		w.grace = failoverGrace
		stranded, other, old := w.serving(w.process()), w.serving(w.process()), w.master()
		// The new master has this lease, and hears of no renewal.
		w.hold(stranded, key+"before", core.TTL(failoverGrace))

		stranded.cutOff(old)
		if w.cluster != nil {
			w.cluster.Isolate(old)
		} else {
			old.Isolate()
		}
		w.contend(stranded)
		w.awaitFailover(old)
		grants := w.contend(other)

		w.hold(other, key+"before")
		w.until("the new master grants", func() bool { return grants.Load() > 0 })
		during(3*time.Second, func() { w.is(w.probe(stranded), core.ErrUnavailable) })
	})
}

// To the master this looks like the small side of a partition.
func TestMasterWithoutReplicasNeedsMostOfItsSentinels(t *testing.T) {
	w := sentinel.world(t)
	w.grace = failoverGrace
	running := w.process()
	lock := w.hold(running, key, longTTL)
	w.awaitHellos(running)

	away := w.sentinel.Sentinels[1:]
	for _, s := range away {
		s.Kill()
	}
	w.servers[1].Kill()
	w.loses(lock)
	newcomer := w.process() // it hears one sentinel of one
	during(briefOutage, func() {
		w.is(w.probe(running), core.ErrUnavailable)
		w.is(w.probe(newcomer), core.ErrUnavailable)
	})

	away[0].Start()
	w.serving(running)
	w.serving(newcomer)
}

func TestPromotedReplicaThatWasBehindAdmitsNoSecondHolder(t *testing.T) {
	on(t, []topology{sentinel, sentinelOfTwo, replicatedCluster, clusterOfTwo}, func(w *world) {
		w.grace = failoverGrace
		holder, master := w.serving(w.process()), w.master()
		w.age(w.grace)
		replicas := master.ReplicasAmong(w.servers)
		behind := replicas[0]

		behind.Stall()
		w.hold(holder, key+"missed", longTTL)
		holder.cutOff()
		for _, s := range append(replicas[1:], master) {
			s.Kill()
		}
		behind.ResumeOrphaned()
		w.awaitFailover(master)
		w.hold(w.process(), key+"missed")
	})
}

func TestPlannedFailoverIsBriefAndLosesNoHolder(t *testing.T) {
	on(t, []topology{sentinel, replicatedCluster}, func(w *world) {
		p, old := w.process(), w.master()
		lock := w.hold(p, key)
		w.age(defaultGrace)

		stop := w.watch(p, briefOutage)
		if w.cluster != nil {
			w.do(old.ReplicasAmong(w.servers), "cluster", "failover")
		} else {
			w.sentinel.Failover()
		}
		w.awaitFailover(old)
		time.Sleep(defaultGrace)
		stop()
		w.live(lock)
		w.is(w.refusal(w.newcomer(), key), core.ErrBusy)
	})
}

func TestProcessesThatStartDuringAPlannedFailoverHoldUpNobody(t *testing.T) {
	w := sentinel.world(t)
	running := w.serving(w.process())
	w.age(defaultGrace)
	w.contend(running)
	stop := w.watch(running, briefOutage)

	var newcomers []*process
	join := func(p *process) {
		w.contend(p)
		newcomers = append(newcomers, p)
	}
	w.sentinel.Failover()
	join(w.process())
	// The second first meets the old master without its replica, as it would
	// through a sentinel that has not heard yet.
	old, promoted := w.servers[0], w.servers[1].Client()
	w.until("the replica is promoted", func() bool { return w.stat(promoted, "role") == "master" })
	var informed atomic.Bool
	misled := w.processWith(reroute(func(addr string) string {
		if addr == w.servers[1].Addr && !informed.Load() {
			return old.Addr
		}
		return addr
	}))
	w.is(misled.Ready(background), core.ErrUnavailable)
	informed.Store(true)
	join(misled)
	w.awaitFailover(old)
	join(w.process())
	time.Sleep(12 * time.Second) // the old master stays writable for about this long
	stop()
	for _, p := range newcomers {
		w.must(w.probe(p))
	}
}

func TestFailoverUnderWithReplicasOfAllNeedsNoPause(t *testing.T) {
	on(t, []topology{sentinel, replicatedCluster}, func(w *world) {
		p, old := w.process(core.WithReplicas(1)), w.master()
		w.hold(p, key, longTTL)
		w.age(defaultGrace)

		old.Kill()
		promoted := w.awaitFailover(old)
		since := time.Now()
		if w.cluster != nil {
			old.Start() // it returns as a replica
		} else {
			redistest.Replica(w, promoted)
		}
		w.serving(p)
		if took := time.Since(since); took > defaultGrace-time.Second {
			w.Errorf("the first grant came %v after the failover, as if after a pause", took)
		}
		w.is(w.refusal(w.newcomer(core.WithReplicas(1)), key), core.ErrBusy)
	})
}

func TestReplicaThatFallsSilentIsLeftBehind(t *testing.T) {
	type fault struct {
		topologies []topology
		strike     func(replica, master *redistest.Server)
	}
	each(t, map[string]fault{
		"frozen":  {[]topology{replicated, sentinel, replicatedCluster}, func(replica, _ *redistest.Server) { replica.Freeze() }},
		"loading": {[]topology{replicated, sentinel, replicatedCluster}, (*redistest.Server).RestartLoading},
		"lagging": {[]topology{replicated, sentinel}, func(replica, master *redistest.Server) { replica.Lag(master, 600*time.Millisecond) }},
	}, func(t *testing.T, fault fault) {
		on(t, fault.topologies, func(w *world) {
			p, master := w.process(), w.master()
			locks := []*core.Lock{w.hold(p, key), w.hold(p, key+"long", longTTL), w.enter(p, key+"read", core.Shared())}
			stop := w.watch(p, briefOutage)
			fault.strike(master.ReplicasAmong(w.servers)[0], master)
			time.Sleep(defaultGrace + time.Second)
			w.live(locks...)
			stop()
		})
	})
}

// A master's record is in its last slot, and an idle locker does not learn of a new last one.
func TestNewProcessFindsAPromotedMastersRecordAfterAReshard(t *testing.T) {
	const inSlot8191, inSlot8192 = "{42163}", "{8209}"
	each(t, map[string]string{"it loses its last slot": inSlot8191, "it gains the next": inSlot8192}, func(t *testing.T, moved string) {
		w := clusterWith("two masters", 2, 1).world(t)
		w.remote, w.grace = true, shortGrace
		running, old := w.serving(w.process()), w.cluster.MasterFor(key)
		w.do(old.ReplicasAmong(w.servers), "cluster", "failover")
		w.cluster.AwaitFailover(key, old)
		w.cluster.Settle()
		w.serving(running)
		w.settled(running)
		w.cluster.Migrate(moved)
		master := w.cluster.MasterFor(key).Client()
		w.until("the master has a record", func() bool { return len(master.Keys(background, "*master").Val()) > 0 })

		next := w.serving(w.process())
		if lines := next.log.lines("may have lost"); len(lines) > 0 {
			w.Errorf("a needless pause: %s", lines)
		}
	})
}
