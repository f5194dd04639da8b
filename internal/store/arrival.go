package store

import (
	"context"
	"errors"
	"maps"
	"slices"
	"sync"

	"github.com/redis/go-redis/v9"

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
	id      string
	at      spec.Instant
	cleared bool // its slots may be listed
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
	case state.record.describes(state.info), state.former != "" && state.former == state.record.Stream:
		listed = state.record.territory // any other record has come with its slot
	}
	if p := s.pending; p != nil {
		p.Slots = p.Slots.intersection(actual.Slots) // one that leaves and returns has arrived anew
		p.cleared = spec.Now() >= p.at+s.cluster.Grace || s.cluster.areSound(ctx, union(listed.Peers, p.Peers), actual.Peers, p.at)
		if p.cleared {
			listed = territory{listed.Slots.union(p.Slots), p.Peers}
		}
	}
	return territory{listed.Slots.intersection(actual.Slots), union(listed.Peers, actual.Peers)}, nil
}

// conclude implements keyspace.
func (s *shard) conclude(r record, began spec.Instant, paused bool) {
	s.listed.Store(&r.Slots)
	s.cluster.findings.note(s.latest.id, finding{s.node.Load().options, r.Server, began, paused}, began-s.cluster.Grace)
	switch {
	case r.equal(s.latest.territory):
		s.pending = nil
	case s.pending == nil || s.pending.cleared:
		s.pending = new(s.latest)
		s.cluster.askAll()
	}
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

// A finding is what a heartbeat last made of a master.
type finding struct {
	options *redis.Options
	runID   string
	began   spec.Instant
	paused  bool
}

// findings are a locker's, by node id.
type findings struct {
	mu   sync.Mutex
	byID map[string]finding
}

// note keeps a finding, and forgets those from before oldest.
func (f *findings) note(id string, latest finding, oldest spec.Instant) {
	f.mu.Lock()
	defer f.mu.Unlock()
	maps.DeleteFunc(f.byID, func(_ string, old finding) bool { return old.began < oldest })
	f.byID[id] = latest
}

func (f *findings) of(id string) (finding, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	latest, ok := f.byID[id]
	return latest, ok
}

func (f *findings) forget(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.byID, id)
}

// askAll has every master's heartbeat look now.
func (c *cluster) askAll() {
	signal(c.remap)
	for _, n := range c.slots.Load().byAddr {
		signal(n.beatNow)
	}
}

// areSound says whether none of the peers had lost a live lease at that time. One that
// has given away its last slot has no heartbeat, and must still be the process that last had one.
func (c *cluster) areSound(ctx context.Context, peers, masters []string, at spec.Instant) bool {
	for _, id := range peers {
		switch last, ok := c.findings.of(id); {
		case !ok, last.paused:
			return false
		case last.began >= at:
		case slices.Contains(masters, id), last.began < at-c.Grace:
			return false
		case !c.stillRuns(ctx, last):
			c.findings.forget(id) // so that it holds up no further beat
			return false
		}
	}
	return true
}

func (c *cluster) stillRuns(ctx context.Context, last finding) bool {
	ctx, cancel := context.WithTimeout(ctx, min(c.Timeout, beatEvery)/4)
	defer cancel()
	s := newSession(ctx, last.options, c.Timeout)
	defer s.client.Close()
	return last.runID != "" && parseInfo(s.client.Info(ctx, "server").Result()).runID == last.runID
}
