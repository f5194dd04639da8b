package store

import (
	"maps"
	"sync"

	"github.com/redis/go-redis/v9"
)

// On a cluster, the clock of one slot stands for its whole node: the witness.
// The map only proposes that slot, because it can be wrong just when a node
// restarts, and go-redis names a random master for a slot that its map lacks.
// So a history is never dropped on the map's word. It passes to the node that
// Redis shows to have its slot, which checks it for a loss first.

// witnessSlots returns the end of each master's longest run of slots.
// Resharding takes the lowest slots first, and random guesses make no long run.
func witnessSlots(masters []*redis.Client) map[*redis.Client]uint16 {
	slots, longest, run := map[*redis.Client]uint16{}, map[*redis.Client]int{}, 0
	for slot, master := range masters {
		if run++; slot+1 < len(masters) && masters[slot+1] == master {
			continue
		}
		if master != nil && run >= longest[master] {
			slots[master], longest[master] = uint16(slot), run
		}
		run = 0
	}
	return slots
}

// witnesses holds, for each witness, the history of the node that last read it.
type witnesses struct {
	mu     sync.Mutex
	bySlot map[uint16]*history
}

func (w *witnesses) all() map[uint16]*history {
	w.mu.Lock()
	defer w.mu.Unlock()
	return maps.Clone(w.bySlot)
}

// record stores h, in place of any that it has taken over from.
func (w *witnesses) record(h *history, former ...*history) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, f := range former {
		delete(w.bySlot, f.slot)
	}
	w.bySlot[h.slot] = h
}

// propose asks the node to take its witness from the given slot.
func (n *node) propose(slot uint16) {
	if n.proposed.Swap(uint32(slot)) != uint32(slot) {
		signal(n.beatNow)
	}
}

// changeWitness takes up the proposed slot. A node that has a witness keeps it
// until Redis confirms the new one. It works on copies of other nodes'
// histories, as a broken connection or a loss concerns one node only.
func (n *node) changeWitness() error {
	n.changing.Lock()
	defer n.changing.Unlock()
	current, slot := n.history.Load(), uint16(n.proposed.Load())
	hasOne := current.clock != ""
	if hasOne && current.slot == slot {
		return nil
	}
	known, next := n.witnesses.all(), n.newHistory(slot)
	if h := known[slot]; h != nil {
		next = h.clone()
		delete(known, slot)
	}
	// The new clock is read before the old ones, so that no loss falls between.
	err := n.read(next)
	confirmed := err == nil && next.latest() > 0
	switch {
	case hasOne && !confirmed:
		return nil
	case err != nil && !isRedirection(err):
		return err
	case hasOne:
		known[current.slot] = current
	}

	var former []*history
	for _, h := range known {
		if h != current {
			h = h.clone()
		}
		switch err := n.read(h); {
		case err == nil:
			next.inherit(h)
			former = append(former, h)
		case !isRedirection(err) && !redis.HasErrorPrefix(err, "CLUSTERDOWN Hash slot not served"):
			return err
		}
	}
	next.inherit(current)
	n.history.Store(next)
	if confirmed {
		n.witnesses.record(next, former...)
	}
	return nil
}
