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

// A territory is a master's place in its cluster.
type territory struct {
	Slots slotSet `json:"slots,omitempty"`
	// Peers are the other masters, by the start of their node ids, sorted. One that
	// has gone stays until it is accounted for, as a slot may have come from it.
	Peers []string `json:"peers,omitempty"`
}

func (t territory) equal(other territory) bool {
	return slices.Equal(t.Slots, other.Slots) && slices.Equal(t.Peers, other.Peers)
}

// A survey is what a master said of itself, and when.
type survey struct {
	territory
	id string
	at spec.Instant
}

// arrivals is a shard's part in this rule. Only its heartbeat touches it.
type arrivals struct {
	latest survey
	// pending are the surveys that the record does not match yet, oldest first. The
	// beat that is under way has cleared the first few.
	pending []survey
	cleared int
}

// territory implements keyspace.
func (s *shard) territory(ctx context.Context, session *session, home uint16, state masterState) (_ territory, err error) {
	if s.latest, err = session.survey(ctx, home); err != nil {
		return territory{}, err
	}
	actual, listed := s.latest.territory, territory{}
	switch {
	case !state.hasGraceKey: // its history starts now, with a pause if one is due
		listed = actual
	case state.record.describes(state.info), state.follows(state.record):
		listed = state.record.territory // any other record has come with its slot
	}
	s.cleared = 0
	for _, p := range s.pending {
		if spec.Now() < p.at+s.cluster.Grace && !s.areSound(ctx, union(listed.Peers, p.Peers), p.at) {
			break
		}
		listed = territory{listed.Slots.union(p.Slots), p.Peers}
		s.cleared++
	}
	return territory{listed.Slots.intersection(actual.Slots), union(listed.Peers, actual.Peers)}, nil
}

// conclude implements keyspace.
func (s *shard) conclude(f finding) (heldUp bool) {
	s.listed.Store(new(f.record.Slots))
	s.cluster.findings.note(s.latest.id, f, f.began-s.cluster.Grace)
	if f.record.equal(s.latest.territory) {
		s.pending = nil
		return false
	}
	s.pending = s.pending[s.cleared:]
	for i, p := range s.pending {
		s.pending[i].Slots = p.Slots.intersection(s.latest.Slots) // one that leaves and returns has arrived anew
	}
	if n := len(s.pending); n == 0 || !s.pending[n-1].equal(s.latest.territory) {
		s.pending = append(s.pending, s.latest)
		s.cluster.askAll()
	}
	return spec.Now() > s.pending[0].at+hurriedBeat
}

// lists implements keyspace.
func (s *shard) lists(slot uint16) bool {
	listed := s.listed.Load()
	return listed != nil && listed.has(slot)
}

// survey asks the master of home. The locker's own map would not do, as it can be old.
func (s *session) survey(ctx context.Context, home uint16) (survey, error) {
	owners, err := s.slotOwners(ctx)
	id := owners.of(home)
	var t territory
	for _, run := range owners {
		if run.id == id {
			t.Slots = append(t.Slots, run.slotRange)
		} else {
			t.Peers = append(t.Peers, run.id)
		}
	}
	return survey{territory: territory{t.Slots.union(nil), union(t.Peers, nil)}, id: id, at: spec.Now()}, err
}

func union(a, b []string) []string {
	return slices.Compact(slices.Sorted(slices.Values(slices.Concat(a, b))))
}

// areSound says whether none of the peers had lost a live lease at that time. A new
// master's record has no peer that left before it came, so its peers' peers count too.
func (s *shard) areSound(ctx context.Context, peers []string, at spec.Instant) bool {
	c := s.cluster
	for _, id := range s.latest.Peers {
		last, _ := c.findings.of(id)
		peers = union(peers, last.record.Peers)
	}
	for _, id := range peers {
		switch last, ok := c.findings.of(id); {
		case id == s.latest.id:
		case !ok, last.paused:
			return false
		case last.began >= at:
		case slices.Contains(s.latest.Peers, id):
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
