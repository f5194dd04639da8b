package core

import (
	"container/list"
	"errors"
	"math/rand/v2"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// This file is the order of this process's waiters for a key, and when each asks Redis.

// A line is this process's waiters for one key: those with a place, in Redis's
// order, and then the others.
type line struct{ list.List }

// keepsOrder says whether the key is held and only this line orders its waiters,
// so that a newcomer must not ask Redis past them.
func (q *line) keepsOrder() bool {
	if q == nil {
		return false
	}
	last := waiterAt(q.Back())
	return !last.isPlaced() && !last.summoned && errors.Is(waiterAt(q.Front()).err, ErrBusy)
}

func waiterAt(e *list.Element) *waiter {
	if e == nil {
		return nil
	}
	return e.Value.(*waiter)
}

// isAhead says whether w belongs before other. Of two with no place, that is known
// only if both have lost one.
func (w *waiter) isAhead(other *waiter) bool {
	switch {
	case w == nil || other == nil:
		return false
	case w.isPlaced():
		return !other.isPlaced() || w.place.number < other.place.number
	}
	return !other.isPlaced() && 0 < w.lostNumber && w.lostNumber < other.lostNumber
}

// enqueue puts the waiter where its place says in the Locker's line, if there is room.
func (l *Locker) enqueue(w *waiter, room int) bool {
	q := l.lines[w.key]
	if w.element == nil {
		if q == nil {
			q = new(line)
			l.lines[w.key] = q
		} else if q.Len() >= room {
			return false
		}
		w.element = q.PushBack(w)
	}
	first, wasBehind := q.Front(), waiterAt(w.element.Next())
	for w.isAhead(waiterAt(w.element.Prev())) {
		q.MoveBefore(w.element, w.element.Prev())
	}
	for waiterAt(w.element.Next()).isAhead(w) {
		q.MoveAfter(w.element, w.element.Next())
	}
	for _, next := range [...]*waiter{waiterAt(w.element.Next()), wasBehind} {
		if w.isPlaced() && next.isNextToAsk() {
			next.summon()
		}
	}
	if now := waiterAt(q.Front()); q.Front() != first && now != w {
		now.hurry(spec.Now() + l.pollInterval(now))
	}
	return true
}

// dequeue takes the waiter out of the Locker's tables, and returns its ticket if
// Redis may still have that.
func (l *Locker) dequeue(w *waiter, held *lease) (ticket *store.Ticket) {
	heard := w.place.offer > 0
	if w.isPlaced() {
		ticket = w.place.ticket
	}
	l.forgetPlace(w)
	if w.element == nil {
		return ticket
	}
	w.timer.Stop()
	q, next, wasFirst := l.lines[w.key], waiterAt(w.element.Next()), w.element.Prev() == nil
	if q.Remove(w.element); q.Len() == 0 {
		delete(l.lines, w.key)
	}
	switch {
	case next == nil:
	case held != nil && (held.limit != 1 || held.ticket.Queues()) && next.isNextToAsk():
		next.summon() // it can share the key, or have a place
	case !heard && (held != nil && held.limit != 1 || errors.Is(w.err, ErrDone)):
		next.hurry(spec.Now()) // what let this waiter out may have let out the next, unheard as well
	case wasFirst || next.isNextToAsk():
		next.hurry(spec.Now() + l.pollInterval(next))
	}
	return ticket
}

// Redis hands a key to its next waiter and says so in a message. Messages get
// lost, and a foreign or crashed holder sends none, so this process's first
// waiter on each key also polls.
const (
	pollListening = 250 * time.Millisecond
	pollDeaf      = 20 * time.Millisecond // with no subscription, or no place in Redis
	pollFailing   = 100 * time.Millisecond
	// pollSpacing slows the polls when very many keys are awaited.
	pollSpacing = 200 * time.Microsecond
)

// isNextToAsk says whether w is the first waiter with no place.
func (w *waiter) isNextToAsk() bool {
	if w == nil || w.isPlaced() {
		return false
	}
	before := waiterAt(w.element.Prev())
	return before == nil || before.isPlaced()
}

// nextPoll returns when a waiter next asks: to renew its place half way, and if it is first
// also to poll, at the latest when the holder expires.
func (l *Locker) nextPoll(w *waiter, validity time.Duration, last store.Result) spec.Instant {
	now, due := spec.Now(), spec.Never
	if w.isPlaced() {
		due = max(w.place.until-validity/2, now+min(validity/10, time.Second))
	}
	if w.element.Prev() == nil || w.isNextToAsk() || last.Status == store.Failed && w.isPlaced() {
		every := l.pollInterval(w)
		if last.HolderLeft > 0 {
			every = min(every, last.HolderLeft+time.Millisecond)
		}
		due = min(due, now+every)
	}
	return due
}

func (l *Locker) pollInterval(w *waiter) time.Duration {
	every := max(pollDeaf, time.Duration(len(l.lines))*pollSpacing)
	switch {
	case !errors.Is(w.err, ErrBusy) && w.element.Prev() != nil && w.isPlaced():
		return max(every, time.Second)
	case !errors.Is(w.err, ErrBusy):
		return max(every, pollFailing)
	case !w.isPlaced():
		return rand.N(every) // so that the processes on a quorum do not collide again
	case l.store.Listening(w.place.ticket):
		return max(every, pollListening)
	}
	return every
}

// maxSummons is how many waiters are sent to Redis at once. The last of them summons more.
const maxSummons = 256

// summon has a waiter with no place ask now. If it would share the key, so do those
// of its kind right behind it. One after another they could be slower than
// newcomers arrive, and the line would never drain.
func (w *waiter) summon() {
	now := spec.Now()
	if w.limit == 1 {
		w.hurry(now)
		return
	}
	next := w
	for range maxSummons {
		if next == nil || next.limit != w.limit || next.summoned {
			return
		}
		next.summoned = true
		next.hurry(now)
		next = waiterAt(next.element.Next())
	}
}

// hurry brings the waiter's next poll forward.
func (w *waiter) hurry(due spec.Instant) {
	if w != nil && due < w.due {
		w.due = due
		w.timer.Reset(due - spec.Now())
	}
}
