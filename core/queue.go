package core

import (
	"container/list"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// Redis hands a key to its next waiter and says so in a message. Messages get
// lost, and a foreign or crashed holder sends none, so this process's first
// waiter on each key also polls.
const (
	pollListening = 250 * time.Millisecond
	pollDeaf      = 20 * time.Millisecond // with no subscription, and on a quorum
	// pollSpacing slows the polls when very many keys are awaited.
	pollSpacing = 200 * time.Microsecond
)

// enqueue puts the claim in this process's line for its key, in the order of
// the places that Redis gave. A quorum gives none, and keeps no lease for it.
func (c *claim) enqueue(place int64, holderLeft time.Duration) {
	l := c.locker
	line := l.lines[c.key]
	if c.element == nil {
		if line == nil {
			line = list.New()
			l.lines[c.key] = line
		} else if line.Len() >= c.users[0].opts.MaxWaiters {
			c.refuse(ErrBusy)
			return
		}
		c.element = line.PushBack(c)
	} else if place > 0 {
		c.passHead()
		line.MoveToBack(c.element)
	}
	c.state, c.place = queued, place
	for prev := c.element.Prev(); prev != nil && prev.Value.(*claim).place > place; prev = c.element.Prev() {
		line.MoveBefore(c.element, prev)
	}
	c.planCheck(holderLeft)
	c.notify()
	if c.offered {
		c.offer(c.fence)
	}
}

// dequeue takes the claim out of the line, if it is in it.
func (c *claim) dequeue() {
	l := c.locker
	c.stopListening()
	if c.element == nil {
		return
	}
	c.passHead()
	line := l.lines[c.key]
	if line.Remove(c.element); line.Len() == 0 {
		delete(l.lines, c.key)
	}
	c.element = nil
}

// passHead makes the next waiter poll, if this one was the first.
func (c *claim) passHead() {
	if next := c.next(); next != nil && c.element.Prev() == nil && !next.asking {
		due := spec.Now() + next.pollInterval()
		if next.index < 0 || due < next.due {
			c.locker.scheduleAt(next, due)
		}
	}
}

func (c *claim) next() *claim {
	if c.element == nil || c.element.Next() == nil {
		return nil
	}
	return c.element.Next().Value.(*claim)
}

func (c *claim) pollInterval() time.Duration {
	l := c.locker
	every := max(pollDeaf, time.Duration(len(l.lines))*pollSpacing)
	switch {
	case c.ticket == nil:
		return rand.N(every) // so that the processes on a quorum do not collide again
	case l.store.Listening(c.ticket):
		return max(every, pollListening)
	}
	return every
}

// planCheck schedules a waiter's next look at Redis: to renew its place, and
// for the first waiter also to poll, at the latest when the holder expires.
func (c *claim) planCheck(holderLeft time.Duration) {
	due := spec.Never
	if c.ticket != nil {
		due = c.renewalDue()
	}
	if c.element.Prev() == nil {
		every := c.pollInterval()
		if holderLeft > 0 {
			every = min(every, holderLeft+time.Millisecond)
		}
		due = min(due, spec.Now()+every)
	}
	c.locker.scheduleAt(c, due)
}

// check asks Redis about a waiter.
func (c *claim) check(now spec.Instant) {
	l := c.locker
	switch {
	case c.asking:
	case c.ticket == nil:
		c.ask(now, now+l.timeout)
	default:
		l.scheduleAt(c, c.retryDue(now))
		_ = l.store.Submit(c.op(store.Check, now)) // a Check is never refused
	}
}

// checked takes the answer to a Check.
func (c *claim) checked(op *store.Op) {
	now, next := spec.Now(), c.next()
	c.err = nil
	switch op.Status {
	case store.Failed:
		c.err = unavailable(op.Err)
		if now >= c.expires || errors.Is(op.Err, store.ErrRestarted) {
			c.refuse(c.err)
		} else if c.element.Prev() == nil {
			c.locker.scheduleAt(c, min(c.due, now+pollListening))
		}
	case store.Queued:
		c.expires = max(c.expires, op.Start+op.Lease)
		c.planCheck(op.Expires)
	case store.OK:
		c.expires = max(c.expires, op.Start+op.Lease)
		c.offer(op.Number)
	case store.Done:
		c.dropTicket()
		c.refuse(ErrDone)
	default: // its place is gone, so it starts again at the back
		c.ask(now, now+c.locker.timeout)
	}
	// What let this waiter out may have let out the next, unheard as well.
	if next != nil && c.element == nil && (c.limit != 1 || c.state != held) {
		next.check(now)
	}
}

// offer takes a grant that lasts until c.expires, or with a fence of 0 a hint
// that something changed.
func (c *claim) offer(fence int64) {
	now := spec.Now()
	switch {
	case c.asking: // enqueue will come back to it
		c.offered, c.fence = true, fence
	case fence > 0 && now < c.expires-c.lease/3:
		c.grant(fence)
	default:
		c.check(now)
	}
}

// listener is the Locker as the store sees it.
type listener struct{ *Locker }

// Granted implements store.Listener.
func (l listener) Granted(serial uint64, fence int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.waiting[serial]; c != nil {
		c.offer(fence)
	}
}

// Changed implements store.Listener.
func (l listener) Changed(serial uint64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if c := l.waiting[serial]; c != nil {
		c.offer(0)
		return
	}
	l.hurry(func(c *claim) bool { return c.ticket != nil && c.ticket.Serial == serial })
}

// Subscribed implements store.Listener.
func (l listener) Subscribed() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hurry(func(c *claim) bool { return c.state == held || c.element.Prev() == nil })
}

// DataLost implements store.Listener.
func (l listener) DataLost() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hurry(func(c *claim) bool { return c.ticket != nil })
}
