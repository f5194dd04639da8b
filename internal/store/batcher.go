package store

import (
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

const (
	// maxBatch keeps one script call to about two milliseconds of Redis's time.
	maxBatch = 1024
	// maxBacklog is how many acquires may wait for one server.
	maxBacklog = 1 << 16
	// congestion is the backlog at which acquires are shed for their age too.
	congestion = 2 * maxBatch
	// minLanes lets Redis work on one batch while the next is gathered.
	minLanes = 2
	// laneSpacing is how much of the round trip earns one more lane.
	laneSpacing = 100 * time.Microsecond
	// stall is how long a batch may hold up the next, in case its connection died.
	stall = 10 * time.Millisecond
)

// The queues, in the order in which they are served.
const (
	renewals = iota
	releases
	backlog // acquires, and operators' questions
	queueCount
)

func queueOf(op *Op) int {
	switch op.Verb {
	case Check, Renew:
		return renewals
	case Release:
		return releases
	}
	return backlog
}

// A batcher is the group commit for one server. Operations that are ready at
// the same moment leave together on one of a few lanes. It answers each by its
// deadline, whatever the lane's connection does, and owns all retries.
type batcher struct {
	*env
	send     func([]*Op) // sets each reply; called on many lanes at once
	resubmit func(*Op)   // routes a retry or an undo, perhaps to another batcher
	maxLanes int

	mu         sync.Mutex
	queues     [queueCount][]*Op
	later      []*Op // backing off
	flying     []*lane
	load       int // operations on the flying lanes
	idle       []*lane
	gathering  bool // a lane is about to take what is waiting
	crowded    bool // the last batch had company, so more is probably coming
	retired    bool
	launched   spec.Instant
	heard      spec.Instant // the last reply
	roundTrip  time.Duration
	outage     error // set while the server is not answering
	trial      *Op   // the one acquire that is let through meanwhile
	trialUntil spec.Instant
	alarm      spec.Alarm
}

// A lane is a goroutine that carries one batch at a time. It ends when it has
// nothing to carry and the batcher has retired.
type lane struct {
	ops  []*Op
	todo followUp
	wake chan bool // nil on an errand
}

func newBatcher(e *env, maxLanes int, send func([]*Op)) *batcher {
	b := &batcher{env: e, send: send, maxLanes: max(maxLanes, minLanes+1)}
	b.resubmit = b.accept
	b.alarm = spec.NewAlarm(b.patrol)
	return b
}

// submit queues a new operation, or sheds it.
func (b *batcher) submit(op *Op) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	if op.Verb == Acquire && b.outage != nil {
		if op.Start < b.trialUntil {
			return b.outage
		}
		b.trial, b.trialUntil = op, op.Deadline
	}
	if queueOf(op) == backlog && (len(b.queues[backlog]) >= maxBacklog || b.congested(op.Start, b.Timeout/4)) {
		return errOverloaded
	}
	if op.Willing && !b.crowded && !b.gathering && len(b.flying) == 0 && b.ready() == 0 {
		b.gathering, op.Errand = true, b
	}
	b.enqueue(op, op.Start)
	return nil
}

// congested says whether the backlog is long, and its head older than age.
func (b *batcher) congested(now spec.Instant, age time.Duration) bool {
	return len(b.queues[backlog]) >= congestion && now-b.queues[backlog][0].Start > age
}

// accept queues a retry or an undo. Those are never shed.
func (b *batcher) accept(op *Op) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.enqueue(op, spec.Now())
}

func (b *batcher) enqueue(op *Op, now spec.Instant) {
	queue := &b.queues[queueOf(op)]
	*queue = append(*queue, op)
	if !op.answered {
		b.alarm.Set(op.Deadline)
	}
	b.dispatch(now)
}

// lanes is how many batches should be in flight. Few lanes make large batches,
// which spare Redis; but with a long round trip an operation would then wait
// for a lane, so their number follows it.
func (b *batcher) lanes() int { return max(minLanes, int(b.roundTrip/laneSpacing)) }

// room is how many operations besides renewals may leave now. A renewal always
// finds a free lane, and little work ahead of it in Redis.
func (b *batcher) room() int {
	if len(b.flying) >= b.maxLanes-1 {
		return 0
	}
	return max(b.lanes()*maxBatch-b.load, 0)
}

// ready is how many operations could leave now.
func (b *batcher) ready() int {
	return len(b.queues[renewals]) + min(len(b.queues[releases])+len(b.queues[backlog]), b.room())
}

// dispatch starts a lane on what is ready, if one more may fly.
func (b *batcher) dispatch(now spec.Instant) {
	if b.gathering || b.ready() == 0 || len(b.flying) >= b.maxLanes {
		return
	}
	if len(b.flying) >= b.lanes() && now < b.launched+stall {
		b.alarm.Set(b.launched + stall)
		return
	}
	b.gathering = true
	yield := b.crowded || len(b.flying) > 0
	if n := len(b.idle) - 1; n >= 0 {
		b.idle[n].wake <- yield
		b.idle = b.idle[:n]
		return
	}
	l := &lane{wake: make(chan bool, 1)}
	l.wake <- yield
	b.spawn(func() { b.drive(l) })
}

func (b *batcher) drive(l *lane) {
	for yield := range l.wake {
		if yield {
			runtime.Gosched() // let the callers that are ready to run join this batch
		}
		b.trip(l)
	}
}

// Run implements Errand.
func (b *batcher) Run() { b.trip(new(lane)) }

// trip carries what is waiting to Redis, and answers it.
func (b *batcher) trip(l *lane) {
	start := b.launch(l)
	l.todo.run(b)
	if len(l.ops) > 0 {
		b.send(l.ops)
	}
	b.land(l, start, &l.todo)
	l.todo.run(b)
	b.park(l)
}

func (b *batcher) launch(l *lane) spec.Instant {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := spec.Now()
	// An acquire that is sent too late to be answered costs Redis an undo as well.
	for ; b.congested(now, b.Timeout/2); b.queues[backlog] = b.queues[backlog][1:] {
		b.answer(b.queues[backlog][0], failure(errOverloaded), &l.todo)
	}
	size := min(b.ready(), maxBatch)
	for i, queue := range b.queues {
		n := min(len(queue), size-len(l.ops))
		l.ops = append(l.ops, queue[:n]...)
		b.queues[i] = slices.Delete(queue, 0, n)
	}
	b.gathering, b.crowded, b.launched = false, size > 1, now
	b.flying, b.load = append(b.flying, l), b.load+size
	b.dispatch(now)
	return now
}

func (b *batcher) land(l *lane, start spec.Instant, todo *followUp) {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := spec.Now()
	if slices.ContainsFunc(l.ops, func(op *Op) bool { return op.reply.Status != Failed }) {
		b.hear(now, now-start)
	}
	for _, op := range l.ops {
		if op.reply.Status == Failed {
			b.setback(op, now, todo)
		} else {
			b.answer(op, op.reply, todo)
		}
	}
	b.load -= len(l.ops)
	l.ops = slices.Delete(l.ops, 0, len(l.ops))
	b.flying = slices.DeleteFunc(b.flying, func(f *lane) bool { return f == l })
}

func (b *batcher) park(l *lane) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case l.wake == nil:
	case b.retired:
		close(l.wake)
	default:
		b.idle = append(b.idle, l)
	}
	b.dispatch(spec.Now())
}

// hear notes a reply. The round trip is the least seen, as it is meant to
// measure the network and not the load.
func (b *batcher) hear(now spec.Instant, roundTrip time.Duration) {
	b.heard, b.outage, b.trial, b.trialUntil = now, nil, nil, 0
	if b.roundTrip == 0 || roundTrip < b.roundTrip {
		b.roundTrip = roundTrip
	}
}

// heartbeat notes the reply to an empty batch. It lets the estimate of the
// round trip rise again, after a failover to a server that is further away.
func (b *batcher) heartbeat(roundTrip time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.roundTrip += b.roundTrip / 2
	b.hear(spec.Now(), roundTrip)
}

// retire ends the idle lanes. What is queued, now or later, is still carried.
func (b *batcher) retire() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.retired = true
	for _, l := range b.idle {
		close(l.wake)
	}
	b.idle = nil
}
