package store

import (
	"context"
	"errors"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

const (
	beatEvery = time.Second
	// hurriedBeat is the pace for the first hurryFor of any trouble.
	hurriedBeat = 100 * time.Millisecond
	hurryFor    = 10 * time.Second
	// resubscribeWait is how long the lockers that used a local server before it
	// restarted have to show themselves.
	resubscribeWait = 200 * time.Millisecond
	// replicaProbe is how long an unknown replica has to show itself without INFO.
	replicaProbe = 50 * time.Millisecond
)

// A heartbeat looks at a master once a second, also while no lock is in use. It
// applies the rule of pause.go, and publishes the node's view. Only its own
// goroutine touches it.
type heartbeat struct {
	*node
	session *session
	checked *session // the last one on which a beat succeeded

	home      uint16 // the slot that has the record
	known     record
	lastBeat  int64
	backfill  *backfill    // the one that is under way, if any
	starts    spec.Instant // when it stops waiting for this session's server's earlier lockers
	troubleAt spec.Instant
	logged    struct {
		problem     string
		pausedUntil spec.Instant
	}
}

func (h *heartbeat) run(ctx context.Context) {
	for backoff := hurriedBeat; ; {
		if h.session == nil || h.session.ctx.Err() != nil {
			h.connect(ctx)
		}
		v, err := h.beat()
		if err != nil {
			v = &view{err: classify(err).after(none)}
			if errors.Is(err, errStarting) {
				v.err = errStarting
			}
			h.report(0, classify(err))
		}
		h.publish(v)
		h.tendBackfill(ctx)

		least, most := h.pace(v)
		switch {
		case v.err == nil:
			backoff = hurriedBeat
		case v.err == errStarting:
			least, most = min(h.starts-spec.Now(), hurriedBeat), h.starts-spec.Now()
		case v.err.Kind == Outage: // its other connections may be dead too
			h.session.end()
		default: // Redis said no, and will probably do so again
			if errors.Is(err, errReplica) {
				h.session.end() // the address may lead to the master by now
			}
			least, most, backoff = backoff, backoff, min(2*backoff, 2*beatEvery)
		}
		if !sleep(ctx, least, nil) || !sleep(ctx, most-least, h.beatNow) {
			return
		}
	}
}

// pace returns the least and the most time until the next beat.
func (h *heartbeat) pace(v *view) (least, most time.Duration) {
	if v.err == nil && v.degraded == nil {
		h.troubleAt = 0
		switch {
		case h.session.sentinel && v.replicas > 0:
			return 5 * time.Millisecond, beatEvery / 2 // a promoted replica must be found while the promise stands
		case v.heldUp:
			return hurriedBeat, beatEvery // each request for that slot asks for a beat
		}
		return 5 * time.Millisecond, beatEvery
	}
	if h.troubleAt == 0 {
		h.troubleAt = spec.Now()
		return 0, hurriedBeat / 10
	}
	if spec.Now() < h.troubleAt+hurryFor {
		return hurriedBeat / 2, hurriedBeat
	}
	return hurriedBeat, beatEvery
}

func (h *heartbeat) connect(ctx context.Context) {
	s := newSession(ctx, h.options, h.Timeout)
	h.session, h.starts = s, 0
	h.stopBackfill() // a scan's cursor is good on one server only
	h.running.Go(func() {
		<-s.ctx.Done()
		signal(h.beatNow)
		_ = s.client.Close()
	})
}

func (h *heartbeat) publish(v *view) {
	v.replaced = make(chan struct{})
	close(h.view.Swap(v).replaced)

	problem := ""
	for _, err := range []*Error{v.err, v.refusal} {
		if err != nil && (err.Kind == Refusal || !h.elects() && errors.Is(err.cause, errReplica.cause)) {
			problem = err.Error()
		}
	}
	if problem != "" && problem != h.logged.problem {
		h.log.Error("routelock: cannot take locks on this Redis", "redis", h.options.Addr, "error", problem)
	}
	h.logged.problem = problem

	// A locker subscribes only now, so that a subscription shows that it came earlier.
	if s := v.session; s != nil && s != h.checked {
		h.checked = s
		h.running.Go(func() { h.listen(s) })
	}
}

// announce logs a pause once, and has the holders check that they still are.
func (h *heartbeat) announce(p pause, until spec.Instant) {
	if until < h.logged.pausedUntil+beatEvery && h.logged.pausedUntil > 0 {
		return
	}
	if h.logged.pausedUntil = until; p.reason == "" || p.until <= h.lastBeat {
		p.reason = "another locker found that it may have"
	}
	h.log.Warn("routelock: Redis may have lost locks; it grants none until the grace period is over",
		"redis", h.options.Addr, "for", (until - spec.Now()).Round(100*time.Millisecond), "reason", p.reason)
	h.listener.Disturbed()
}
