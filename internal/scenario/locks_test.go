package scenario

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/core"
)

// A referee sees each exclusive grant in a world.
type referee struct {
	mu     sync.Mutex
	latest map[string]*core.Lock // by key
}

// admit returns an error if the key's last holder is still live, or had a fence
// that was no lower.
func (r *referee) admit(lock *core.Lock) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	last := r.latest[lock.Key()]
	lastIsLive := last != nil && last.Context().Err() == nil
	if lock.Context().Err() != nil {
		return nil // it ended on its way here, so its successor may have come first
	}
	if r.latest == nil {
		r.latest = map[string]*core.Lock{}
	}
	r.latest[lock.Key()] = lock
	switch {
	case lastIsLive:
		return fmt.Errorf("%s has two holders, with fences %d and %d", lock.Key(), last.Fence(), lock.Fence())
	case last != nil && lock.Fence() <= last.Fence():
		return fmt.Errorf("%s has fence %d after %d", lock.Key(), lock.Fence(), last.Fence())
	}
	return nil
}

// try asks once for an exclusive lock, and fails the test if the referee objects
// to the grant. Any goroutine may call it.
func (w *world) try(p *process, key string, opts ...core.Option) (*core.Lock, error) {
	w.Helper()
	lock, err := p.Acquire(background, key, opts...)
	if err == nil {
		if foul := w.referee.admit(lock); foul != nil {
			w.Error(foul)
		}
	}
	return lock, err
}

// refusal returns the error of an acquire, or nil if there was a grant.
func (w *world) refusal(p *process, key string, opts ...core.Option) error {
	w.Helper()
	lock, err := w.try(p, key, opts...)
	if err == nil {
		_ = lock.Release()
	}
	return err
}

var freeKeys atomic.Int64

// freeKey returns a key that nobody has asked for.
func freeKey() string { return fmt.Sprint(key, "free:", freeKeys.Add(1)) }

// probe returns the error with which a free key is refused, if it is.
func (w *world) probe(p *process, opts ...core.Option) error {
	w.Helper()
	return w.refusal(p, freeKey(), opts...)
}

// serving returns p once it is granted locks.
func (w *world) serving(p *process) *process {
	w.Helper()
	w.eventually(func() error { return w.probe(p) })
	return p
}

// settled returns p once every master would grant it locks.
func (w *world) settled(p *process) *process {
	w.Helper()
	w.eventually(func() error { return p.Ready(background) })
	return p
}

// pauses waits until p is refused because of a grace period.
func (w *world) pauses(p *process) {
	w.Helper()
	w.eventually(func() error {
		if err := w.probe(p); !mentions(err, paused) {
			return errors.Join(errors.New("there is no grace period"), err)
		}
		return nil
	})
}

// hold asks for an exclusive lock until it is granted.
func (w *world) hold(p *process, key string, opts ...core.Option) (lock *core.Lock) {
	w.Helper()
	w.eventually(func() (err error) {
		lock, err = w.try(p, key, opts...)
		return err
	})
	w.Cleanup(func() { _ = lock.Release() })
	return lock
}

// enter asks once for a lock of any kind, which must be granted.
func (w *world) enter(p *process, key string, opts ...core.Option) *core.Lock {
	w.Helper()
	lock, err := p.Acquire(background, key, opts...)
	w.must(err)
	w.Cleanup(func() { _ = lock.Release() })
	return lock
}

// markDone leaves a KeepOnSuccess mark.
func (w *world) markDone(p *process, key string) {
	w.Helper()
	lock := w.hold(p, key, core.KeepOnSuccess(time.Hour))
	lock.Succeed()
	w.must(lock.Release())
}

// queue starts a waiter, and returns once Redis has it. The result waits for its turn.
func (w *world) queue(p *process, key string, opts ...core.Option) (result func() (*core.Lock, error)) {
	w.Helper()
	before := w.inspect(p, key).Waiters
	result = sync.OnceValues(func() (*core.Lock, error) {
		return p.Acquire(background, key, append(opts, core.Wait(patience))...)
	})
	go result() //nolint:errcheck // a later call returns the same
	if !w.quorum {
		w.until("the waiter has queued", func() bool { return w.inspect(p, key).Waiters > before })
	}
	return result
}

func (w *world) inspect(p *process, key string) core.Info {
	w.Helper()
	info, err := p.Inspect(background, key)
	w.must(err)
	return info
}

// live fails if any of the locks has ended.
func (w *world) live(locks ...*core.Lock) {
	w.Helper()
	for _, lock := range locks {
		if lock.Context().Err() != nil {
			w.Fatalf("the lock on %s has ended: %v", lock.Key(), context.Cause(lock.Context()))
		}
	}
}

// loses waits until the lock is lost.
func (w *world) loses(lock *core.Lock) {
	w.Helper()
	w.until("the holder is cancelled", func() bool { return lock.Context().Err() != nil })
	w.is(context.Cause(lock.Context()), core.ErrLost)
}

// repeatedly runs f in the background, again and again, until stop is called or
// the test ends.
func (w *world) repeatedly(f func()) (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	running.Go(func() {
		for ; !stopped.Load(); time.Sleep(glance) {
			f()
		}
	})
	stop = func() {
		stopped.Store(true)
		running.Wait()
	}
	w.Cleanup(stop)
	return stop
}

// contend makes p take key whenever it can, and hold it for a moment. It returns
// p's count of grants.
func (w *world) contend(p *process) *atomic.Int64 {
	grants := new(atomic.Int64)
	w.repeatedly(func() {
		if lock, err := w.try(p, key, core.TTL(2*time.Second)); err == nil {
			grants.Add(1)
			time.Sleep(4 * glance)
			_ = lock.Release()
			time.Sleep(glance) // another's turn
		}
	})
	return grants
}

// An outage is a run of refused requests, with no grant between them.
type outage struct {
	from, to time.Time // when the first and the last were made
	cause    error     // of the last
}

// watch has p ask for free keys, until stop is called and p is granted one.
// Then stop fails the test if any outage was longer than limit, and returns all.
func (w *world) watch(p *process, limit time.Duration) (stop func() []outage) {
	var outages []outage
	var ongoing bool
	ask := func() error {
		asked, err := time.Now(), w.probe(p)
		if err != nil && !ongoing {
			outages = append(outages, outage{from: asked})
		}
		if ongoing = err != nil; ongoing {
			last := &outages[len(outages)-1]
			last.to, last.cause = asked, err
		}
		return err
	}
	stopAsking := w.repeatedly(func() { _ = ask() })
	return func() []outage {
		w.Helper()
		stopAsking()
		w.eventually(ask)
		for _, o := range outages {
			if o.to.Sub(o.from) > limit {
				w.Errorf("more than %v without a lock: %v", limit, o)
			}
		}
		return outages
	}
}

func (o outage) String() string {
	return fmt.Sprintf("refused from %s for %v, lastly with: %v", o.from.Format("15:04:05.000"), o.to.Sub(o.from), o.cause)
}

// manyKeys returns the options that bring a lock on first up to n keys.
func manyKeys(first string, n int) (opts []core.Option) {
	for i := range n - 1 {
		opts = append(opts, core.AlsoLock(fmt.Sprint(first, ":", i)))
	}
	return opts
}

// servesEveryKindOfLock takes two processes through all that a Locker can do,
// but List. Its keys are spread over a cluster's slots.
func (w *world) servesEveryKindOfLock(a, b *process) {
	w.Helper()
	const ttl = 2 * time.Second
	w.serving(a)
	w.serving(b)

	wide := w.hold(a, "wide", append(manyKeys("wide", 100), core.TTL(ttl))...)
	readers := []*core.Lock{w.enter(a, "read", core.Shared(), core.TTL(ttl)), w.enter(b, "read", core.Shared(), core.TTL(ttl))}
	seats := []*core.Lock{w.enter(a, "pool", core.MaxHolders(2), core.TTL(ttl)), w.enter(b, "pool", core.MaxHolders(2), core.TTL(ttl))}
	w.markDone(a, "once")
	writer := w.queue(b, "read", core.TTL(ttl))
	time.Sleep(ttl * 3 / 2) // only renewal keeps them from here on
	w.live(wide, readers[0], readers[1], seats[0], seats[1])

	for _, name := range wide.Keys() {
		w.is(w.refusal(b, name), core.ErrBusy)
	}
	w.is(w.refusal(b, "pool", core.MaxHolders(2)), core.ErrBusy)
	w.is(w.refusal(b, "once"), core.ErrDone)
	if info := w.inspect(a, "read"); info.Kind != core.KindShared || len(info.Holders) != 2 || info.Waiters != 1 {
		w.Fatalf("%+v, want two readers and a waiter", info)
	}

	w.must(errors.Join(wide.Release(), readers[0].Release(), readers[1].Release(), seats[0].Release(), seats[1].Release()))
	next, err := writer()
	w.must(err)
	w.must(a.Revoke(background, "read", next.Fence()))
	w.loses(next)
	w.is(next.Release(), core.ErrLost)
	w.must(w.refusal(b, "wide", manyKeys("wide", 100)...))
}
