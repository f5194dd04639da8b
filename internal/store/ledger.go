package store

import (
	"cmp"
	"context"
	"strings"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// This file says when lockers keep a ledger, and fills in what one lacks.
//
// They begin when any of them finds that a master may evict, and never stop: what was
// evicted is only in the ledger, and stays there when the limit is lifted, a replica
// takes over or its slot moves.
//
// A new ledger lacks all that came before. Holders enter it by renewing, but what nobody
// renews has to be found. That is the backfill: one locker scans the master's keys.

// backfillsOver is how long after a cluster's first ledger began all its backfills are
// taken to be over, in ms. A slot that migrates earlier may miss both its masters' scans,
// so it gets another. To scan after every migration would slow each reshard.
const backfillsOver = 60 * 60 * 1000

// A ledgerState is what the record says of that. As it is in Redis, it also serves
// a promoted replica, and a locker that starts later.
type ledgerState struct {
	// LedgerSince is 0 if no ledger is kept. Until it is Backfilled, it may lack
	// what came before that time.
	LedgerSince int64 `json:"ledgerSince,omitempty"`
	Backfilled  bool  `json:"backfilled,omitempty"`
	// Scanner is the locker that does the backfill. Its heartbeats move ScannerUntil
	// on, and after that time another may take its place.
	Scanner      string `json:"scanner,omitempty"`
	ScannerUntil int64  `json:"scannerUntil,omitempty"`
}

// beginLedger makes this locker keep a ledger from now on, and has its holders enter it.
func (h *heartbeat) beginLedger() {
	if !h.keepsLedger.Swap(true) {
		h.listener.Disturbed()
	}
}

// joinLedger is beginLedger for one that a record tells of.
func (h *heartbeat) joinLedger(since int64) {
	h.beginLedger()
	if began := h.ledgerBegan.Load(); began == 0 || since < began {
		h.ledgerBegan.CompareAndSwap(began, since) // or else the next beat does
	}
}

// nextLedgerState returns the state after a beat. arrival is when the latest slot came, or 0.
func (h *heartbeat) nextLedgerState(s masterState, read timing, arrival int64) ledgerState {
	if !h.keepsLedger.Load() {
		return ledgerState{}
	}
	l := s.record.ledgerState
	if l.LedgerSince == 0 {
		l.LedgerSince, l.Backfilled = s.now, s.isEmpty()
	}
	if arrival > l.LedgerSince && arrival < cmp.Or(h.ledgerBegan.Load(), l.LedgerSince)+backfillsOver {
		l.LedgerSince, l.Backfilled = arrival, false
	}
	// Other lockers go on without a ledger until their next heartbeat, so only a pass
	// that began after that has found everything.
	if l.Backfilled || h.backfill.hasPassedSince(read.instant(l.LedgerSince+viewLife)) {
		return ledgerState{LedgerSince: l.LedgerSince, Backfilled: true}
	}
	if l.Scanner == h.locker || s.now >= l.ScannerUntil {
		l.Scanner, l.ScannerUntil = h.locker, s.now+viewLife
	}
	return l
}

// A backfill scans a master again and again, until it is stopped.
type backfill struct {
	stop   context.CancelFunc
	passed atomic.Int64 // when the latest pass that had no error began, or 0
}

func (b *backfill) hasPassedSince(at spec.Instant) bool {
	return b != nil && b.passed.Load() > 0 && spec.Instant(b.passed.Load()) >= at
}

// tendBackfill runs the backfill for as long as the record names this locker. A master
// that has lost its last slot has no record any more.
func (h *heartbeat) tendBackfill(ctx context.Context) {
	switch {
	case h.known.Scanner != h.locker || len(h.homes()) == 0:
		h.stopBackfill()
	case h.backfill == nil:
		ctx, stop := context.WithCancel(ctx)
		b := &backfill{stop: stop}
		h.backfill = b
		h.running.Go(func() { b.run(ctx, h.node) })
	}
}

func (h *heartbeat) stopBackfill() {
	if h.backfill != nil {
		h.backfill.stop()
		h.backfill = nil
	}
}

func (b *backfill) run(ctx context.Context, n *node) {
	const leastPause, mostPause = viewLife * time.Millisecond, time.Minute
	s, warned := &sender{env: n.env, router: single{n}}, false
	for pause := leastPause; ; pause = min(2*pause, mostPause) {
		began := spec.Now()
		switch err := s.copyToLedger(ctx); {
		case err == nil:
			b.passed.Store(int64(began))
			pause = leastPause
		case warned, ctx.Err() != nil:
		case classify(err).Kind == Refusal, pause == mostPause: // an outage or a migration should pass
			warned = true
			n.log.Warn("routelock: cannot scan for marks that Redis may evict", "redis", n.options.Addr, "error", err)
		}
		if !sleep(ctx, pause, nil) {
			return
		}
	}
}

// copyToLedger inspects every key, which does that for each mark, parked key and note of
// a cleared mark. It goes on past keys that fail, as those of a migrating slot do, and
// returns the first error.
func (s *sender) copyToLedger(ctx context.Context) (first error) {
	began := spec.Now()
	for names, err := range s.scan(ctx, "") {
		for i, name := range names {
			names[i] = strings.TrimPrefix(name, spec.Reserved+clearedKind)
		}
		if err == nil {
			_, err = s.inspect(ctx, lockKeys(names), Terms{Limit: 1, Once: true})
		}
		first = cmp.Or(first, err)
		sleep(ctx, spec.Now()-began, nil) // half of Redis's time is left to others
		began = spec.Now()
	}
	return first
}
