package store

import (
	"cmp"
	"slices"
	"strings"
)

// This file is the order of a call's operations, and which of them travel as a group.

// compareOps is the order in which batch.lua wants operations: by run, and the
// others in groups that ask the same of one key. Within those they stay as they came.
func compareOps(a, b *op) int {
	if a.run != others || b.run != others {
		return int(a.run) - int(b.run)
	}
	return cmp.Or(strings.Compare(a.Ticket.lock, b.Ticket.lock), cmp.Compare(turnOf(a.Verb), turnOf(b.Verb)))
}

// turnOf orders the verbs on one key. Acquires come after the releases that make room
// for them. An adopt may be followed by its ticket's release, and must stay before it.
func turnOf(verb Verb) int { return slices.Index([]Verb{Release, Acquire}, verb) }

// maxGroup is the most ids in a group. Lua's unpack takes only so many values.
const maxGroup = 128

// arrange puts the members in the order of the call, and returns its leaders: all but
// the companions, which ask the same as one of those and go last.
func (c *batchCall) arrange(ops []op) (leaders []int) {
	slices.SortStableFunc(c.members, func(i, j int) int { return compareOps(&ops[i], &ops[j]) })
	if len(c.members) < 2 || ops[c.members[len(c.members)-2]].run != others {
		return c.members
	}
	sorted := slices.Clone(c.members)
	leaders = c.members[:0]
	for len(sorted) > 0 {
		size := 1
		for size < min(len(sorted), maxGroup) && mayJoin(&ops[sorted[size]], sorted[:size], ops) {
			size++
		}
		leaders, c.companions, sorted = append(leaders, sorted[0]), append(c.companions, sorted[1:size]), sorted[size:]
	}
	c.members = slices.Concat(leaders, slices.Concat(c.companions...))
	return leaders
}

// companionsOf returns the companions of the nth member.
func (c *batchCall) companionsOf(n int) []int {
	if n >= len(c.companions) {
		return nil
	}
	return c.companions[n]
}

// mayJoin says whether o can be the group's next companion. A retry can share a batch
// with the attempt before it, and line.lua would count their ticket as two holders.
func mayJoin(o *op, group []int, ops []op) bool {
	return asksTheSame(&ops[group[0]], o) && !slices.ContainsFunc(group, func(i int) bool { return ops[i].Ticket == o.Ticket })
}

func asksTheSame(a, b *op) bool {
	return a.run == others && b.run == others && a.Ticket.lock == b.Ticket.lock && a.Verb == b.Verb && a.Verb != inspect && a.Data == b.Data &&
		a.Ticket.limit == b.Ticket.limit && a.Ticket.queues == b.Ticket.queues && parameters(a) == parameters(b)
}
