package store

import (
	"errors"
	"runtime"
	"slices"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

const (
	// maxBatch keeps one script call to about a millisecond of Redis's time.
	maxBatch = 1024
	// maxBacklog is how many acquires may wait for one server.
	maxBacklog = 1 << 16
	// minLanes lets Redis work on one batch while the next is gathered.
	minLanes = 2
	// laneSpacing is how much of the round trip earns one more lane.
	laneSpacing = 100 * time.Microsecond
	// stall is how long a batch may hold up the next, in case its connection died.
	stall = 10 * time.Millisecond
	// persistence is the least time for which a Release is tried again.
	persistence = time.Minute
)

// A batcher is the group commit for one server. Operations that are ready at
// the same moment leave together on one of a few lanes. It answers each by its
// deadline, whatever the lane's connection does, and owns all retries.
type batcher struct {
	*env
	send     func([]*Op) // sets each reply; called on many lanes at once
	resubmit func(*Op)   // routes a retry or an undo, perhaps to another batcher
	maxLanes int

	mu         sync.Mutex
	urgent     []*Op
	backlog    []*Op
	later      []*Op // backing off
	flying     []*lane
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
	b := &batcher{env: e, send: send, maxLanes: maxLanes}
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
	if !op.urgent() && len(b.backlog) >= maxBacklog {
		return errOverloaded
	}
	if op.Willing && !b.crowded && !b.gathering && len(b.flying)+len(b.urgent)+len(b.backlog) == 0 {
		b.gathering, op.Errand = true, b
	}
	b.enqueue(op, op.Start)
	return nil
}

// accept queues a retry or an undo. Those are never shed.
func (b *batcher) accept(op *Op) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.enqueue(op, spec.Now())
}

func (b *batcher) enqueue(op *Op, now spec.Instant) {
	if op.urgent() {
		b.urgent = append(b.urgent, op)
	} else {
		b.backlog = append(b.backlog, op)
	}
	if !op.answered {
		b.alarm.Set(op.Deadline)
	}
	b.dispatch(now)
}

// dispatch starts a lane on what is waiting, if one more may fly. Few lanes
// make large batches, which spare Redis; but with a long round trip an
// operation would then wait for a lane, so their number follows it.
func (b *batcher) dispatch(now spec.Instant) {
	if b.gathering || len(b.urgent)+len(b.backlog) == 0 || len(b.flying) >= b.maxLanes {
		return
	}
	if len(b.flying) >= minLanes+int(b.roundTrip/laneSpacing) && now < b.launched+stall {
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
	for _, queue := range []*[]*Op{&b.urgent, &b.backlog} {
		n := min(len(*queue), maxBatch-len(l.ops))
		l.ops = append(l.ops, (*queue)[:n]...)
		*queue = slices.Delete(*queue, 0, n)
	}
	b.gathering, b.crowded, b.launched = false, len(l.ops) > 1, spec.Now()
	b.flying = append(b.flying, l)
	b.dispatch(b.launched)
	return b.launched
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

// hear notes a reply. The estimate of the round trip drops at once and rises
// slowly, as it is meant to measure the network and not the load.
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

// setback decides what follows a failed attempt.
func (b *batcher) setback(op *Op, now spec.Instant, todo *followUp) {
	if op.outcome == unknown && op.Verb == Acquire {
		op.Ticket.unsure.Store(true)
	}
	if op.outcome == offline {
		b.outage = op.reply.Err
	}
	op.touched = op.touched || op.outcome >= voided
	op.migrating = op.detour.moving
	if op.outcome != bounced && op.outcome != unknown {
		b.answer(op, op.reply, todo)
	} else if now >= op.Deadline {
		b.timeOut(op, now, todo)
	}
	if op.answered && !b.persists(op, now) {
		return
	}
	op.notBefore = now + min(time.Duration(op.attempts/2)*10*time.Millisecond, 100*time.Millisecond)
	op.attempts = min(op.attempts+1, 100)
	if op.notBefore == now {
		todo.again = append(todo.again, op)
		return
	}
	b.later = append(b.later, op)
	b.alarm.Set(op.notBefore)
}

// persists says whether op goes on although nobody waits for it any more.
func (b *batcher) persists(op *Op, now spec.Instant) bool {
	return op.Verb == Release && now < op.Start+max(op.Lease, persistence) && b.ctx.Err() == nil &&
		!errors.Is(op.reply.Err, redis.ErrClosed) && !errors.As(op.reply.Err, new(scriptError))
}

func (b *batcher) answer(op *Op, result Result, todo *followUp) {
	if op.answered {
		return
	}
	op.answered, op.Result = true, result
	todo.answer = append(todo.answer, op)
	if op == b.trial {
		b.trial, b.trialUntil = nil, 0
	}
	switch {
	case op.Verb == Acquire && result.Status != OK && result.Status != Queued && op.touched:
		todo.again = append(todo.again, op.undo())
	case op.Verb == Release && result.Status == Lost && op.touched:
		op.Status = OK // the attempt whose reply was lost had released it
	}
}

func (b *batcher) timeOut(op *Op, now spec.Instant, todo *followUp) {
	err := errTimeout
	if op.migrating {
		err = errMigrating
	} else if op.Verb == Acquire && !op.answered && now >= b.heard+b.Timeout {
		b.outage = err
	}
	b.answer(op, failure(err), todo)
}

// patrol runs on the alarm. It answers what is overdue, and resumes what has
// backed off or is stuck behind a stalled lane.
func (b *batcher) patrol() {
	var todo followUp
	defer todo.run(b)
	b.mu.Lock()
	defer b.mu.Unlock()
	now, next := spec.Now(), spec.Never

	// overdue answers op if it is late, and says whether it can be dropped.
	overdue := func(op *Op) bool {
		if op.answered {
			return op.Verb != Release
		}
		if now < op.Deadline {
			next = min(next, op.Deadline)
			return false
		}
		b.timeOut(op, now, &todo)
		return op.Verb != Release
	}
	for _, l := range b.flying {
		for _, op := range l.ops {
			if op.Verb == Acquire && !op.answered && now >= op.Deadline {
				op.touched = true
				op.Ticket.unsure.Store(true)
			}
			overdue(op)
		}
	}
	b.urgent = slices.DeleteFunc(b.urgent, func(op *Op) bool { return overdue(op) || op.answered && now > op.Start+max(op.Lease, persistence) })
	b.backlog = slices.DeleteFunc(b.backlog, overdue)
	b.later = slices.DeleteFunc(b.later, func(op *Op) bool {
		if overdue(op) {
			return true
		}
		if now < op.notBefore {
			next = min(next, op.notBefore)
			return false
		}
		todo.again = append(todo.again, op)
		return true
	})

	b.alarm.Clear()
	b.alarm.Set(max(next, now+time.Millisecond)) // each patrol walks every queue
	b.dispatch(now)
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

// followUp is the work that must wait until the batcher's mutex is free.
type followUp struct{ again, answer []*Op }

func (f *followUp) run(b *batcher) {
	for _, op := range f.again {
		b.resubmit(op)
	}
	for _, op := range f.answer {
		finished := op.Status != Failed // one that failed may still be on a lane
		if op.Caller.Answer(op); finished {
			op.recycle()
		}
	}
	f.again, f.answer = slices.Delete(f.again, 0, len(f.again)), slices.Delete(f.answer, 0, len(f.answer))
}
