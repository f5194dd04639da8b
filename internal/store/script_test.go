package store

import (
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"
)

// scripted runs batches on miniredis, with no batcher or heartbeat.
type scripted struct {
	*testing.T
	*layout
	server  *miniredis.Miniredis
	session *session
	ledger  bool
}

func newScripted(t *testing.T) scripted {
	l, _ := newLayout("lock:", false)
	server := miniredis.RunT(t)
	client := redis.NewClient(&redis.Options{Addr: server.Addr()})
	t.Cleanup(func() { _ = client.Close() })
	_ = server.Set(l.own(0, "grace"), "0")
	return scripted{T: t, layout: l, server: server, session: &session{client: client}}
}

func (s scripted) send(ops []op) []Result {
	results := make([]Result, len(ops))
	_, _ = s.session.transmit(s.Context(), wholeServer{}.calls(ops, batchCall{layout: s.layout, lines: true, ledger: s.ledger, grace: time.Minute}), ops, results, 0, 0)
	return results
}

// batch sends the requests, with leases of a minute. None may fail.
func (s scripted) batch(reqs ...Request) []Result {
	ops := make([]op, len(reqs))
	for i := range ops {
		reqs[i].Lease = time.Minute
		ops[i] = newOp(reqs[i])
	}
	results := s.send(ops)
	for _, result := range results {
		if result.Err != nil {
			s.Fatal(result.Err)
		}
	}
	return results
}

// A quorum does not wait for its slowest node, which then gets both at once.
func TestAgreedFenceDoesNotUndoAReleaseOrAMarkInTheSameBatch(t *testing.T) {
	for _, verbs := range [][2]Verb{{adopt, Release}, {Release, adopt}, {adopt, Mark}, {Mark, adopt}} {
		s := newScripted(t)
		ticket := s.NewTicket("k", Terms{Limit: 1})
		fence := s.batch(Request{Verb: Acquire, Ticket: ticket})[0].Number + 5
		s.batch(Request{Verb: verbs[0], Ticket: ticket, Fence: fence}, Request{Verb: verbs[1], Ticket: ticket, Fence: fence})
		want := ""
		if verbs[0] == Mark || verbs[1] == Mark {
			want = "rl1:" + strconv.FormatInt(fence, 10) + ":done:" + ticket.id
		}
		if got, _ := s.server.Get("lock:k"); got != want {
			t.Errorf("%s: the key is %q, want %q", verbs, got, want)
		}
	}
}

// The holder's own release may be later still.
func TestParkThatArrivesAfterItsUndoParksNothing(t *testing.T) {
	s := newScripted(t)
	holder := s.NewTicket("k", Terms{Limit: 1})
	parked, data := s.Parking("k", "name", "")
	s.all(Acquire, holder)
	s.all(Release, parked)
	if got := s.batch(Request{Verb: Park, Ticket: holder, Data: data})[0]; got.Status != Lost {
		t.Errorf("%+v", got)
	}
	if s.all(Release, holder); s.server.Exists("lock:k") {
		t.Error("the key is still taken")
	}
}

func TestForeignValueOfAnyLengthIsBusy(t *testing.T) {
	s := newScripted(t)
	for size := range 100 {
		_ = s.server.Set("lock:k", strings.Repeat("x", size))
		if result := s.batch(Request{Verb: Acquire, Ticket: s.NewTicket("k", Terms{Limit: 1})})[0]; result.Status != Busy {
			t.Errorf("%d bytes: %+v", size, result)
		}
	}
}

func TestTakeIsToldItsOwnFenceBesideAHandOff(t *testing.T) {
	s := newScripted(t)
	holder, taker := s.NewTicket("hot", Terms{Limit: 1}), s.NewTicket("k", Terms{Limit: 1})
	s.batch(Request{Verb: Acquire, Ticket: holder}, Request{Verb: Acquire, Ticket: s.NewTicket("hot", Terms{Limit: 1, Queues: true})})
	fence := s.batch(Request{Verb: Acquire, Ticket: taker}, Request{Verb: Release, Ticket: holder})[0].Number
	if got, _ := s.server.Get("lock:k"); got != "rl1:"+formatFence(fence)+":"+taker.id {
		t.Errorf("it was told %d, and Redis has %q", fence, got)
	}
}

// In 2000, where a fake clock starts, a fence has a leading zero.
func TestResultIsReplayedUnderAFakeClock(t *testing.T) {
	for _, now := range []time.Time{time.Date(2000, 1, 1, 0, 0, 0, 0, time.UTC), time.Now()} {
		s := newScripted(t)
		s.server.SetTime(now)
		terms := Terms{Limit: 1}
		first := s.NewTicket("k", terms)
		s.batch(Request{Verb: Mark, Ticket: first, Fence: s.batch(Request{Verb: Acquire, Ticket: first})[0].Number, Data: "receipt"})
		if got := s.batch(Request{Verb: Acquire, Ticket: s.NewTicket("k", terms)})[0]; got.Status != Done || got.Data != "receipt" {
			t.Errorf("at %v: %+v", now, got)
		}
	}
}

func TestOneReplyHasOnlySoManyResults(t *testing.T) {
	result := strings.Repeat("x", 1<<20)
	for _, verb := range []Verb{Acquire, Renew} { // a newcomer, and a waiter
		s := newScripted(t)
		first := s.NewTicket("k", Terms{Limit: 1})
		s.batch(Request{Verb: Mark, Ticket: first, Fence: s.batch(Request{Verb: Acquire, Ticket: first})[0].Number, Data: result})
		ops, results := make([]op, 12), make([]Result, 12)
		for i := range ops {
			ops[i] = newOp(Request{Verb: verb, Ticket: s.NewTicket("k", Terms{Limit: 1, Queues: true}), Lease: time.Minute})
		}
		_, _ = s.session.transmit(t.Context(), wholeServer{}.calls(ops, batchCall{layout: s.layout}), ops, results, 0, 0)
		if results[0].Data != result || results[11].Err != errAgain {
			t.Errorf("%s: the first has %d bytes, and the last %d and %v", verb, len(results[0].Data), len(results[11].Data), results[11].Err)
		}
	}
}

func TestEvictedMarkComesBackWithoutItsResult(t *testing.T) {
	for _, awaited := range []bool{false, true} { // the two paths through the script
		s := newScripted(t)
		s.ledger = true
		first := s.NewTicket("k", Terms{Limit: 1})
		fence := s.batch(Request{Verb: Acquire, Ticket: first})[0].Number
		s.batch(Request{Verb: Acquire, Ticket: s.NewTicket("k", Terms{Limit: 1, Queues: awaited})})
		s.batch(Request{Verb: Mark, Ticket: first, Fence: fence, Data: "receipt"})
		for _, want := range []string{"receipt", ""} {
			got := s.batch(Request{Verb: Acquire, Ticket: s.NewTicket("k", Terms{Limit: 1})}, Request{Verb: inspect, Ticket: s.NewTicket("k", Terms{Limit: 1})})
			if mark := got[1].state.Holders[0]; got[0].Status != Done || got[0].Data != want || mark.id != first.id || mark.Fence != fence {
				t.Errorf("awaited %v: got %+v and %+v, want the result %q", awaited, got[0], mark, want)
			}
			s.server.Del("lock:k")
		}
	}
}

func TestNoteOfAClearedMarkKeepsTheNewestFenceAndTheLongestLife(t *testing.T) {
	for _, evicts := range []bool{false, true} {
		noteKeepsTheNewestFenceAndTheLongestLife(t, evicts)
	}
}

func noteKeepsTheNewestFenceAndTheLongestLife(t *testing.T, evicts bool) {
	const note = "lock:%rl:cleared:k"
	s := newScripted(t)
	s.ledger = evicts
	s.server.SetTime(time.Now())
	var life time.Duration
	forget := func(fence int64, lease time.Duration) {
		s.send([]op{newOp(Request{Verb: clearMark, Ticket: s.NewTicket("k", Terms{Limit: 1}), Lease: lease, Fence: fence, Data: "an id"})})
		if life = s.server.TTL(note); evicts {
			s.server.Del(note)
		}
	}
	holder := s.NewTicket("k", Terms{Limit: 1})
	fence := s.all(Acquire, holder)[0].Number
	s.batch(Request{Verb: Mark, Ticket: holder, Fence: fence})
	if forget(fence-1, time.Hour); !s.server.Exists("lock:k") {
		t.Error("a newer mark was cleared")
	}
	forget(fence+1, time.Minute)
	forget(fence-2, time.Second)
	state := s.all(inspect, s.NewTicket("k", Terms{Limit: 1, Once: true}))[0].state
	if len(state.Holders) > 0 || state.cleared.Fence != fence+1 || life != time.Hour {
		t.Errorf("%+v for %v, after a mark with fence %d; evicted: %v", state, life, fence, evicts)
	}
}
