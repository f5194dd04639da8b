package store

import (
	"errors"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// This file is the half of the batcher that ends operations: their answers,
// deadlines, retries and undos.

// persistence is the least time for which a Release is tried again.
const persistence = time.Minute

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

// wanted says whether op is worth sending although nobody waits for it any more.
func wanted(op *Op, now spec.Instant) bool {
	return op.Verb == Release && now < op.Start+max(op.Lease, persistence)
}

// persists says whether such an op is worth sending again after a failure.
func (b *batcher) persists(op *Op, now spec.Instant) bool {
	return wanted(op, now) && b.ctx.Err() == nil && !errors.Is(op.reply.Err, redis.ErrClosed) && !errors.As(op.reply.Err, new(scriptError))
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
		todo.again = append(todo.again, undo(op.Ticket, op.Lease))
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
			return !wanted(op, now)
		}
		if now < op.Deadline {
			next = min(next, op.Deadline)
			return false
		}
		b.timeOut(op, now, &todo)
		return !wanted(op, now)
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
	for i, queue := range b.queues {
		b.queues[i] = slices.DeleteFunc(queue, overdue)
	}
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
