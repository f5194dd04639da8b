package core

import (
	"context"
	"slices"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// gatherRenewals is the least time between two rounds of renewals.
const gatherRenewals = time.Millisecond

// renewDue runs on the schedule's timer. It loses the leases that have run out, and
// starts the renewal of the others that are due. It never waits for Redis.
//
// Those leases share a goroutine, or a slow Redis would cost one for each. They then
// all wait for the slowest answer, which on a cluster may be a stalled master's. A
// lease that is too short for that goes alone.
func (l *Locker) renewDue() {
	l.mu.Lock()
	defer l.mu.Unlock()
	var together []*lease
	now := spec.Now()
	e, due := l.schedule.first()
	for ; due <= now; e, due = l.schedule.first() {
		if e.expire(); e.state != live {
			continue
		}
		l.schedule.set(e, min(now+e.retryAfter(), spec.Instant(e.safe.Load())))
		if l.validity(e.ttl) < max(4*l.timeout, time.Second) {
			go l.renew([]*lease{e})
		} else {
			together = append(together, e)
		}
	}
	if len(together) > 0 {
		go l.renew(together)
	}
	l.schedule.rings = spec.Never
	l.schedule.ringBy(max(due, now+gatherRenewals))
}

func (l *Locker) renew(leases []*lease) {
	l.mu.Lock()
	leases = slices.DeleteFunc(leases, func(e *lease) bool { return e.state != live })
	reqs, now := make([]store.Request, len(leases)), spec.Now()
	for i, e := range leases {
		reqs[i] = store.Request{Verb: store.Renew, Ticket: e.ticket, Lease: max(min(e.ttl, e.end-now), time.Millisecond), Fence: e.fence}
	}
	l.mu.Unlock()
	results := l.send(context.Background(), reqs, nil)

	l.mu.Lock()
	defer l.mu.Unlock()
	for i, e := range leases {
		// An answer that comes too late revives nothing: a context may have ended itself by now.
		switch e.expire(); {
		case e.state != live, results[i].Status == store.Failed: // the next attempt is already planned
		case results[i].Status == store.OK:
			e.until = max(e.until, results[i].Until)
			e.plan(spec.Now())
		default:
			e.lose(lossOf(results[i]))
		}
	}
}
