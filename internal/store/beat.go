package store

import (
	"context"
	"encoding/json"
	"strconv"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// This file is one beat of the heartbeat: its exchanges with Redis, in their order.

// beat reads the master's state, starts a pause if one is due, writes to see who
// acknowledges, and updates the record.
func (h *heartbeat) beat() (*view, error) {
	s := h.session
	ctx := s.ctx // each exchange has the client's timeout
	text, err := s.client.Info(ctx).Result()
	if err != nil && (!isAnswer(err) || redis.IsAuthError(err) || classify(err).Kind == Outage) {
		return nil, err
	}
	info := parseInfo(text, err)
	if err := s.expect(&s.runID, info.runID); err != nil {
		return nil, err
	}
	if info.isReplica {
		return nil, errReplica
	}
	if info.mayEvict() {
		h.beginLedger()
	}
	if s != h.checked {
		if err := h.check(ctx, s); err != nil {
			return nil, err
		}
	}

	for _, home := range h.homes() {
		v, err := h.beatAt(ctx, home, info)
		if !isRedirection(err) {
			return v, err
		}
		if err := h.checkRedirection(err); err != nil {
			return nil, err
		}
	}
	// The record is out of reach while slots move. Holders may go on meanwhile.
	v := &view{session: s, expires: spec.Now() + viewLife*time.Millisecond, limit: spec.Never, refusal: errMigrating, blind: info.blind()}
	v.replicas = record{}.awaited(0, max(info.replicas, h.known.Replicas), h.Redis)
	return v, nil
}

func (h *heartbeat) beatAt(ctx context.Context, home uint16, info info) (*view, error) {
	seen, start := h.seen.Load(), spec.Now()
	found, err := h.callRecord(ctx, home)
	if err != nil {
		return nil, err
	}
	roundTrip, read := spec.Now()-start, timing{found.now, start, found.readAt}
	if home != h.home {
		h.home, seen = home, 0
		h.seen.Store(0)
	}
	if found.lastFence < seen {
		h.rolledBack.Store(true) // it stays set until the pause is in Redis
	}
	s := h.stateOf(ctx, found, info)

	p, err := h.enforce(ctx, &s)
	if err != nil {
		return nil, err
	}
	probe, full, err := h.probe(ctx, s, start+roundTrip)
	if err != nil {
		return nil, err
	}
	for tries := 0; ; tries++ {
		next := s.advance(probe, h.Redis)
		if next.territory, err = h.territory(ctx, h.session, home, s, read); err != nil {
			return nil, err
		}
		next.ledgerState = h.nextLedgerState(s, read, next.lastArrival())
		if !found.record.worthWriting(next) {
			break
		}
		encoded, _ := json.Marshal(next)
		if found, err = h.callRecord(ctx, home, "record", found.encoded, encoded, millis(h.Grace)); err != nil {
			return nil, err
		}
		if found.encoded == string(encoded) || tries >= 2 && found.record.describes(info) {
			break
		}
		if tries > 10 || !found.hasGraceKey { // a flush must be met by a beat of its own
			return nil, errAgain
		}
		s.record = h.stateOf(ctx, found, info).record // another locker wrote first
	}
	h.known, h.lastBeat = found.record, max(found.now, h.lastBeat)
	h.report(roundTrip, nil)
	h.lag.Store(int64(probe.lag))

	v := h.viewOf(s, probe.acks, start)
	if full {
		v.degraded = errorf(Outage, "redis is full, and refuses new locks (OOM)")
	}
	if left := max(found.closedFor, time.Duration(max(s.graceEnd, found.graceEnd)-found.now)*time.Millisecond); left > 0 {
		v.pausedUntil = min(found.readAt, spec.Now()) + left
		h.announce(p, v.pausedUntil)
	}
	h.conclude(finding{h.options, h.known, v.pausedUntil > 0, read}, v)
	return v, nil
}

// A timing ties Redis's clock to the locker's: it showed now, in ms, between two instants.
type timing struct {
	now             int64
	asked, answered spec.Instant
}

// redisTime returns the latest that Redis's clock can show at an instant, and instant the reverse.
func (t timing) redisTime(at spec.Instant) int64 { return t.now + millis(at-t.asked) + 1 }
func (t timing) instant(ms int64) spec.Instant {
	return t.answered + time.Duration(ms-t.now)*time.Millisecond
}

// A reading is record.lua's reply.
type reading struct {
	masterState
	encoded   string
	closedFor time.Duration
	readAt    spec.Instant // no earlier than Redis's now
}

func (h *heartbeat) callRecord(ctx context.Context, home uint16, change ...any) (reading, error) {
	args := []any{nil, nil, 5}
	for _, name := range []string{"clock", "grace", "master", "closed", "longest"} {
		args = append(args, h.own(home, name))
	}
	reply, err := h.session.eval(ctx, recordScript, append(args, change...))
	if err != nil {
		return reading{}, err
	}
	r := reading{encoded: text(field(reply, 3)), closedFor: duration(field(reply, 4)), readAt: spec.Now()}
	if r.now = number(field(reply, 0)); r.now <= 0 {
		return reading{}, errOddReply
	}
	clock := text(field(reply, 1))
	r.lastFence, r.firstFence = fenceAt(clock, 0), fenceAt(clock, 1)
	if end, err := strconv.ParseInt(text(field(reply, 2)), 10, 64); err == nil {
		r.graceEnd, r.hasGraceKey = end, true
	}
	r.record = parseRecord(r.encoded)
	return r, nil
}

// stateOf completes a reading.
func (h *heartbeat) stateOf(ctx context.Context, found reading, info info) masterState {
	s := found.masterState
	s.info = info
	if s.record = h.recall(ctx, h.session, s, h.known); s.record.LedgerSince > 0 {
		h.joinLedger(s.record.LedgerSince)
	}
	return s
}

// enforce writes the pause that is due, if Redis does not have it yet.
func (h *heartbeat) enforce(ctx context.Context, s *masterState) (pause, error) {
	past := history{lastBeat: h.lastBeat, rolledBack: h.rolledBack.Load(), reconnected: h.session != h.checked}
	past.newToLocal = h.origin.first && h.lastBeat == 0 && h.isLocal()
	if past.newToLocal && s.isEmpty() {
		var err error
		if past.accompanied, err = h.accompanied(ctx); err != nil {
			return pause{}, err
		}
	}
	p, unmarked := s.pause(past, h.Redis), h.unmarked.Swap(false)
	due := p.until > max(s.now, s.graceEnd)
	if !due && s.hasGraceKey {
		if unmarked { // some other slot has no grace key, so nothing is known of its past
			return p, h.spread(ctx, h.session, h.home, s.now+millis(h.Grace), false)
		}
		h.rolledBack.Store(false)
		return p, nil
	}
	// The home slot is last, so that a heartbeat that fails here is repeated.
	if err := h.spread(ctx, h.session, h.home, p.until, due); err != nil {
		return p, err
	}
	written, err := h.callRecord(ctx, h.home, "pause", p.until)
	if err == nil {
		s.graceEnd, h.lastBeat = written.graceEnd, written.now
		h.rolledBack.Store(false)
	}
	return p, err
}

func (h *heartbeat) isLocal() bool {
	if h.Local != nil {
		return *h.Local
	}
	return h.origin.loopback || h.session.sentinel && isLoopback(h.session.remote.String())
}

// accompanied says whether another locker used this empty server before. If it sees
// none, it gives them a moment to come back, whatever the uptime: a server can start
// long before it serves them, as a cluster's master does.
func (h *heartbeat) accompanied(ctx context.Context) (bool, error) {
	others, err := h.session.channels(ctx, h.inboxes())
	if err != nil {
		return false, err
	}
	if len(others) > 0 {
		// One that is just as new subscribes only after it has written the grace key.
		again, err := h.callRecord(ctx, h.home)
		return !again.hasGraceKey, err
	}
	switch {
	case h.Embedded:
	case h.starts == 0:
		h.starts = spec.Now() + resubscribeWait
		if !h.seesSubscriptions(ctx, h.session) {
			h.starts += 2 * beatEvery // they show themselves only by the pause that their next beat writes
		}
		h.lastStart.Store(max(h.lastStart.Load(), int64(h.starts)))
		return false, errStarting
	case spec.Now() < h.starts:
		return false, errStarting
	}
	return false, nil
}

// probe moves the clock, and counts the replicas that acknowledge that.
func (h *heartbeat) probe(ctx context.Context, s masterState, readAt spec.Instant) (p probe, full bool, _ error) {
	counted := s.replicas
	if s.record.describes(s.info) {
		counted = max(counted, s.record.Replicas)
	}
	counted, wait := max(counted, h.Replicas), h.ackWait()/2
	all := counted
	if s.blind() { // only by waiting for one more can it learn of another
		if counted++; counted == 1 {
			wait = min(wait, replicaProbe)
		}
	}
	c := &probeCall{layout: h.layout, slot: h.home, seen: h.seen.Load(), ledger: h.keepsLedger.Load(), grace: h.Grace, heartbeat: true}
	sent := spec.Now()
	acks, err := h.session.transmit(ctx, []call{c}, nil, nil, counted, wait)
	if acks > 0 {
		p.lag = spec.Now() - sent
	}
	switch {
	case c.err != nil:
		return p, false, c.err
	case c.refusal != 0:
		return p, false, errAgain
	case err != nil && !isAnswer(err):
		return p, false, err
	case redis.HasErrorPrefix(err, "UNBLOCKED"): // it was demoted during the WAIT
		return p, false, errReplica
	case err != nil && h.Replicas != 0 && max(s.replicas, h.Replicas) > 0:
		return p, false, errorf(Refusal, "the master has a replica, but refuses WAIT: allow it, or set core.WithReplicas(0), "+
			"at the price that a failover may cancel holders, forget that work was done, and always pauses for the grace period: %w", err)
	case err != nil:
		acks = s.replicas
	}
	if c.clock != "" && acks >= all {
		h.see(fenceAt(c.clock, 0))
	}

	h.hasLines.Store(len(c.clock) > clockDigits)

	// Only a master that lacks a replica needs others to say that it still is one.
	var hellos []spec.Instant
	p.acks = acks
	p.sentinels, hellos = h.session.hellos.current()
	p.inCluster, p.before = h.elects(), h.known
	p.lost = (h.session.sentinel || p.inCluster) && (s.lastFence == 0 || s.firstFence/1000 >= h.lastBeat)
	p.moved = h.checked != nil && h.checked.remote.String() != h.session.remote.String()
	lacking := acks < s.record.Replicas || acks < s.replicas || s.record.Missed
	if h.session.sentinel && (lacking || acks == 0) && h.session.isStillMaster(h.Timeout) {
		for _, at := range hellos {
			p.hellos = append(p.hellos, s.now+(at-readAt).Milliseconds())
		}
	}
	p.named = lacking && h.isNamed(ctx, h.session, h.home)
	return p, c.clock == "", h.session.ended()
}

// A probeCall is a call with no operations, and so keeps its own error.
type probeCall struct {
	batchCall
	err error
}

func (c *probeCall) decode(ops []op, reply any, err error, results []Result) {
	c.err = err
	c.batchCall.decode(ops, reply, err, results)
}

// viewOf says what replies need in order to count, by the record as it now stands.
func (h *heartbeat) viewOf(s masterState, acks int, start spec.Instant) *view {
	v := &view{session: h.session, expires: start + viewLife*time.Millisecond, limit: spec.Never, blind: s.blind()}
	v.replicas = h.known.awaited(s.now, acks, h.Redis)
	replaceable := h.session.sentinel || h.elects() && h.known.Replicas > 0
	if leaseLimit, limited := h.known.leaseLimit(s.now, v.replicas, h.Grace); limited && replaceable {
		v.limit = start + leaseLimit
	}
	if s.evictsAnything() && !h.UnsafeEviction {
		v.refusal = errorf(Refusal, "maxmemory-policy %s can evict a live lock: set it to noeviction or a volatile-* policy, "+
			"or accept two holders with core.WithUnsafeEviction()", s.policy)
	}
	if acks < v.replicas {
		v.degraded = errUnacked
	} else if !v.confirmed(h.Grace) {
		v.degraded = errUnconfirmed
	}
	return v
}
