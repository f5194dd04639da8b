package store

import (
	"context"
	"iter"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"
)

// A shard is the keyspace of one master of a cluster.
type shard struct {
	cluster   *cluster
	node      atomic.Pointer[node]
	homeSlots atomic.Pointer[[]uint16]
	// noSpans is set once the server has refused a script that spans slots.
	noSpans atomic.Bool
	listed  atomic.Pointer[slotSet] // the slots in its record
	wanted  atomic.Bool             // a request has met a slot that is not among them
	id      string                  // its node id; only its heartbeat touches this
}

func (s *shard) homes() []uint16 { return *s.homeSlots.Load() }

func (s *shard) owns(slot uint16) bool {
	return s.cluster.slots.Load().bySlot[slot] == s.node.Load()
}

// check refuses a cluster client whose map is made up, and whose servers are no
// cluster. Lockers on plain clients would name those servers' keys differently.
func (s *shard) check(ctx context.Context, session *session) error {
	if s.cluster.client.Options().ClusterSlots == nil {
		return nil
	}
	err := session.client.Do(ctx, "cluster", "slots").Err()
	if isAnswer(err) && classify(err).Kind == Refusal {
		return errorf(Refusal, "a cluster client leads to a server that is no cluster, as a Sentinel client with RouteByLatency or RouteRandomly does: "+
			"give the locker a client from redis.NewFailoverClient: %w", err)
	}
	return err
}

func (s *shard) checkRedirection(error) error { return nil }
func (s *shard) elects() bool                 { return true }

// recall lets the known record stand in while slots move, as the home slot may then
// have no record of this master, or an old one. A locker that has no recent one searches.
func (s *shard) recall(ctx context.Context, session *session, found masterState, known record) record {
	if !found.hasGraceKey {
		return found.record
	}
	// Any locker that runs rewrites the record this often. An older one may have left
	// with its slot and come back.
	const rewritten = 1500
	if found.now-known.Beat > promise && (!found.record.describes(found.info) || found.now-found.record.Beat > rewritten) {
		if newest := s.search(ctx, session, found.info); newest.Beat > known.Beat {
			known = newest
		}
	}
	if known.describes(found.info) && (!found.record.describes(found.info) || found.record.Beat < known.Beat) {
		return known
	}
	return found.record
}

// search returns the newest record of this master in any of its slots. It ignores
// errors: a slot may be on its way out, and any worse fault fails the rest of the beat.
func (s *shard) search(ctx context.Context, session *session, info info) (newest record) {
	slots := s.cluster.slots.Load()
	cmds := s.pipeSlots(ctx, session, func(pipe redis.Pipeliner, slot uint16) {
		if s.mayHave(slots, session, slot) {
			pipe.Get(ctx, s.cluster.own(slot, "master"))
		}
	})
	for cmd := range cmds {
		if r := parseRecord(cmd.(*redis.StringCmd).Val()); r.describes(info) && r.Beat > newest.Beat {
			newest = r
		}
	}
	return newest
}

// mayHave says whether the map has the slot on this master, or does not know the master yet.
func (s *shard) mayHave(slots *slotMap, session *session, slot uint16) bool {
	return slots.bySlot[slot] == s.node.Load() || slots.byAddr[session.client.Options().Addr] == nil
}

// pipeSlots lets add give a command for each slot, and yields them as they are
// answered. There are none if the prefix pins all keys to the home slot.
func (s *shard) pipeSlots(ctx context.Context, session *session, add func(redis.Pipeliner, uint16)) iter.Seq[redis.Cmder] {
	return func(yield func(redis.Cmder) bool) {
		if _, pinned := s.cluster.pinned(); pinned {
			return
		}
		pipe := session.client.Pipeline()
		for slot := range uint16(slotCount) {
			if add(pipe, slot); pipe.Len() < 2048 && slot < slotCount-1 {
				continue
			}
			cmds, _ := pipe.Exec(ctx) // each command keeps its error
			for _, cmd := range cmds {
				if !yield(cmd) {
					return
				}
			}
		}
	}
}

// isNamed asks each master whose the slot is. A master that is cut off does stop by
// itself, but up to half the node timeout after its replica has taken over.
func (s *shard) isNamed(ctx context.Context, own *session, slot uint16) bool {
	ctx, cancel := context.WithTimeout(ctx, min(s.cluster.Timeout, beatEvery)/2)
	defer cancel()
	ownerID := func(n *node) string {
		session := n.view.Load().session
		if n == s.node.Load() {
			session = own
		} else if session == nil {
			return ""
		}
		owners, _ := session.slotOwners(ctx) // a master that does not answer names nobody
		return owners.of(slot)
	}
	masters := slices.Collect(maps.Values(s.cluster.slots.Load().byAddr))
	self, ids, agreeing := slices.Index(masters, s.node.Load()), each(masters, ownerID), 0
	for _, id := range ids {
		if self >= 0 && id != "" && id == ids[self] {
			agreeing++
		}
	}
	return agreeing > len(masters)/2
}

// spread gives each slot a grace key of its own, which migrates with the slot.
// The map can be wrong just when a node has restarted, so a pause is offered for
// every slot, and Redis refuses those that are elsewhere.
func (s *shard) spread(ctx context.Context, session *session, home uint16, value int64, overwrite bool) error {
	slots := s.cluster.slots.Load()
	cmds := s.pipeSlots(ctx, session, func(pipe redis.Pipeliner, slot uint16) {
		switch key := s.cluster.own(slot, "grace"); {
		case slot == home:
		case overwrite:
			pipe.Set(ctx, key, value, 0)
		case s.mayHave(slots, session, slot):
			pipe.SetNX(ctx, key, value, 0)
		}
	})
	for cmd := range cmds {
		if err := cmd.Err(); err != nil && !isRedirection(err) && !redis.HasErrorPrefix(err, "CLUSTERDOWN Hash slot not served") {
			return err
		}
	}
	return nil
}
