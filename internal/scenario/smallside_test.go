package scenario

// What befalls a master on the small side of a split must not pass for a sign that it
// is still the master.

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

// smallSide leads a process to old, as a sentinel that has heard of no failover does.
func (w *world) smallSide(old *redistest.Server, more ...tweak) tweak {
	detours := map[string]string{}
	for _, s := range w.servers {
		detours[s.Addr] = old.Addr
	}
	return allOf(through(detours), allOf(more...))
}

func allOf(tweaks ...tweak) tweak {
	return func(o *redis.UniversalOptions) {
		for _, change := range tweaks {
			change(o)
		}
	}
}

// keepWith lets a replica follow old even when that is isolated.
func (w *world) keepWith(old, replica *redistest.Server) {
	w.do([]*redistest.Server{old}, "acl", "setuser", "near", "on", ">replica", "~*", "&*", "+@all")
	w.do([]*redistest.Server{replica}, "config", "set", "masteruser", "near")
}

// restartIsolated restarts a server that stays cut off.
func (w *world) restartIsolated(s *redistest.Server) {
	w.do([]*redistest.Server{s}, "config", "rewrite")
	s.Restart()
}

// staysUnavailable checks that p is granted nothing, for longer than a grace period could explain.
func (w *world) staysUnavailable(p *process) {
	w.Helper()
	during(2*w.grace+3*time.Second, func() { w.is(w.probe(p), core.ErrUnavailable) })
}

// awaitHellos lets the record count every sentinel.
func (w *world) awaitHellos(p *process) {
	time.Sleep(3 * time.Second)
	w.must(p.Ready(background))
}

// Each of these starts a grace period on the former master, but must not let its holders go on for another.
func TestSplitBrainsHoldersGainNoTimeFromAPause(t *testing.T) {
	type event struct {
		logins  []tweak // of the running processes
		disturb func(w *world, old *redistest.Server)
	}
	withoutInfo := []tweak{login("secret")}
	each(t, map[string]event{
		"a process without INFO starts": {nil, func(w *world, old *redistest.Server) {
			_ = w.processWith(w.smallSide(old, withoutInfo...)).Ready(background)
		}},
		"the first process with INFO starts": {withoutInfo, func(w *world, old *redistest.Server) {
			_ = w.processWith(w.smallSide(old)).Ready(background)
		}},
		"it restarts with its data": {nil, func(w *world, old *redistest.Server) {
			w.do([]*redistest.Server{old}, "save")
			w.restartIsolated(old)
		}},
	}, func(t *testing.T, e event) {
		w := sentinel.world(t)
		w.confine(allButInfo)
		old := w.master()
		stranded := w.serving(w.processWith(w.smallSide(old, e.logins...)))
		other := w.serving(w.processWith(allOf(e.logins...)))
		w.age(defaultGrace)
		w.hold(stranded, key, core.TTL(defaultGrace))

		old.Isolate()
		late := time.After(defaultGrace * 6 / 10)
		w.awaitFailover(old)
		<-late
		e.disturb(w, old)
		w.hold(other, key)
	})
}

// It has lost its record, and the rest of the small side looks like all that there is.
func TestMasterThatLosesItsDataStillNeedsMostOfItsSentinels(t *testing.T) {
	each(t, map[string]func(*world, *redistest.Server){
		"restart": func(_ *world, master *redistest.Server) { master.Restart() },
		"flush": func(w *world, master *redistest.Server) {
			time.Sleep(4 * time.Second) // heartbeats now wait for the replica, so this mostly lands inside one
			w.do([]*redistest.Server{master}, "flushall")
		},
	}, func(t *testing.T, lose func(*world, *redistest.Server)) {
		on(t, []topology{sentinel, sentinelOfTwo}, func(w *world) {
			w.grace = failoverGrace
			p, master := w.serving(w.process()), w.master()
			w.awaitHellos(p)
			away := w.sentinel.Sentinels[1:]
			for _, s := range append(master.ReplicasAmong(w.servers)[:1], away...) {
				s.Kill()
			}
			lose(w, master)
			w.staysUnavailable(p)
			away[0].Start()
			w.serving(p)
		})
	})
}

func TestRunningLockerCorrectsANewcomerThatFoundTheSmallSideEmpty(t *testing.T) {
	w := sentinelOfTwo.world(t)
	w.remote, w.grace = true, failoverGrace
	old, near := w.master(), w.servers[2]
	w.keepWith(old, near)
	running := w.serving(w.processWith(w.smallSide(old)))
	w.awaitHellos(running)
	near.Isolate()
	old.Isolate()
	w.awaitFailover(old)

	running.cutOff()
	w.restartIsolated(old)
	near.Follow(old)
	_ = w.processWith(w.smallSide(old)).Ready(background)
	running.reconnect()
	w.staysUnavailable(running)
}

func TestClustersFormerMasterThatRestartsEmptyGrantsNothing(t *testing.T) {
	w := replicatedCluster.world(t)
	w.remote, w.grace = true, failoverGrace
	old, stranded := w.master(), w.serving(w.process())
	w.age(w.grace)
	stranded.cutOff(old)
	w.cluster.Isolate(old)
	w.do([]*redistest.Server{old}, "config", "set", "cluster-node-timeout", 15000) // Redis's default, for which it serves alone
	w.do([]*redistest.Server{old}, "config", "rewrite")
	old.Kill()
	w.awaitFailover(old)
	old.Start()
	w.staysUnavailable(stranded)
}

func TestNewReplicaDoesNotStandInForOneThatWasPromoted(t *testing.T) {
	w := sentinel.world(t)
	w.grace = failoverGrace
	old, spare := w.master(), redistest.Real(w)
	w.keepWith(old, spare)
	stranded := w.serving(w.processWith(w.smallSide(old)))
	w.awaitHellos(stranded)
	old.Isolate()
	lapsed := time.After(4 * time.Second)
	w.awaitFailover(old)
	<-lapsed
	spare.Follow(old)
	w.staysUnavailable(stranded)
}
