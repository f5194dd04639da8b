package core

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// Why a lock was lost.
var (
	errExpired = errors.New("it could not be renewed in time")
	errMaxHold = errors.New("it reached MaxHold")
	errRevoked = errors.New("it was revoked")
	errGone    = errors.New("redis no longer has it: data was lost, or the key was deleted")
)

// leaseState is where a lease is in its life: live, perhaps lost, and then ending.
type leaseState uint8

const (
	live   leaseState = iota // it is renewed until its last user leaves
	lost                     // its users are cancelled, but still running
	ending                   // its users are gone, and Redis is being told
)

// A lease is this process's hold on one key. A Lock has one for each key, and
// re-entrant Locks share it.
type lease struct {
	locker *Locker
	key    string
	ticket *store.Ticket
	fence  int64
	limit  int
	ttl    time.Duration
	safe   atomic.Int64 // the instant at which its users are cancelled

	// The Locker's mutex guards these.
	state     leaseState
	users     []*Lock
	firstUser [1]*Lock
	until     spec.Instant  // nobody else is granted the key before then
	end       spec.Instant  // MaxHold
	due       spec.Instant  // when it is next renewed, or found to have run out
	index     int           // in the Locker's schedule, where it is until it is ending
	mark      *mark         // to be left on the key, in place of freeing it
	ended     chan struct{} // made for those who wait for its release
}

// A mark says that the work on a key has succeeded.
type mark struct {
	keep   time.Duration
	result string
}

func newLease(user *Lock, key string, ticket *store.Ticket, limit int, ttl time.Duration, grant store.Result) *lease {
	e := &lease{locker: user.locker, key: key, ticket: ticket, fence: grant.Number, limit: limit, ttl: ttl, until: grant.Until, end: spec.Never, index: -1}
	e.users = append(e.firstUser[:0], user)
	e.safe.Store(int64(e.until - e.margin()))
	return e
}

// validity is how long a holder may go on without hearing from Redis.
func (l *Locker) validity(ttl time.Duration) time.Duration { return min(ttl, l.grace) }

// margin is how long before its lease ends a holder is cancelled: 1% for the
// drift of two clocks, and up to 100 ms for a timer that fires late.
func (e *lease) margin() time.Duration {
	validity := e.locker.validity(e.ttl)
	return min(validity/10, validity/100+100*time.Millisecond)
}

func (e *lease) isSafe() bool { return spec.Now() < spec.Instant(e.safe.Load()) }

// The methods from here on need the Locker's mutex, but for release.

func (e *lease) isLive() bool { return e.state == live && e.isSafe() }

// start enters the lease in the Locker's tables.
func (e *lease) start(now spec.Instant) {
	if e.limit == 1 {
		e.locker.latest[e.key] = e
	} else {
		e.locker.sharing[e.ticket.Serial] = e
		e.locker.shares[e.key] = e.locker.shares[e.key].with(e.limit)
	}
	e.plan(now)
}

// A share counts this process's live readers of one key, or its holders of a semaphore.
type share struct {
	holders int
	limit   int // the strictest that any has had, or store.Readers
}

func (s share) with(limit int) share {
	if s.holders > 0 {
		limit = min(limit, s.limit)
	}
	return share{s.holders + 1, limit}
}

// admits says whether they leave room for a holder with this limit.
func (s share) admits(limit int) bool {
	return s.holders == 0 || limit == store.Readers && s.limit == store.Readers || s.holders < min(limit, s.limit)
}

// become moves the lease on to a later state.
func (e *lease) become(state leaseState) {
	if shares := e.locker.shares; e.state == live && e.limit != 1 {
		if s := shares[e.key]; s.holders > 1 {
			shares[e.key] = share{s.holders - 1, s.limit}
		} else {
			delete(shares, e.key)
		}
	}
	e.state = state
}

// renewAt returns when to renew: with two thirds of the validity left, but not at once if
// Redis gave less than that. Under MaxHold it is the end, once the lease reaches it.
// The renewals of a burst of grants are spread out.
func (e *lease) renewAt(now spec.Instant) spec.Instant {
	safe, validity := spec.Instant(e.safe.Load()), e.locker.validity(e.ttl)
	if e.reachesEnd() {
		return safe
	}
	return min(safe, max(e.until-validity*2/3-rand.N(validity/10), now+e.retryAfter()/2))
}

func (e *lease) reachesEnd() bool { return e.until >= e.end-e.margin() }

// retryAfter is when to follow up a renewal that has not succeeded. It does not
// wait for the failure, as that renewal's connection may be dead.
func (e *lease) retryAfter() time.Duration { return min(e.locker.validity(e.ttl)/20, time.Second) }

// plan sets when the users are cancelled, and when to renew.
func (e *lease) plan(now spec.Instant) {
	e.safe.Store(int64(min(e.until, e.end) - e.margin()))
	e.locker.schedule.set(e, e.renewAt(now))
}

func (e *lease) endAt(end spec.Instant) {
	e.end = end
	e.plan(spec.Now())
}

func lossOf(result store.Result) error {
	if result.Status == store.Revoked {
		return errRevoked
	}
	return errGone
}

// expire loses a live lease whose time is up.
func (e *lease) expire() {
	switch {
	case e.state != live || e.isSafe():
	case e.reachesEnd():
		e.lose(errMaxHold)
	default:
		e.lose(errExpired)
	}
}

// lose cancels the users. The key stays in Redis, if it still is, until they
// have left or the lease ends.
func (e *lease) lose(reason error) {
	e.become(lost)
	e.locker.schedule.set(e, spec.Never)
	for _, k := range e.users {
		k.lose(reason)
	}
}

// leave takes the Lock off the leases, and appends to unused those that had no
// other user. The caller must release them.
func (k *Lock) leave(leases, unused []*lease) []*lease {
	for _, e := range leases {
		i := slices.Index(e.users, k)
		if e.users = slices.Delete(e.users, i, i+1); len(e.users) > 0 {
			continue
		}
		e.become(ending)
		e.locker.schedule.remove(e)
		if e.limit != 1 {
			delete(e.locker.sharing, e.ticket.Serial)
			if !e.locker.holdsExclusively(e.key) {
				e.locker.latest[e.key] = e
			}
		}
		unused = append(unused, e)
	}
	return unused
}

// whenEnded returns a channel that is closed when Redis has answered the release.
func (e *lease) whenEnded() <-chan struct{} {
	if e.ended == nil {
		e.ended = make(chan struct{})
	}
	return e.ended
}

// request returns what ends the lease in Redis.
func (e *lease) request() store.Request {
	if e.mark != nil {
		return store.Request{Verb: store.Mark, Ticket: e.ticket, Lease: e.mark.keep, Fence: e.fence, Data: e.mark.result}
	}
	return store.Request{Verb: store.Release, Ticket: e.ticket, Lease: e.ttl, Fence: e.fence}
}

// release tells Redis that the leases have ended. It returns why one had been
// lost, and why one could not be released.
func (l *Locker) release(leases []*lease) (loss, failure error) {
	var reqRoom [1]store.Request
	var resultRoom [1]store.Result
	reqs := reqRoom[:0]
	for _, e := range leases {
		reqs = append(reqs, e.request())
	}
	for i, result := range l.send(context.Background(), reqs, resultRoom[:0]) {
		switch {
		case result.Status == store.Failed && leases[i].mark != nil:
			failure = unavailable(unmarked{result.Err})
		case result.Status == store.Failed:
			failure = unavailable(result.Err)
		case result.Status != store.OK:
			loss = lossOf(result)
		}
	}
	l.forget(leases)
	return loss, failure
}

// forget takes ended leases out of the Locker's tables.
func (l *Locker) forget(leases []*lease) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, e := range leases {
		if l.latest[e.key] == e {
			delete(l.latest, e.key)
		}
		if e.ended != nil {
			close(e.ended)
		}
	}
}

// send returns the requests' results. A single one is appended to room, which
// spares the usual case an allocation.
func (l *Locker) send(ctx context.Context, reqs []store.Request, room []store.Result) []store.Result {
	switch len(reqs) {
	case 0:
		return nil
	case 1:
		return append(room, l.store.Do(ctx, reqs[0]))
	}
	return l.store.DoAll(ctx, slices.Clone(reqs))
}
