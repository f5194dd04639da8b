package store

import (
	"errors"
	"sync"
	"time"
)

// quorum puts each operation to several independent nodes, and answers as soon
// as the votes settle it.
//
// An Acquire takes two rounds. In the first a majority grants, each with a
// fence of its own. In the second they adopt the highest. Any later majority
// shares a node with this one, and so gives a higher fence.
type quorum struct {
	*env
	members  []*node
	majority int
}

// A ballot is one ticket's standing with each node.
type ballot struct {
	*quorum
	mu     sync.Mutex
	seats  []seat
	fence  int64
	lease  time.Duration
	failed bool // the Acquire did
}

type seat struct {
	ticket  Ticket
	asked   bool // its Acquire is on its way
	granted bool
	behind  []*vote // later votes, which must not overtake it
}

// A round is one question to the nodes.
type round struct {
	*ballot
	op      *Op
	verb    Verb
	tally   [Failed + 1]int
	err     error
	grace   *time.Timer
	settled bool
}

// A vote is one node's part of a round.
type vote struct {
	Op
	round *round
	node  int
}

// Submit implements topology.
func (q *quorum) Submit(op *Op) error {
	if op.Verb == Acquire {
		op.Ticket.ballot = &ballot{quorum: q, lease: op.Lease, seats: make([]seat, len(q.members))}
		for i := range q.members {
			op.Ticket.copyTo(&op.Ticket.ballot.seats[i].ticket)
		}
	}
	b := op.Ticket.ballot
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.ask(op, op.Verb) {
		go op.Caller.Answer(op) // the caller may hold its mutex
	}
	return nil
}

// Listening implements topology.
func (q *quorum) Listening(*Ticket) bool { return false }

func (q *quorum) nodes() ([]*node, error) { return q.members, nil }

// ask starts a round, and says whether that already answered op.
func (b *ballot) ask(op *Op, verb Verb) bool {
	r := &round{ballot: b, op: op, verb: verb}
	votes := make([]vote, len(b.seats))
	for i := range votes {
		v, seat := &votes[i], &b.seats[i]
		v.round, v.node = r, i
		v.Op = Op{
			Verb: verb, Ticket: &seat.ticket, Lease: op.Lease, Keep: op.Keep, Fence: b.fence,
			Start: op.Start, Deadline: op.Deadline, Caller: v,
		}
		switch {
		case seat.asked:
			seat.behind = append(seat.behind, v)
		case verb != Acquire && !seat.granted:
			r.tally[Lost]++
		default:
			err := b.members[i].Submit(&v.Op)
			if seat.asked = verb == Acquire && err == nil; err != nil {
				r.count(failure(err))
			}
		}
	}
	return r.settle(false)
}

// Answer implements Caller.
func (v *vote) Answer(*Op) {
	r := v.round
	r.step(func() bool {
		if r.verb == Acquire {
			v.seat()
		}
		r.count(v.Result)
		return r.settle(false)
	})
}

// seat takes a node's answer to the Acquire, and lets the votes behind it go.
func (v *vote) seat() {
	r, seat := v.round, &v.round.seats[v.node]
	seat.asked, seat.granted = false, v.Status == OK
	if seat.granted && r.failed {
		r.giveBack(v.node)
	} else if seat.granted && !r.settled {
		r.fence = max(r.fence, v.Number)
	}
	for _, next := range seat.behind {
		if seat.granted {
			r.members[v.node].accept(&next.Op)
		} else {
			next.Status = Lost
			go next.Answer(nil) // it needs the mutex
		}
	}
	seat.behind = nil
}

// step runs f under the mutex, and answers the operation if f says so.
func (r *round) step(f func() bool) {
	r.mu.Lock()
	answered := f()
	r.mu.Unlock()
	if answered {
		r.op.Caller.Answer(r.op)
	}
}

func (r *round) count(result Result) {
	r.tally[result.Status]++
	if result.Err != nil && !errors.As(r.err, new(Caution)) {
		r.err = result.Err
	}
}

// settle ends the round if its outcome is known, and says whether that
// answered the operation.
func (r *round) settle(graceOver bool) bool {
	if r.settled {
		return false
	}
	result, known := r.outcome(graceOver)
	if !known {
		return false
	}
	r.settled = true
	if r.grace != nil {
		r.grace.Stop()
	}
	if r.verb == Acquire && result.Status == OK {
		return r.ask(r.op, Renew)
	}
	if r.op.Verb == Acquire && result.Status != OK {
		r.failed = true
		for i := range r.seats {
			if r.seats[i].granted {
				r.giveBack(i)
			}
		}
	}
	r.op.Result = result
	return true
}

func (r *round) outcome(graceOver bool) (_ Result, known bool) {
	t, spare := &r.tally, len(r.seats)-r.majority
	pending := len(r.seats) - t[OK] - t[Busy] - t[Done] - t[Lost] - t[Failed]
	split := r.verb == Acquire && t[OK]+t[Busy] >= r.majority
	switch {
	case t[OK] >= r.majority:
		return Result{Number: r.fence}, true
	case t[Done] > 0 && r.verb == Acquire:
		return Result{Status: Done}, true
	case t[Busy] > spare, split && (graceOver || t[OK]+pending < r.majority):
		return Result{Status: Busy}, true
	case t[Lost]+t[Done] > spare && r.op.Verb != Acquire:
		return Result{Status: Lost}, true
	case t[Failed] > spare, pending == 0:
		return failure(errors.Join(errNoMajority, r.err)), true
	case split && r.grace == nil:
		// The last node decides, but a stalled one must not hold up the answer.
		r.grace = time.AfterFunc(r.Timeout/20, func() { r.step(func() bool { return r.settle(true) }) })
	}
	return Result{}, false
}

var errNoMajority = errors.New("no majority of the quorum agreed")

// giveBack releases one node's grant, with nobody waiting for the answer.
func (b *ballot) giveBack(i int) {
	b.members[i].accept(undo(&b.seats[i].ticket, b.lease))
}
