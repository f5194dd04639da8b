package core

import (
	"context"
	"errors"
	"slices"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// This file is how an acquisition gets several keys, all or none.

// takeAll obtains the keys, which are sorted. It asks for many at once, so that
// free keys cost one round trip. But it waits for a key only while it holds all
// before it and none after it, and so cannot deadlock. After a conflict it asks
// for one key, then twice as many each time, which keeps the work linear.
func (a *acquisition) takeAll(keys []string) error {
	for window := len(keys); len(a.lock.leases) < len(keys); {
		next := keys[len(a.lock.leases):]
		next = next[:min(window, len(next))]
		var err error
		if len(next) == 1 && a.mayWait() {
			err = a.await(next[0])
		} else {
			err = a.try(next)
		}
		switch {
		case err == nil:
			window *= 2
		case len(next) > 1 && a.mayWait() && a.isPassing(err):
			window = 1
		case a.FailOpen && isOutage(err) && a.hasLocalRival(keys[len(a.lock.leases):]):
			return ErrBusy // it must not run unlocked beside that one
		default:
			return err
		}
	}
	return nil
}

// hasLocalRival says whether another holder in this process keeps the lock from one of the keys.
func (a *acquisition) hasLocalRival(keys []string) bool {
	l := a.locker
	l.mu.Lock()
	defer l.mu.Unlock()
	return slices.ContainsFunc(keys, func(key string) bool {
		return a.inherited(key) == nil && (l.holdsExclusively(key) || !l.shares[key].admits(a.limit()))
	})
}

func (a *acquisition) deadline() spec.Instant { return a.start + min(a.Wait, spec.MaxDuration) }

func (a *acquisition) mayWait() bool { return a.Wait > 0 && spec.Now() < a.deadline() }

// isPassing says whether err is worth waiting out. Under FailOpen an outage is
// not, unless the key is known to have a holder.
func (a *acquisition) isPassing(err error) bool {
	failure, failed := errors.AsType[*store.Error](err)
	if !failed {
		return errors.Is(err, ErrBusy)
	}
	return a.ctx.Err() == nil && (failure.Kind == store.Delay || failure.Kind == store.Outage && (!a.FailOpen || a.sawHolder))
}

// try asks once for each key. It keeps the keys before the first that it does not get.
func (a *acquisition) try(keys []string) error {
	l, k := a.locker, a.lock
	// The arrays spare the usual single key any allocation.
	var leaseRoom [1]*lease
	var reqRoom [1]store.Request
	leases, reqs := leaseRoom[:0], reqRoom[:0]
	var releasing []<-chan struct{}
	var err error

	l.mu.Lock()
	for _, key := range keys {
		var joined *lease
		if joined, err = a.join(key); joined == nil && err == nil {
			err = a.refuseLocally(key)
		}
		if err != nil {
			break
		}
		if leases = append(leases, joined); joined != nil {
			continue
		}
		if last := l.latest[key]; last != nil && last.state == ending && (last.limit != store.Readers || !a.Shared) {
			releasing = append(releasing, last.whenEnded())
		}
		reqs = append(reqs, store.Request{})
	}
	l.mu.Unlock()

	if err == nil && len(reqs) > 0 {
		reqs = reqs[:0]
		for i, key := range keys {
			if leases[i] == nil {
				reqs = append(reqs, a.request(key, false))
			}
		}
		err = a.ask(keys, leases, reqs, releasing)
	}
	kept := len(leases)
	if i := slices.Index(leases, nil); i >= 0 {
		kept = i
	}
	k.leases = append(k.leases, leases[:kept]...)
	a.giveBack(slices.DeleteFunc(leases[kept:], func(l *lease) bool { return l == nil }))
	return err
}

// ask sends a request for each key that has no lease yet, and fills in those that
// are granted. It first lets this process's own releases of them reach Redis.
func (a *acquisition) ask(keys []string, leases []*lease, reqs []store.Request, releasing []<-chan struct{}) (worst error) {
	l, ctx := a.locker, a.ctx
	if len(releasing) > 0 || len(a.lock.leases) > 0 {
		var cancel context.CancelFunc
		ctx, cancel = a.bounded()
		defer cancel()
	}
	for _, ended := range releasing {
		select {
		case <-ended:
		case <-ctx.Done():
		}
	}
	var resultRoom [1]store.Result
	results := l.send(ctx, reqs, resultRoom[:0])

	l.mu.Lock()
	defer l.mu.Unlock()
	for i, key := range keys {
		if leases[i] != nil {
			continue
		}
		err := a.refusal(results[0])
		if err == nil {
			leases[i], err = a.hold(key, reqs[0].Ticket, results[0])
		}
		if rank(err) > rank(worst) {
			worst = err
		}
		reqs, results = reqs[1:], results[1:]
	}
	return worst
}

// bounded returns a context that ends when the whole acquire must.
func (a *acquisition) bounded() (context.Context, context.CancelFunc) {
	return context.WithTimeout(a.ctx, max(a.deadline(), a.start+a.locker.timeout)-spec.Now())
}

// rank orders the errors of a lock's keys: a mark outranks a holder, and a holder
// any failure.
func rank(err error) int {
	switch {
	case err == nil:
		return 0
	case errors.Is(err, ErrDone):
		return 4
	case errors.Is(err, ErrBusy):
		return 3
	case !isOutage(err):
		return 2
	}
	return 1
}
