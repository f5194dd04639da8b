package store

import (
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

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
	served   atomic.Bool // it has granted, so its members are past their first wait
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
	for _, master := range masters {
		q.members = append(q.members, &member{sender: startSingle(e, master)})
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
	owed, spare := q.owed.Load(), len(q.members)-q.majority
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
	return each(reqs, func(req Request) Result { return q.Do(ctx, req) })
}

// Persist implements Topology. Each member goes on trying by itself.
func (q *quorum) Persist(req Request) { q.start(req) }

// Do implements Topology.
func (q *quorum) Do(ctx context.Context, req Request) Result {
	if req.Verb != Acquire {
		return q.agree(ctx, req)
	}
	// First a majority grants, each with a fence of its own. Then they adopt the
	// highest. Any later majority shares a member with this one, and so gives a
	// higher fence.
	timeout := q.Timeout
	if !q.served.Load() {
		timeout += 2 * resubscribeWait
	}
	ctx, cancel := context.WithTimeout(ctx, timeout)
	defer cancel()
	result := q.acquire(ctx, req)
	if result.Status == OK {
		q.served.Store(true)
		result = q.agree(ctx, Request{Verb: adopt, Ticket: req.Ticket, Lease: req.Lease, Fence: result.Number})
		if result.Status != OK && result.Status != Failed {
			result = failure(errAgain)
		}
	}
	if result.Status != OK {
		q.Persist(Request{Verb: Release, Ticket: req.Ticket, Lease: req.Lease}) // gives back the partial grants
	}
	return result
}

func (q *quorum) acquire(ctx context.Context, req Request) Result {
	r := q.start(req)
	r.collect(ctx, spec.Never, func() bool { return r.count[OK]+r.count[Busy]+r.count[Done] >= q.majority })
	if req.Ticket.once {
		// A mark may be left on one member only, so all that are up must be heard.
		r.collect(ctx, q.Timeout/2, func() bool { return r.count[Done] >= q.majority || r.heardAllThatAreUp() })
	}
	// If the votes are split the last member decides, but a stalled one must not hold up the answer.
	r.collect(ctx, q.Timeout/20, func() bool { return r.count[OK] >= q.majority || r.count[OK]+r.pending() < q.majority })

	switch {
	case r.count[Done] >= q.majority, r.count[Done] > 0 && q.isMarked(ctx, req.Ticket):
		return Result{Status: Done, Data: r.data}
	case r.count[OK] >= q.majority:
		return Result{Number: r.fence}
	case r.count[Busy]+r.count[Done] > 0:
		return Result{Status: Busy}
	}
	return r.failure()
}

// agree serves any request about a key that the ticket was granted.
func (q *quorum) agree(ctx context.Context, req Request) Result {
	r := q.start(req)
	accepted := func() int {
		if req.Verb == Mark {
			return r.count[OK] + r.count[Done] // a member that never granted the key marks it too
		}
		return r.count[OK]
	}
	gone := func() bool { return len(q.members)-r.pending()-accepted()-r.count[Failed] > len(q.members)-q.majority }
	r.collect(ctx, spec.Never, func() bool { return accepted() >= q.majority || gone() || r.count[Failed] > len(q.members)-q.majority })
	switch {
	case accepted() >= q.majority:
		return Result{Number: req.Fence, Until: r.until}
	case r.count[Revoked] > 0:
		return Result{Status: Revoked}
	case gone():
		return Result{Status: Lost}
	}
	return r.failure()
}

// A round is one request to every member, and their votes so far.
type round struct {
	*quorum
	votes chan vote
	heard []bool
	count [statusCount]int
	fence int64        // the highest that was granted
	until spec.Instant // the earliest end of a lease
	data  string
	err   *Error // the failure that is least like an outage
}

type vote struct {
	member int
	Result
}

// start sends req to the members. It runs to its end whether or not anyone waits.
func (q *quorum) start(req Request) *round {
	r := &round{quorum: q, votes: make(chan vote, len(q.members)), heard: make([]bool, len(q.members)), until: spec.Never}
	for i, member := range q.members {
		member.ask(memberRequest{req, &req.Ticket.members[i], i, r.votes})
	}
	return r
}

func (r *round) pending() int {
	pending := len(r.members)
	for _, n := range r.count {
		pending -= n
	}
	return pending
}

func (r *round) heardAllThatAreUp() bool {
	for i, member := range r.members {
		if !r.heard[i] && !member.isDown() {
			return false
		}
	}
	return true
}

// collect counts votes until there are enough, none is pending, the time is up or ctx ends.
func (r *round) collect(ctx context.Context, patience time.Duration, enough func() bool) {
	var late <-chan time.Time
	for r.pending() > 0 && !enough() {
		if late == nil && patience != spec.Never {
			late = time.After(patience)
		}
		select {
		case v := <-r.votes:
			r.take(v)
		case <-late:
			return
		case <-ctx.Done():
			return
		}
	}
}

func (r *round) take(v vote) {
	r.heard[v.member] = true
	r.count[v.Status]++
	switch {
	case v.Status == OK:
		r.fence, r.until = max(r.fence, v.Number), min(r.until, v.Until)
	case v.Data != "":
		r.data = v.Data
	case v.Err != nil && (r.err == nil || v.Err.Kind > r.err.Kind):
		r.err = v.Err
	}
}

func (r *round) failure() Result {
	if r.err == nil {
		return failure(errTimeout)
	}
	return failure(errorf(r.err.Kind, "no majority of the quorum agreed: %w", r.err))
}
