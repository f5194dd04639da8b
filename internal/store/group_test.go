package store

import (
	"slices"
	"strings"
	"testing"
	"time"
)

// These tests are of requests that ask the same of one key, and so travel as a group.

func (s scripted) tickets(n int, terms Terms) (tickets []*Ticket) {
	for range n {
		tickets = append(tickets, s.NewTicket("k", terms))
	}
	return tickets
}

// all sends the verb for each ticket in one batch.
func (s scripted) all(verb Verb, tickets ...*Ticket) []Result {
	reqs := make([]Request, len(tickets))
	for i, ticket := range tickets {
		reqs[i] = Request{Verb: verb, Ticket: ticket}
	}
	return s.batch(reqs...)
}

func (s scripted) expect(results []Result, want string) {
	s.Helper()
	var got []string
	for _, result := range results {
		got = append(got, statusNames[result.Status])
	}
	if strings.Join(got, " ") != want {
		s.Fatalf("got %s, want %s", got, want)
	}
}

func TestEachReaderOfAGroupIsToldTheFenceThatRedisHas(t *testing.T) {
	s := newScripted(t)
	readers := s.tickets(2*maxGroup, Terms{Limit: Readers})
	s.all(Acquire, readers[3]) // so that its second Acquire breaks the run of fences
	fences := map[int64]bool{}
	for i, result := range s.all(Acquire, readers...) {
		if stored, _ := s.server.ZScore("lock:%rl:line:k", "f"+readers[i].id); result.Status != OK || int64(stored) != result.Number || fences[result.Number] {
			t.Fatalf("reader %d: %+v, and Redis has %.0f", i, result, stored)
		}
		fences[result.Number] = true
	}
	if s.all(Release, readers[1:]...); !s.server.Exists("lock:k") {
		t.Fatal("the key is free, with a reader left")
	}
	if s.all(Release, readers[0]); s.server.Exists("lock:k") || s.server.Exists("lock:%rl:line:k") {
		t.Fatalf("left behind: %q", s.server.Keys())
	}
}

func TestGroupFillsASemaphoreAndQueuesInOrder(t *testing.T) {
	s := newScripted(t)
	tickets := s.tickets(6, Terms{Limit: 3, Queues: true})
	s.expect(s.all(Acquire, tickets...), "ok ok ok queued queued queued")
	s.expect(s.all(Release, tickets[:2]...), "ok ok")
	s.expect(s.all(Renew, tickets...), "lost lost ok ok ok queued")
}

func TestStricterLimitInTheSameBatchHolds(t *testing.T) {
	s := newScripted(t)
	tickets := slices.Concat(s.tickets(1, Terms{Limit: 5}), s.tickets(1, Terms{Limit: 2}), s.tickets(2, Terms{Limit: 5}))
	s.expect(s.all(Acquire, tickets...), "ok ok busy busy")
}

func TestGroupOfReleasesTellsEachWhatItWas(t *testing.T) {
	s := newScripted(t)
	readers, writer := s.tickets(6, Terms{Limit: Readers, Queues: true}), s.NewTicket("k", Terms{Limit: 1, Queues: true})
	granted := s.all(Acquire, readers[:4]...)
	s.batch(Request{Verb: revoke, Ticket: writer, Fence: granted[1].Number})
	s.expect(s.all(Acquire, writer, readers[4]), "queued queued")

	s.expect(s.all(Release, readers[1:]...), "revoked ok ok lost lost")
	s.expect(s.all(Renew, writer, readers[0], readers[4]), "queued ok lost")
	s.expect(s.all(Release, readers[0]), "ok")
	if s.expect(s.all(Renew, writer), "ok"); s.server.Exists("lock:%rl:line:k") {
		t.Fatal("something is left in the line")
	}
}

func TestBarredIdIsRefusedAmongItsCompanions(t *testing.T) {
	s := newScripted(t)
	readers := s.tickets(3, Terms{Limit: Readers})
	readers[1].unsure.Store(true)
	s.all(Release, readers[1])
	s.expect(s.all(Acquire, readers...), "ok lost ok")
}

func TestGroupsFailAlone(t *testing.T) {
	s := newScripted(t)
	s.server.HSet("lock:b", "of another", "type")
	var ops []op
	for key := range strings.FieldsSeq("c b a b c a") {
		ops = append(ops, newOp(Request{Verb: Acquire, Ticket: s.NewTicket(key, Terms{Limit: Readers}), Lease: time.Minute}))
	}
	s.expect(s.send(ops), "ok failed ok failed ok ok")
}

func TestEachOperationOfABatchHasItsOwnLease(t *testing.T) {
	s := newScripted(t)
	var ops []op
	for i, seconds := range []time.Duration{5, 5, 7, 5, 9, 9, 9} {
		ticket := s.NewTicket(strings.Repeat("k", i+1), Terms{Limit: 1 + i%3/2})
		ops = append(ops, newOp(Request{Verb: Acquire, Ticket: ticket, Lease: seconds * time.Second}))
	}
	s.send(ops)
	for _, o := range ops {
		if got := s.server.TTL(o.Ticket.lock); got != o.Lease {
			t.Errorf("%s has %v, want %v", o.Ticket.lock, got, o.Lease)
		}
	}
}

// The key has run out, and so has the first waiter. The second must not repeat the work.
func TestLateMarkComesBeforeTheWaiters(t *testing.T) {
	s, now := newScripted(t), time.Now()
	pass := func(d time.Duration) { now = now.Add(d); s.server.SetTime(now); s.server.FastForward(d) }
	tickets := s.tickets(3, Terms{Limit: 1, Queues: true})
	pass(0)
	fence := s.all(Acquire, tickets[:2]...)[0].Number
	pass(40 * time.Second)
	s.all(Acquire, tickets[2])
	pass(40 * time.Second)
	s.expect(s.batch(Request{Verb: Mark, Ticket: tickets[0], Fence: fence}), "done")
	s.expect(s.all(Renew, tickets[2]), "done")
}

func TestReaderWhoseLockWasDeletedIsLostBesideOneThatHolds(t *testing.T) {
	s := newScripted(t)
	readers, writer := s.tickets(2, Terms{Limit: Readers}), s.NewTicket("k", Terms{Limit: 1})
	s.all(Acquire, readers[0])
	s.server.Del("lock:k")
	s.expect(s.all(Acquire, writer), "ok")
	s.all(Release, writer)
	s.all(Acquire, readers[1])
	s.expect(s.all(Release, readers...), "lost ok")
}

func TestAgreedFenceDoesNotBringBackAReleasedReader(t *testing.T) {
	s := newScripted(t)
	s.ledger = true
	reader := s.NewTicket("k", Terms{Limit: Readers})
	fence := s.all(Acquire, reader)[0].Number
	s.server.Del("lock:%rl:line:k") // as eviction does
	s.batch(Request{Verb: adopt, Ticket: reader, Fence: fence}, Request{Verb: Release, Ticket: reader, Fence: fence})
	if members, _ := s.server.ZMembers("lock:%rl:line:k"); slices.Contains(members, "f"+reader.id) {
		t.Fatalf("the line has %q", members)
	}
}

func TestCompanionsBehindAMarkAllGetItsFenceAndResult(t *testing.T) {
	s := newScripted(t)
	first := s.NewTicket("k", Terms{Limit: 1})
	fence := s.all(Acquire, first)[0].Number
	s.batch(Request{Verb: Mark, Ticket: first, Fence: fence, Data: "a:done:receipt"})
	for _, got := range s.all(Renew, s.tickets(3, Terms{Limit: 1, Queues: true})...) {
		if got.Status != Done || got.Number != fence || got.Data != "a:done:receipt" {
			t.Errorf("%+v", got)
		}
	}
}

// Every list of a call's arguments is in use, and no two are of the same length.
func TestOneCallServesEveryRunBesideAGroup(t *testing.T) {
	s := newScripted(t)
	own := func(key string) *Ticket { return s.NewTicket(key, Terms{Limit: 1}) }
	freed, marked, renewed, readers := own("freed"), own("marked"), own("renewed"), s.tickets(3, Terms{Limit: Readers})
	fence := s.all(Acquire, freed, marked, renewed)[0].Number
	s.expect(s.batch(
		Request{Verb: Acquire, Ticket: readers[0]},
		Request{Verb: Renew, Ticket: renewed, Fence: fence},
		Request{Verb: Acquire, Ticket: readers[1]},
		Request{Verb: Acquire, Ticket: own("taken")},
		Request{Verb: Mark, Ticket: marked, Fence: fence, Data: "its result"},
		Request{Verb: Release, Ticket: freed, Fence: fence},
		Request{Verb: Acquire, Ticket: readers[2]},
	), "ok ok ok ok ok ok ok")
	results := s.all(Acquire, own("freed"), own("taken"), own("k"), own("marked"))
	if s.expect(results, "ok busy busy done"); results[3].Data != "its result" {
		t.Errorf("the mark has %q", results[3].Data)
	}
}

func TestRequestThatComesTwiceInOneCallCountsOnce(t *testing.T) {
	for _, limit := range []int{Readers, 2} {
		s := newScripted(t)
		tickets := s.tickets(2, Terms{Limit: limit})
		x, y := tickets[0], tickets[1]
		s.expect(s.all(Acquire, x, x, y, x), "ok ok ok ok")
		s.expect(s.all(Release, x, x), "ok lost")
		s.expect(s.all(Acquire, s.NewTicket("k", Terms{Limit: 1})), "busy")
		if s.expect(s.all(Release, y, x, y), "ok lost lost"); s.server.Exists("lock:k") {
			t.Error("the key is held, with no holder left")
		}
	}
}

func TestSharedHolderWhoseLineWasEvictedWasNotLost(t *testing.T) {
	for _, limit := range []int{Readers, 3} {
		s := newScripted(t)
		s.ledger = true
		holders := s.tickets(2, Terms{Limit: limit})
		s.all(Acquire, holders...)
		s.server.Del("lock:%rl:line:k")
		s.expect(s.all(Release, holders[0], s.NewTicket("k", Terms{Limit: 1})), "ok lost")
		s.expect(s.all(Acquire, s.NewTicket("k", Terms{Limit: 1})), "busy") // the other may still be at work
	}
}
