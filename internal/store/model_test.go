package store

import (
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// A simulation sends random batches about one key to the scripts. Requests come
// twice or late, leases run out, and Redis may evict. It keeps what each caller
// would believe, and checks that those beliefs never conflict.
type simulation struct {
	scripted
	*rand.Rand
	now         time.Time
	callers     []*caller // those that have not left
	sent        []Request // each may come again
	markedUntil time.Time
}

type caller struct {
	ticket *Ticket
	asked  bool
	fence  int64     // once it holds the key
	until  time.Time // how long it may count on that
}

const simulatedLease = 10 * time.Second

func (s *simulation) pass(d time.Duration) {
	s.now = s.now.Add(d)
	s.server.SetTime(s.now)
	s.server.FastForward(d)
}

func (s *simulation) holds(c *caller) bool { return c.fence != 0 && s.now.Before(c.until) }

// next returns a caller's next request.
func (s *simulation) next(c *caller) Request {
	req := Request{Verb: Release, Ticket: c.ticket, Lease: simulatedLease, Fence: c.fence}
	switch {
	case !c.asked:
		req.Verb, c.asked = Acquire, true
	case s.IntN(2) == 0:
		req.Verb = Renew
	case s.holds(c) && c.ticket.limit == 1 && s.IntN(5) == 0:
		req.Verb, req.Lease = Mark, simulatedLease/2
		s.markedUntil = s.now.Add(req.Lease)
	}
	return req
}

// step sends a batch, and returns a line for each of its operations.
func (s *simulation) step() (log []string) {
	var ops []op
	var senders []*caller // nil for a copy, whose answer nobody reads
	add := func(req Request, sender *caller) {
		at := s.IntN(len(ops) + 1)
		ops, senders = slices.Insert(ops, at, newOp(req)), slices.Insert(senders, at, sender)
	}
	for _, c := range s.callers {
		if s.IntN(3) == 0 {
			continue
		}
		req := s.next(c)
		if add(req, c); req.Verb != Acquire || c.ticket.unsure.Load() { // an answered Acquire is not sent again
			s.sent = append(s.sent, req)
		}
	}
	for range min(len(s.sent), s.IntN(5)) {
		add(s.sent[len(s.sent)-1-s.IntN(min(len(s.sent), 20))], nil)
	}
	for i, result := range s.send(ops) {
		o, c := ops[i], senders[i]
		log = append(log, fmt.Sprintf("%s %d, limit %d, a copy: %v: %s", o.Verb, o.Ticket.Serial, o.Ticket.limit, c == nil, statusNames[result.Status]))
		switch {
		case result.Err != nil:
			s.Error(result.Err)
		case c == nil, result.Status == Queued && c.fence == 0:
		case result.Status == OK && (o.Verb == Acquire || o.Verb == Renew):
			c.fence, c.until = result.Number, s.now.Add(o.Lease)
		default:
			s.callers = slices.DeleteFunc(s.callers, func(other *caller) bool { return other == c })
		}
	}
	return log
}

func (s *simulation) check() {
	holders, readers, limit := 0, 0, math.MaxInt
	for _, c := range s.callers {
		if !s.holds(c) {
			continue
		}
		if holders++; c.ticket.limit == Readers {
			readers++
		} else {
			limit = min(limit, int(c.ticket.limit))
		}
	}
	if holders > limit || readers > 0 && readers < holders {
		s.Errorf("%d holders, of whom %d read, and the strictest limit is %d", holders, readers, limit)
	}
	if holders > 0 && s.now.Before(s.markedUntil) {
		s.Error("the key is held although it was marked")
	}
}

func TestNoMixOfRepeatedAndLateRequestsAdmitsTooMany(t *testing.T) {
	kinds := [][]int{{1}, {Readers, Readers, 1}, {2, 3}, {Readers, 1, 2, 3}}
	for seed := range uint64(48) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			s := &simulation{scripted: newScripted(t), Rand: rand.New(rand.NewPCG(seed, 0)), now: time.Unix(1_800_000_000, 0)}
			s.ledger = seed%2 == 1
			limits := kinds[seed/2%4]
			var log []string
			for range 60 {
				s.pass(time.Duration(s.IntN(4000)) * time.Millisecond)
				if s.ledger && s.IntN(3) == 0 {
					evicted := []string{"lock:k", "lock:%rl:line:k"}[s.IntN(2)]
					s.server.Del(evicted)
					log = append(log, "evicted "+evicted)
				}
				for range s.IntN(3) {
					c := &caller{ticket: s.NewTicket("k", Terms{Limit: limits[s.IntN(len(limits))], Queues: s.IntN(3) > 0})}
					c.ticket.unsure.Store(s.IntN(3) == 0)
					s.callers = append(s.callers, c)
				}
				log = append(append(log, s.now.Format(time.StampMilli)), s.step()...)
				if s.check(); t.Failed() {
					for _, line := range log[max(0, len(log)-40):] {
						t.Log(line)
					}
					return
				}
			}
			if s.pass(2 * time.Minute); s.server.Exists("lock:k") || s.server.Exists("lock:%rl:line:k") {
				t.Errorf("left behind: %q", s.server.Keys())
			}
		})
	}
}
