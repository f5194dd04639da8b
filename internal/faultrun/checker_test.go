package faultrun

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"
)

// A kind is how a key is held.
type kind int32

const (
	exclusive kind = iota
	shared
	semaphore
	kinds
)

const semaphoreLimit = 2

func (k kind) String() string { return [...]string{"exclusive", "shared", "semaphore"}[k] }

func (k kind) conflicts(other kind) bool { return k == exclusive || k != other }

// A write is what became of a holder's increment of its key's counter.
type write int32

const (
	notTried write = iota
	inDoubt        // the process died before it could note the answer
	accepted
	refused // the counter had seen a larger fence
)

// A hold is one grant of one key. Its instants are on the machine's monotonic
// clock, and lie inside the time for which its context was live.
type hold struct {
	worker, key int32
	kind        kind
	write       write
	value       uint32 // what it wrote to the counter
	fence       int64
	asked       time.Duration // before its request was sent
	first, last time.Duration // last is 0 if it was never seen live
	refusedAt   time.Duration // after the refusal
}

func (h hold) String() string {
	return fmt.Sprintf("{worker %d, %v, fence %d, asked at %v, live from %v to %v}", h.worker, h.kind, h.fence, h.asked, h.first, h.last)
}

var (
	errOverlap = errors.New("conflicting live holders")
	errFence   = errors.New("a fence did not rise")
	errCounter = errors.New("the fenced counter is wrong")
)

// check returns the violations in one key's history, given its counter's final value.
func check(holds []hold, counter uint32) []error {
	live := slices.DeleteFunc(slices.Clone(holds), func(h hold) bool { return h.last == 0 })
	slices.SortFunc(live, func(a, b hold) int { return cmp.Compare(a.first, b.first) })
	return slices.Concat(checkExclusion(live), checkFences(live), checkCounter(holds, counter))
}

// checkExclusion compares each holder with all that were live when it entered.
// Any set of intervals that overlap does so at the start of one of them.
func checkExclusion(sorted []hold) (violations []error) {
	var inside []hold
	for _, h := range sorted {
		inside = slices.DeleteFunc(inside, func(other hold) bool { return other.last < h.first })
		full := h.kind == semaphore && len(inside) >= semaphoreLimit
		if full || slices.ContainsFunc(inside, func(other hold) bool { return h.kind.conflicts(other.kind) }) {
			violations = append(violations, fmt.Errorf("%w: %v joined %v", errOverlap, h, inside))
		}
		inside = append(inside, h)
	}
	return violations
}

// checkFences requires a larger fence than that of every grant known to be
// earlier. Holders that can share a key may enter in another order than they
// were granted, so one is earlier only if it entered before the other asked.
func checkFences(sorted []hold) (violations []error) {
	var highest [kinds]hold
	highestBefore := make([]hold, 1, len(sorted)+1) // [i] is the highest of sorted[:i]
	byFence := func(a, b hold) int { return cmp.Compare(a.fence, b.fence) }
	for i, h := range sorted {
		n, _ := slices.BinarySearchFunc(sorted[:i], h.asked, func(other hold, t time.Duration) int { return cmp.Compare(other.first, t) })
		floor := highestBefore[n]
		for k, other := range highest {
			if h.kind.conflicts(kind(k)) && other.fence > floor.fence {
				floor = other
			}
		}
		if h.fence <= floor.fence {
			violations = append(violations, fmt.Errorf("%w: %v after %v", errFence, h, floor))
		}
		highest[h.kind] = slices.MaxFunc([]hold{highest[h.kind], h}, byFence)
		highestBefore = append(highestBefore, slices.MaxFunc([]hold{highestBefore[i], h}, byFence))
	}
	return violations
}

// checkCounter requires each value up to the final one to have been written
// once, and no live holder to have been refused.
func checkCounter(holds []hold, final uint32) (violations []error) {
	written, doubted := map[uint32]bool{}, map[uint32]bool{}
	for _, h := range holds {
		switch {
		case h.write == accepted && (written[h.value] || h.value > final):
			violations = append(violations, fmt.Errorf("%w: an update was lost: %v wrote %d, and it ended at %d", errCounter, h, h.value, final))
		case h.write == accepted:
			written[h.value] = true
		case h.write == inDoubt:
			doubted[h.value] = true
		case h.write == refused && h.last >= h.refusedAt:
			violations = append(violations, fmt.Errorf("%w: it refused %v at %v", errCounter, h, h.refusedAt))
		}
	}
	for value := uint32(1); value <= final; value++ {
		if !written[value] && !doubted[value] {
			violations = append(violations, fmt.Errorf("%w: nobody wrote %d", errCounter, value))
		}
	}
	return violations
}
