package store

import (
	"context"
	"slices"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// An op is one attempt at a Request.
type op struct {
	Request
	redirection
	run run
}

func newOp(req Request) op { return op{Request: req, run: runOf(&req)} }

// weight is roughly what the op costs Redis, where an uncontended lock costs 1.
func (o *op) weight() int {
	switch {
	case o.Verb == inspect && o.Fence > 0:
		return maxBatch
	case o.run == others:
		return 3
	case o.run == rewrites:
		return 2 + len(o.Data)/4096
	}
	return 1
}

// A batch is the operations that leave together, and share a deadline. It is the
// context of their exchange. Its batcher's mutex guards it until it is over.
type batch struct {
	ops      []op // once it has landed only their number counts, as the memory is used again
	weight   int
	deadline spec.Instant
	sent     spec.Instant // 0 until then

	// carrier is the context of a caller that carries the batch itself, and
	// abandoned is when that context was found to have ended.
	carrier   context.Context
	abandoned spec.Instant

	over    chan struct{}
	results []Result
}

// finish gives the callers their results, unless they have some already.
func (b *batch) finish(results []Result) {
	if b.results == nil {
		b.results = results
		close(b.over)
	}
}

func (b *batch) fail(err *Error) { b.finish(slices.Repeat([]Result{failure(err)}, len(b.ops))) }

func (b *batch) Deadline() (time.Time, bool) { return spec.Time(b.deadline), true }
func (b *batch) Done() <-chan struct{}       { return b.over }
func (b *batch) Value(any) any               { return nil }

func (b *batch) Err() error {
	select {
	case <-b.over:
		return context.DeadlineExceeded
	default:
		return nil
	}
}

// A queue is batches of one kind that have yet to leave, oldest first.
type queue struct {
	batches []*batch
	ops     int // in those batches
	// Of its batches that have left, how many are not back, and their weight.
	flying, load int
}

func (q *queue) pop() *batch {
	batch := q.batches[0]
	q.batches, q.ops = slices.Delete(q.batches, 0, 1), q.ops-len(batch.ops)
	return batch
}

// A receipt stands for an op in a batch, or for its refusal.
type receipt struct {
	batch   *batch
	index   int
	refusal *Error
}

// wait returns the op's result, by the batch's deadline whatever its connection
// does, unless done is closed first.
func (r receipt) wait(done <-chan struct{}) (_ Result, answered bool) {
	if r.refusal != nil {
		return failure(r.refusal), true
	}
	if done == nil {
		<-r.batch.over // much cheaper than a select
	} else {
		select {
		case <-r.batch.over:
		case <-done:
			return Result{}, false
		}
	}
	return r.batch.results[r.index], true
}
