package core_test

import (
	"context"
	"fmt"
	"os"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

var once = core.KeepOnSuccess(time.Hour)

func succeed(context.Context) error { return nil }

func verdictOverrulesTheResult(w *world) {
	l := w.locker()
	w.is(l.Do(background, "k", func(ctx context.Context) error {
		lock, _ := core.FromContext(ctx)
		lock.Fail()
		return nil
	}, once), nil)
	w.is(l.Do(background, "k", func(ctx context.Context) error {
		lock, _ := core.FromContext(ctx)
		lock.Succeed()
		return os.ErrInvalid
	}, once, core.Wait(patience)), os.ErrInvalid)
	w.refused(core.ErrDone, w.locker(), "k", once)
}

func marksALateSuccess(w *world) {
	a, b := w.locker(), w.locker()
	overrun := func(key string, meanwhile func()) {
		w.is(a.Do(background, key, func(ctx context.Context) error {
			<-ctx.Done()
			meanwhile()
			return nil
		}, once, core.MaxHold(shortTTL/2)), core.ErrLost)
	}
	overrun("still its own", func() {})
	overrun("expired", func() {
		w.until("the lease is over", func() bool { return w.inspect(b, "expired").Kind == core.KindFree })
	})
	w.refused(core.ErrDone, b, "still its own", once)
	w.refused(core.ErrDone, b, "expired", once)

	var next *core.Lock
	overrun("taken", func() { next = w.hold(b, "taken", core.Wait(patience)) })
	if info := w.inspect(b, "taken"); info.Kind != core.KindExclusive && !w.quorum {
		w.Fatalf("%+v, want the next holder spared", info)
	}
	w.is(next.Release(), nil)
}

func marksOneKeyOnly(w *world) {
	l := w.locker()
	names(w.T, l.Validate(once, core.AlsoLock("account")), "single key")
	names(w.T, l.Do(background, "k", succeed, once, core.AlsoLock("account")), "Do for each element")
	w.empties()
}

func TestMarkIsStillWrittenAfterAnOutageAndClose(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm(core.WithTimeout(500 * time.Millisecond))
	err := l.Do(background, "k", func(context.Context) error {
		r.proxy.Cut()
		return nil
	}, once, core.TTL(shortTTL))
	r.is(err, core.ErrUnavailable)
	names(t, err, "may be repeated")
	r.is(l.Close(), nil)

	direct := r.locker()
	r.until("the lease is over", func() bool { return r.inspect(direct, "k").Kind == core.KindFree })
	r.proxy.CloseConns() // what was sent meanwhile is lost
	r.proxy.Heal()
	r.until("the mark is there", func() bool { return r.inspect(direct, "k").Kind == core.KindDone })
}

func TestMarkCountsOnlyOnceTheReplicaHasIt(t *testing.T) {
	r := newRig(t)
	replica := redistest.Replica(t, r.server)
	l := r.warm(core.WithTimeout(time.Second), core.WithReplicas(1))
	r.is(l.Do(background, "kept", succeed, once), nil)
	if replica.Client().Exists(background, r.prefix+"kept").Val() != 1 {
		t.Fatal("Do returned before the replica had the mark")
	}
	r.is(l.Do(background, "k", func(context.Context) error {
		replica.Freeze()
		return nil
	}, once), core.ErrUnavailable)
	r.refused(core.ErrUnavailable, l, "k", once) // nor may a retry be told that it is done
	replica.Thaw()
	r.refused(core.ErrDone, l, "k", once, core.Wait(patience))
}

func TestQuorumHonoursAMarkThatOneNodeHas(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w, proxy := quorumOf(servers...).world(t), redistest.Proxy(t, servers[2].Addr)
	w.clients[2] = dial(t, proxy.Addr)
	l := w.warm(core.WithGracePeriod(time.Second))
	w.is(l.Do(background, "k", succeed, once), nil)
	w.until("every node has the mark", func() bool { return len(w.leftovers()) == 3 })
	for _, server := range servers[:2] {
		server.Restart()
	}
	w.until("the restarted nodes grant", func() bool { return l.Ready(background) == nil && l.Do(background, "other", succeed) == nil })
	proxy.SetDelay(50 * time.Millisecond) // the others answer first
	for range 10 {
		w.refused(core.ErrDone, l, "k", once, core.Wait(patience))
	}
}

func TestQuorumForgetsAMarkThatWasClearedWithANodeAway(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w, proxy := quorumOf(servers...).world(t), redistest.Proxy(t, servers[2].Addr)
	w.clients[2] = dial(t, proxy.Addr)
	l := w.warm(core.WithTimeout(time.Second))
	lock := w.hold(l, "k", once)
	lock.Succeed()
	w.is(lock.Release(), nil)
	w.until("every node has the mark", func() bool { return len(w.leftovers()) == 3 })

	proxy.Cut()
	w.is(l.Revoke(background, "k", lock.Fence()), nil)
	lock = w.hold(l, "k", once) // it also misses a second mark, and the end of that
	lock.Succeed()
	w.is(lock.Release(), nil)
	w.is(l.Revoke(background, "k", lock.Fence()), nil)
	proxy.CloseConns()
	proxy.Heal()
	if servers[2].Client().Exists(background, w.prefix+"k").Val() != 1 {
		t.Fatal("the node that was away has no mark")
	}
	for range 10 {
		next := w.locker()
		if info := w.inspect(next, "k"); info.Kind == core.KindDone {
			t.Fatalf("%+v", info)
		}
		w.is(w.hold(next, "k", once, core.Wait(patience)).Release(), nil)
	}
}

func TestQuorumOwesNoMarksToADeadNode(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w := quorumOf(servers...).world(t)
	l := w.warm(core.WithTimeout(time.Second))
	lock := w.hold(l, "held as it died", once)
	w.until("every node has granted", func() bool { return len(w.leftovers()) == 3 })
	servers[2].Kill()
	lock.Succeed()
	w.is(lock.Release(), nil)
	for i := range 100 {
		w.is(l.Do(background, fmt.Sprint(i), succeed, once), nil)
	}
	ctx, cancel := context.WithTimeout(background, patience)
	defer cancel()
	w.is(l.Shutdown(ctx), nil)
}

func revokesEverySpelling(w *world) {
	const upper = "o:65F0AABBCCDDEEFF00112233" // the first release did not fold it
	l := w.locker()
	w.each("set", w.prefix+upper, "rl1:1700000000000000:done:AAAA.1 1 0 7 elsewhere POST /", "px", 3600_000)
	w.refused(core.ErrDone, l, upper, once)
	w.is(l.Revoke(background, upper, w.inspect(l, upper).Holders[0].Fence), nil)

	lock := w.eventuallyHold(l, upper, once)
	lock.Succeed()
	w.is(lock.Release(), nil)
	w.is(l.Revoke(background, upper, lock.Fence()), nil)
	w.eventuallyHold(l, upper, once)
}
