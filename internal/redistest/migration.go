package redistest

import (
	"errors"
	"slices"
	"strconv"
	"time"
)

// Migration is a slot on its way from one master to another.
type Migration struct {
	From, To *Server

	cluster *ClusterSet
	key     string
	slot    int
}

// Migrate moves the slot of a Redis key, with all its keys, to another master.
func (c *ClusterSet) Migrate(key string) *Migration {
	c.t.Helper()
	m := c.BeginMigration(key)
	m.Finish()
	return m
}

// MigrateTo is Migrate to the given master.
func (c *ClusterSet) MigrateTo(key string, to *Server) {
	c.t.Helper()
	c.beginMigration(key, to).Finish()
}

// Strip leaves one of the first masters only the slots of these Redis keys. Its
// other slots, which must be empty, go to the first master.
func (c *ClusterSet) Strip(master *Server, keys ...string) {
	c.t.Helper()
	var kept []int
	for _, key := range keys {
		kept = append(kept, c.Slot(key))
	}
	masters := c.Masters()
	index := slices.Index(masters, master)
	first, last := index*slots/len(masters), (index+1)*slots/len(masters)-1
	must(c.t, masters[0].do("cluster", "bumpepoch").Err()) // or replicas would not believe its claim
	for _, node := range masters {
		client := node.dial()
		pipe := client.Pipeline()
		for slot := first; slot <= last; slot++ {
			if !slices.Contains(kept, slot) {
				pipe.Do(ctx, "cluster", "setslot", slot, "node", c.ids[masters[0]])
			}
		}
		_, err := pipe.Exec(ctx)
		must(c.t, errors.Join(err, client.Close()))
	}
	Await(c.t, func() error {
		if slices.ContainsFunc(c.Nodes, func(node *Server) bool {
			return c.owner(node, first) != masters[0] || c.owner(node, last-1) != masters[0]
		}) {
			return errors.New("a node does not know the slots' new master")
		}
		return nil
	})
}

// BeginMigration starts to move the slot of a Redis key to another master. From
// here on the old master redirects, with ASK, commands for keys that it lacks.
func (c *ClusterSet) BeginMigration(key string) *Migration {
	c.t.Helper()
	masters := c.Masters()
	return c.beginMigration(key, masters[(slices.Index(masters, c.MasterFor(key))+1)%len(masters)])
}

func (c *ClusterSet) beginMigration(key string, to *Server) *Migration {
	c.t.Helper()
	c.setTimeout(patientTimeout) // Finish cuts the bus, which must start no failover
	m := &Migration{From: c.MasterFor(key), To: to, cluster: c, key: key, slot: c.Slot(key)}
	m.setSlot(m.To, "importing", m.From)
	m.setSlot(m.From, "migrating", m.To)
	return m
}

// MoveKeys moves the named keys, or, given none, all that are left in the slot.
func (m *Migration) MoveKeys(keys ...string) {
	t := m.cluster.t
	t.Helper()
	client := m.From.dial()
	defer client.Close()
	move := func(keys []string) {
		args := []any{"migrate", host, strconv.Itoa(m.To.port), "", 0, int(patience / time.Millisecond), "keys"}
		for _, key := range keys {
			args = append(args, key)
		}
		must(t, client.Do(ctx, args...).Err())
	}
	if len(keys) > 0 {
		move(keys)
		return
	}
	for {
		left, err := client.ClusterGetKeysInSlot(ctx, m.slot, 1000).Result()
		must(t, err)
		if len(left) == 0 {
			return
		}
		move(left)
	}
}

// Finish moves the remaining keys, hands the slot over, and returns once every
// node knows.
func (m *Migration) Finish() {
	c := m.cluster
	c.t.Helper()
	m.MoveKeys()
	// Gossip that is on its way is dropped. If a replica hears it after the news,
	// Redis 7.0 can lose the slot altogether in a later failover.
	for _, bus := range c.buses {
		bus.Cut()
	}
	// The new owner goes first, or the two would redirect to each other.
	m.setSlot(m.To, "node", m.To)
	for _, master := range c.Masters() {
		m.setSlot(master, "node", m.To)
	}
	for _, bus := range c.buses {
		bus.CloseConns()
		bus.Heal()
	}
	c.AwaitFailover(m.key, m.From)
	c.setTimeout(c.timeout)
}

func (m *Migration) setSlot(on *Server, state string, other *Server) {
	m.cluster.t.Helper()
	must(m.cluster.t, on.do("cluster", "setslot", m.slot, state, m.cluster.ids[other]).Err())
}
