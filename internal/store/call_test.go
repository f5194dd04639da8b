package store

import (
	"math/rand/v2"
	"strconv"
	"strings"
	"testing"
	"time"
)

func TestFullBatchHasUnder4000Arguments(t *testing.T) {
	l, _ := newLayout("lock:", false)
	for _, verb := range []Verb{Acquire, Renew, Release, Mark} {
		for _, limit := range []int{1, Readers} {
			var ops []op
			for weight := 0; weight < maxBatch; weight += ops[0].weight() {
				ticket := l.NewTicket(strconv.Itoa(weight), Terms{Limit: limit, Queues: true})
				ops = append(ops, newOp(Request{Verb: verb, Lease: time.Duration(1+weight) * time.Second, Data: "x", Ticket: ticket}))
			}
			if _, args := (wholeServer{}).calls(ops, batchCall{layout: l, lines: true, ledger: true})[0].encode(ops, new(buffer)); len(args) > 3999 {
				t.Errorf("%s with limit %d: %d arguments", verb, limit, len(args))
			}
		}
	}
}

func oddReply(random *rand.Rand, depth int) any {
	switch n := random.IntN(7); {
	case n < 3 && depth < 4:
		reply := make([]any, random.IntN(6))
		for i := range reply {
			reply[i] = oddReply(random, depth+1)
		}
		return reply
	case n == 3:
		return strings.Repeat("1", 16*random.IntN(6))
	case n == 4:
		return nil
	case n == 5:
		return statusNames[random.IntN(len(statusNames))]
	}
	return int64(random.IntN(12) - 2)
}

func TestNoReplyCrashesOrGrantsWithoutAFence(t *testing.T) {
	l, _ := newLayout("lock:", false)
	ops := []op{{Verb: Acquire, Ticket: l.NewTicket("k", Terms{Limit: 1})}, {Verb: inspect, Ticket: l.NewTicket("k", Terms{})}}
	random := rand.New(rand.NewPCG(1, 1))
	for range 200_000 {
		for _, c := range []call{&batchCall{members: []int{0, 1}}, &spanCall{members: []int{0, 1}}} {
			reply, results := oddReply(random, 0), make([]Result, len(ops))
			c.decode(ops, reply, nil, results)
			if r := results[0]; r.Status == OK && r.Number <= 0 || (r.Status == Failed) != (r.Err != nil) {
				t.Fatalf("%#v gives %+v", reply, r)
			}
		}
	}
}
