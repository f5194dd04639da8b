package store

import (
	"errors"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// cluster sends each operation to the node of its slot, so that a stalled node
// holds up no other. It reads go-redis's map of the slots ahead of time, since
// reading it can block.
type cluster struct {
	*env
	client    *redis.ClusterClient
	lobby     *batcher // holds operations whose slot has no node yet
	atlas     atomic.Pointer[atlas]
	witnesses witnesses

	mu      sync.Mutex // one refresh at a time
	masters [slotCount]*redis.Client
}

// An atlas is one version of the cluster's map. It is never changed.
type atlas struct {
	bySlot   [slotCount]*node
	byClient map[*redis.Client]*node
}

var errNoNode = errors.New("no redis node serves the key's slot")

func newCluster(e *env, client *redis.ClusterClient) *cluster {
	c := &cluster{env: e, client: client, witnesses: witnesses{bySlot: map[uint16]*history{}}}
	c.atlas.Store(&atlas{})
	c.lobby = newBatcher(e, minLanes, c.place)
	c.lobby.resubmit = c.resubmit
	e.spawn(c.follow)
	return c
}

// follow keeps the atlas current until the store stops.
func (c *cluster) follow() {
	defer c.lobby.retire()
	for {
		_ = c.refresh() // operations report a cluster that cannot be reached
		select {
		case <-c.ctx.Done():
			return
		case <-c.remap:
			c.client.ReloadState(c.ctx)
			pause(c.ctx, retryPause, nil) // the reload runs in the background
		case <-time.After(heartbeat):
		}
	}
}

// refresh copies go-redis's map, and starts and stops nodes to match.
func (c *cluster) refresh() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	for slot, tag := range slotTags() {
		var err error
		c.masters[slot], err = c.client.MasterForKey(c.ctx, tag)
		if errors.Is(err, redis.ErrClusterTopologyUnhealthy) {
			signal(c.remap)
		} else if err != nil {
			return err
		}
	}
	old := c.atlas.Load()
	if slices.EqualFunc(c.masters[:], old.bySlot[:], func(m *redis.Client, n *node) bool { return old.byClient[m] == n && (m == nil) == (n == nil) }) {
		return nil
	}

	next := &atlas{byClient: map[*redis.Client]*node{}}
	for master, witness := range witnessSlots(c.masters[:]) {
		next.byClient[master] = c.adopt(old.byClient[master], master, witness)
	}
	for slot, master := range c.masters[:] {
		next.bySlot[slot] = next.byClient[master]
	}
	c.atlas.Store(next)
	for master, n := range old.byClient {
		if next.byClient[master] == nil {
			n.stop()
		}
	}
	return nil
}

// adopt proposes a witness to a master's node. It starts the node if n is nil.
func (c *cluster) adopt(n *node, master *redis.Client, witness uint16) *node {
	if n != nil {
		n.propose(witness)
		return n
	}
	n = newNode(c.env, master, new(history)) // a blank, until its first survey
	n.proposed.Store(uint32(witness))
	n.resubmit, n.witnesses = c.resubmit, &c.witnesses
	n.owns = func(lock string) bool { return c.atlas.Load().bySlot[slotOf(lock)] == n }
	return n.start()
}

// Submit implements topology.
func (c *cluster) Submit(op *Op) error {
	if n := c.atlas.Load().bySlot[op.Ticket.slot]; n != nil {
		return n.Submit(op)
	}
	op.Willing = false // reading the map has no deadline
	return c.lobby.submit(op)
}

// resubmit follows a redirection to a known node, or else goes by the atlas.
func (c *cluster) resubmit(op *Op) {
	atlas := c.atlas.Load()
	if op.detour.addr != "" {
		for master, n := range atlas.byClient {
			if master.Options().Addr == op.detour.addr {
				n.accept(op)
				return
			}
		}
		op.detour.asking = false
	}
	if n := atlas.bySlot[op.Ticket.slot]; n != nil {
		n.accept(op)
		return
	}
	c.lobby.accept(op)
}

// place is the lobby's lane: it waits for the map, and sends everyone on.
func (c *cluster) place(ops []*Op) {
	_, err := c.nodes()
	for _, op := range ops {
		if err != nil {
			op.fail(err, refused)
		} else {
			op.fail(errNoNode, bounced)
		}
	}
}

// nodes implements topology. It blocks if the map has not been read yet.
func (c *cluster) nodes() ([]*node, error) {
	if len(c.atlas.Load().byClient) == 0 {
		if err := c.refresh(); err != nil {
			return nil, err
		}
	}
	return slices.Collect(maps.Values(c.atlas.Load().byClient)), nil
}

// Listening implements topology.
func (c *cluster) Listening(t *Ticket) bool {
	n := c.atlas.Load().bySlot[t.slot]
	return n != nil && n.Listening(t)
}
