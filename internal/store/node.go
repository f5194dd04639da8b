package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// A node is one Redis master.
type node struct {
	*env
	*batcher
	keyspace
	options *redis.Options
	origin  origin
	stop    context.CancelFunc

	view    atomic.Pointer[view]
	beatNow chan struct{}

	// What batches have learnt:
	seen       atomic.Int64 // the highest fence that the server must still know
	hasLines   atomic.Bool  // some key has a line, so calls must declare theirs
	rolledBack atomic.Bool  // the clock was behind seen
	unmarked   atomic.Bool  // a slot had no grace key
}

// An origin says how a locker came to know a master.
type origin struct {
	first    bool // when it started
	loopback bool // by an address of this machine's
}

// startNode runs a node until its stop is called, or the store stops.
func startNode(e *env, options *redis.Options, origin origin, keys keyspace) *node {
	ctx, stop := context.WithCancel(e.ctx)
	n := &node{env: e, keyspace: keys, options: options, origin: origin, stop: stop, beatNow: make(chan struct{}, 1)}
	n.batcher = newBatcher(e.Timeout, ctx.Done(), n)
	n.view.Store(&view{replaced: make(chan struct{})})
	e.running.Go(func() { (&heartbeat{node: n}).run(ctx) })
	return n
}

// A view is what the last heartbeat made of the master. It says what a reply
// needs in order to count.
type view struct {
	replaced chan struct{} // closed when there is a newer one
	err      *Error        // why the heartbeat failed; the rest is then unset

	session *session
	expires spec.Instant
	doubted atomic.Bool // a batch has found something that the heartbeat must look at

	replicas    int          // how many must acknowledge a write
	limit       spec.Instant // no lease counts beyond this; see record.go
	pausedUntil spec.Instant
	blind       bool   // INFO does not identify the server
	heldUp      bool   // a new slot is waiting for other masters
	refusal     *Error // why no grant counts, for some other reason
	degraded    *Error // what will probably fail an acquire
}

func (v *view) usable() bool {
	return v.session != nil && v.session.ctx.Err() == nil && spec.Now() < v.expires && !v.doubted.Load()
}

// confirmed says whether the limit leaves a new lease enough time to be of use.
func (v *view) confirmed(grace time.Duration) bool { return v.limit-grace/4 > spec.Now() }

// grantError returns why no grant counts now, or nil.
func (v *view) grantError() *Error {
	if left := v.pausedUntil - spec.Now(); left > 0 && v.refusal == nil {
		return errorf(Delay, "%w, in %v", errPaused.cause, (left + 99*time.Millisecond).Truncate(100*time.Millisecond))
	}
	return v.refusal
}

// current returns a usable view, and waits for a heartbeat if there is none.
func (n *node) current(ctx context.Context) (*view, *Error) {
	v := n.view.Load()
	for waited := false; !v.usable(); waited = true {
		if v.err != nil && (waited || v.err.Kind != Outage) { // an outage may just have ended
			return nil, v.err
		}
		var err *Error
		if v, err = n.nextView(ctx, v); err != nil {
			return nil, err
		}
	}
	return v, nil
}

// nextView asks for a heartbeat now, and returns the view that replaces v.
func (n *node) nextView(ctx context.Context, v *view) (*view, *Error) {
	signal(n.beatNow)
	select {
	case <-v.replaced:
		return n.view.Load(), nil
	case <-n.stopped:
		return nil, errChanged.after(none)
	case <-ctx.Done():
		return nil, errTimeout
	}
}

// isReady implements server. An interrupt ends the session. That would lose the
// sentinels' hellos, or without INFO look like a failover; and a WAIT is often slow.
func (n *node) isReady(interruptible bool) bool {
	v := n.view.Load()
	return v.usable() && (!interruptible || !v.blind && v.replicas == 0 && v.limit == spec.Never)
}

// interrupt implements server.
func (n *node) interrupt() {
	if s := n.view.Load().session; s != nil {
		s.end()
	}
}

// exchange implements server. It runs a batch in one round trip.
func (n *node) exchange(ctx context.Context, ops []op) []Result {
	v, err := n.current(ctx)
	if err != nil {
		return slices.Repeat([]Result{failure(err)}, len(ops))
	}
	template := batchCall{layout: n.layout, seen: n.seen.Load(), lines: n.hasLines.Load(), ledger: n.keepsLedger.Load(), grace: n.Grace}
	replicas := 0
	if v.replicas > 0 && slices.ContainsFunc(ops, func(o op) bool { return o.durable() }) {
		replicas = v.replicas
	}

	calls, results, sent := n.calls(ops, template), make([]Result, len(ops)), spec.Now()
	acks, _ := v.session.transmit(ctx, calls, ops, results, replicas, n.ackWait()) // without acknowledgements nothing counts
	if results[0].Err != nil && isOverdue(ctx) {
		go v.session.reopen()
	}
	for _, c := range calls {
		if c, ok := c.(*batchCall); ok {
			n.learn(c, v, acks >= v.replicas)
		}
	}
	n.vet(ctx, ops, results, v.session, sent, acks)
	return results
}

func isOverdue(ctx context.Context) bool {
	deadline, ok := ctx.Deadline()
	return ok && !time.Now().Before(deadline)
}

// ackWait is how long replicas have to acknowledge a batch. Unless their number
// is set, one that takes longer is better left behind than waited for.
func (n *node) ackWait() time.Duration {
	if n.Replicas == spec.AutoReplicas {
		return min(n.Timeout, time.Second) / 2
	}
	return n.Timeout / 2
}

// learn notes what a call's reply says of the server.
func (n *node) learn(c *batchCall, v *view, acknowledged bool) {
	switch {
	case c.refusal == needsLines:
		n.hasLines.Store(true)
	case c.refusal == noGraceKey:
		n.unmarked.Store(true)
		v.doubted.Store(true)
	case c.refusal == rolledBack:
		n.rolledBack.Store(true)
		v.doubted.Store(true)
	case c.clock != "" && !c.slotClock:
		n.hasLines.Store(len(c.clock) > clockDigits)
		if acknowledged {
			n.see(fenceAt(c.clock, 0))
		}
	}
}

func (n *node) see(fence int64) {
	for seen := n.seen.Load(); fence > seen && !n.seen.CompareAndSwap(seen, fence); {
		seen = n.seen.Load()
	}
}

// vet fails the successes that must not count, and says how long the others last.
// It goes by the view as it is after the reply, which may ask for more than the
// one that the batch left with.
func (n *node) vet(ctx context.Context, ops []op, results []Result, s *session, sent spec.Instant, acks int) {
	if !slices.ContainsFunc(results, func(r Result) bool { return r.Err == nil || r.Err == errPaused }) {
		return
	}
	var noGrant *Error
	limit := spec.Never
	v, void := n.current(ctx)
	if void == nil {
		limit, noGrant = v.limit, v.grantError()
		switch {
		case v.session != s:
			void = errChanged
		case acks < v.replicas:
			void = errUnacked
		case !v.confirmed(n.Grace):
			void = errUnconfirmed
		}
	}
	for i := range results {
		o, r := &ops[i], &results[i]
		switch {
		case r.Err == errPaused && noGrant != nil:
			r.Err = noGrant // it says for how long
		case r.Status != OK && r.Status != Done && r.Status != Queued, !o.durable():
		case void != nil && r.Status == Queued:
			r.Until = 0 // the place stands, but a hand-off to it must be confirmed
		case void != nil:
			*r = failure(void.after(ran))
			signal(n.beatNow)
		case noGrant != nil && r.Status == OK && o.grants():
			*r = failure(noGrant.after(ran))
		case r.Status == OK && o.grants() && !n.lists(o.Ticket.slot):
			*r = failure(errNewSlot.after(ran))
			signal(n.beatNow)
		default:
			// Redis started the lease no earlier than the batch left.
			r.Until = min(sent+min(o.Lease, n.Grace), limit)
		}
	}
}

// fresh asks for a heartbeat, and returns its view. A beat has a second more than the
// timeout, as it makes several exchanges. On an empty local server it takes several beats.
func (n *node) fresh(ctx context.Context) (*view, *Error) {
	v := n.view.Load()
	if v.err != nil && v.err != errStarting && v.err.Kind != Outage {
		return nil, v.err // after a refusal the heartbeat keeps its own pace
	}
	for {
		step, cancel := context.WithTimeout(ctx, n.Timeout+beatEvery)
		next, err := n.nextView(step, v)
		cancel()
		if err != nil {
			return nil, err
		}
		if v = next; v.err != errStarting {
			return v, v.err
		}
	}
}

// ready asks the master afresh, and returns why it cannot grant, or nil.
func (n *node) ready(ctx context.Context) error {
	v, err := n.fresh(ctx)
	if err == nil {
		err = cmp.Or(v.grantError(), v.degraded)
	}
	if err != nil {
		return err
	}
	return nil
}

// listening says whether this node's messages reach the locker.
func (n *node) listening() bool {
	v := n.view.Load()
	return v.session != nil && v.session.listening.Load()
}

// trusts says whether a hand-off in the slot counts as soon as it is heard of.
func (n *node) trusts(s *session, slot uint16) bool {
	v := n.view.Load()
	return v.usable() && v.session == s && v.replicas == 0 && !n.keepsLedger.Load() && v.limit == spec.Never && v.grantError() == nil && n.lists(slot)
}

var errUnconfirmed = &Error{Kind: Delay, retry: true, cause: errors.New("the master has lost a replica, and is not confirmed as the master " +
	"by enough sentinels, or enough of the cluster's masters (to hear sentinels, the user's ACL needs &" + helloChannel +
	"; after removing sentinels for good, delete the key <prefix>" + spec.Reserved + "master)")}
