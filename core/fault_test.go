package core_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

// A rig is a real server that is reached directly, and also through a proxy.
type rig struct {
	*world
	server  *redistest.Server
	proxy   *redistest.FaultProxy
	proxied *world
}

func newRig(t *testing.T, args ...string) rig {
	t.Parallel()
	server := redistest.Real(t, args...)
	w := single(server.Client()).world(t)
	proxy := redistest.Proxy(t, server.Addr)
	return rig{w, server, proxy, w.via(dial(t, proxy.Addr))}
}

// The Redis client's own timeout is 5 s. A call that returns before then has
// kept its own deadline, without this being a test of speed.
func (w *world) beatsTheClientTimeout(f func()) {
	w.Helper()
	start := time.Now()
	if f(); time.Since(start) >= 4*time.Second {
		w.Fatalf("took %v", time.Since(start))
	}
}

func TestPromisesHoldOverASlowLink(t *testing.T) {
	r := newRig(t)
	r.proxy.SetDelay(5 * time.Millisecond)
	r.proxied.run(t, renews, outlivesItsContext, sharesThePlainKey, servesInArrivalOrder)
}

func TestLostAcquireReplyIsRetried(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	for _, kind := range []core.Option{core.MaxHolders(1), core.MaxHolders(2)} {
		dropped := r.proxy.DropReply("order")
		lock := r.hold(l, "order", kind, core.TTL(shortTTL))
		r.closes(dropped)
		if info := r.inspect(l, "order"); len(info.Holders) != 1 || info.Holders[0].Fence != lock.Fence() {
			t.Fatalf("%+v, want the one grant %d", info, lock.Fence())
		}
		r.is(lock.Release(), nil)
	}
	r.empties()
}

func TestLostEnqueueReplyKeepsOnePlace(t *testing.T) {
	r := newRig(t)
	l, direct := r.proxied.warm(), r.locker()
	lock := r.hold(direct, "order")
	dropped := r.proxy.DropReply("order")
	waiter := r.join(l, "order")
	r.closes(dropped)
	if info := r.inspect(direct, "order"); info.Waiters != 1 {
		t.Fatalf("%+v", info)
	}
	r.is(lock.Release(), nil)
	r.result(waiter, nil)
}

func TestUnansweredAcquireIsUndone(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm(core.WithTimeout(500 * time.Millisecond))
	silenced := r.proxy.SilenceReply("order")
	r.refused(core.ErrUnavailable, l, "order", longTTL)
	r.closes(silenced)
	r.eventuallyHold(r.locker(), "order")
}

func TestUndoStopsAnAcquireThatItOvertook(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm(core.WithTimeout(500 * time.Millisecond))
	caught, deliver := r.proxy.Hold("order")
	r.refused(core.ErrUnavailable, l, "order", longTTL)
	r.closes(caught)
	r.until("the undo has arrived", func() bool { return len(r.leftovers()) > 0 })
	deliver()
	r.hold(r.locker(), "order")
}

func TestLostReleaseReplyIsNoLoss(t *testing.T) {
	r := newRig(t)
	l, direct := r.proxied.warm(), r.locker()
	lock := r.hold(l, "order", longTTL)
	waiter := r.join(direct, "order")
	dropped := r.proxy.DropReply("order")
	r.is(lock.Release(), nil)
	r.closes(dropped)
	r.is(r.result(waiter, nil).Release(), nil) // the repeated release spared it
}

func TestLateReleaseSparesTheNextHolder(t *testing.T) {
	r := newRig(t)
	var log logbook
	lock := r.hold(r.proxied.warm(core.WithTimeout(500*time.Millisecond), log.setting()), "order", longTTL)
	_, deliver := r.proxy.Hold("order")
	r.is(lock.Release(), core.ErrUnavailable)
	next := r.hold(r.locker(), "order", core.Wait(patience)) // the release was sent again
	deliver()
	r.is(next.Release(), nil)
	if log.count("release failed") != 1 {
		t.Error("the failed release was not logged")
	}
}

func TestLateRenewalRevivesNothing(t *testing.T) {
	r := newRig(t)
	for _, kind := range []core.Option{core.MaxHolders(1), core.Shared()} {
		lock := r.hold(r.proxied.warm(), "order", core.TTL(shortTTL), kind)
		caught, deliver := r.proxy.Hold("order")
		r.closes(caught)
		r.keeps(lock, shortTTL*3/2) // it rides out the attempt that hangs
		r.is(lock.Release(), nil)
		deliver()
		if left := r.leftovers(); len(left) > 0 {
			t.Fatalf("left behind: %q", left)
		}
	}
}

func TestAcquireDoesNotOvertakeOwnRelease(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	lock := r.hold(l, "order")
	caught, deliver := r.proxy.Hold("order")
	go func() { _ = lock.Release() }()
	r.closes(caught)
	before := core.Footprint(l)
	next := r.start(background, l, "order", core.Wait(0))
	r.until("it has asked", func() bool { return core.Footprint(l) > before })
	r.hold(l, "other") // a later acquire has been to Redis and back
	deliver()
	r.result(next, nil)
}

func TestFrozenServer(t *testing.T) {
	r := newRig(t)
	patient, hasty := r.warm(), r.warm(core.WithTimeout(500*time.Millisecond))
	held := r.hold(hasty, "held", longTTL)
	r.server.Freeze()
	r.beatsTheClientTimeout(func() {
		ctx, cancel := context.WithTimeout(background, 200*time.Millisecond)
		defer cancel()
		_, err := patient.Acquire(ctx, "a", longTTL, core.FailOpen())
		r.is(err, context.DeadlineExceeded)
		r.is(err, core.ErrUnavailable)
	})
	r.beatsTheClientTimeout(func() { r.refused(core.ErrUnavailable, hasty, "b", longTTL, core.Wait(time.Second)) })
	r.beatsTheClientTimeout(func() { r.is(held.Release(), core.ErrUnavailable) })
	r.server.Thaw()
	for _, key := range []string{"a", "b", "held"} {
		r.eventuallyHold(hasty, key)
	}
}

func TestOutageShedsAcquires(t *testing.T) {
	r := newRig(t)
	var log logbook
	l := r.proxied.warm(core.WithTimeout(500*time.Millisecond), log.setting())
	r.server.Freeze()
	r.refused(core.ErrUnavailable, l, "first")
	sent := r.proxy.Count("order")
	var wg sync.WaitGroup
	for i := range 200 {
		wg.Go(func() {
			if _, err := l.Acquire(background, fmt.Sprint("order:", i)); !errors.Is(err, core.ErrUnavailable) {
				t.Errorf("error = %v", err)
			}
		})
	}
	wg.Wait()
	if sent() > 10 || log.count("Redis is unavailable") != 1 {
		t.Errorf("%d requests and %d log lines for 200 acquires", sent(), log.count("Redis is unavailable"))
	}
	r.server.Thaw()
	r.eventuallyHold(l, "order:1")
}

func TestRenewalsPassAFloodOfAcquires(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	lock := r.hold(l, "held", core.TTL(2*shortTTL))
	// Every connection that carries an acquire hangs.
	for range 64 {
		_, deliver := r.proxy.Hold("order")
		defer func() { go deliver() }()
	}
	ctx, cancel := context.WithCancel(background)
	defer cancel()
	for i := range 60 {
		r.start(ctx, l, fmt.Sprint("order:", i))
		r.keeps(lock, shortTTL/15)
	}
}

func TestCutOffHolderIsCancelledBeforeItsSuccessorEnters(t *testing.T) {
	r := newRig(t)
	var log logbook
	l := r.proxied.warm(core.WithTimeout(500*time.Millisecond), log.setting())
	locks := []*core.Lock{r.hold(l, "a", core.TTL(shortTTL)), r.hold(l, "b", core.TTL(shortTTL), core.Shared())}
	done := []<-chan struct{}{locks[0].Context().Done(), locks[1].Context().Done()}
	r.proxy.Cut()
	for i, lock := range locks {
		next := r.hold(r.locker(), lock.Key(), core.Wait(patience))
		select {
		case <-done[i]:
		default:
			t.Fatalf("%s has two holders", lock.Key())
		}
		r.is(context.Cause(lock.Context()), core.ErrLost)
		if next.Fence() <= lock.Fence() {
			t.Fatalf("fence %d after %d", next.Fence(), lock.Fence())
		}
	}
	r.until("the losses are logged", func() bool { return log.count("lock lost") == 2 })
	r.proxy.Heal()
	r.is(locks[0].Release(), core.ErrLost)
	r.refused(core.ErrBusy, r.locker(), "a")
}

func TestDeadWaitersCostOneTTL(t *testing.T) {
	r := newRig(t)
	dying, direct := r.proxied.warm(core.WithTimeout(500*time.Millisecond)), r.locker()
	lock := r.hold(direct, "k")
	var dead []*attempt
	for range 100 {
		dead = append(dead, r.join(dying, "k", core.TTL(shortTTL), core.Wait(8*time.Second)))
	}
	alive := r.join(direct, "k", core.Wait(20*shortTTL))
	r.proxy.Cut()
	r.is(lock.Release(), nil)
	r.result(alive, nil)
	for _, waiter := range dead {
		r.result(waiter, core.ErrUnavailable)
	}
}

func TestHandOffNeedsNoRequestFromTheWaiter(t *testing.T) {
	r := newRig(t)
	l, lock := r.proxied.warm(), r.hold(r.locker(), "order")
	caught, deliver := r.proxy.Hold("renew") // its polls get nowhere
	defer deliver()
	waiter := r.join(l, "order", longTTL)
	r.closes(caught)
	r.is(lock.Release(), nil)
	r.result(waiter, nil)
}

func TestWaitersSurviveTheirSubscription(t *testing.T) {
	r := newRig(t)
	l, direct := r.proxied.warm(core.WithTimeout(time.Second)), r.locker()
	for _, fault := range []func(){r.proxy.CloseSubscribers, r.proxy.SilenceSubscribers} {
		r.until("it has subscribed", func() bool { return r.proxy.Subscribers() == 1 })
		lock := r.hold(direct, "k")
		waiters := []*attempt{r.join(l, "k", longTTL), r.join(l, "k", longTTL, core.Shared()), r.join(l, "k", longTTL, core.Shared())}
		fault()
		r.is(lock.Release(), nil)
		r.is(r.result(waiters[0], nil).Release(), nil)
		r.result(waiters[2], nil)
		r.is(errors.Join(r.result(waiters[1], nil).Release(), waiters[2].lock.Release()), nil)
	}
	subscriptions := r.proxy.Count("subscribe")
	r.until("the silent connection is replaced", func() bool { return subscriptions() > 0 })
}

func TestScriptFlush(t *testing.T) {
	r := newRig(t)
	l := r.warm()
	lock := r.hold(l, "k", core.TTL(shortTTL))
	r.each("script", "flush")
	r.keeps(lock, shortTTL*3/2)
	r.each("script", "flush")
	waiter := r.join(l, "k")
	r.each("script", "flush")
	r.is(lock.Release(), nil)
	r.result(waiter, nil)
}

func TestOneBadKeyFailsAlone(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	r.each("hset", r.prefix+"k:0", "a", "b")
	r.proxy.SetDelay(20 * time.Millisecond) // so that they share batches
	var attempts []*attempt
	for i := range 50 {
		attempts = append(attempts, r.start(background, l, fmt.Sprint("k:", i)))
	}
	if r.result(attempts[0], core.ErrUnavailable); !strings.Contains(attempts[0].err.Error(), "WRONGTYPE") {
		t.Errorf("%v does not name the cause", attempts[0].err)
	}
	for _, a := range attempts[1:] {
		r.result(a, nil)
	}
}

func TestFullServerStillRenewsAndReleases(t *testing.T) {
	r := newRig(t)
	l := r.warm()
	lock, reader := r.hold(l, "k", core.TTL(shortTTL)), r.hold(l, "read", core.TTL(shortTTL), core.Shared())
	waiter := r.join(l, "k", core.KeepOnSuccess(time.Hour))
	r.each("config", "set", "maxmemory", 1)
	r.until("it refuses new locks", func() bool {
		err := l.Do(background, "new", func(context.Context) error { return nil })
		return errors.Is(err, core.ErrUnavailable) && strings.Contains(err.Error(), "OOM")
	})
	r.refused(core.ErrBusy, r.locker(), "k", core.FailOpen(), core.Wait(time.Millisecond))
	r.keeps(lock, shortTTL*3/2)
	r.is(errors.Join(reader.Release(), lock.Release()), nil)
	next := r.result(waiter, nil)
	next.Succeed()
	r.is(next.Release(), nil)
	r.refused(core.ErrDone, l, "k")
}

func TestRoundTripsAreShared(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	sent := r.proxy.Count("item:")
	lock := r.hold(l, "item:0", items(1000)...)
	if sent() > 50 {
		t.Errorf("1,000 keys took %d requests", sent())
	}
	before := sent()
	for range 100 {
		r.refused(core.ErrBusy, l, "item:7")
	}
	if sent() != before {
		t.Errorf("refusing its own key took %d requests", sent()-before)
	}
	r.is(lock.Release(), nil)
}

func TestRedisDownAtStart(t *testing.T) {
	r := newRig(t)
	r.server.Kill()
	var log logbook
	l := r.locker(core.WithTimeout(500*time.Millisecond), log.setting())
	r.refused(core.ErrUnavailable, l, "k")
	for range 3 {
		r.is(l.Do(background, "k", func(ctx context.Context) error {
			if _, locked := core.FromContext(ctx); locked {
				t.Error("FromContext reports a lock that failed open")
			}
			return ctx.Err()
		}, core.FailOpen()), nil)
	}
	if log.count("failing open") != 1 {
		t.Errorf("%d log lines", log.count("failing open"))
	}
	r.server.Start()
	r.eventuallyHold(l, "k", longTTL) // with no sitting out: it never saw any data
	r.refused(core.ErrBusy, r.locker(), "k", core.FailOpen())
	r.server.Kill()
	r.refused(core.ErrBusy, l, "k", core.FailOpen(), core.Wait(patience)) // it knows of its own holder
}

func TestNewcomerWaitsBehindThoseWhoHaveNotHeard(t *testing.T) {
	r := newRig(t)
	l, direct := r.proxied.warm(), r.warm()
	r.each("set", r.prefix+"k", "theirs")
	waiter := r.join(l, "k")
	r.proxy.Cut()
	r.each("del", r.prefix+"k")
	r.refused(core.ErrBusy, direct, "k")
	r.proxy.Heal()
	r.result(waiter, nil)
}

func TestPausedHolderSeesItsLossAtOnce(t *testing.T) {
	r := newRig(t)
	l := r.warm()
	outer := r.hold(l, "k", core.TTL(shortTTL))
	inner, err := l.Acquire(outer.Context(), "nested", longTTL)
	r.is(err, nil)
	r.is(inner.Context().Err(), nil)
	core.SilenceTimers(l) // as when the process has just woken up
	r.hold(r.locker(), "k", core.Wait(patience))
	r.is(inner.Release(), nil) // its cancellation consults the outer context
	r.is(context.Cause(outer.Context()), core.ErrLost)
	r.is(outer.Release(), core.ErrLost)
}

func TestRetryThatIsRefusedStopsTheFirstAttempt(t *testing.T) {
	r := newRig(t)
	holder := r.hold(r.warm(), "order")
	conns := make(chan net.Conn, 100)
	client := redis.NewClient(&redis.Options{Addr: r.proxy.Addr, Dialer: func(_ context.Context, network, addr string) (net.Conn, error) {
		conn, err := net.Dial(network, addr)
		if err == nil {
			conns <- conn
		}
		return conn, err
	}})
	defer client.Close()
	l := r.via(client).warm()
	caught, deliver := r.proxy.Hold("order")
	attempt := r.start(background, l, "order", longTTL, core.Wait(0))
	r.closes(caught)
	for range len(conns) {
		_ = (<-conns).Close()
	}
	r.result(attempt, core.ErrBusy)
	r.until("the undo has arrived", func() bool { return len(r.leftovers()) == 2 })
	r.is(holder.Release(), nil)
	deliver()
	r.hold(r.locker(), "order")
}

func TestLostHeartbeatIsNoOutage(t *testing.T) {
	r := newRig(t)
	r.hold(r.warm(), "k")
	l := r.proxied.warm()
	ctx, stop := context.WithCancel(background)
	var callers sync.WaitGroup
	for range 8 {
		callers.Go(func() {
			for ; ctx.Err() == nil; time.Sleep(time.Millisecond) {
				if err := l.Do(background, "k", succeed, core.FailOpen()); !errors.Is(err, core.ErrBusy) {
					t.Errorf("error = %v, want it busy", err)
					return
				}
			}
		})
	}
	r.closes(r.proxy.DropReply("%rl:master"))
	time.Sleep(300 * time.Millisecond)
	stop()
	callers.Wait()
}

// If each found out by a poll of its own, their waits would run out first.
func TestWaitersWhoseLineIsGoneAllGetTheKeyInOrder(t *testing.T) {
	r := newRig(t)
	l := r.warm(core.WithGracePeriod(time.Hour)) // so that no renewal is due
	lock, waiters := r.hold(l, "k", longTTL), make([]*attempt, 150)
	for i := range waiters {
		waiters[i] = r.join(l, "k", longTTL)
	}
	r.each("del", r.prefix+"%rl:line:k")
	for _, waiter := range waiters {
		r.is(lock.Release(), nil)
		lock = r.result(waiter, nil)
	}
}

func TestWaiterThatIsLastToFindItsLineGoneKeepsItsTurn(t *testing.T) {
	r := newRig(t)
	early, late := r.proxied.warm(), r.warm()
	lock := r.hold(late, "k", longTTL)
	first, second := r.join(early, "k", longTTL), r.join(late, "k", longTTL)
	r.proxy.Cut()
	r.each("del", r.prefix+"%rl:line:k")
	r.until("the second has queued again", func() bool { return r.inspect(late, "k").Waiters == 1 })
	r.proxy.Heal()
	r.until("the first has queued again", func() bool { return r.inspect(late, "k").Waiters == 2 })
	r.is(lock.Release(), nil)
	r.is(r.result(first, nil).Release(), nil)
	r.is(r.result(second, nil).Release(), nil)
}

func TestFailOpenHeedsThisProcesssSharedHolders(t *testing.T) {
	r := newRig(t)
	l := r.warm(core.WithGracePeriod(time.Hour), core.WithTimeout(2*time.Second))
	writer, reader, oneOfTwo := core.MaxHolders(1), core.Shared(), core.MaxHolders(2)
	read, own := r.hold(l, "read", reader, longTTL), r.hold(l, "own", longTTL)
	for _, key := range []string{"half", "full", "full"} {
		r.hold(l, key, oneOfTwo, longTTL)
	}
	r.server.Kill()
	for _, c := range []struct {
		key  string
		kind core.Option
		want error
	}{
		{"read", writer, core.ErrBusy}, {"read", oneOfTwo, core.ErrBusy}, {"read", reader, nil},
		{"half", writer, core.ErrBusy}, {"half", reader, core.ErrBusy}, {"half", oneOfTwo, nil},
		{"full", oneOfTwo, core.ErrBusy}, {"full", core.MaxHolders(5), core.ErrBusy},
	} {
		r.is(l.Do(background, c.key, succeed, c.kind, core.FailOpen()), c.want)
	}
	// Its second key counts too, unless that is the context's own.
	r.is(l.Do(background, "free", succeed, core.AlsoLock("read"), core.FailOpen(), core.Wait(time.Hour)), core.ErrBusy)
	r.is(l.Do(own.Context(), "free", succeed, core.AlsoLock("own"), core.FailOpen()), nil)
	_ = read.Release() // Redis is down
	r.is(l.Do(background, "read", succeed, core.FailOpen()), nil)
}

// A heartbeat makes several exchanges, which together outlast the timeout.
func TestReadyPassesOverASlowLink(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm(core.WithTimeout(500 * time.Millisecond))
	r.proxy.SetDelay(200 * time.Millisecond)
	r.until("it is ready", func() bool { return l.Ready(background) == nil })
}

// One exchange fits in the timeout, but a new connection's four do not.
func TestCallersGetTheirConnectionsOverASlowLink(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm(core.WithTimeout(700 * time.Millisecond))
	r.proxy.SetDelay(200 * time.Millisecond)
	r.until("a stream of callers is served", func() bool {
		results := make(chan error, 30)
		for range cap(results) {
			go func() { results <- l.Do(background, fmt.Sprint("k", prefixes.Add(1)), succeed) }()
			time.Sleep(20 * time.Millisecond)
		}
		var err error
		for range cap(results) {
			err = errors.Join(err, <-results)
		}
		return err == nil
	})
}
