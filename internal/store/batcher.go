package store

import (
	"context"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

const (
	// maxBatch is the most weight in a batch. It keeps one script call under
	// 3,999 arguments, and to a few milliseconds of Redis's time.
	maxBatch = 768
	// minGood is the fewest operations in a good batch; see isGood.
	minGood = 8
	// maxBacklog is how many operations may wait for one server.
	maxBacklog = 1 << 16
	// congestion is the backlog at which acquires are shed for their age too.
	congestion = 2048
	// laneSpacing is how much of the round trip earns one more lane, up to maxLanes.
	laneSpacing = 100 * time.Microsecond
	maxLanes    = 64
	// stall is how long a batch may hold up the next, in case its connection
	// died. Then one of the spareLanes is used.
	stall      = 10 * time.Millisecond
	spareLanes = 16
	// fewCallers is the most that gain by each carrying a batch of their own.
	fewCallers = 3
	// shortLink is the longest round trip at which a caller carries its own batch, and
	// interruptAfter how long Redis has to answer once its context is found to have ended.
	shortLink, interruptAfter = time.Millisecond, 20 * time.Millisecond
)

// A server is where a batcher's batches go.
type server interface {
	// exchange returns each op's result. It is called on many lanes at once.
	exchange(ctx context.Context, ops []op) []Result
	// isReady says whether exchange would start at once and, if that is asked,
	// whether it could be interrupted at little cost.
	isReady(interruptible bool) bool
	// interrupt makes the exchanges that are under way fail.
	interrupt()
}

// A batcher is the group commit for one server. Operations that are ready at
// the same moment leave together on one of a few lanes, which are goroutines
// that carry one batch at a time.
type batcher struct {
	timeout time.Duration
	server  server
	wake    chan struct{} // idle lanes wait here
	stopped <-chan struct{}

	mu        sync.Mutex
	renewals  queue // with waiters' polls
	backlog   queue // all else
	lastLeft  *queue
	flying    []*batch // in the order in which they left
	spare     [][]op   // the memory of batches that have landed
	gathering bool     // a lane is about to take a batch
	watching  bool     // watch is due to run

	// now is the time as last read: for each batch, and by watch. That is exact
	// enough for the ages of batches, and spares each operation a reading.
	now spec.Instant

	// underWay is the operations that are queued or flying, and peak the most
	// that were since watch last ran.
	underWay, peak, lastPeak int

	roundTrip time.Duration
	lag       atomic.Int64 // how long replicas took to acknowledge the last heartbeat
	heard     spec.Instant // the last reply
	outage    *Error       // set while the server is not answering
	trial     *batch       // has the one acquire that is let through meanwhile
}

func newBatcher(timeout time.Duration, stopped <-chan struct{}, s server) *batcher {
	return &batcher{timeout: timeout, server: s, wake: make(chan struct{}), stopped: stopped}
}

// submit puts op in a batch, or sheds it. While callers are few, one that has
// only this op carries the batch itself: on a short link, waking a lane and being
// woken by it would take half as long as the round trip.
func (b *batcher) submit(ctx context.Context, op *op, only bool) receipt {
	b.mu.Lock()
	if op.Verb == Acquire {
		if err := b.shed(); err != nil {
			b.mu.Unlock()
			return receipt{refusal: err}
		}
	}
	carry := only && b.mayCarry(ctx)
	r := b.join(op, only)
	if op.Verb == Acquire && b.outage != nil {
		b.trial = r.batch
	}
	if carry {
		r.batch.carrier = ctx
		b.carry()
	}
	b.dispatch()
	b.mu.Unlock()
	return r
}

// The methods from here to hear need the mutex, but for watch and lane, which take it.

// mayCarry says whether a new batch would be the next to leave, and soon be back.
func (b *batcher) mayCarry(ctx context.Context) bool {
	return b.demand() <= fewCallers && !b.gathering && b.renewals.ops+b.backlog.ops == 0 && b.renewals.load+b.backlog.load < maxBatch &&
		b.outage == nil && b.roundTrip > 0 && b.roundTrip < shortLink && b.server.isReady(ctx.Done() != nil)
}

// shed returns why an acquire should fail at once, or nil.
func (b *batcher) shed() *Error {
	switch {
	case b.outage != nil && b.trial != nil && b.trial.results == nil:
		return b.outage
	case b.backlog.ops >= maxBacklog, b.congested(b.timeout / 4):
		return errOverloaded
	}
	return nil
}

// age is how long ago a batch was opened.
func (b *batcher) age(batch *batch) time.Duration { return b.now + b.timeout - batch.deadline }

// congested says whether the backlog is long, and its head older than age.
func (b *batcher) congested(age time.Duration) bool {
	return b.backlog.ops >= congestion && b.age(b.backlog.batches[0]) > age
}

// isGood says whether a batch has little to gain by waiting for company. Callers
// that are spread over three batches keep Redis at work on one while those of
// another run; but a small batch costs more to send than that gains.
func (b *batcher) isGood(batch *batch) bool {
	return len(batch.ops) >= max(minGood, (b.demand()+2)/3) || batch.weight >= maxBatch/2
}

// mayGrow says whether the queue's first batch would gain by waiting. One with another
// behind it takes no more operations, however small it is.
func (b *batcher) mayGrow(q *queue) bool { return len(q.batches) == 1 && !b.isGood(q.batches[0]) }

// demand is the most operations that have lately been under way at once.
func (b *batcher) demand() int { return max(b.peak, b.lastPeak) }

// join adds op to the last batch of its queue, unless that is full or has used up
// a good part of its time. While few are under way a good batch is full too, but
// the operations of one caller stay together.
func (b *batcher) join(o *op, only bool) receipt {
	queue, weight := &b.backlog, o.weight()
	if o.Verb == Renew {
		queue = &b.renewals
	}
	queue.ops++
	b.underWay++
	b.peak = max(b.peak, b.underWay)
	var last *batch
	if n := len(queue.batches); n > 0 {
		last = queue.batches[n-1]
	}
	if last == nil || last.weight+weight > maxBatch || b.age(last) > b.timeout/10 ||
		only && b.isGood(last) && len(b.flying)+len(queue.batches) < 2*b.goodLanes() {
		b.now = spec.Now()
		last = &batch{deadline: b.now + b.timeout, over: make(chan struct{})}
		if n := len(b.spare); n > 0 {
			last.ops, b.spare = b.spare[n-1], b.spare[:n-1]
		}
		queue.batches = append(queue.batches, last)
		if !b.watching {
			b.watching = true
			time.AfterFunc(b.watchEvery(), b.watch)
		}
	}
	last.ops, last.weight = append(last.ops, *o), last.weight+weight
	return receipt{batch: last, index: len(last.ops) - 1}
}

// watch is the batcher's one timer, and runs for as long as any batch is not over.
// It fails those that are late, lets others pass one that has stalled, and frees carriers.
func (b *batcher) watch() {
	b.mu.Lock()
	defer b.mu.Unlock()
	now := spec.Now()
	b.now = now
	for _, queue := range []*queue{&b.renewals, &b.backlog} {
		for queue.ops > 0 && now >= queue.batches[0].deadline {
			b.drop(queue, errTimeout)
		}
	}
	next := spec.Never
	for _, batch := range slices.Concat(b.flying, b.renewals.batches, b.backlog.batches) {
		if batch.sent != 0 && now >= batch.deadline {
			batch.fail(errTimeout.after(unknown))
		}
		if batch.results == nil {
			next = min(next, batch.deadline, now+b.watchEvery())
		}
		// go-redis does not interrupt a read. So if a carrier's context has ended and
		// the answer does not follow, the connections are closed to set it free.
		switch {
		case batch.carrier == nil || batch.carrier.Err() == nil:
		case batch.abandoned == 0:
			batch.abandoned = now
		case now >= batch.abandoned+interruptAfter:
			batch.carrier = nil
			b.roundTrip = max(b.roundTrip, shortLink) // until a reply shows that the link is still short
			b.server.interrupt()
		}
	}
	b.peak, b.lastPeak = b.underWay, b.peak
	if b.watching = next != spec.Never; b.watching {
		time.AfterFunc(next-now, b.watch)
		b.dispatch()
	}
}

func (b *batcher) watchEvery() time.Duration { return min(stall, b.timeout/10) }

// lanes is how many batches may be in flight before the next must be a good one.
// Few lanes make large batches, which spare Redis; but with a long round trip an
// operation would then wait for a lane, so their number follows it. And a few
// callers, who could not fill a second batch, would just take turns on one lane.
func (b *batcher) lanes() int {
	least := 1
	if b.demand() < 2*minGood {
		least = 2
	}
	return min(max(least, int(b.roundTrip/laneSpacing)), maxLanes)
}

// goodLanes is how many good batches may be in flight.
func (b *batcher) goodLanes() int { return 2*b.lanes() + 2 }

// maxLoad is how much of the backlog's weight may be in flight. A batch that only waits
// for slow replicas is no work for Redis, so there may be more of those.
func (b *batcher) maxLoad() int {
	return max(b.lanes(), 2, min(int(time.Duration(b.lag.Load())/stall), spareLanes)) * maxBatch
}

// next returns the queue whose first batch could leave, or nil. Neither can use up the
// other's lanes, and they take turns until renewals fall behind. A renewal finds little
// work ahead of it in Redis.
func (b *batcher) next() *queue {
	lanes := b.lanes()
	others := b.backlog.ops > 0 && b.backlog.flying < lanes+spareLanes && b.backlog.load < b.maxLoad()
	switch {
	case others && b.lastLeft == &b.renewals && (b.renewals.ops == 0 || b.age(b.renewals.batches[0]) < b.timeout/4):
		return &b.backlog
	case b.renewals.ops > 0 && b.renewals.flying < lanes+spareLanes:
		return &b.renewals
	case others:
		return &b.backlog
	}
	return nil
}

// drop fails the first batch of a queue.
func (b *batcher) drop(queue *queue, err *Error) {
	batch := queue.pop()
	b.underWay -= len(batch.ops)
	batch.fail(err)
}

// reserve says whether a lane should now take a batch, and notes that one will.
func (b *batcher) reserve() bool {
	if b.gathering {
		return false
	}
	queue, lanes := b.next(), b.lanes()
	if queue == nil {
		return false
	}
	if !b.mayGrow(queue) {
		lanes = b.goodLanes()
	}
	b.gathering = len(b.flying) < lanes || b.now >= b.flying[len(b.flying)-1].sent+stall
	return b.gathering
}

// dispatch wakes or starts a lane, if a batch should leave.
func (b *batcher) dispatch() {
	if !b.reserve() {
		return
	}
	select {
	case b.wake <- struct{}{}:
	default:
		go b.lane()
	}
}

// lane carries the batch that was reserved for it, and any that are due when it is
// back. Then it waits to be woken for another.
func (b *batcher) lane() {
	for {
		b.mu.Lock()
		for reserved := true; reserved; reserved = b.reserve() {
			b.gather()
			b.carry()
		}
		b.mu.Unlock()
		select {
		case <-b.wake:
		case <-b.stopped:
			return
		}
	}
}

// gather lets the callers that are ready to run join the batch that is reserved.
func (b *batcher) gather() {
	if queue := b.next(); queue != nil && b.mayGrow(queue) && b.demand() > 1 {
		b.mu.Unlock()
		runtime.Gosched()
		b.mu.Lock()
	}
	b.gathering, b.now = false, spec.Now()
}

// carry takes the next batch to Redis and back, without the mutex while it is away.
func (b *batcher) carry() {
	// An acquire that is sent too late to be answered costs Redis an undo as well.
	for b.congested(b.timeout / 2) {
		b.drop(&b.backlog, errOverloaded)
	}
	queue := b.next()
	if queue == nil {
		return
	}
	batch := queue.pop()
	batch.sent, b.flying, b.lastLeft = b.now, append(b.flying, batch), queue
	queue.flying, queue.load = queue.flying+1, queue.load+batch.weight
	b.dispatch()

	b.mu.Unlock()
	results := b.server.exchange(batch, batch.ops)
	b.mu.Lock()
	queue.flying, queue.load = queue.flying-1, queue.load-batch.weight
	b.land(batch, results)
}

func (b *batcher) land(landed *batch, results []Result) {
	b.now = spec.Now()
	b.flying = slices.DeleteFunc(b.flying, func(other *batch) bool { return other == landed })
	b.underWay -= len(landed.ops)
	if clear(landed.ops); len(b.spare) <= b.goodLanes() {
		b.spare = append(b.spare, landed.ops[:0])
	}
	switch {
	case slices.ContainsFunc(results, func(r Result) bool { return r.Err == nil }):
		b.hear(b.now, b.now-landed.sent)
	case results[0].Err.Kind == Outage && b.now >= landed.deadline && b.heard < landed.sent:
		b.outage = errTimeout
	}
	landed.finish(results)
}

// hear notes a reply. The round trip is the least seen, as it is meant to
// measure the network and not the load.
func (b *batcher) hear(now spec.Instant, roundTrip time.Duration) {
	b.heard, b.outage, b.trial = now, nil, nil
	if b.roundTrip == 0 || roundTrip < b.roundTrip {
		b.roundTrip = roundTrip
	}
}

// report takes the outcome of a heartbeat. It lets the estimate of the round
// trip rise again, after a failover to a server that is further away.
func (b *batcher) report(roundTrip time.Duration, err *Error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if err == nil {
		b.roundTrip += b.roundTrip / 2
		b.hear(spec.Now(), roundTrip)
	} else if err.Kind == Outage && (err.effect == none || spec.Now() >= b.heard+b.timeout) {
		b.outage = errorf(Outage, "%w", err.cause)
	}
}

// isDown says whether the server has stopped answering.
func (b *batcher) isDown() bool {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.outage != nil
}
