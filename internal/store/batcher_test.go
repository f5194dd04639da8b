package store

import (
	"context"
	"testing"
	"testing/synctest"
	"time"
)

// These tests run on synctest's fake clock, against a server that is a function.

type serverFunc func(context.Context, []op) []Result

func (f serverFunc) exchange(ctx context.Context, ops []op) []Result { return f(ctx, ops) }
func (serverFunc) isReady(bool) bool                                 { return true }
func (serverFunc) interrupt()                                        {}

func testOp(verb Verb) *op {
	return &op{Request: Request{Verb: verb, Fence: 1, Ticket: &Ticket{limit: 1}}}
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
