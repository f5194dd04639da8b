package store

import (
	"context"
	"runtime"
	"sync"
)

// A member is one master of a quorum. Requests to it are sent in parcels, as a
// goroutine for each would cost more than the lock does.
type member struct {
	*sender
	index int // among the members, in a quorum and in its tickets

	mu sync.Mutex // also guards its memberTickets
	// The parcels that are still open. A parcel's votes come together, so renewals
	// do not share one with the others.
	renewals, others *parcel
}

// A memberTicket is a ticket's standing with one member.
type memberTicket struct {
	ticket  Ticket
	behind  []*round // later requests, which must not overtake its Acquire
	asking  bool     // that is on its way
	granted bool
	heard   bool // it has voted on that; the round's mutex guards this one
}

// A parcel has a job for each of some rounds.
type parcel struct {
	rounds []*round
	jobs   []job
}

var spareParcels = sync.Pool{New: func() any { return new(parcel) }}

// isDown says whether the master has stopped answering.
func (m *member) isDown() bool {
	n, _ := m.route(op{})
	return n.isDown()
}

// ask gives the round the member's vote when there is one, and does not block.
func (m *member) ask(r *round) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.enqueue(r)
}

func (m *member) enqueue(r *round) {
	switch standing := &r.Ticket.members[m.index]; {
	case standing.asking:
		standing.behind = append(standing.behind, r)
	// A mark goes to every member, but is not owed to one that is down.
	case r.Verb != Acquire && !standing.granted && (r.Verb != Mark || m.isDown()):
		r.vote(m.index, Result{Status: Lost})
	default:
		standing.asking = r.Verb == Acquire
		open := &m.others
		if r.Verb == Renew {
			open = &m.renewals
		}
		if *open == nil {
			*open = spareParcels.Get().(*parcel)
			m.Background(func() { m.send(open) })
		}
		p, req := *open, r.Request
		req.Ticket = &standing.ticket
		p.rounds, p.jobs = append(p.rounds, r), append(p.jobs, job{op: newOp(req)})
	}
}

func (m *member) send(open **parcel) {
	runtime.Gosched() // let the callers that are ready to run join this parcel
	m.mu.Lock()
	p := *open
	*open = nil
	m.mu.Unlock()

	m.run(context.Background(), p.jobs)

	m.mu.Lock()
	defer m.mu.Unlock()
	for i, r := range p.rounds {
		result := p.jobs[i].result
		r.vote(m.index, result)
		if standing := &r.Ticket.members[m.index]; r.Verb == Acquire {
			standing.asking, standing.granted = false, result.Status == OK
			for _, next := range standing.behind {
				m.enqueue(next)
			}
			standing.behind = nil
		}
	}
	clear(p.rounds)
	clear(p.jobs)
	p.rounds, p.jobs = p.rounds[:0], p.jobs[:0]
	spareParcels.Put(p)
}
