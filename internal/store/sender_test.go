package store

import (
	"context"
	"io"
	"log/slog"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// A fakeSender is a sender whose master is a function, for synctest's clock.
type fakeSender struct {
	*sender
	mu  sync.Mutex
	log []string // each op as it reached the master
}

func newFakeSender(t *testing.T, answer func(o op, attempt int) Result) *fakeSender {
	e, _ := newEnv(spec.Redis{Timeout: time.Second}, slog.Default(), nil, false)
	t.Cleanup(e.Stop)
	s, attempts := new(fakeSender), map[Verb]int{}
	master := serverFunc(func(_ context.Context, ops []op) (results []Result) {
		for _, o := range ops {
			s.mu.Lock()
			attempts[o.Verb]++
			attempt, entry := attempts[o.Verb], string(o.Verb)
			if o.Verb == Release && parameters(&o)[1] > 0 {
				entry += " and bar"
			}
			s.log = append(s.log, entry)
			s.mu.Unlock()
			results = append(results, answer(o, attempt))
		}
		return results
	})
	s.sender = &sender{env: e, router: single{&node{batcher: newBatcher(e.Timeout, e.ctx.Done(), master)}}}
	return s
}

func (s *fakeSender) do(ctx context.Context, verb Verb) Result {
	return s.Do(ctx, Request{Verb: verb, Ticket: s.NewTicket("k", Terms{Limit: 1}), Lease: 10 * time.Second})
}

// sent returns the log once the sender has had time to clean up.
func (s *fakeSender) sent() []string {
	time.Sleep(5 * time.Minute)
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.log
}

var (
	replyLost  = failure(classify(io.EOF))
	notReached = failure(classify(dialError{io.EOF}))
)

func TestFailedAcquireIsUndoneOnlyIfItMayHaveRun(t *testing.T) {
	for name, c := range map[string]struct {
		first Result
		want  []string
	}{
		"the reply was lost":     {replyLost, []string{"acquire", "acquire", "release and bar"}},
		"it must not count":      {failure(errUnacked), []string{"acquire", "acquire", "release"}},
		"it did not reach Redis": {notReached, []string{"acquire"}},
	} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeSender(t, func(o op, attempt int) Result {
				switch {
				case o.Verb == Release:
					return Result{}
				case attempt == 1:
					return c.first
				}
				return notReached
			})
			if result, sent := s.do(t.Context(), Acquire), s.sent(); result.Status != Failed || !slices.Equal(sent, c.want) {
				t.Errorf("%s: %+v after %q, want %q", name, result, sent, c.want)
			}
		})
	}
}

func TestUndoOfAnAbandonedAcquireWaitsForItsAnswer(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		start, undone := time.Now(), make(chan time.Duration, 1)
		s := newFakeSender(t, func(o op, _ int) Result {
			if o.Verb == Acquire {
				time.Sleep(500 * time.Millisecond)
			} else {
				undone <- time.Since(start)
			}
			return Result{Number: 1}
		})
		ctx, cancel := context.WithTimeout(t.Context(), 100*time.Millisecond)
		defer cancel()
		if result := s.do(ctx, Acquire); result.Status != Failed || time.Since(start) != 100*time.Millisecond {
			t.Errorf("%+v after %v", result, time.Since(start))
		}
		if after := <-undone; after != 500*time.Millisecond {
			t.Errorf("it was undone after %v", after)
		}
	})
}

func TestReleaseIsLostOnlyIfNoEarlierAttemptCanHaveDoneIt(t *testing.T) {
	for want, first := range map[Status]Result{OK: replyLost, Lost: failure(errAgain)} {
		synctest.Test(t, func(t *testing.T) {
			s := newFakeSender(t, func(_ op, attempt int) Result {
				if attempt == 1 {
					return first
				}
				return Result{Status: Lost}
			})
			if got := s.do(t.Context(), Release); got.Status != want {
				t.Errorf("after %v: %s", first.Err, statusNames[got.Status])
			}
		})
	}
}

func TestRetriesEndWithTheTimeout(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := newFakeSender(t, func(op, int) Result {
			time.Sleep(300 * time.Millisecond)
			return failure(errAgain)
		})
		start := time.Now()
		if result := s.do(t.Context(), Renew); result.Err != errAgain || time.Since(start) != time.Second {
			t.Errorf("%+v after %v", result, time.Since(start))
		}
		s.sent()
	})
}

func TestStopWaitsForAMarkButNotForARelease(t *testing.T) {
	const outage = 30 * time.Second
	for verb, waits := range map[Verb]bool{Mark: true, Release: false} {
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			s := newFakeSender(t, func(op, int) Result {
				if time.Since(start) < outage {
					return notReached
				}
				return Result{}
			})
			s.do(t.Context(), verb)
			if s.Stop(); time.Since(start) >= outage != waits || time.Since(start) > outage+time.Second {
				t.Errorf("%s: it stopped after %v", verb, time.Since(start))
			}
		})
	}
}

func TestUndoOfAParkIsTriedForAsLongAsTheKeyWouldStayParked(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var released bool
		back := time.Now().Add(3 * persistence)
		s := newFakeSender(t, func(op, int) Result {
			if released = time.Now().After(back); released {
				return Result{}
			}
			return notReached
		})
		parked, _ := s.Parking("k", "name", "")
		if s.Persist(Request{Verb: Release, Ticket: parked, Lease: time.Second, ParkedUntil: spec.Now() + time.Hour}); !released {
			t.Error("it gave up")
		}
	})
}
