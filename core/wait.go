package core

import (
	"container/list"
	"context"
	"errors"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// A waiter is a caller that waits for one key. Usually it has a place in Redis's
// line. It has none on a quorum, or while Redis fails; then it asks again and
// again, but only while no other such waiter is ahead of it in this process.
//
// The Locker's mutex guards it.
type waiter struct {
	key     string
	limit   int
	err     error         // why it is still waiting
	element *list.Element // in the Locker's line; nil until it first sleeps
	place   place
	// summoned lets it ask once for a place or the key, whoever is ahead of it.
	summoned bool
	// lostNumber is that of a place that is gone. It asks for that place again, in its turn.
	lostNumber int64

	// It sleeps until it is due to ask Redis, or is woken by a message or a loss.
	due   spec.Instant
	timer *time.Timer
	wake  chan struct{}
}

// A place is what a waiter has in Redis. It fills in from the top, and is given up whole.
type place struct {
	ticket *store.Ticket // once it has been asked for
	number int64         // once Redis has queued it; it rises with arrival
	until  spec.Instant  // how long it is good, and so a hand-off to it
	offer  int64         // the fence of a hand-off, once a message has told of one

	interrupt context.CancelFunc // ends a poll of it that a hand-off has overtaken
}

func (w *waiter) isPlaced() bool { return w.place.number != 0 }

// await obtains one key, and waits for it until the deadline.
func (a *acquisition) await(key string) error {
	l := a.locker
	l.mu.Lock()
	held, err := a.join(key)
	if held == nil && err == nil {
		w := &waiter{key: key, limit: a.limit(), err: ErrBusy, wake: make(chan struct{}, 1)}
		a.lock.awaiting = w
		held, err = a.queue(w)
		a.lock.awaiting = nil
		ticket := l.dequeue(w, held)
		l.mu.Unlock()
		if held == nil && ticket != nil {
			req := store.Request{Verb: store.Release, Ticket: ticket, Lease: a.ttl()}
			a.briefly(func() { l.store.Do(context.Background(), req) })
		}
	} else {
		l.mu.Unlock()
	}
	if held != nil {
		a.lock.leases = append(a.lock.leases, held)
	}
	return err
}

// queue alternates between asking Redis and sleeping. It holds the mutex except
// while it does either.
func (a *acquisition) queue(w *waiter) (*lease, error) {
	l := a.locker
	if q := l.lines[w.key]; q != nil && q.Len() >= a.MaxWaiters {
		return nil, ErrBusy
	}
	for ask := !l.lines[w.key].keepsOrder(); ; ask = w.isPlaced() || w.summoned || w.isNextToAsk() {
		result := store.Result{Status: store.Busy}
		if w.place.offer > 0 && spec.Now() < w.place.until-l.validity(a.ttl())/3 {
			result = store.Result{Number: w.place.offer, Until: w.place.until}
		} else if ask {
			result = a.poll(w)
		}

		switch result.Status {
		case store.OK:
			held, err := a.hold(w.key, w.place.ticket, result)
			if err == nil {
				return held, nil
			}
			w.err = err
			l.forgetPlace(w)
		case store.Queued:
			w.place.number, w.place.until = result.Number, max(w.place.until, result.Until)
			w.err, a.sawHolder = ErrBusy, true
		case store.Lost, store.Revoked: // its place is gone
			w.lostNumber = w.place.number
			if result.Status == store.Revoked {
				w.lostNumber = 0 // it has had its turn
				revoked := store.Request{Verb: store.Release, Ticket: w.place.ticket, Lease: a.ttl()}
				l.store.Background(func() { l.store.Persist(revoked) })
			}
			if w.element != nil {
				waiterAt(w.element.Next()).hurry(spec.Now()) // the whole line may be gone
			}
			l.forgetPlace(w)
			result.HolderLeft = time.Nanosecond
		default:
			if w.err = a.refusal(result); !a.isPassing(w.err) {
				return nil, w.err
			}
		}

		if !l.enqueue(w, a.MaxWaiters) {
			return nil, ErrBusy
		}
		if err := a.sleep(w, l.nextPoll(w, l.validity(a.ttl()), result)); err != nil {
			return nil, err
		}
	}
}

// poll asks Redis for the key, or about the waiter's place.
func (a *acquisition) poll(w *waiter) store.Result {
	l, ctx, cancel := a.locker, a.ctx, context.CancelFunc(func() {})
	if w.element != nil || len(a.lock.leases) > 0 {
		ctx, cancel = a.bounded()
	}
	defer cancel()
	req := store.Request{Verb: store.Renew, Ticket: w.place.ticket, Lease: a.ttl()}
	if !w.isPlaced() {
		req = a.request(w.key, true)
		req.Place = w.lostNumber
		w.place.ticket, l.waiting[req.Ticket.Serial] = req.Ticket, w // a message can overtake the answer
	} else {
		w.place.interrupt = cancel
	}
	w.place.offer = 0
	select {
	case <-w.wake: // the answer will be at least as new
	default:
	}

	l.mu.Unlock()
	result := l.store.Do(ctx, req)
	cutShort := ctx.Err() != nil
	l.mu.Lock()

	w.place.interrupt, w.summoned = nil, false
	switch {
	case result.Status == store.Failed && cutShort && errors.Is(w.err, ErrBusy) && w.element != nil:
		result = store.Result{Status: store.Busy} // that says nothing against Redis
	case result.Status == store.Done:
		w.place.number = 0
	}
	if !w.isPlaced() && result.Status != store.OK && result.Status != store.Queued && req.Verb == store.Acquire {
		l.forgetPlace(w)
	}
	return result
}

// sleep waits until the waiter is due or notified. It returns an error if the wait is over.
func (a *acquisition) sleep(w *waiter, due spec.Instant) error {
	l := a.locker
	w.due = min(due, a.deadline())
	if w.timer == nil {
		w.timer = time.NewTimer(w.due - spec.Now())
	} else {
		w.timer.Reset(w.due - spec.Now())
	}
	if a.lock.loss == nil {
		l.mu.Unlock()
		select {
		case <-w.wake:
		case <-w.timer.C:
		case <-l.closing:
		case <-a.ctx.Done():
		}
		l.mu.Lock()
	}
	switch {
	case l.is(closed):
		return errClosed
	case a.lock.loss != nil:
		return errDropped
	case isClosed(a.ctx.Done()), spec.Now() >= a.deadline() && w.place.offer == 0:
		if first := waiterAt(l.lines[w.key].Front()); !w.isPlaced() && !first.isPlaced() {
			return first.err // it has been asking for everyone
		}
		return w.err
	}
	return nil
}

// forgetPlace makes the waiter one that has nothing in Redis.
func (l *Locker) forgetPlace(w *waiter) {
	if w.place.ticket != nil {
		delete(l.waiting, w.place.ticket.Serial)
	}
	w.place = place{}
}

// notify takes a message about the waiter's ticket.
func (w *waiter) notify(fence int64) {
	w.place.offer = max(w.place.offer, fence)
	if fence > 0 && w.place.interrupt != nil {
		w.place.interrupt()
	}
	signal(w.wake)
}

func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

func isClosed(done <-chan struct{}) bool {
	select {
	case <-done:
		return true
	default:
		return false
	}
}
