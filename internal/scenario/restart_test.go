package scenario

// A master that has lost data grants nothing until every earlier holder has stopped.

import (
	"context"
	"sync/atomic"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
)

// restartEmpty returns once Redis serves again, which takes a cluster's node two seconds.
func restartEmpty(w *world) {
	for _, s := range w.masters() {
		s.Restart()
	}
	if w.cluster != nil {
		w.cluster.Settle()
	}
}

func flush(w *world) { w.do(w.masters(), "flushall") }

// outlastsACutOffHolder has Redis forget a holder that cannot hear of it. Then a
// process that knows nothing of the past asks for the key until it has it.
func (w *world) outlastsACutOffHolder(start func() *process, forget func(*world)) {
	w.Helper()
	holder := start()
	lock := w.hold(holder, key, longTTL)
	holder.cutOff()
	forget(w)
	w.hold(start(), key)
	w.is(context.Cause(lock.Context()), core.ErrLost)
}

func (w *world) plainProcess() *process { return w.process() }

func TestEmptyRestartAdmitsNoSecondHolderOnDefaultSettings(t *testing.T) {
	w := single.world(t)
	w.remote = true
	w.outlastsACutOffHolder(w.plainProcess, restartEmpty)
}

func TestEmptyRestartAdmitsNoSecondHolder(t *testing.T) {
	on(t, []topology{sentinel, cluster, quorum}, func(w *world) {
		w.remote, w.grace = true, failoverGrace
		w.outlastsACutOffHolder(w.plainProcess, restartEmpty)
	})
}

func TestFlushAdmitsNoSecondHolder(t *testing.T) {
	on(t, []topology{single, cluster, quorum}, func(w *world) {
		w.remote, w.grace = true, shortGrace
		w.age(w.grace)
		w.outlastsACutOffHolder(w.plainProcess, flush)
	})
}

// The snapshot has the clock, so only the server's uptime gives the restart away.
func TestRestartFromASnapshotAdmitsNoSecondHolder(t *testing.T) {
	each(t, map[string]bool{"local": false, "remote": true}, func(t *testing.T, remote bool) {
		w := single.world(t)
		w.remote, w.grace = remote, shortGrace
		holder := w.serving(w.process())
		w.do(w.servers, "save")
		w.hold(holder, key, longTTL)
		holder.cutOff()
		w.master().Restart()
		newcomer := w.process()
		w.unavailable(w.probe(newcomer), paused)
		w.hold(newcomer, key)
	})
}

// The standby has been up for long and has a clock. Only a locker that saw a
// later one can tell, and it must tell the others.
func TestStaleStandbyAdmitsNoSecondHolder(t *testing.T) {
	w := replicated.world(t)
	w.remote, w.grace = true, shortGrace
	master, standby := w.servers[0], w.servers[1]
	var switched atomic.Bool
	followsTheSwitch := reroute(func(addr string) string {
		if switched.Load() {
			return standby.Addr
		}
		return addr
	})
	w.age(w.grace)
	holder, running := w.process(core.WithReplicas(0)), w.processWith(followsTheSwitch, core.WithReplicas(0))
	w.serving(running)
	w.do(w.servers[1:], "replicaof", "no", "one")
	w.age(w.grace) // the promotion itself is no longer news

	w.hold(holder, key, longTTL)
	w.serving(running)
	holder.cutOff()
	switched.Store(true)
	master.Kill()
	w.pauses(running)
	w.hold(w.processWith(followsTheSwitch, core.WithReplicas(0)), key)
}

func TestCutOffHolderStopsWithinTheGracePeriodWhateverItsTTL(t *testing.T) {
	on(t, []topology{single, cluster, quorum}, func(w *world) {
		w.grace = shortGrace
		p := w.process()
		locks := []*core.Lock{w.hold(p, key, longTTL), w.enter(p, key+"read", longTTL, core.Shared())}
		time.Sleep(w.grace + time.Second)
		w.live(locks...)
		p.cutOff()
		time.Sleep(w.grace)
		for _, lock := range locks {
			w.is(context.Cause(lock.Context()), core.ErrLost)
		}
		w.is(w.refusal(w.newcomer(), key), core.ErrBusy) // the TTL still says how long it keeps the key
	})
}

func TestLossOfDataCostsOneGracePeriodWhateverTheTTL(t *testing.T) {
	type loss struct {
		topologies []topology
		cause      func(*world)
	}
	each(t, map[string]loss{
		"restart": {[]topology{single, cluster, quorum}, restartEmpty},
		"flush":   {[]topology{single, sentinel, cluster, quorum}, flush},
	}, func(t *testing.T, loss loss) {
		on(t, loss.topologies, func(w *world) {
			const limit = defaultGrace + time.Second
			prompt, late, later := w.serving(w.process()), w.serving(w.process()), w.serving(w.process())
			w.must(w.hold(prompt, key, longTTL).Release())
			time.Sleep(1500 * time.Millisecond) // each has had a heartbeat since
			late.cutOff()
			later.cutOff()

			loss.cause(w)
			stop := w.watch(prompt, limit)
			time.Sleep(limit / 2)
			late.reconnect()
			time.Sleep(limit / 2)
			stop()

			later.reconnect()
			for _, p := range []*process{late, later} {
				w.eventually(func() error {
					err := w.probe(p)
					if mentions(err, paused) {
						w.Fatalf("a second pause: %v", err)
					}
					return err
				})
			}
			during(1500*time.Millisecond, func() { w.must(w.probe(prompt)) })
		})
	})
}

// The first release records its pause under this key.
func TestFirstReleasesPauseIsHonoured(t *testing.T) {
	w := single.world(t)
	running := w.serving(w.process())
	w.do(w.servers, "set", "lock:%rl:closed", 1, "px", time.Hour.Milliseconds())
	w.pauses(running)
	w.unavailable(w.probe(w.process(), core.FailOpen()), paused)
	w.do(w.servers, "del", "lock:%rl:closed")
	w.serving(running)
}
