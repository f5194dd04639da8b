package store

import (
	"cmp"
	"slices"
)

// minSpan is the least number of operations that are worth a span. One that a
// span hands back costs a second round trip.
const minSpan = 4

// split divides a batch into calls. The witness, whose clock shows a loss of
// data, goes first. On a single server it is the whole batch. On a cluster it
// spans the plain operations that have a slot to themselves, and each other
// slot gets a call.
func (n *node) split(ops []*Op, witness *call, witnessed bool) []*call {
	if !n.cluster {
		for _, op := range ops {
			witness.add(op)
		}
		return []*call{witness}
	}
	ops = slices.Clone(ops)
	slices.SortStableFunc(ops, func(a, b *Op) int { return cmp.Compare(a.Ticket.slot, b.Ticket.slot) })
	sameSlot := func(i, j int) bool { return j >= 0 && j < len(ops) && ops[i].Ticket.slot == ops[j].Ticket.slot }

	calls := []*call{witness}
	var open *call // the call that the rest of this slot joins
	for i, op := range ops {
		if !sameSlot(i, i-1) {
			open = nil
		}
		redirected := op.detour != detour{}
		switch {
		case len(ops) >= minSpan && op.attempts == 0 && runOf(op) != others && !sameSlot(i, i-1) && !sameSlot(i, i+1):
			witness.spans = true
			witness.add(op)
		case open != nil && !redirected:
			open.add(op)
		default:
			c := &call{asking: op.detour.asking}
			if !op.bare() {
				c.clock = n.own(op.Ticket.slot, "clock")
			}
			c.add(op)
			if calls = append(calls, c); !redirected {
				open = c
			}
		}
	}
	if !witnessed && !witness.spans {
		return calls[1:]
	}
	return calls
}
