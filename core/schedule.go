package core

import (
	"container/heap"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// A schedule is a Locker's leases in the order in which they are due, with one timer
// for them all. Most are released long before, and never touch the timer.
//
// The Locker's mutex guards it.
type schedule struct {
	leases leaseHeap
	onDue  func()
	timer  *time.Timer
	rings  spec.Instant // when the timer calls onDue; Never if it is not set
}

func newSchedule(onDue func()) schedule { return schedule{onDue: onDue, rings: spec.Never} }

// set says when a lease is due, and adds it if it is new.
func (s *schedule) set(e *lease, due spec.Instant) {
	if e.due = due; e.index < 0 {
		heap.Push(&s.leases, e)
	} else {
		heap.Fix(&s.leases, e.index)
	}
	s.ringBy(due)
}

func (s *schedule) remove(e *lease) { heap.Remove(&s.leases, e.index) }

// first returns the lease that is due next, and when. That is Never if there is none.
func (s *schedule) first() (*lease, spec.Instant) {
	if len(s.leases) == 0 {
		return nil, spec.Never
	}
	return s.leases[0], s.leases[0].due
}

// ringBy brings the timer forward, if it would ring after due.
func (s *schedule) ringBy(due spec.Instant) {
	if due >= s.rings {
		return
	}
	if s.rings = due; s.timer == nil {
		s.timer = time.AfterFunc(due-spec.Now(), s.onDue)
	} else {
		s.timer.Reset(due - spec.Now())
	}
}

// leaseHeap implements heap.Interface.
type leaseHeap []*lease

func (h *leaseHeap) Len() int           { return len(*h) }
func (h *leaseHeap) Less(i, j int) bool { return (*h)[i].due < (*h)[j].due }

func (h *leaseHeap) Swap(i, j int) {
	leases := *h
	leases[i], leases[j] = leases[j], leases[i]
	leases[i].index, leases[j].index = i, j
}

func (h *leaseHeap) Push(x any) {
	e := x.(*lease)
	e.index, *h = len(*h), append(*h, e)
}

func (h *leaseHeap) Pop() any {
	last := len(*h) - 1
	e := (*h)[last]
	(*h)[last], *h, e.index = nil, (*h)[:last], -1
	return e
}
