package store

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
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
	flushed    atomic.Bool  // the server does not have the script
	subscribed atomic.Bool
	away       atomic.Bool // the last heartbeat failed
	beatNow    chan struct{}
	replicated atomic.Pointer[sighting]

	// Only a cluster's nodes change their witness.
	witnesses *witnesses
	proposed  atomic.Uint32
	changing  sync.Mutex
}

// newNode prepares a node. The client's copy shares its connections, but gives
// up on one after the locker's timeout, so that a dead one soon frees its lane.
func newNode(e *env, client *redis.Client, h *history) *node {
	n := &node{client: client.WithTimeout(e.Timeout), beatNow: make(chan struct{}, 1)}
	n.client.Options().ContextTimeoutEnabled = true // on the copy's own options
	n.history.Store(h)
	n.owns = func(string) bool { return true }
	// A fifth of the pool stays free for the application.
	lanes := min(client.Options().PoolSize*4/5, 64)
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
	op.Willing = op.Willing && n.surveyed.Load() // a survey takes several exchanges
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
	_ = n.exchange(n.history.Load(), ops) // each operation has its own error
}

// exchange runs a batch in one round trip, and sets each operation's reply.
// An empty batch only reads h's clock. The error is that of the clock's call.
func (n *node) exchange(h *history, ops []*Op) error {
	ctx, cancel := context.WithTimeout(context.Background(), n.Timeout)
	defer cancel()

	leases := len(ops) == 0 || slices.ContainsFunc(ops, (*Op).leases)
	witness := &call{clock: h.clock, seen: h.latest(), reloads: n.flushed.Load() && n.flushed.Swap(false)}
	calls := n.split(ops, witness, leases || witness.reloads)
	var replicas int64
	if leases {
		replicas = n.replicas.Load()
	}
	start := spec.Now()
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
		var lost bool
		if witnessErr = err; err == nil {
			lost = h.observe(clock, start, ackErr == nil && (leases || n.replicas.Load() == 0))
		} else if isRedirection(err) && h == n.history.Load() {
			lost = h.unwitnessed()
		}
		if lost {
			n.dataLost()
		}
	}
	if leases {
		n.vet(ops, h, start, witnessErr, ackErr)
	}
	return witnessErr
}

// read checks h against its clock.
func (n *node) read(h *history) error {
	err := n.exchange(h, nil)
	if redis.HasErrorPrefix(err, "NOSCRIPT") {
		return n.exchange(h, nil)
	}
	return err
}

// transmit sends the calls on one connection, with a WAIT for the replicas
// behind them, and returns the error of the WAIT. Each call keeps its own.
func (n *node) transmit(ctx context.Context, calls []*call, replicas int64) error {
	if len(calls) == 1 && replicas == 0 && !calls[0].asking {
		_ = n.client.Process(ctx, calls[0].command(ctx, calls[0].reloads))
		return nil
	}
	pipe := n.client.Pipeline()
	for i, c := range calls {
		if c.asking {
			pipe.Do(ctx, "asking")
		}
		// The witness may be redirected, and then loads nothing.
		_ = pipe.Process(ctx, c.command(ctx, calls[0].reloads && i <= 1))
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
func (n *node) vet(ops []*Op, h *history, start spec.Instant, witnessErr, ackErr error) {
	closed, used := h.closed(unheardLease), time.Duration(0) // closed to any lease at all
	for _, op := range ops {
		switch {
		case !op.leases() || op.reply.Status != OK && op.reply.Status != Queued:
		case witnessErr != nil && !isRedirection(witnessErr):
			op.fail(witnessErr, unknown)
		case closed && op.Verb != Renew && h.closed(op.Lease):
			op.fail(ErrRestarted, voided)
		case ackErr != nil && op.reply.Status == Queued:
			op.fail(errUnackedPlace, voided)
		case ackErr != nil:
			op.fail(ackErr, voided)
		default:
			used = max(used, op.Lease)
		}
	}
	if h.use(used, start) || ackErr != nil && len(ops) > 0 {
		signal(n.beatNow)
	}
}

// trouble reacts to the error of a call.
func (n *node) trouble(err error) {
	if redis.HasErrorPrefix(err, "NOSCRIPT") {
		n.flushed.Store(true)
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
