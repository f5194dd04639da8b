package core

import (
	"container/list"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// state is where a claim is in its life:
//
//	asked ──▶ queued ──▶ held ──▶ lost
//	  └─────────┴─────────┴────────┴──▶ releasing ──▶ ended
//
// A claim can be held without being queued. One that Redis refused has nothing
// to release, and ends at once.
type state uint8

const (
	asked     state = iota // Redis has not answered yet
	queued                 // it waits for its turn
	held                   // it is renewed until its last user leaves
	lost                   // its users are cancelled, but still running
	releasing              // its users are gone, and Redis is being told
	ended
)

// A claim is this process's interest in one key, from the asking to the
// release. A Lock has one for each key; re-entrant Locks share it. The Locker's
// mutex guards it, and no method blocks.
type claim struct {
	locker  *Locker
	key     string
	ticket  *store.Ticket // nil while it has nothing in Redis
	state   state
	queues  bool // it may wait
	asking  bool // its Acquire is on its way
	offered bool // a message overtook the answer to its Acquire
	limit   int
	lease   time.Duration
	keep    time.Duration // how long the key answers ErrDone after the release
	fence   int64
	err     error // why it was refused; while queued, why its last check failed

	users     []*Lock
	firstUser [1]*Lock
	awaiter   *Lock    // waits for the answer to the Acquire or the Release
	behind    []*claim // asks that must not overtake its release

	expires spec.Instant // Redis keeps its lease at least until then
	end     spec.Instant // MaxHold
	safe    atomic.Int64 // the instant at which a holder is cancelled
	due     spec.Instant // when tick next looks at it; behind a release, its deadline
	index   int          // in the schedule, or -1

	place   int64         // its number in Redis's line
	element *list.Element // in the Locker's line
}

// claim adds a claim on key to the Lock: a new one, or one that it re-enters.
func (k *Lock) claim(key string, queues bool, now spec.Instant) error {
	l := k.locker
	if c := k.enclosing(key, now); c != nil {
		return k.reenter(c)
	}
	if l.closed {
		return errClosed
	}
	line, before := l.lines[key], l.latest[key]
	if queues && line != nil && line.Len() >= k.opts.MaxWaiters {
		return ErrBusy
	}
	if k.opts.Wait == 0 && (before != nil && before.isLive(now) || line != nil && l.store.IsQuorum()) {
		return ErrBusy // known without asking Redis
	}

	c := &claim{locker: l, key: key, queues: queues, limit: k.limit(), lease: k.opts.TTL, end: spec.Never, index: -1}
	if k.opts.MaxHold > 0 {
		c.lease = min(c.lease, k.opts.MaxHold)
	}
	c.users = append(c.firstUser[:0], k)
	k.claims = append(k.claims, c)
	l.claims++
	c.awaitedBy(k)
	switch {
	case queues && line != nil && l.store.IsQuorum():
		c.enqueue(0, -1)
	case !queues && before != nil && before.state == releasing && (c.limit != store.Readers || before.limit != store.Readers):
		c.due = now + l.timeout
		before.behind = append(before.behind, c)
	default:
		c.ask(now, now+l.timeout)
	}
	return nil
}

// enclosing returns the claim on key of a live Lock in the context, if any.
func (k *Lock) enclosing(key string, now spec.Instant) *claim {
	for outer := k.outer; outer != nil; outer = outer.outer {
		if outer.locker != k.locker || outer.cause != nil {
			continue
		}
		if c := outer.find(key); c != nil && c.isLive(now) {
			return c
		}
	}
	return nil
}

var errUpgrade = errors.New("routelock: this context holds the key as a shared lock or a semaphore, and would block itself " +
	"by asking for a stricter lock: take the stricter lock first")

func (k *Lock) reenter(c *claim) error {
	if want := k.limit(); c.limit != 1 && want != c.limit && (c.limit == store.Readers || want < c.limit) {
		return errUpgrade
	}
	if c.keep > 0 {
		return ErrDone
	}
	c.users = append(c.users, k)
	k.claims = append(k.claims, c)
	return nil
}

func (c *claim) isLive(now spec.Instant) bool {
	return c.state == held && now < spec.Instant(c.safe.Load())
}

// ask sends an Acquire, always with a new ticket.
func (c *claim) ask(now, deadline spec.Instant) {
	l, opts := c.locker, c.users[0].opts
	route := opts.Route
	if route == "" {
		route = opts.Label
	}
	c.dropTicket()
	inLine := c.queues && !l.store.IsQuorum()
	c.ticket, c.asking, c.offered = l.store.NewTicket(c.key, c.limit, inLine, route), true, false
	if inLine {
		l.waiting[c.ticket.Serial] = c
	}
	l.unschedule(c)
	op := c.op(store.Acquire, now)
	op.Deadline = deadline
	if err := c.submit(op); err != nil {
		op.Result = store.Result{Status: store.Failed, Err: err}
		c.asked(op)
	}
}

func (c *claim) op(verb store.Verb, now spec.Instant) *store.Op {
	op := store.NewOp()
	op.Verb, op.Ticket, op.Lease, op.Caller = verb, c.ticket, c.lease, c
	op.Start, op.Deadline = now, now+c.locker.timeout
	return op
}

// submit sends op. If the Lock that awaits it is willing, it may get the errand.
func (c *claim) submit(op *store.Op) error {
	k := c.awaiter
	op.Willing = k != nil && k.willing
	err := c.locker.store.Submit(op)
	if op.Errand != nil {
		k.errand = op.Errand
	}
	return err
}

// Answer implements store.Caller.
func (c *claim) Answer(op *store.Op) {
	c.locker.mu.Lock()
	defer c.locker.mu.Unlock()
	switch {
	case op.Ticket != c.ticket: // about an attempt that is over
	case op.Verb == store.Acquire:
		c.asked(op)
	case op.Verb == store.Release:
		c.released(op)
	case c.state == queued:
		c.checked(op)
	case c.state == held:
		c.renewed(op)
	}
}

// asked takes the answer to an Acquire.
func (c *claim) asked(op *store.Op) {
	c.asking, c.expires = false, op.Start+op.Lease
	if op.Status != store.OK && op.Status != store.Queued {
		c.dropTicket()
	}
	switch {
	case len(c.users) == 0:
		c.release()
	case op.Status == store.OK && spec.Now() >= c.expires-c.margin():
		c.refuse(unavailable(errLapsed))
	case op.Status == store.OK:
		next := c.next()
		if c.grant(op.Number); next != nil && c.limit != 1 {
			next.check(spec.Now()) // on a quorum, the readers behind it
		}
	case op.Status == store.Done:
		c.refuse(ErrDone)
	case op.Status == store.Failed:
		c.refuse(unavailable(op.Err))
	case c.queues && (op.Status == store.Queued || c.locker.store.IsQuorum()):
		c.enqueue(op.Number, op.Expires)
	default:
		c.refuse(ErrBusy)
	}
}

// grant makes the claim held until c.expires.
func (c *claim) grant(fence int64) {
	c.dequeue()
	c.state, c.fence, c.err = held, fence, nil
	if c.limit == 1 {
		c.locker.latest[c.key] = c
	}
	c.locker.holding++
	c.planRenewal()
	c.notify()
}

// refuse ends a claim that was never held.
func (c *claim) refuse(err error) {
	c.err = err
	c.notify()
	c.release()
}

// lose cancels the users. The key stays in Redis, if it still is, until they
// have left or the lease ends.
func (c *claim) lose(reason error) {
	c.state = lost
	c.locker.unschedule(c)
	for _, k := range c.users {
		k.lose(reason)
	}
}

// giveUp takes the Lock off its claims from this one on, and forgets them.
func (k *Lock) giveUp(from int, await bool) {
	k.leave(k.claims[from:], await)
	k.claims = k.claims[:from]
}

// leave takes the Lock off the claims, and releases those with no other user.
func (k *Lock) leave(claims []*claim, await bool) {
	for _, c := range claims {
		i := slices.Index(c.users, k)
		if c.users = slices.Delete(c.users, i, i+1); len(c.users) > 0 || c.state >= releasing {
			continue
		}
		c.notify()
		if await {
			c.awaitedBy(k)
		}
		if c.asking {
			c.dequeue() // asked releases it: a Release now could overtake the Acquire
		} else {
			c.release()
		}
	}
}

// release gives back whatever the claim has in Redis.
func (c *claim) release() {
	l := c.locker
	if c.state == held || c.state == lost {
		l.holding--
	} else {
		c.fence = 0 // it may have been offered one
	}
	c.dequeue()
	l.unschedule(c)
	if c.ticket == nil {
		c.finish(nil)
		return
	}
	c.state = releasing
	if holder := l.latest[c.key]; holder == nil || holder.state != held {
		l.latest[c.key] = c
	}
	op := c.op(store.Release, spec.Now())
	op.Keep, op.Fence = c.keep, c.fence
	_ = c.submit(op) // a Release is never refused
}

// released takes the answer to a Release.
func (c *claim) released(op *store.Op) {
	if k := c.awaiter; k != nil && k.granted != 0 {
		switch op.Status {
		case store.Lost:
			k.lose(errGone)
		case store.Failed:
			k.err = unavailable(op.Err)
		}
	}
	c.finish(op.Err)
}

// finish ends the claim, and lets the asks behind its release go.
func (c *claim) finish(releaseErr error) {
	l := c.locker
	c.state = ended
	c.notify()
	if l.latest[c.key] == c {
		delete(l.latest, c.key)
	}
	for _, next := range c.behind {
		switch {
		case next.state != asked:
		case errors.As(releaseErr, new(store.Caution)):
			next.refuse(unavailable(releaseErr))
		default:
			next.ask(spec.Now(), next.due) // the time behind counts against its timeout
		}
	}
	c.behind = nil
	l.claims--
	l.stopIfIdle()
}

// dropTicket forgets an attempt that has nothing in Redis.
func (c *claim) dropTicket() {
	c.stopListening()
	c.ticket = nil
}

// stopListening makes the claim deaf to messages about its place in the line.
func (c *claim) stopListening() {
	if c.queues && c.ticket != nil {
		delete(c.locker.waiting, c.ticket.Serial)
	}
}

func (c *claim) awaitedBy(k *Lock) {
	c.awaiter = k
	k.pending++
}

// notify tells the Lock that waits for this claim that its state has changed.
func (c *claim) notify() {
	if k := c.awaiter; k != nil {
		c.awaiter = nil
		if k.pending--; k.pending == 0 {
			k.signal()
		}
	} else if len(c.users) > 0 {
		c.users[0].signal() // it is in the queue
	}
}
