package store

import (
	"errors"
	"sync"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// Verb says what an Op asks of Redis.
type Verb uint8

const (
	// Acquire takes the key or, if the ticket queues, a place in its line.
	// One that fails with an error leaves nothing behind: the store undoes it.
	Acquire Verb = iota
	// Check extends a waiter's lease, and finds out whether it was granted.
	Check
	// Renew extends a holder's lease.
	Renew
	// Release ends a hold or a wait. If it fails, the store goes on trying.
	Release
	// Revoke stops the renewal of the grant with the Op's Fence.
	Revoke
	// Inspect reads who holds the key.
	Inspect
)

// Status is Redis's answer to an Op. The values are those of batch.lua.
type Status uint8

// The answers. Lost means that Redis knows no such grant or waiter.
const (
	OK Status = iota
	Busy
	Queued
	Done
	Lost
	Failed
	again // a span handed it back
)

// A Caution is a failure while Redis is up and the key may well be held. It is
// no ground for running unlocked.
type Caution string

func (c Caution) Error() string { return string(c) }

// ErrRestarted fails an Acquire while leases that Redis forgot may be running.
const ErrRestarted Caution = "redis lost its data: waiting for the earlier leases to run out"

const (
	errMigrating    Caution = "the key's slot is migrating"
	errUnackedPlace Caution = "the key is held, and too few replicas acknowledged the wait for it"
)

var (
	errTimeout    = errors.New("redis did not answer in time")
	errOverloaded = errors.New("too many acquires are waiting for redis")
	errAlone      = errors.New("the key needs a call of its own")
	errUnacked    = errors.New("too few replicas acknowledged the write")
)

// An Op is one request about one key. After Submit it belongs to the store,
// which calls Caller.Answer once, by Deadline, with no mutex of its own held.
type Op struct {
	Verb     Verb
	Ticket   *Ticket
	Lease    time.Duration
	Keep     time.Duration // Release: how long the key answers Done
	Fence    int64         // Revoke: the target. Renew: one to adopt, or 0. Release: 0 for a waiter.
	Start    spec.Instant  // a lease that the Op obtains lasts until Start+Lease at least
	Deadline spec.Instant
	Caller   Caller
	// Willing says that the caller can wait until Deadline, come what may. If
	// Submit then sets Errand, the caller must run it, with no mutex held.
	Willing bool
	Errand  Errand
	Result

	// Only the lane that carries the Op uses these.
	reply   Result
	outcome outcome
	detour  detour

	// The mutex of the batcher that has the Op guards these.
	pooled    bool
	answered  bool
	touched   bool // an attempt may have changed something
	migrating bool // an attempt found its slot migrating
	attempts  uint8
	notBefore spec.Instant
}

// An Errand is a batch for its caller to carry to Redis. For a lone operation
// that is much quicker than waking another goroutine, and being woken by it.
type Errand interface{ Run() }

var spareOps = sync.Pool{New: func() any { return new(Op) }}

// NewOp returns an empty Op, which the store may reuse once it is answered.
func NewOp() *Op {
	op := spareOps.Get().(*Op)
	op.pooled = true
	return op
}

func (op *Op) recycle() {
	if op.pooled {
		*op = Op{}
		spareOps.Put(op)
	}
}

// A Caller receives the answer to its Op.
type Caller interface{ Answer(op *Op) }

// Result is the answer to an Op.
type Result struct {
	Status  Status
	Number  int64         // OK: the fence. Queued: the place, which rises with arrival.
	Expires time.Duration // Queued: what is left of the holder's lease; negative if unknown
	Err     error         // Failed
	State   *State        // Inspect
}

func failure(err error) Result { return Result{Status: Failed, Err: err} }

// outcome is what an attempt that failed did to Redis.
type outcome uint8

const (
	refused outcome = iota // nothing, and trying again will not help
	offline                // nothing: there was no connection
	bounced                // nothing, and the next attempt may pass
	voided                 // it ran, but must not count
	unknown                // it may have run, or may still
)

// detour is how an Op reaches its key while a cluster's slots move.
type detour struct {
	addr   string // the node that Redis named
	asking bool
	moving bool // the slot is migrating
}

func (op *Op) fail(err error, o outcome) { op.reply, op.outcome = failure(err), o }

// leases says whether the Op obtains or extends a lease.
func (op *Op) leases() bool { return op.Verb <= Renew }

// bare says whether the Op can do with its lock's key alone: an exclusive
// holder's can. While a slot migrates, Redis runs a script only if all its keys
// exist on one side.
func (op *Op) bare() bool {
	return op.detour.moving && (runOf(op) == extends || runOf(op) == frees && op.Fence != 0)
}

// undo returns a Release that nobody waits for.
func undo(t *Ticket, lease time.Duration) *Op {
	return &Op{Verb: Release, Ticket: t, Lease: lease, Start: spec.Now(), answered: true}
}
