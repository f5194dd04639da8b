package store

import (
	"strconv"
	"sync"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// unheardLease caps how long an acquire sits out on account of its own TTL.
const unheardLease = time.Minute

// A history is what this process remembers of one server's data, in order to
// notice when it is gone, and to sit out the leases that went with it.
type history struct {
	slot  uint16 // on a cluster, the slot whose clock stands for the node
	clock string

	mu    sync.Mutex
	seen  int64 // the latest fence that the server must still know
	first int64 // the first fence of the data that it had

	own    time.Duration    // this process's longest lease since its last report
	pooled [2]time.Duration // everyone's, by the last two reports: one may postdate a loss

	lost      bool
	lostAt    spec.Instant
	lostFor   time.Duration
	toldUntil spec.Instant // closed on the word of another locker
}

func (l *layout) newHistory(slot uint16) *history {
	return &history{slot: slot, clock: l.own(slot, "clock")}
}

func (h *history) latest() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.seen
}

// observe takes the clock from a reply, and reports a loss that it shows. Only
// a clock that the replicas have acknowledged is expected to last.
func (h *history) observe(clock string, acknowledged bool) (lost bool) {
	if len(clock) != 32 {
		return false
	}
	last, _ := strconv.ParseInt(clock[:16], 10, 64)
	first, _ := strconv.ParseInt(clock[16:], 10, 64)

	h.mu.Lock()
	defer h.mu.Unlock()
	if lost = h.seen > 0 && first > h.first; lost {
		now := spec.Now()
		h.lostFor = max(h.longest(), h.lostAt+h.lostFor-now)
		h.lost, h.lostAt = true, now
	}
	h.first = max(h.first, first)
	if acknowledged {
		h.seen = max(h.seen, last)
	}
	return lost
}

func (h *history) longest() time.Duration { return max(h.own, h.pooled[0], h.pooled[1]) }

// use notes a lease, and says whether it is news to the other lockers.
func (h *history) use(lease time.Duration) (news bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	news = lease > h.longest()
	h.own = max(h.own, lease)
	return news
}

// closed says whether a forgotten lease may still be running. Another replica
// may have used the lease that is now asked for too lately to have reported it.
func (h *history) closed(lease time.Duration) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	until := h.toldUntil
	if h.lost {
		until = max(until, h.lostAt+max(h.lostFor, min(lease, unheardLease)))
	}
	return until > 0 && spec.Now() < until
}

// report returns the arguments of history.lua.
func (h *history) report() (lease, closeFor time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.own, max(h.lostAt+h.lostFor-spec.Now(), 0)
}

// learn takes history.lua's reply to a report of the given lease.
func (h *history) learn(reported, longest, closedFor time.Duration) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.own == reported {
		h.own = 0
	}
	h.pooled = [2]time.Duration{longest, h.pooled[0]}
	if closedFor > 0 {
		h.toldUntil = spec.Now() + closedFor
	}
}
