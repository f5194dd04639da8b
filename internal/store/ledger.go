package store

import (
	"cmp"
	"context"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// This file says when lockers keep a ledger, and fills a new one.
//
// They begin when any of them finds that a master may evict, and never stop: what was
// evicted is only in the ledger, and stays there when the limit is lifted, a replica
// takes over or its slot moves.
//
// A new ledger lacks all that came before. Holders enter it by renewing, but marks and
// parked keys have to be found. That is the backfill.

// A ledgerState is what the record says of that. As it is in Redis, it also serves
// a promoted replica, and a locker that starts later.
type ledgerState struct {
	LedgerSince int64 `json:"ledgerSince,omitempty"` // 0 if none is kept
	Backfilled  bool  `json:"backfilled,omitempty"`
}

// nextLedgerState is for a heartbeat that keeps a ledger. Its backfill may be nil.
func (s masterState) nextLedgerState(newMaster bool, b *backfill) ledgerState {
	l := s.record.ledgerState
	switch {
	case l.LedgerSince == 0, newMaster && !l.Backfilled: // a scan's cursor is good on one server only
		return ledgerState{LedgerSince: s.now, Backfilled: s.isEmpty()}
	case b != nil && b.since == l.LedgerSince && b.done.Load():
		l.Backfilled = true
	}
	return l
}

// A backfill is one locker's scan of a master.
type backfill struct {
	since int64 // the record's LedgerSince
	stop  context.CancelFunc
	done  atomic.Bool
}

// tendBackfill starts or stops the backfill, as the record asks.
func (h *heartbeat) tendBackfill(ctx context.Context) {
	state := h.known.ledgerState
	if b := h.backfill; b != nil && (state.Backfilled || state.LedgerSince != b.since) {
		b.stop()
		h.backfill = nil
	}
	if h.backfill != nil || state.LedgerSince == 0 || state.Backfilled {
		return
	}
	ctx, stop := context.WithCancel(ctx)
	b := &backfill{since: state.LedgerSince, stop: stop}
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
		err := s.inspectAll(ctx)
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

// inspectAll goes on past keys that fail, as those of a migrating slot do. It returns the first error.
func (s *sender) inspectAll(ctx context.Context) (first error) {
	for keys, err := range s.scan(ctx, "") {
		if err == nil {
			_, err = s.Inspect(ctx, keys...)
		}
		first = cmp.Or(first, err)
	}
	return first
}
