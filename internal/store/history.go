package store

import (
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

	mu sync.Mutex
	memory
}

type memory struct {
	seen    int64        // the latest fence that the server must still know
	broken  int64        // the fence that followed the last break in its data
	severed spec.Instant // when a connection broke, until the clock is next read
	leases
}

// leases is the part of a history that belongs to the server, not to the slot.
type leases struct {
	own      time.Duration // this process's longest, until it is on record or over
	ownUntil spec.Instant
	pooled   [2]time.Duration // everyone's longest, by the last two reports: one may postdate a loss

	lostAt    spec.Instant // 0 if no data was ever lost
	lostFor   time.Duration
	toldUntil spec.Instant // closed on the word of another locker
}

func (l *layout) newHistory(slot uint16) *history {
	return &history{slot: slot, clock: l.own(slot, "clock")}
}

func (h *history) clone() *history {
	h.mu.Lock()
	defer h.mu.Unlock()
	return &history{slot: h.slot, clock: h.clock, memory: h.memory}
}

func (h *history) latest() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.seen
}

// observe takes the clock from the reply to a call sent at the given instant,
// and reports a loss that it shows. Only a clock that the replicas have
// acknowledged is expected to last.
func (h *history) observe(clock string, sent spec.Instant, acknowledged bool) (lost bool) {
	if clock == "" {
		return false
	}
	last, first, gapFrom, gapTo := fenceAt(clock, 0), fenceAt(clock, 1), fenceAt(clock, 2), fenceAt(clock, 3)

	h.mu.Lock()
	defer h.mu.Unlock()
	if lost = h.seen > 0 && first > h.broken || h.seen > gapFrom && gapTo > h.broken; lost {
		h.lose()
	}
	h.broken = max(h.broken, first, gapTo)
	if acknowledged {
		h.seen = max(h.seen, last)
	}
	if h.severed < sent {
		h.severed = 0
	}
	return lost
}

// sever notes that a connection to the server broke, as it does in a restart.
func (h *history) sever() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.severed = spec.Now()
}

// unwitnessed is observe for a clock whose slot is leaving the node. With
// nothing to go by, a broken connection must count as a restart.
func (h *history) unwitnessed() (lost bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if lost = h.seen > 0 && h.severed > 0; lost {
		h.lose()
	}
	h.severed = 0
	return lost
}

func (h *history) lose() {
	now := spec.Now()
	h.lostAt, h.lostFor = now, max(h.longest(), h.lostAt+h.lostFor-now)
}

// inherit adds what another witness of the same server knows of its leases.
func (h *history) inherit(other *history) {
	o := other.clone()
	h.mu.Lock()
	defer h.mu.Unlock()
	lostAt := max(h.lostAt, o.lostAt)
	h.leases = leases{
		own:       max(h.own, o.own),
		ownUntil:  max(h.ownUntil, o.ownUntil),
		pooled:    [2]time.Duration{max(h.pooled[0], o.pooled[0]), max(h.pooled[1], o.pooled[1])},
		lostAt:    lostAt,
		lostFor:   max(h.lostAt+h.lostFor, o.lostAt+o.lostFor) - lostAt,
		toldUntil: max(h.toldUntil, o.toldUntil),
	}
}

func (h *history) longest() time.Duration { return max(h.own, h.pooled[0], h.pooled[1]) }

// use notes a lease, and says whether it is news to the other lockers.
func (h *history) use(lease time.Duration, now spec.Instant) (news bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	news = lease > h.longest()
	if lease >= h.own {
		h.own, h.ownUntil = lease, now+lease
	}
	return news
}

// closed says whether a forgotten lease may still be running. Another replica
// may have used the lease that is now asked for too lately to have reported it.
func (h *history) closed(lease time.Duration) bool {
	h.mu.Lock()
	defer h.mu.Unlock()
	until := h.toldUntil
	if h.lostAt > 0 {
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
	if h.own == reported && (reported == longest || spec.Now() > h.ownUntil) {
		h.own = 0
	}
	h.pooled = [2]time.Duration{longest, h.pooled[0]}
	if closedFor > 0 {
		h.toldUntil = spec.Now() + closedFor
	}
}
