package store

import (
	"context"
	"errors"
	"slices"

	"github.com/routelock/routelock/internal/spec"
)

// This file is the rule for lost locks, for a slot that arrives from another master.
// That master may have lost a lease just before, and nothing in the slot would show
// it. So a master grants only in the slots that its record lists. A new one is listed
// once every other master has been found sound since, or after the grace period.

var errNewSlot = &Error{Kind: Delay, retry: true, cause: errors.New("the key's slot has just migrated, perhaps from a master that had lost locks: " +
	"it is used once every master has answered and none is paused, or after the grace period")}

// A survey is a master's place in its cluster.
type survey struct {
	Slots slotSet `json:"slots,omitempty"`
	// Peers are the other masters, by the start of their node ids, sorted.
	Peers []string `json:"peers,omitempty"`
}

func (s survey) equal(other survey) bool {
	return slices.Equal(s.Slots, other.Slots) && slices.Equal(s.Peers, other.Peers)
}

// A change is a survey that has a new slot or lacks a peer, and Redis's time in ms just after it.
type change struct {
	survey
	At int64 `json:"at"`
}

// A territory is what a record says of all that. Its survey has the slots that are listed.
// A peer that has gone stays in it until that change is cleared, as a slot may have come from it.
type territory struct {
	survey
	Changes []change `json:"changes,omitempty"` // those that are not cleared, oldest first
}

func (t territory) sameTerritory(other territory) bool {
	return t.equal(other.survey) && slices.EqualFunc(t.Changes, other.Changes, func(a, b change) bool { return a.At == b.At && a.equal(b.survey) })
}

// lastArrival returns a time after the arrival of each slot that is not listed yet, or 0 if there is none.
func (t territory) lastArrival() int64 {
	for _, c := range slices.Backward(t.Changes) {
		if !slices.Equal(t.Slots.union(c.Slots), t.Slots) {
			return c.At
		}
	}
	return 0
}

// update returns the territory after another survey. It first clears the changes that it may.
func (t territory) update(latest change, mayClear func(peers []string, at int64) bool) territory {
	listed, changes := t.survey, t.Changes
	for ; len(changes) > 0 && mayClear(union(listed.Peers, changes[0].Peers), changes[0].At); changes = changes[1:] {
		listed = survey{listed.Slots.union(changes[0].Slots), changes[0].Peers}
	}
	next := territory{survey: survey{listed.Slots.intersection(latest.Slots), union(listed.Peers, latest.Peers)}}
	if next.equal(latest.survey) {
		return next
	}
	for _, c := range changes {
		c.Slots = c.Slots.intersection(latest.Slots) // one that leaves and returns has arrived anew
		next.Changes = append(next.Changes, c)
	}
	// While a reshard is held up, one change stands for each second's, to keep the record small.
	const few = 4
	switch last := len(next.Changes) - 1; {
	case last >= 0 && next.Changes[last].equal(latest.survey):
	case last >= few && next.Changes[last].At/1000 == latest.At/1000:
		next.Changes[last] = latest
	default:
		next.Changes = append(next.Changes, latest)
	}
	return next
}

// territory implements keyspace.
func (s *shard) territory(ctx context.Context, session *session, home uint16, state masterState, read timing) (territory, error) {
	id, actual, err := session.survey(ctx, home)
	if err != nil {
		return territory{}, err
	}
	s.id = id
	var t territory
	switch {
	case !state.hasGraceKey: // its history starts now, with a pause if one is due
		t.survey = actual
	case state.record.describes(state.info), state.follows(state.record):
		t = state.record.territory // any other record has come with its slot
	}
	return t.update(change{actual, read.redisTime(spec.Now())}, func(peers []string, at int64) bool {
		return read.now >= at+millis(s.cluster.Grace) || s.areSound(ctx, peers, actual.Peers, read.instant(at))
	}), nil
}

// conclude implements keyspace. Heartbeats alone clear a change within two seconds. They
// are hurried for a request that is waiting, and for a peer that may soon be shut down.
func (s *shard) conclude(f finding, v *view) {
	r, wanted := f.record, s.wanted.Swap(false)
	s.listed.Store(&r.Slots)
	s.cluster.findings.note(s.id, f, f.asked-s.cluster.Grace)
	if len(r.Changes) == 0 {
		return
	}
	isYoung := func(c change) bool { return f.now < c.At+millis(hurriedBeat) }
	if last := r.Changes[len(r.Changes)-1]; wanted || isYoung(last) && !slices.Equal(last.Peers, r.Peers) {
		s.cluster.askAll()
	}
	v.heldUp = !isYoung(r.Changes[0])
	if slot, pinned := s.cluster.pinned(); pinned && !r.Slots.has(slot) {
		v.degraded = errNewSlot
	}
}

// lists implements keyspace.
func (s *shard) lists(slot uint16) bool {
	if listed := s.listed.Load(); listed != nil && listed.has(slot) {
		return true
	}
	s.wanted.Store(true)
	return false
}

// survey asks the master of home, and also returns its id. The locker's own map would
// not do, as it can be old.
func (s *session) survey(ctx context.Context, home uint16) (id string, found survey, _ error) {
	owners, err := s.slotOwners(ctx)
	id = owners.of(home)
	for _, run := range owners {
		if run.id == id {
			found.Slots = append(found.Slots, run.slotRange)
		} else {
			found.Peers = append(found.Peers, run.id)
		}
	}
	return id, survey{found.Slots.union(nil), union(found.Peers, nil)}, err
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// areSound says whether none of the peers had lost a live lease at that time. A new
// master's record has no peer that left before it came, so its peers' peers count too.
func (s *shard) areSound(ctx context.Context, peers, masters []string, at spec.Instant) bool {
	c := s.cluster
	for _, id := range masters {
		last, _ := c.findings.of(id)
		peers = union(peers, last.record.Peers)
	}
	for _, id := range peers {
		switch last, ok := c.findings.of(id); {
		case id == s.id:
		case !ok, last.paused:
			return false
		case last.asked >= at:
		case slices.Contains(masters, id):
			return false // its next heartbeat will say
		case !last.stillHolds(ctx, at, c.Redis):
			c.findings.forget(id) // so that it holds up no further beat
			return false
		}
	}
	return true
}

// askAll has every master's heartbeat look now.
func (c *cluster) askAll() {
	signal(c.remap)
	for _, n := range c.slots.Load().byAddr {
		signal(n.beatNow)
	}
}
