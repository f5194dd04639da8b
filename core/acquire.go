package core

import (
	"context"
	"errors"
	"fmt"
	"math"
	"sync"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// Acquire locks key, and any keys from [AlsoLock]. The caller must release the
// lock: ctx bounds the acquiring, but its end does not free the key.
//
// The error is [ErrBusy], [ErrDone], [ErrBadKey], [ErrUnavailable], ctx's error,
// or one that names a bad option or a re-entry that would block itself. If
// ctx's deadline passed, it is also ErrBusy when the caller was queueing, and
// ErrUnavailable when Redis had not answered. After an error nothing is held.
func (l *Locker) Acquire(ctx context.Context, key string, opts ...Option) (*Lock, error) {
	a, err := l.prepare(ctx, opts)
	if err != nil {
		return nil, err
	}
	defer a.recycle()
	keys, err := foldKeys(key, &a.options)
	if err != nil {
		return nil, err
	}
	a.lock.key[0], a.lock.aliases = keys.own, keys.aliases
	return a.run(func() error { return a.takeAll(keys.sorted(a.lock.key[:0])) })
}

// An acquisition is one call of Acquire, on its caller's goroutine.
type acquisition struct {
	options
	locker           *Locker
	lock             *Lock
	ctx              context.Context
	start, lastGrant spec.Instant
	sawHolder        bool // so an outage after that is no ground for failing open
}

var spareAcquisitions = sync.Pool{New: func() any { return new(acquisition) }}

func (l *Locker) prepare(ctx context.Context, opts []Option) (*acquisition, error) {
	a := spareAcquisitions.Get().(*acquisition)
	if err := l.resolve(&a.options, opts); err != nil {
		return nil, err
	}
	a.locker, a.ctx, a.start = l, ctx, spec.Now()
	if a.lock == nil {
		a.lock = new(Lock)
	}
	a.lock.init(ctx, l, &a.options)
	return a, nil
}

// recycle keeps the acquisition for another call, with its Lock if no caller got that.
func (a *acquisition) recycle() {
	if *a = (acquisition{lock: a.lock}); a.lock != nil {
		*a.lock = Lock{}
	}
	spareAcquisitions.Put(a)
}

// run calls take, which adds leases to the lock, and returns the lock or gives
// them all back.
func (a *acquisition) run(take func() error) (*Lock, error) {
	l, k := a.locker, a.lock
	if err := a.ctx.Err(); err != nil {
		return nil, err
	}
	err := l.admit(k.outer)
	admitted := err == nil
	if admitted {
		if err = take(); err == nil {
			err = a.complete()
		}
	}
	failOpen := false
	if err != nil {
		a.giveBack(k.leases)
		k.leases, err = nil, a.explain(err)
		failOpen = a.FailOpen && isOutage(err) && !a.sawHolder && a.ctx.Err() == nil
		if failOpen {
			a.runUnlocked()
		} else if admitted {
			l.dismiss()
		}
	}
	if err != nil && !failOpen {
		l.reportAcquire(k, a.start, err, false)
		return nil, err
	}
	a.lock = nil // it is the caller's now, and must not be recycled
	l.reportAcquire(k, a.start, err, failOpen)
	return k, nil
}

// complete turns the leases into a granted lock, unless one was lost meanwhile.
func (a *acquisition) complete() error {
	l, k := a.locker, a.lock
	l.mu.Lock()
	defer l.mu.Unlock()
	if k.loss != nil {
		return errDropped
	}
	k.granted = max(a.start, a.lastGrant)
	for _, lease := range k.leases {
		if a.MaxHold > 0 && len(lease.users) == 1 { // one that was re-entered keeps its terms
			lease.endAt(k.granted + a.MaxHold)
		}
	}
	if a.Detach {
		k.detach()
	}
	return nil
}

// runUnlocked makes the lock one that failed open.
func (a *acquisition) runUnlocked() {
	a.locker.mu.Lock()
	defer a.locker.mu.Unlock()
	if a.lock.granted = spec.Now(); a.Detach {
		a.lock.detach()
	}
}

// limit is the number of holders that the lock admits, or store.Readers.
func (a *acquisition) limit() int {
	if a.Shared {
		return store.Readers
	}
	return min(a.MaxHolders, math.MaxInt32)
}

// ttl is the lease to ask for.
func (a *acquisition) ttl() time.Duration {
	if a.MaxHold > 0 {
		return min(a.TTL, a.MaxHold)
	}
	return a.TTL
}

// request returns an Acquire, always with a new ticket.
func (a *acquisition) request(key string, queues bool) store.Request {
	terms := store.Terms{Limit: a.limit(), Queues: queues, Once: a.Keep > 0, Route: a.lock.route}
	return store.Request{Verb: store.Acquire, Ticket: a.locker.store.NewTicket(key, terms), Lease: a.ttl()}
}

// The methods from here to giveBack need the Locker's mutex.

var errUpgrade = errors.New("routelock: this context holds the key as a shared lock or a semaphore, and would block itself " +
	"by asking for a stricter lock: take the stricter lock first")

// inherited returns the lease on key of a live lock in the context, or nil.
func (a *acquisition) inherited(key string) *lease {
	for s := a.lock.outer; s != nil; s = s.lock.outer {
		if s.lock.locker != a.locker || s.cause.Load() != nil {
			continue
		}
		if held := s.lock.find(key); held != nil && held.isLive() {
			return held
		}
	}
	return nil
}

// join re-enters the inherited lease on key, if there is one.
func (a *acquisition) join(key string) (*lease, error) {
	if held := a.inherited(key); held != nil {
		if want := a.limit(); held.limit != 1 && want != held.limit && (held.limit == store.Readers || want < held.limit) {
			return nil, errUpgrade
		}
		if held.mark != nil {
			return nil, a.done(held.mark.result)
		}
		held.users = append(held.users, a.lock)
		return held, nil
	}
	if a.locker.is(closed) {
		return nil, errClosed
	}
	return nil, nil
}

// refuseLocally returns ErrBusy where that is known without asking Redis.
func (a *acquisition) refuseLocally(key string) error {
	if a.Wait == 0 && (a.locker.holdsExclusively(key) || a.locker.lines[key].keepsOrder()) {
		return ErrBusy
	}
	return nil
}

// refusal returns the error for a result that is no grant, or nil.
func (a *acquisition) refusal(result store.Result) error {
	switch {
	case result.Status == store.OK:
		return nil
	case result.Status == store.Done:
		return a.done(result.Data)
	case result.Status != store.Failed:
		a.sawHolder = true
		return ErrBusy
	}
	return unavailable(result.Err)
}

func (a *acquisition) done(result string) error {
	if a.Replay {
		return &spec.Done{Result: result}
	}
	return ErrDone
}

// hold starts the lease of a grant. One that came too late to be of use is given back.
func (a *acquisition) hold(key string, ticket *store.Ticket, grant store.Result) (*lease, error) {
	held := newLease(a.lock, key, ticket, a.limit(), a.ttl(), grant)
	if a.lastGrant = spec.Now(); a.lastGrant >= spec.Instant(held.safe.Load()) {
		held.locker.store.Background(func() { held.locker.store.Persist(held.request()) })
		return nil, errLapsed
	}
	held.start(a.lastGrant)
	return held, nil
}

// giveBack releases leases that the lock will not keep.
func (a *acquisition) giveBack(leases []*lease) {
	if len(leases) == 0 {
		return
	}
	l := a.locker
	l.mu.Lock()
	unused := a.lock.leave(leases, nil)
	l.mu.Unlock()
	a.briefly(func() { _, _ = l.release(unused) }) // the store retries a failure
}

// briefly starts a clean-up and gives it a moment, so that a refused caller holds nothing.
func (a *acquisition) briefly(cleanUp func()) {
	ctx, cancel := context.WithTimeout(a.ctx, a.locker.timeout/10)
	a.locker.store.Background(func() {
		defer cancel()
		cleanUp()
	})
	<-ctx.Done()
}

// explain adds the context's error to one that it may have caused.
func (a *acquisition) explain(err error) error {
	ended := a.ctx.Err()
	switch {
	case ended == nil, !errors.Is(err, ErrBusy) && !errors.Is(err, ErrUnavailable):
		return err
	case errors.Is(ended, context.DeadlineExceeded):
		return fmt.Errorf("%w: %w", err, ended)
	}
	return ended
}
