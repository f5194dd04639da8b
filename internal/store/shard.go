package store

import (
	"cmp"
	"context"
	"iter"
	"maps"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// minSpan is the least number of operations that are worth a span. One that a
// span leaves undone costs a second round trip.
const minSpan = 4

// A shard is the keyspace of one master of a cluster.
type shard struct {
	cluster   *cluster
	node      atomic.Pointer[node]
	homeSlots atomic.Pointer[[]uint16]
	// noSpans is set once the server has refused a script that spans slots.
	noSpans atomic.Bool
}

func (s *shard) homes() []uint16 { return *s.homeSlots.Load() }

func (s *shard) owns(lock string) bool {
	return s.cluster.slots.Load().bySlot[slotOf(lock)] == s.node.Load()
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
// have no record of this master, or an old one. A locker that knows none searches.
func (s *shard) recall(ctx context.Context, session *session, found masterState, known record) record {
	if !found.hasGraceKey {
		return found.record
	}
	if known.Beat == 0 && !found.record.describes(found.info) {
		known = s.search(ctx, session, found.info)
	}
	if known.describes(found.info) && (!found.record.describes(found.info) || found.record.Beat < known.Beat) {
		return known
	}
	return found.record
}

// search returns the newest record of this master in any of its slots. To miss it
// costs a pause at worst, so errors are ignored.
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
		for _, span := range session.client.ClusterSlots(ctx).Val() { //nolint:staticcheck // Redis 6.2 has no CLUSTER SHARDS
			if span.Start <= int(slot) && int(slot) <= span.End && len(span.Nodes) > 0 {
				return span.Nodes[0].ID
			}
		}
		return ""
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
		err := cmd.Err()
		if _, ask := redis.IsAskError(err); ask && overwrite {
			// The slot is migrating, and its grace key may have left ahead of a lock that is lost.
			s.cluster.forward(cmd)
		}
		if err != nil && !isRedirection(err) && !redis.HasErrorPrefix(err, "CLUSTERDOWN Hash slot not served") {
			return err
		}
	}
	return nil
}

// calls gives each slot a call of batch.lua. A call costs Redis much more than an
// uncontended lock does, so such locks that have a slot to themselves share a span.
func (s *shard) calls(ops []op, template batchCall) (calls []call) {
	template.slotClock, template.seen, template.lines = true, 0, true
	order := make([]int, len(ops))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(ops[a].Ticket.slot, ops[b].Ticket.slot) })
	sameSlot := func(m, n int) bool {
		return n >= 0 && n < len(ops) && ops[order[m]].Ticket.slot == ops[order[n]].Ticket.slot
	}
	homes := s.homes()
	spans := len(ops) >= minSpan && len(homes) > 0 && !template.ledger && !s.noSpans.Load()

	var span *spanCall
	var open *batchCall // the call that the rest of this slot joins
	for n, i := range order {
		if !sameSlot(n, n-1) {
			open = nil
		}
		o := &ops[i]
		holder := (o.run == frees || o.run == extends) && o.Fence != 0
		switch {
		case o.moving && holder && (o.run == extends || !template.ledger):
			// While a slot migrates, Redis runs a script only if all its keys are on
			// one side. An exclusive holder can do with its lock alone, except to
			// free one that the ledger would bring back.
			calls = append(calls, &spanCall{shard: s, key: o.Ticket.lock, members: []int{i}, lockOnly: true, asking: o.asking})
		case spans && !o.retried && (holder || o.run == takes) && !sameSlot(n, n-1) && !sameSlot(n, n+1):
			if span == nil {
				span = &spanCall{shard: s, key: s.cluster.own(homes[0], "clock")}
				calls = append(calls, span)
			}
			span.members = append(span.members, i)
		case open != nil && !o.moving:
			open.members = append(open.members, i)
		default:
			c := new(template)
			c.slot, c.members, c.asking = o.Ticket.slot, []int{i}, o.asking
			if calls = append(calls, c); !o.moving {
				open = c
			}
		}
	}
	return calls
}

// A spanCall is a call of span.lua.
type spanCall struct {
	shard            *shard
	key              string // the one that it declares
	members          []int
	lockOnly, asking bool
}

var spanVerbs = [...]any{frees: "free", takes: "take", extends: "extend"}

func (c *spanCall) asks() bool { return c.asking }

func (c *spanCall) encode(ops []op, buf *buffer) (*script, []any) {
	prefix := c.shard.cluster.prefix
	args := append(buf.list(4+5*len(c.members)), 1, c.key, prefix+spec.Reserved, len(prefix))
	for _, i := range c.members {
		o, tag := &ops[i], any("")
		if !c.lockOnly {
			tag = &slotTags()[o.Ticket.slot]
		}
		args = append(args, spanVerbs[o.run], &o.Ticket.lock, &o.Ticket.id, millis(o.Lease), tag)
	}
	return spanScript, args
}

func (c *spanCall) decode(_ []op, reply any, err error, results []Result) {
	all, undone := Result{Number: number(field(reply, 0))}, failure(errAgain)
	switch {
	case c.lockOnly && err == nil:
		undone = Result{Status: Lost}
	case err == nil:
	case c.lockOnly:
		all = failure(classify(err))
	case isRedirection(err): // it concerns the declared key, which is none of theirs
		all = undone
	case classify(err).Kind == Refusal:
		c.shard.noSpans.Store(true)
		all = failure(errAgain.after(ran))
	default:
		all = failure(classify(err))
	}
	if err == nil && all.Number <= 0 {
		all, reply = failure(errOddReply), nil
	}
	for _, i := range c.members {
		results[i] = all
	}
	for at := 1; at < len(list(reply)); at++ {
		if n := number(field(reply, at)) - 1; n >= 0 && n < int64(len(c.members)) {
			results[c.members[n]] = undone
		}
	}
}
