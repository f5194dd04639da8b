package core

import (
	"container/heap"
	"errors"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// Why a lock was lost.
var (
	errExpired = errors.New("it could not be renewed in time")
	errMaxHold = errors.New("it reached MaxHold")
	errGone    = errors.New("it was revoked, or redis no longer has it")
)

// margin is how long before its lease ends a holder is cancelled: 1% for the
// drift of two clocks, and up to 100 ms for a timer that fires late.
func (c *claim) margin() time.Duration {
	return min(c.lease/10, c.lease/100+100*time.Millisecond)
}

func (c *claim) renewalDue() spec.Instant { return c.expires - c.lease*2/3 }

// retryDue is when to follow up a renewal that has not succeeded. It does not
// wait for the failure, as that renewal's connection may be dead.
func (c *claim) retryDue(now spec.Instant) spec.Instant { return now + min(c.lease/10, time.Second) }

// planRenewal schedules a holder's next renewal or, under MaxHold, its end.
func (c *claim) planRenewal() {
	safe := min(c.expires, c.end) - c.margin()
	c.safe.Store(int64(safe))
	due := safe
	if c.expires < c.end-c.margin() {
		due = min(due, c.renewalDue())
	}
	c.locker.scheduleAt(c, due)
}

// renew extends a holder's lease, unless it is too late.
func (c *claim) renew(now spec.Instant) {
	if c.expire(now) {
		return
	}
	c.locker.scheduleAt(c, min(c.retryDue(now), spec.Instant(c.safe.Load())))
	op := c.op(store.Renew, now)
	op.Lease = min(c.lease, c.end-now)
	_ = c.locker.store.Submit(op) // a Renew is never refused
}

// renewed takes the answer to a Renew, or to a Check that the grant overtook.
func (c *claim) renewed(op *store.Op) {
	switch {
	case op.Status == store.OK, op.Status == store.Queued && op.Verb == store.Check:
		// Redis started the lease no earlier than this process asked for it.
		c.expires = max(c.expires, op.Start+op.Lease)
		was := spec.Instant(c.safe.Load())
		if c.planRenewal(); spec.Now() >= was {
			c.lose(errExpired) // its context may have ended itself by now
		}
	case op.Status == store.Failed: // the next attempt is already scheduled
	default:
		c.lose(errGone)
	}
}

// expire loses a held claim whose time is up, and says whether it did.
func (c *claim) expire(now spec.Instant) bool {
	if c.state != held || c.isLive(now) {
		return false
	}
	if c.expires >= c.end-c.margin() {
		c.lose(errMaxHold)
	} else {
		c.lose(errExpired)
	}
	return true
}

// tick runs on the Locker's one alarm, and serves every claim that is due.
func (l *Locker) tick() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.alarm.Clear()
	for now := spec.Now(); len(l.schedule) > 0; {
		c := l.schedule[0]
		if c.due > now {
			l.alarm.Set(c.due)
			return
		}
		l.unschedule(c)
		c.refresh(now)
	}
}

func (c *claim) refresh(now spec.Instant) {
	switch c.state {
	case held:
		c.renew(now)
	case queued:
		c.check(now)
	}
}

// hurry refreshes the holders and waiters that match, ahead of their time.
func (l *Locker) hurry(match func(*claim) bool) {
	var found []*claim
	for _, c := range l.schedule {
		if match(c) {
			found = append(found, c)
		}
	}
	for _, c := range found {
		c.refresh(spec.Now())
	}
}

func (l *Locker) scheduleAt(c *claim, due spec.Instant) {
	c.due = due
	if c.index < 0 {
		heap.Push(&l.schedule, c)
	} else {
		heap.Fix(&l.schedule, c.index)
	}
	l.alarm.Set(due)
}

func (l *Locker) unschedule(c *claim) {
	if c.index >= 0 {
		heap.Remove(&l.schedule, c.index)
	}
}

// schedule is a heap of the held and queued claims, by when they are due.
type schedule []*claim

func (s *schedule) Len() int           { return len(*s) }
func (s *schedule) Less(i, j int) bool { return (*s)[i].due < (*s)[j].due }

func (s *schedule) Swap(i, j int) {
	h := *s
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (s *schedule) Push(x any) {
	c := x.(*claim)
	c.index = len(*s)
	*s = append(*s, c)
}

func (s *schedule) Pop() any {
	last := len(*s) - 1
	c := (*s)[last]
	(*s)[last], *s, c.index = nil, (*s)[:last], -1
	return c
}
