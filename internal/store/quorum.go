package store

import (
	"context"
	"errors"
	"fmt"
	"slices"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// quorum is the Topology that puts each request to several independent masters,
// and answers as soon as their votes settle it. It keeps no line in Redis, as the
// masters would order waiters differently: a held key is simply Busy.
type quorum struct {
	*env
	members  []*member
	majority int
}

func distinctMasters(clients []redis.UniversalClient) ([]*redis.Client, error) {
	if len(clients) == 0 {
		return nil, errors.New("routelock: a quorum needs clients: give it three or five")
	}
	var masters []*redis.Client
	for i, client := range clients {
		master, _ := client.(*redis.Client)
		if master == nil {
			return nil, fmt.Errorf("routelock: client %d of the quorum must be a non-nil *redis.Client, not %T", i, client)
		}
		addr := master.Options().Addr
		for j, other := range masters {
			if other == master || addr == other.Options().Addr && addr != sentinelAddr {
				return nil, fmt.Errorf("routelock: clients %d and %d of the quorum are the same server: each must be an independent master", j, i)
			}
		}
		masters = append(masters, master)
	}
	return masters, nil
}

func startQuorum(e *env, masters []*redis.Client) *quorum {
	q := &quorum{env: e, majority: len(masters)/2 + 1}
	for i, master := range masters {
		q.members = append(q.members, &member{sender: startSingle(e, master), index: i})
	}
	return q
}

// NewTicket is the layout's, for a ticket that never queues.
func (q *quorum) NewTicket(key string, terms Terms) *Ticket {
	terms.Queues = false
	t := q.env.NewTicket(key, terms)
	t.members = make([]memberTicket, len(q.members))
	for i := range t.members {
		t.members[i].ticket = Ticket{lock: t.lock, id: t.id, limit: t.limit}
	}
	return t
}

// Supports implements Topology.
func (q *quorum) Supports(verb Verb, limit int) error {
	switch {
	case limit > 1:
		return errors.New("routelock: MaxHolders is unsafe on a quorum, where different majorities would together admit too many: use a Locker from New for this lock")
	case verb == Park || verb == Resume:
		return errors.New("routelock: a quorum cannot park a lock, as racing resumes could split its masters: use a Locker from New for this lock")
	}
	return nil
}

// Listening implements Topology.
func (q *quorum) Listening(*Ticket) bool { return false }

// Settled implements Topology. What is owed to a minority that is down can wait.
func (q *quorum) Settled() bool {
	owed, spare := q.owed.Load(), q.spare()
	for _, member := range q.members {
		if spare > 0 && member.isDown() {
			owed, spare = owed-member.retrying.Load(), spare-1
		}
	}
	return owed <= 0
}

// Ready implements Topology.
func (q *quorum) Ready(ctx context.Context) error {
	return q.needMajority(each(q.members, func(m *member) error { return m.Ready(ctx) }))
}

// needMajority returns an error unless most of the members had none.
func (q *quorum) needMajority(errs []error) error {
	succeeded := 0
	for _, err := range errs {
		if err == nil {
			succeeded++
		}
	}
	if succeeded >= q.majority {
		return nil
	}
	return fmt.Errorf("no majority of the quorum agreed: %w", errors.Join(errs...))
}

// DoAll implements Topology.
func (q *quorum) DoAll(ctx context.Context, reqs []Request) []Result {
	if slices.ContainsFunc(reqs, func(req Request) bool { return req.Verb == Acquire }) {
		return each(reqs, func(req Request) Result { return q.Do(ctx, req) })
	}
	rounds, results, deadline := make([]*round, len(reqs)), make([]Result, len(reqs)), spec.Now()+q.Timeout
	for i, req := range reqs {
		rounds[i] = q.start(req)
	}
	for i, r := range rounds {
		results[i] = q.agree(ctx, r, deadline)
	}
	return results
}

// Persist implements Topology. Each member goes on trying by itself.
func (q *quorum) Persist(req Request) { q.start(req) }

// Do implements Topology.
func (q *quorum) Do(ctx context.Context, req Request) Result {
	began := spec.Now()
	if req.Verb != Acquire {
		return q.agree(ctx, q.start(req), began+q.Timeout)
	}
	// First a majority grants, each with a fence of its own. Then they adopt the
	// highest. Any later majority shares a member with this one, and so gives a
	// higher fence.
	result := q.acquire(ctx, q.start(req), began)
	if result.Status == OK {
		result = q.agree(ctx, q.start(Request{Verb: adopt, Ticket: req.Ticket, Lease: req.Lease, Fence: result.Number}), q.deadline(began))
		if result.Status != OK && result.Status != Failed {
			result = failure(errAgain)
		}
	}
	if result.Status != OK {
		q.Persist(Request{Verb: Release, Ticket: req.Ticket, Lease: req.Lease}) // gives back the partial grants
	}
	return result
}

// deadline returns when an acquire must be over, with all its rounds.
func (q *quorum) deadline(began spec.Instant) spec.Instant {
	return max(began, spec.Instant(q.lastStart.Load())) + q.Timeout
}

// start sends req to the members. It runs to its end whether or not anyone waits.
func (q *quorum) start(req Request) *round {
	r := newRound(req, len(q.members), q.majority)
	for _, member := range q.members {
		member.ask(r)
	}
	return r
}

// spare is how many members the quorum can do without.
func (q *quorum) spare() int { return len(q.members) - q.majority }

// acquire counts the votes on an Acquire. Each member answers that within the timeout.
func (q *quorum) acquire(ctx context.Context, r *round, began spec.Instant) Result {
	r.await(ctx, spec.Never, func() bool { return r.of(OK)+r.of(Busy)+r.of(Done) >= q.majority })
	if r.Ticket.once {
		// A mark may be left on one member only, so all that are up must be heard.
		r.await(ctx, q.Timeout/2, func() bool { return r.of(Done) >= q.majority || q.hasHeardAllThatAreUp(r) })
	}
	// If the votes are split the last member decides, but a stalled one must not hold up the answer.
	votes := r.await(ctx, q.Timeout/20, func() bool { return r.of(OK) >= q.majority || r.of(OK)+r.pending < q.majority })

	standing, marked := votes.mark.fence, votes.of(Done) > 0
	if marked && votes.of(Done) < q.majority {
		ctx, cancel := context.WithDeadline(ctx, spec.Time(q.deadline(began)))
		defer cancel()
		var err error
		if standing, marked, err = q.standingMark(ctx, r.Ticket, standing); err != nil { // no Outage, as the work must not fail open
			return failure(errorf(Delay, "a minority of the quorum says that the work is done, which may have been revoked since: %w", err))
		}
	}
	switch {
	case marked && standing > votes.mark.fence && votes.mark.data != "": // the result is that of a revoked mark
		return failure(errAgain)
	case marked:
		return Result{Status: Done, Data: votes.mark.data}
	case votes.of(OK) >= q.majority:
		return Result{Number: votes.fence}
	case votes.of(Busy) > 0:
		return Result{Status: Busy}
	case votes.of(Done) > 0: // a revoked mark was in the way, and is gone now
		return failure(errAgain)
	}
	return votes.failure()
}

func (q *quorum) hasHeardAllThatAreUp(r *round) bool {
	for i, member := range q.members {
		if !r.Ticket.members[i].heard && !member.isDown() {
			return false
		}
	}
	return true
}

// agree counts the votes on any request about a key that the ticket was granted.
func (q *quorum) agree(ctx context.Context, r *round, deadline spec.Instant) Result {
	accepted := func(t *tally) int {
		if r.Verb == Mark {
			return t.of(OK) + t.of(Done) // a member that never granted the key marks it too
		}
		return t.of(OK)
	}
	gone := func(t *tally) bool { return len(q.members)-t.pending-accepted(t)-t.of(Failed) > q.spare() }
	votes := r.await(ctx, deadline-spec.Now(), func() bool { return accepted(&r.tally) >= q.majority || gone(&r.tally) || r.of(Failed) > q.spare() })
	switch {
	case accepted(&votes) >= q.majority:
		return Result{Number: r.Fence, Until: votes.until}
	case votes.of(Revoked) > 0:
		return Result{Status: Revoked}
	case gone(&votes):
		return Result{Status: Lost}
	}
	return votes.failure()
}
