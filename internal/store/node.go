package store

import (
	"cmp"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// A node is one Redis master: its batcher, its heartbeat and its inbox.
type node struct {
	*batcher
	client  *redis.Client
	owns    func(lock string) bool
	stop    context.CancelFunc
	history atomic.Pointer[history]

	surveyed   atomic.Bool  // a heartbeat has come back, so the replicas are known
	replicas   atomic.Int64 // how many must acknowledge a lease
	loaded     atomic.Bool  // the server has the script
	subscribed atomic.Bool
	away       atomic.Bool // the last heartbeat failed
	beatNow    chan struct{}
	ackedUntil atomic.Int64 // where INFO is refused: until when replicas are assumed
}

// newNode prepares a node. The client's copy shares its connections, but gives
// up on one after the locker's timeout, so that a dead one soon frees its lane.
func newNode(e *env, client *redis.Client, h *history) *node {
	n := &node{client: client.WithTimeout(e.Timeout), beatNow: make(chan struct{}, 1)}
	n.history.Store(h)
	n.owns = func(string) bool { return true }
	// A fifth of the pool stays free for the application.
	lanes := min(max(client.Options().PoolSize*4/5, minLanes), 64)
	n.batcher = newBatcher(e, lanes, n.carry)
	return n
}

// start runs the node's goroutines until n.stop is called or the store stops.
func (n *node) start() *node {
	ctx, stop := context.WithCancel(n.ctx)
	n.stop = stop
	n.spawn(func() {
		defer n.retire()
		n.beat(ctx)
	})
	n.spawn(func() { n.listen(ctx) })
	return n
}

// Submit implements topology.
func (n *node) Submit(op *Op) error {
	if op.Verb == Acquire && n.history.Load().closed(op.Lease) {
		return ErrRestarted
	}
	return n.submit(op)
}

// Listening implements topology.
func (n *node) Listening(*Ticket) bool { return n.subscribed.Load() }

// nodes implements topology.
func (n *node) nodes() ([]*node, error) { return []*node{n}, nil }

// carry sends a batch for a lane. No lease counts before it is known whether
// replicas must acknowledge it.
func (n *node) carry(ops []*Op) {
	if !n.surveyed.Load() {
		if err := n.survey(); err != nil {
			for _, op := range ops {
				if blame(op, err); op.outcome == unknown {
					op.outcome = bounced // it was the survey that was sent
				}
			}
			return
		}
	}
	_ = n.exchange(ops) // each operation has its own error
}

// exchange runs a batch in one round trip, and sets each operation's reply.
// An empty batch only reads the clock. The error is that of the clock's call.
func (n *node) exchange(ops []*Op) error {
	ctx, cancel := context.WithTimeout(context.Background(), n.Timeout)
	defer cancel()

	h := n.history.Load()
	leases := len(ops) == 0 || slices.ContainsFunc(ops, (*Op).leases)
	witness := &call{clock: h.clock, seen: h.latest()}
	calls := n.split(ops, witness, leases)
	var replicas int64
	if leases {
		replicas = n.replicas.Load()
	}
	ackErr := n.transmit(ctx, calls, replicas)

	var witnessErr error
	for _, c := range calls {
		clock, err := c.decode()
		if err != nil {
			n.trouble(err)
		}
		if c != witness {
			continue
		}
		witnessErr = err
		if h.observe(clock, ackErr == nil && (leases || n.replicas.Load() == 0)) {
			n.dataLost()
		}
	}
	if leases {
		n.vet(ops, h, witnessErr, ackErr)
	}
	return witnessErr
}

// split divides a batch into calls. On a single server the witness, whose
// clock shows a loss of data, is the whole batch. On a cluster it is an empty
// call ahead of one call for each slot.
func (n *node) split(ops []*Op, witness *call, leases bool) []*call {
	if !n.cluster {
		for _, op := range ops {
			witness.add(op)
		}
		return []*call{witness}
	}
	calls := make([]*call, 0, len(ops)+1)
	if leases {
		calls = append(calls, witness)
	}
	var open *call // the call that the rest of this slot joins
	var slot uint16
	bySlot := func(a, b *Op) int { return cmp.Compare(a.Ticket.slot, b.Ticket.slot) }
	for _, op := range slices.SortedStableFunc(slices.Values(ops), bySlot) {
		alone := op.detour != detour{}
		if !alone && open != nil && slot == op.Ticket.slot {
			open.add(op)
			continue
		}
		// While a slot migrates, Redis runs a script only if all its keys are
		// on one side. An exclusive holder can do with the lock's key alone.
		c := &call{asking: op.detour.asking}
		if r := runOf(op); !op.detour.moving || r != frees && r != extends {
			c.clock = n.own(op.Ticket.slot, "clock")
		}
		c.add(op)
		calls = append(calls, c)
		if !alone {
			open, slot = c, op.Ticket.slot
		}
	}
	return calls
}

// transmit sends the calls on one connection, with a WAIT for the replicas
// behind them, and returns the error of the WAIT. Each call keeps its own.
func (n *node) transmit(ctx context.Context, calls []*call, replicas int64) error {
	load := !n.loaded.Load() && !n.loaded.Swap(true)
	if len(calls) == 1 && replicas == 0 && !calls[0].asking {
		_ = n.client.Process(ctx, calls[0].command(ctx, load))
		return nil
	}
	pipe := n.client.Pipeline()
	for i, c := range calls {
		if c.asking {
			pipe.Do(ctx, "asking")
		}
		_ = pipe.Process(ctx, c.command(ctx, load && i == 0))
	}
	if replicas == 0 {
		_, _ = pipe.Exec(ctx)
		return nil
	}
	wait := pipe.Do(ctx, "wait", replicas, millis(n.Timeout/2))
	_, _ = pipe.Exec(ctx)
	acks, err := wait.Int64()
	if err == nil && acks < replicas {
		err = errUnacked
	}
	return err
}

// vet takes back the leases that Redis gave but that must not count.
func (n *node) vet(ops []*Op, h *history, witnessErr, ackErr error) {
	if _, _, moved := redirection(witnessErr); moved {
		witnessErr = nil // the slot has left, so this server was alive to hand it over
	}
	var longest time.Duration
	for _, op := range ops {
		if op.leases() {
			longest = max(longest, op.Lease)
		}
	}
	closed, used := h.closed(longest), time.Duration(0)
	for _, op := range ops {
		switch {
		case !op.leases() || op.reply.Status != OK && op.reply.Status != Queued:
		case witnessErr != nil:
			op.fail(witnessErr, unknown)
		case closed && op.Verb != Renew && h.closed(op.Lease):
			op.fail(ErrRestarted, voided)
		case ackErr != nil:
			op.fail(ackErr, voided)
		default:
			used = max(used, op.Lease)
		}
	}
	if h.use(used) || ackErr != nil && len(ops) > 0 {
		signal(n.beatNow)
	}
}

// trouble reacts to the error of a call.
func (n *node) trouble(err error) {
	if redis.HasErrorPrefix(err, "NOSCRIPT") {
		n.loaded.Store(false)
		return
	}
	signal(n.remap)
}

func (n *node) dataLost() {
	n.Log.Error("routelock: Redis has lost its data; it grants nothing until the earlier leases have run out", "redis", n.client.Options().Addr)
	signal(n.beatNow)
	n.Listener.DataLost()
}

// signal wakes the goroutine behind c, unless it is already due to wake.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// pause waits for d or a signal, and says whether to go on.
func pause(ctx context.Context, d time.Duration, wake chan struct{}) bool {
	select {
	case <-ctx.Done():
		return false
	case <-wake:
	case <-time.After(d):
	}
	return true
}
