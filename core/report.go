package core

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// logWindow is the time in which each kind of log line is limited.
const logWindow = 10 * time.Second

// A reporter tells the observers and the log what became of each lock. It is
// never called with the Locker's mutex held, except for lostLater.
type reporter struct {
	log       *slog.Logger
	observers []Observer
	inOutage  atomic.Bool

	outages, failOpens, failedReleases, losses throttle

	lostMu sync.Mutex
	untold []*Lock
}

func (r *reporter) acquired(k *Lock, asked spec.Instant, err error, failOpen bool) {
	kind := EventGranted
	switch {
	case err == nil:
		if r.inOutage.Load() && r.inOutage.Swap(false) {
			r.log.Info("routelock: Redis is granting locks again")
		}
	case errors.Is(err, ErrBusy):
		kind = EventBusy
	case errors.Is(err, ErrDone):
		kind = EventDone
	case errors.Is(err, context.Canceled):
		kind = EventCanceled
	case failOpen:
		kind = EventUnavailable
		r.warn(&r.failOpens, 1, slog.LevelWarn, "routelock: Redis is unavailable; failing open and running unlocked", k, err)
	case errors.Is(err, ErrUnavailable):
		kind = EventUnavailable
		if !errors.Is(err, errClosed) {
			r.warn(&r.outages, 1, slog.LevelError, "routelock: Redis is unavailable; refusing locks", k, err)
		}
	default:
		return // the caller's mistake
	}
	if len(r.observers) > 0 {
		r.observe(k, Event{Kind: kind, Wait: spec.Now() - asked, FailedOpen: failOpen, Err: err})
	}
}

func (r *reporter) released(k *Lock) {
	kind := EventReleased
	switch {
	case len(k.claims) == 0:
		return // it failed open
	case k.loss != nil:
		r.lost(k)
		return
	case k.err != nil:
		kind = EventReleaseFailed
		r.warn(&r.failedReleases, 1, slog.LevelWarn, "routelock: a release failed; retrying it in the background", k, k.err)
	}
	if len(r.observers) > 0 {
		r.observe(k, Event{Kind: kind, Hold: spec.Now() - k.granted, Err: k.err})
	}
}

// lost reports a loss once: as it happens, or at the latest on release.
func (r *reporter) lost(k *Lock) {
	k.toldOnce.Do(func() {
		r.warn(&r.losses, 5, slog.LevelError, "routelock: lock lost", k, k.loss)
		r.observe(k, Event{Kind: EventLost, Hold: spec.Now() - k.granted, Err: fmt.Errorf("%w: %w", ErrLost, k.loss)})
	})
}

// lostLater reports a loss from a goroutine that ends when none is left, so
// that a slow observer delays no renewal.
func (r *reporter) lostLater(k *Lock) {
	r.lostMu.Lock()
	defer r.lostMu.Unlock()
	if r.untold = append(r.untold, k); len(r.untold) > 1 {
		return
	}
	go func() {
		r.lostMu.Lock()
		defer r.lostMu.Unlock()
		for i := 0; i < len(r.untold); i++ {
			k := r.untold[i]
			r.lostMu.Unlock()
			r.lost(k)
			r.lostMu.Lock()
		}
		r.untold = nil
	}()
}

func (r *reporter) observe(k *Lock, event Event) {
	event.Key, event.Label = k.Key(), k.label
	for _, observer := range r.observers {
		observer(k.parent, event)
	}
}

// warn logs at most burst lines of a kind in each window.
func (r *reporter) warn(t *throttle, burst int, level slog.Level, message string, k *Lock, err error) {
	skipped, ok := t.allow(burst)
	if !ok {
		return
	}
	if t == &r.outages || t == &r.failOpens {
		r.inOutage.Store(true)
	}
	r.log.LogAttrs(k.parent, level, message, slog.String("key", k.Key()), slog.String("label", k.label),
		slog.Any("error", err), slog.Int("unlogged", skipped))
}

type throttle struct {
	mu            sync.Mutex
	until         spec.Instant
	used, skipped int
}

// allow says whether to log, and how many lines were skipped before this one.
func (t *throttle) allow(burst int) (skipped int, ok bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if now := spec.Now(); now >= t.until {
		t.until, t.used = now+logWindow, 0
	}
	if t.used >= burst {
		t.skipped++
		return 0, false
	}
	t.used++
	skipped, t.skipped = t.skipped, 0
	return skipped, true
}
