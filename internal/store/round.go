package store

import (
	"context"
	"sync"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// A round is one request to every member of a quorum, and their votes so far.
type round struct {
	Request
	majority int
	voted    chan struct{}

	mu sync.Mutex
	tally
}

// A tally is what some votes come to.
type tally struct {
	count   [statusCount]int16
	pending int
	fence   int64        // the highest that was granted
	until   spec.Instant // the earliest end of a lease
	// mark is the newest that a member has. One that was away may have an older one.
	mark struct {
		fence int64
		data  string
	}
	err *Error // the failure that is least like an outage
}

func newRound(req Request, members, majority int) *round {
	return &round{Request: req, majority: majority, voted: make(chan struct{}, 1), pending: members, until: spec.Never}
}

// vote takes a member's answer.
func (r *round) vote(member int, v Result) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.count[v.Status]++
	r.pending--
	switch {
	case v.Status == OK:
		r.fence, r.until = max(r.fence, v.Number), min(r.until, v.Until)
	case v.Status == Done && (v.Number > r.mark.fence || v.Number == r.mark.fence && v.Data != ""):
		r.mark.fence, r.mark.data = v.Number, v.Data
	case v.Err != nil && (r.err == nil || v.Err.Kind > r.err.Kind):
		r.err = v.Err
	}
	if r.Verb == Acquire {
		r.Ticket.members[member].heard = true
	}
	if r.pending < r.majority { // until then, those still to vote could decide either way
		signal(r.voted)
	}
}

// await returns the votes when there are enough, none is pending, the time is up or
// ctx ends. It calls enough with the mutex held.
func (r *round) await(ctx context.Context, patience time.Duration, enough func() bool) tally {
	r.mu.Lock()
	defer r.mu.Unlock()
	var late <-chan time.Time
	for over := false; !over && r.pending > 0 && !enough(); {
		if late == nil && patience != spec.Never {
			late = time.After(patience)
		}
		r.mu.Unlock()
		select {
		case <-r.voted:
		case <-late:
			over = true
		case <-ctx.Done():
			over = true
		}
		r.mu.Lock()
	}
	return r.tally
}

func (t *tally) of(status Status) int { return int(t.count[status]) }

func (t *tally) failure() Result {
	if t.err == nil {
		return failure(errTimeout)
	}
	return failure(errorf(t.err.Kind, "no majority of the quorum agreed: %w", t.err))
}
