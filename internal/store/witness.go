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

// witnesses holds the histories of a cluster's nodes, present and past.
type witnesses struct {
	mu     sync.Mutex
	bySlot map[uint16]*history
}

func (w *witnesses) all() map[uint16]*history {
	w.mu.Lock()
	defer w.mu.Unlock()
	return maps.Clone(w.bySlot)
}

// replace records h in place of those that it has taken over from.
func (w *witnesses) replace(former []*history, h *history) {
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
// until Redis confirms the new one.
func (n *node) changeWitness() error {
	n.changing.Lock()
	defer n.changing.Unlock()
	current, slot := n.history.Load(), uint16(n.proposed.Load())
	hasOne := current.clock != ""
	if hasOne && current.slot == slot {
		return nil
	}
	known := n.witnesses.all()
	next := known[slot]
	if next == nil {
		next = n.newHistory(slot)
	}
	// The new clock is read before the old ones, so that no loss falls between.
	err := n.read(next)
	switch {
	case err != nil && hasOne:
		return nil
	case err != nil && !isRedirection(err):
		return err
	}
	confirmed := err == nil

	var former []*history
	if hasOne {
		known[current.slot] = current
	}
	for _, h := range known {
		if h == next || h.latest() == 0 {
			continue
		}
		switch err := n.read(h); {
		case err == nil:
			next.inherit(h)
			if confirmed {
				former = append(former, h)
			}
		case !isRedirection(err) && !redis.HasErrorPrefix(err, "CLUSTERDOWN Hash slot not served"):
			return err
		}
	}
	next.inherit(current)
	n.witnesses.replace(former, next)
	n.history.Store(next)
	return nil
}
