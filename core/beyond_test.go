package core_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
)

// These tests are about locks that outlive their caller.

// A job is a function for Lock.Go or Locker.Lead that ends on command.
type job struct {
	started chan context.Context
	end     chan error
}

func newJob() job { return job{make(chan context.Context, 10), make(chan error)} }

func (j job) run(ctx context.Context) error {
	j.started <- ctx
	select {
	case err := <-j.end:
		return err
	case <-ctx.Done():
		return context.Cause(ctx)
	}
}

func (w *world) starts(j job) context.Context {
	w.Helper()
	select {
	case ctx := <-j.started:
		return ctx
	case <-time.After(patience):
		w.Fatal("the job did not start")
		return nil
	}
}

func jobKeepsTheKey(w *world) {
	a, b, j := w.locker(), w.locker(), newJob()
	request, hangUp := context.WithCancel(background)
	lock, err := a.Acquire(request, "k", core.TTL(shortTTL))
	w.is(err, nil)
	lock.Go(j.run)
	w.is(lock.Release(), nil)
	hangUp()

	ctx := w.starts(j)
	w.refused(core.ErrBusy, b, "k", core.Wait(shortTTL*3/2))
	w.is(ctx.Err(), nil)
	if _, held := core.FromContext(lock.Context()); held {
		w.Error("the request's context still has the lock")
	}
	if got, held := core.FromContext(ctx); !held || got != lock {
		w.Error("the job's context lacks the lock")
	}
	w.is(a.Do(ctx, "k", succeed), nil) // it re-enters
	j.end <- nil
	w.empties()
}

func jobGivesTheVerdict(w *world) {
	var log logbook
	l := w.locker(log.setting())
	run := func(fn func(context.Context) error) {
		w.is(l.Do(background, "k", func(ctx context.Context) error {
			lock, _ := core.FromContext(ctx)
			lock.Go(succeed)
			lock.Go(fn)
			return nil
		}, once, core.Wait(patience)), nil)
	}
	run(func(context.Context) error { return os.ErrInvalid })
	run(func(context.Context) error { panic("boom") })
	run(succeed)
	w.refused(core.ErrDone, l, "k", once, core.Wait(patience))
	if log.count("job failed") != 2 || log.count("boom") != 1 {
		w.Errorf("the log is %s", log.text.String())
	}
}

func jobEndsOnLoss(w *world) {
	l, j, late := w.warm(), newJob(), newJob()
	lock := w.hold(l, "k")
	lock.Go(j.run)
	w.is(lock.Release(), nil)
	ctx := w.starts(j)
	w.is(l.Revoke(background, "k", lock.Fence()), nil)
	w.closes(ctx.Done())
	w.is(context.Cause(ctx), core.ErrLost)
	w.empties()

	lock.Go(late.run)
	w.is(context.Cause(w.starts(late)), core.ErrLost)
}

func (w *world) park(lock *core.Lock, d time.Duration) string {
	w.Helper()
	token, err := lock.Park(d)
	if w.quorum {
		names(w.T, err, "quorum")
		w.is(lock.Context().Err(), nil)
		w.SkipNow()
	}
	w.is(err, nil)
	return token
}

// resumeRace has eight callers try one token, and returns the one lock.
func (w *world) resumeRace(token string, lockers ...*core.Locker) (winner *core.Lock) {
	w.Helper()
	attempts := make([]*attempt, 8)
	for i := range attempts {
		a := &attempt{done: make(chan struct{})}
		attempts[i] = a
		go func() {
			defer close(a.done)
			a.lock, a.err = lockers[i%len(lockers)].Resume(background, token, longTTL)
		}()
	}
	for _, a := range attempts {
		if w.closes(a.done); a.err != nil || winner != nil {
			w.is(a.err, core.ErrLost)
		} else {
			winner = a.lock
		}
	}
	if winner == nil {
		w.Fatal("nobody resumed")
	}
	return winner
}

func parkedKeysResumeOnce(w *world) {
	var log logbook
	a, b := w.locker(log.setting()), w.locker(log.setting())
	lock := w.hold(a, "seat:2", core.AlsoLock("seat:1"), core.TTL(shortTTL))
	token := w.park(lock, time.Hour)
	w.is(lock.Context().Err(), context.Canceled)
	w.is(lock.Release(), nil)
	w.refused(core.ErrBusy, a, "seat:1", core.Wait(shortTTL*3/2))
	waiter := w.join(b, "seat:2", longTTL)

	info := w.inspect(b, "seat:2")
	shown := fmt.Sprintf("%+v %s %s", info, w.clients[0].Get(background, w.prefix+"seat:2").Val(), log.text.String())
	if info.Kind != core.KindParked || info.Waiters != 1 || strings.Contains(shown, token[:20]) {
		w.Fatal(shown)
	}
	for _, forged := range []string{"", "x", token[:len(token)-3], strings.Repeat("A", 10) + token[10:]} {
		_, err := b.Resume(background, forged)
		w.is(err, core.ErrLost)
	}

	resumed := w.resumeRace(token, a, b)
	if resumed.Key() != "seat:2" || !slices.Equal(resumed.Keys(), lock.Keys()) || resumed.Fence() <= lock.Fence() {
		w.Fatalf("resumed %q with fence %d after %d", resumed.Keys(), resumed.Fence(), lock.Fence())
	}
	w.stillWaits(waiter)
	w.is(resumed.Release(), nil)
	w.is(w.result(waiter, nil).Release(), nil)
	w.empties()
}

func parkedKeyRunsOutOrIsRevoked(w *world) {
	a, b := w.locker(), w.locker()
	brief, long := w.hold(a, "brief", longTTL), w.hold(a, "long")
	tokens := []string{w.park(brief, shortTTL/3), w.park(long, time.Hour)}
	w.is(b.Revoke(background, "long", long.Fence()), nil)
	w.hold(b, "long")
	w.hold(b, "brief", core.Wait(patience))
	for _, token := range tokens {
		_, err := b.Resume(background, token)
		w.is(err, core.ErrLost)
	}
}

func parksOnlyWhatIsItsOwn(w *world) {
	w.needsALine()
	l, j := w.locker(), newJob()
	outer, working := w.hold(l, "nested"), w.hold(l, "job")
	inner, err := l.Acquire(outer.Context(), "nested")
	w.is(err, nil)
	working.Go(j.run)
	for cause, lock := range map[string]*core.Lock{"exclusive": w.hold(l, "read", core.Shared()), "outermost": inner, "no job": working} {
		_, err := lock.Park(time.Hour)
		names(w.T, err, cause)
		w.is(lock.Context().Err(), nil)
	}
	j.end <- nil
	w.is(errors.Join(inner.Release(), outer.Release()), nil)
	_, err = outer.Park(time.Hour)
	w.is(err, core.ErrLost)
}

func TestResumeWhoseReplyIsLostSucceeds(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	dropped := r.proxy.DropReply("park")
	token := r.park(r.hold(l, "seat"), time.Hour)
	r.closes(dropped)
	dropped = r.proxy.DropReply("resume")
	lock, err := l.Resume(background, token)
	r.is(err, nil)
	r.closes(dropped)
	r.is(lock.Release(), nil)
}

func TestResumeThatFailsLeavesTheKeyParked(t *testing.T) {
	r := newRig(t)
	l, direct := r.proxied.warm(core.WithTimeout(500*time.Millisecond)), r.locker()
	token := r.park(r.hold(direct, "seat"), time.Hour)
	silenced := r.proxy.SilenceReply("resume")
	_, err := l.Resume(background, token)
	r.is(err, core.ErrUnavailable)
	r.closes(silenced)
	r.until("it is parked again", func() bool { return r.inspect(direct, "seat").Kind == core.KindParked })
	r.is(r.resumeRace(token, direct).Release(), nil)
}

func TestResumeThatIsUnderWayOutlivesClose(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	token := r.park(r.hold(l, "seat"), time.Hour)
	r.hold(l, "other") // so that Close returns at once
	caught, deliver := r.proxy.Hold("resume ")
	go func() {
		<-caught
		_ = l.Close()
		deliver()
	}()
	lock, err := l.Resume(background, token)
	r.is(err, nil)
	r.is(lock.Release(), nil)
}

func TestParkThatFailsFreesTheKey(t *testing.T) {
	r := newRig(t)
	lock := r.hold(r.proxied.warm(core.WithTimeout(500*time.Millisecond)), "seat", longTTL)
	r.proxy.SilenceReply("park")
	_, err := lock.Park(time.Hour)
	r.is(err, core.ErrUnavailable)
	r.empties()
}

// lead starts a candidate, and returns its job and what Lead will return.
func (w *world) lead(ctx context.Context, l *core.Locker) (job, *attempt) {
	j, a := newJob(), &attempt{done: make(chan struct{})}
	go func() {
		defer close(a.done)
		a.err = l.Lead(ctx, "leader", j.run, longTTL)
	}()
	return j, a
}

func leadersTakeTurns(w *world) {
	a, b, c := w.warm(), w.warm(), w.warm()
	ctx, stop := context.WithCancel(background)
	defer stop()
	fence := int64(0)
	leads := func(j job) context.Context {
		w.Helper()
		term := w.starts(j)
		lock, _ := core.FromContext(term)
		if lock.Fence() <= fence {
			w.Fatalf("fence %d after %d", lock.Fence(), fence)
		}
		fence = lock.Fence()
		return term
	}

	first, firstEnd := w.lead(ctx, a)
	term := leads(first)
	second, secondEnd := w.lead(background, b)
	w.until("it has queued", func() bool { return core.Waiters(b, "leader") == 1 })
	w.is(c.Revoke(background, "leader", fence), nil)
	leads(second)
	w.is(context.Cause(term), core.ErrLost)

	w.until("the first has queued again", func() bool { return core.Waiters(a, "leader") == 1 })
	second.end <- os.ErrInvalid
	w.result(secondEnd, os.ErrInvalid)
	leads(first)

	third, thirdEnd := w.lead(background, c)
	stop()
	w.result(firstEnd, context.Canceled)
	leads(third)
	w.is(c.Shutdown(background), nil)
	w.result(thirdEnd, core.ErrUnavailable)
	w.empties()
	names(w.T, a.Lead(background, "leader", succeed, core.FailOpen()), "FailOpen")
}

func TestLeaderWaitsOutAnOutageQuietly(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm(core.WithTimeout(500*time.Millisecond), core.WithGracePeriod(time.Second))
	ctx, stop := context.WithCancel(background)
	defer stop()
	j, _ := r.lead(ctx, l)
	term := r.starts(j)
	r.each("acl", "setuser", "default", "-set") // every attempt now fails at once
	r.closes(term.Done())
	sent := r.proxy.Count("")
	time.Sleep(time.Second)
	if sent() > 100 {
		t.Errorf("%d requests in a second", sent())
	}
	r.each("acl", "setuser", "default", "+set")
	r.is(r.starts(j).Err(), nil)
}

func shutdownLetsWorkFinish(w *world) {
	l, j := w.locker(), newJob()
	lock := w.hold(l, "k", longTTL)
	lock.Go(j.run)
	ctx, waiter := w.starts(j), w.join(l, "k", longTTL)
	w.is(lock.Release(), nil)

	shutdown := &attempt{done: make(chan struct{})}
	go func() {
		defer close(shutdown.done)
		shutdown.err = l.Shutdown(background)
	}()
	w.until("it is not ready", func() bool { return errors.Is(l.Ready(background), core.ErrUnavailable) })
	w.refused(core.ErrUnavailable, l, "new", core.FailOpen())
	w.is(l.Do(ctx, "further", succeed, longTTL), nil)
	j.end <- nil
	next := w.result(waiter, nil)
	w.stillWaits(shutdown)
	w.is(next.Release(), nil)
	w.result(shutdown, nil)
	if left := w.leftovers(); len(left) > 0 {
		w.Fatalf("left behind: %q", left)
	}
}

func shutdownGivesUpWithItsContext(w *world) {
	l := w.locker()
	lock, waiter := w.hold(l, "k"), w.join(l, "k")
	ctx, cancel := context.WithTimeout(background, 50*time.Millisecond)
	defer cancel()
	w.is(l.Shutdown(ctx), context.DeadlineExceeded)
	w.result(waiter, core.ErrUnavailable)
	w.is(lock.Release(), nil)
}

func TestShutdownWaitsForAFailedRelease(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm(core.WithTimeout(300 * time.Millisecond))
	lock := r.hold(l, "k", longTTL)
	r.proxy.Cut()
	r.is(lock.Release(), core.ErrUnavailable)
	time.AfterFunc(time.Second, func() {
		r.proxy.CloseConns()
		r.proxy.Heal()
	})
	r.is(l.Shutdown(background), nil)
	if left := r.leftovers(); len(left) > 0 {
		t.Fatalf("left behind: %q", left)
	}
}

func contextKnowsWhenTheLockHasEnded(w *world) {
	l := w.warm()
	request, hangUp := context.WithCancel(background)
	released, err := l.Acquire(request, "released")
	w.is(err, nil)
	lost := w.hold(l, "lost")
	hangUp()
	if _, held := core.FromContext(released.Context()); !held {
		w.Error("a hang-up ended the lock")
	}
	w.is(errors.Join(released.Release(), l.Revoke(background, "lost", lost.Fence())), nil)
	w.loses(lost)
	for _, lock := range []*core.Lock{released, lost} {
		if _, held := core.FromContext(context.WithoutCancel(lock.Context())); held {
			w.Errorf("%s is still in its context", lock.Key())
		}
	}
}

func TestLossNamesItsCause(t *testing.T) {
	r := newRig(t)
	var log logbook
	l := r.warm(log.setting())
	revoked, deleted := r.hold(l, "a"), r.hold(l, "b", core.TTL(shortTTL))
	r.is(l.Revoke(background, "a", revoked.Fence()), nil)
	r.each("del", r.prefix+"b")
	r.until("both are logged", func() bool { return log.count("lock lost") == 2 })
	r.loses(deleted)
	if log.count(`key=a label="" error="it was revoked"`) != 1 || log.count(`key=b label="" error="redis no longer has it`) != 1 {
		t.Fatal(log.text.String())
	}
}
