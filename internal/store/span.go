package store

import (
	"cmp"
	"slices"

	"github.com/routelock/routelock/internal/spec"
)

// This file is how a batch for a cluster's master is divided into calls.

// minSpan is the least number of operations that are worth a span. One that a
// span leaves undone costs a second round trip.
const minSpan = 4

// calls gives each slot a call of batch.lua. A call costs Redis much more than an
// uncontended lock does, so such locks that have a slot to themselves share a span.
func (s *shard) calls(ops []op, template batchCall) (calls []call) {
	template.slotClock, template.seen, template.lines = true, 0, true
	order := make([]int, len(ops))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(ops[a].Ticket.slot, ops[b].Ticket.slot) })
	sameSlot := func(m, n int) bool {
		return n >= 0 && n < len(ops) && ops[order[m]].Ticket.slot == ops[order[n]].Ticket.slot
	}
	homes := s.homes()
	spans := len(ops) >= minSpan && len(homes) > 0 && !template.ledger && !s.noSpans.Load()

	var span *spanCall
	var open *batchCall // the call that the rest of this slot joins
	for n, i := range order {
		if !sameSlot(n, n-1) {
			open = nil
		}
		o := &ops[i]
		holder := (o.run == frees || o.run == extends) && o.Fence != 0
		switch {
		case o.moving && holder && (o.run == extends || !template.ledger):
			// While a slot migrates, Redis runs a script only if all its keys are on
			// one side. An exclusive holder can do with its lock alone, except to
			// free one that the ledger would bring back.
			calls = append(calls, &spanCall{shard: s, key: o.Ticket.lock, members: []int{i}, lockOnly: true, asking: o.asking()})
		case spans && !o.retried && (holder || o.run == takes) && !sameSlot(n, n-1) && !sameSlot(n, n+1):
			if span == nil {
				span = &spanCall{shard: s, key: s.cluster.own(homes[0], "clock")}
				calls = append(calls, span)
			}
			span.members = append(span.members, i)
		case open != nil && !o.moving:
			open.members = append(open.members, i)
		default:
			c := new(template)
			c.slot, c.members, c.asking = o.Ticket.slot, []int{i}, o.asking()
			if calls = append(calls, c); !o.moving {
				open = c
			}
		}
	}
	return calls
}

// A spanCall is a call of span.lua.
type spanCall struct {
	shard            *shard
	key              string // the one that it declares
	members          []int
	lockOnly, asking bool
}

var spanVerbs = [...]any{frees: "free", takes: "take", extends: "extend"}

func (c *spanCall) asks() bool { return c.asking }

func (c *spanCall) encode(ops []op, buf *buffer) (*script, []any) {
	prefix := c.shard.cluster.prefix
	args := append(buf.list(4+5*len(c.members)), 1, c.key, prefix+spec.Reserved, len(prefix))
	for _, i := range c.members {
		o, tag := &ops[i], any("")
		if !c.lockOnly {
			tag = &slotTags()[o.Ticket.slot]
		}
		args = append(args, spanVerbs[o.run], &o.Ticket.lock, &o.Ticket.id, millis(o.Lease), tag)
	}
	return spanScript, args
}

func (c *spanCall) decode(_ []op, reply any, err error, results []Result) {
	all, undone := Result{Number: number(field(reply, 0))}, failure(errAgain)
	switch {
	case c.lockOnly && err == nil:
		undone = Result{Status: Lost}
	case err == nil:
	case c.lockOnly:
		all = failure(classify(err))
	case isRedirection(err): // it concerns the declared key, which is none of theirs
		all = undone
	case classify(err).Kind == Refusal:
		c.shard.noSpans.Store(true)
		all = failure(errAgain.after(ran))
	default:
		all = failure(classify(err))
	}
	if err == nil && all.Number <= 0 {
		all, reply = failure(errOddReply), nil
	}
	for _, i := range c.members {
		results[i] = all
	}
	for at := 1; at < len(list(reply)); at++ {
		if n := number(field(reply, at)) - 1; n >= 0 && n < int64(len(c.members)) {
			results[c.members[n]] = undone
		}
	}
}
