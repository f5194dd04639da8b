package store

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// These tests run on synctest's fake clock, against a server that is a function.

type serverFunc func(context.Context, []op) []Result

func (f serverFunc) exchange(ctx context.Context, ops []op) []Result { return f(ctx, ops) }
func (serverFunc) isReady(bool) bool                                 { return true }
func (serverFunc) interrupt()                                        {}

func slowServer(exchange time.Duration) serverFunc {
	return func(_ context.Context, ops []op) []Result {
		time.Sleep(exchange)
		return make([]Result, len(ops))
	}
}

// wantSuccess gives every batch the time to land, and fails if any op did.
func wantSuccess(t *testing.T, receipts []receipt) {
	t.Helper()
	time.Sleep(time.Minute)
	for i, r := range receipts {
		if result, _ := r.wait(nil); result.Err != nil {
			t.Fatalf("%d of %d: %v", i, len(receipts), result.Err)
		}
	}
}

func testOp(verb Verb) *op {
	return &op{Verb: verb, Fence: 1, Ticket: &Ticket{limit: 1}}
}

func TestBatchIsAnsweredByItsDeadlineWhateverItsConnectionDoes(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBatcher(time.Second, t.Context().Done(), serverFunc(func(_ context.Context, ops []op) []Result {
			<-t.Context().Done()
			return make([]Result, len(ops))
		}))
		start := time.Now()
		result, _ := b.submit(t.Context(), testOp(Acquire), false).wait(nil)
		if time.Since(start) != time.Second || result.Err == nil || result.Err.effect != unknown {
			t.Fatalf("%+v after %v", result, time.Since(start))
		}
	})
}

func TestRenewalPassesABacklogThatIsShed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		largest := make(chan int, 1000)
		b := newBatcher(time.Minute, t.Context().Done(), serverFunc(func(_ context.Context, ops []op) []Result {
			if largest <- len(ops); ops[0].Verb == Acquire {
				<-t.Context().Done()
			}
			return make([]Result, len(ops))
		}))
		accepted := 0
		for ; b.submit(t.Context(), testOp(Acquire), false).refusal == nil; accepted++ {
			if accepted > 2*maxBacklog {
				t.Fatal("nothing is shed")
			}
		}
		start := time.Now()
		if result, _ := b.submit(t.Context(), testOp(Renew), false).wait(nil); result.Err != nil || time.Since(start) > time.Second {
			t.Fatalf("%+v after %v", result, time.Since(start))
		}
		for range len(largest) {
			if size := <-largest; size > maxBatch {
				t.Fatalf("a batch of %d", size)
			}
		}
	})
}

// The acquires have filled the lanes of a link that seemed longer than it is.
func TestRenewalFindsALaneAfterTheirNumberFalls(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBatcher(time.Minute, t.Context().Done(), serverFunc(func(_ context.Context, ops []op) []Result {
			if ops[0].Verb == Acquire {
				<-t.Context().Done()
			}
			return make([]Result, len(ops))
		}))
		b.report(8*laneSpacing, nil)
		for range 2 * spareLanes {
			b.submit(t.Context(), testOp(Acquire), false)
			time.Sleep(2 * stall)
		}
		b.report(laneSpacing, nil)
		start := time.Now()
		if result, _ := b.submit(t.Context(), testOp(Renew), false).wait(nil); result.Err != nil || time.Since(start) > 2*stall {
			t.Fatalf("%+v after %v", result, time.Since(start))
		}
	})
}

// Exchanges take much longer than the heartbeat's round trip, as they do with a slow replica.
func TestSteadyRenewalsStarveNothing(t *testing.T) {
	for _, exchange := range []time.Duration{20 * time.Millisecond, 200 * time.Millisecond} {
		for _, together := range []int{1, 100} {
			synctest.Test(t, func(t *testing.T) {
				b := newBatcher(time.Second, t.Context().Done(), slowServer(exchange))
				b.report(laneSpacing, nil)
				var receipts []receipt
				for i := range 1000 {
					for range together {
						receipts = append(receipts, b.submit(t.Context(), testOp(Renew), false))
					}
					if time.Sleep(3 * time.Millisecond); i%10 == 0 {
						receipts = append(receipts, b.submit(t.Context(), testOp(Mark), true))
					}
				}
				wantSuccess(t, receipts)
			})
		}
	}
}

// The server has time for all the renewals, but not if they get only every other turn.
func TestRenewalsMayTakeMostOfAnOverloadedServer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const perOp = 4 * time.Microsecond
		oneThread := make(chan struct{}, 1)
		b := newBatcher(time.Second, t.Context().Done(), serverFunc(func(_ context.Context, ops []op) []Result {
			oneThread <- struct{}{}
			time.Sleep(time.Duration(len(ops)) * perOp)
			<-oneThread
			return make([]Result, len(ops))
		}))
		b.report(laneSpacing, nil)
		renewal, acquire := testOp(Renew), testOp(Acquire)
		var last receipt
		for range 3500 {
			for range 200 {
				last = b.submit(t.Context(), renewal, false)
				b.submit(t.Context(), acquire, false)
			}
			time.Sleep(time.Millisecond)
		}
		start := time.Now()
		if result, _ := last.wait(nil); result.Err != nil || time.Since(start) > b.timeout/2 {
			t.Errorf("%+v after %v", result, time.Since(start))
		}
		time.Sleep(2 * b.timeout)
	})
}

// A burst closes small batches first, and then raises the size of a good one above theirs.
func TestBatchThatCannotGrowDoesNotWaitToGrow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const exchange = stall / 2
		b := newBatcher(time.Second, t.Context().Done(), slowServer(exchange))
		b.report(laneSpacing, nil)
		var last receipt
		b.mu.Lock()
		for range 100 {
			last = b.join(testOp(Renew), true)
		}
		batches := len(b.renewals.batches)
		b.dispatch()
		b.mu.Unlock()
		start := time.Now()
		if last.wait(nil); batches < 6 || time.Since(start) > 3*exchange {
			t.Errorf("%d batches took %v", batches, time.Since(start))
		}
	})
}

func TestSlowReplicaShedsNothingThatRedisHasTimeFor(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const lag = 200 * time.Millisecond
		b := newBatcher(time.Second, t.Context().Done(), slowServer(lag))
		b.report(laneSpacing, nil)
		b.lag.Store(int64(lag))
		var receipts []receipt
		for range 2000 {
			for range 20 {
				receipts = append(receipts, b.submit(t.Context(), testOp(Acquire), false))
			}
			time.Sleep(time.Millisecond)
		}
		wantSuccess(t, receipts)
	})
}

func TestBatchThatNeverLeftHadNoEffect(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBatcher(time.Second, t.Context().Done(), serverFunc(func(_ context.Context, ops []op) []Result {
			<-t.Context().Done()
			return make([]Result, len(ops))
		}))
		var last receipt
		for range 3 * spareLanes {
			last = b.submit(t.Context(), testOp(Release), false)
			time.Sleep(2 * stall)
		}
		if result, _ := last.wait(nil); result.Err != errTimeout {
			t.Fatalf("%+v", result)
		}
	})
}

// interruptible is a server that answers after a delay, or fails when it is interrupted.
type interruptible struct {
	delay time.Duration
	cut   chan struct{}
}

func (s interruptible) isReady(bool) bool { return true }
func (s interruptible) interrupt()        { close(s.cut) }

func (s interruptible) exchange(context.Context, []op) []Result {
	select {
	case <-time.After(s.delay):
		return []Result{{}}
	case <-s.cut:
		return []Result{failure(errChanged)}
	}
}

func TestCarrierIsSetFreeOnlyIfItsContextEndsAndRedisStaysSilent(t *testing.T) {
	const ms = time.Millisecond
	for _, c := range []struct {
		patience, delay time.Duration
		interrupted     bool
	}{{100 * ms, 900 * ms, true}, {100 * ms, 100*ms + interruptAfter - ms, false}, {time.Hour, 900 * ms, false}} {
		synctest.Test(t, func(t *testing.T) {
			b := newBatcher(time.Second, t.Context().Done(), interruptible{c.delay, make(chan struct{})})
			b.report(shortLink/2, nil)
			ctx, cancel := context.WithTimeout(t.Context(), c.patience)
			defer cancel()
			start := time.Now()
			result, _ := b.submit(ctx, testOp(Acquire), true).wait(nil)
			if took := time.Since(start); (result.Err != nil) != c.interrupted || took > c.patience+interruptAfter+stall {
				t.Errorf("%+v: %+v after %v", c, result, took)
			}
			b.mu.Lock()
			defer b.mu.Unlock()
			if b.mayCarry(ctx) == c.interrupted {
				t.Errorf("%+v: the next caller should carry its batch only if this one was answered", c)
			}
		})
	}
}

func TestManyCallersShareBatchesAndKeepSeveralInFlight(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		const callers, rounds = 60, 100
		var batches, flying, together atomic.Int64
		b := newBatcher(time.Second, t.Context().Done(), serverFunc(func(_ context.Context, ops []op) []Result {
			if batches.Add(1); flying.Add(1) > 1 {
				together.Add(1)
			}
			time.Sleep(laneSpacing)
			flying.Add(-1)
			return make([]Result, len(ops))
		}))
		var wg sync.WaitGroup
		for range callers {
			wg.Go(func() {
				for range rounds {
					b.submit(t.Context(), testOp(Acquire), true).wait(nil)
				}
			})
		}
		if wg.Wait(); batches.Load() > callers*rounds/minGood || together.Load() < batches.Load()/4 {
			t.Fatalf("%d batches, of which %d had company", batches.Load(), together.Load())
		}
	})
}

func TestCallerWhoseBatchMustWaitInterruptsNobody(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b := newBatcher(time.Second, t.Context().Done(), interruptible{400 * time.Millisecond, make(chan struct{})})
		b.report(laneSpacing, nil)
		for range 2 {
			go func() { // each is as heavy as a batch may be
				if result, _ := b.submit(t.Context(), &op{Verb: inspect, Fence: 1}, true).wait(nil); result.Err != nil {
					t.Error(result.Err)
				}
			}()
			synctest.Wait()
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Millisecond)
		defer cancel()
		b.submit(ctx, testOp(Acquire), true).wait(ctx.Done())
		time.Sleep(time.Minute)
	})
}
