package store

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestSlotSetsAgreeWithTheirRanges(t *testing.T) {
	const slots = 40
	rng := rand.New(rand.NewPCG(1, 2))
	ranges := func() (all slotSet) {
		for range rng.IntN(6) {
			first := uint16(rng.IntN(slots))
			all = append(all, slotRange{first, first + uint16(rng.IntN(6))})
		}
		return all
	}
	in := func(all slotSet, slot uint16) bool {
		return slices.ContainsFunc(all, func(r slotRange) bool { return r.has(slot) })
	}
	for range 1000 {
		a, b := ranges(), ranges()
		either, both := a.union(b), a.union(nil).intersection(b.union(nil))
		for slot := range uint16(2 * slots) {
			if either.has(slot) != (in(a, slot) || in(b, slot)) || both.has(slot) != (in(a, slot) && in(b, slot)) {
				t.Fatalf("%v and %v give the union %v and the intersection %v, which are wrong at %d", a, b, either, both, slot)
			}
		}
		// Records are compared by their ranges, so a set must have one form.
		if !slices.Equal(both, both.union(nil)) || !slices.Equal(either, b.union(a)) {
			t.Fatalf("%v and %v give %v and %v", a, b, either, both)
		}
	}
}
