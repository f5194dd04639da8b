package store

import (
	"context"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// This file is the backfill. When a master begins to evict, its ledger lacks all that
// came before. Holders enter it by renewing, but marks and parked keys have to be found.

// A ledgerState is what the record says of that. As it is in Redis, it also serves
// a promoted replica, and a locker that starts later.
type ledgerState struct {
	EvictsSince int64 `json:"evictsSince,omitempty"` // when a locker first found that; 0 if it does not
	Backfilled  bool  `json:"backfilled,omitempty"`
}

// update returns the state after a heartbeat, whose backfill may be nil.
func (l ledgerState) update(s masterState, b *backfill) ledgerState {
	switch {
	case s.denied: // this locker cannot tell
	case s.policy == "":
		return ledgerState{}
	case l.EvictsSince == 0:
		return ledgerState{EvictsSince: s.now, Backfilled: s.isEmpty()}
	case b != nil && b.since == l.EvictsSince && b.done.Load():
		l.Backfilled = true
	}
	return l
}

// A backfill is one locker's scan of a master.
type backfill struct {
	since int64 // the record's EvictsSince
	stop  context.CancelFunc
	done  atomic.Bool
}

// tendBackfill starts or stops the backfill, as the record asks.
func (h *heartbeat) tendBackfill(ctx context.Context) {
	state := h.known.ledgerState
	if b := h.backfill; b != nil && (state.Backfilled || state.EvictsSince != b.since) {
		b.stop()
		h.backfill = nil
	}
	if h.backfill != nil || state.EvictsSince == 0 || state.Backfilled {
		return
	}
	ctx, stop := context.WithCancel(ctx)
	b := &backfill{since: state.EvictsSince, stop: stop}
	h.backfill = b
	h.listener.Disturbed()
	h.running.Go(func() { b.done.Store(h.copyMarksToLedger(ctx)) })
}

// copyMarksToLedger inspects every key, which does that for each mark and each parked
// key. It starts at once, but other lockers go on without a ledger until their next
// heartbeat. So it is done only after a pass that began later. It fails only if ctx ends.
func (n *node) copyMarksToLedger(ctx context.Context) bool {
	s, warned := &sender{env: n.env, router: single{n}}, false
	allKnow := spec.Now() + viewLife*time.Millisecond
	for pause := viewLife * time.Millisecond; ; pause = min(2*pause, time.Minute) {
		began := spec.Now()
		err := s.List(ctx, "", func(State) bool { return true })
		if err == nil && began >= allKnow {
			return true
		}
		if err != nil && !warned && ctx.Err() == nil {
			warned = true
			n.log.Warn("routelock: Redis has begun to evict keys, and may evict earlier marks", "redis", n.options.Addr, "error", err)
		}
		if !sleep(ctx, pause, nil) {
			return false
		}
	}
}
