package store

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// A redirection is how an op reaches its key while a cluster's slots move.
type redirection struct {
	owner    string // the master that MOVED named; the map can take seconds to agree
	importer string // the node that ASK named, for this attempt only
	moving   bool   // the slot is migrating
	retried  bool
}

func (r redirection) asking() bool { return r.importer != "" }

var (
	errNoNode    = &Error{Kind: Outage, retry: true, cause: errors.New("no redis node serves the key's slot")}
	errMigrating = &Error{Kind: Delay, retry: true, cause: errors.New("the key's slot is migrating")}
)

// cluster is the router that sends each op to the master of its slot, so that a
// stalled one holds up no other. It reads the map of the slots ahead of time,
// since reading it can block.
type cluster struct {
	*env
	client   *redis.ClusterClient // the locker's own, used for the map
	slots    atomic.Pointer[slotMap]
	mapped   chan struct{} // closed after the first attempt to read the map
	remap    chan struct{}
	current  map[string]*shard // by address; only follow touches it
	findings findings
}

// A slotMap is one version of the cluster's map. It is never changed.
type slotMap struct {
	bySlot [slotCount]*node
	byAddr map[string]*node
	err    *Error // why there is no map yet
}

func startCluster(e *env, app *redis.ClusterClient) *cluster {
	o := *app.Options()
	o.MinIdleConns, o.DialerRetries, o.RouteByLatency, o.RouteRandomly = 0, 1, false, false
	o.ReadTimeout, o.WriteTimeout, o.DialTimeout = e.Timeout, e.Timeout, e.Timeout
	o.PushNotificationProcessor, o.ClientSideCacheConfig = nil, nil
	c := &cluster{env: e, client: redis.NewClusterClient(&o), mapped: make(chan struct{}), remap: make(chan struct{}, 1)}
	c.findings.byID = map[string]finding{}
	c.slots.Store(&slotMap{err: errNoNode})
	e.running.Go(c.follow)
	return c
}

// remapPause is the least time between two readings of the map.
const remapPause = 200 * time.Millisecond

// follow keeps the map current until the store stops.
func (c *cluster) follow() {
	context.AfterFunc(c.ctx, func() { _ = c.client.Close() }) // which also ends a reading
	defer c.client.Close()
	c.refresh()
	close(c.mapped)
	for sleep(c.ctx, remapPause, nil) && c.awaitDoubt() {
		c.refresh()
	}
}

// awaitDoubt returns once the map may be out of date, or false if the store stops.
// A reading looks up every slot, which is too much to do each second.
func (c *cluster) awaitDoubt() bool {
	slots, since := c.slots.Load(), spec.Now()
	for !slots.hasFailingMaster() && spec.Now()-since < max(c.client.Options().ClusterStateReloadInterval, beatEvery) {
		select {
		case <-c.ctx.Done():
			return false
		case <-c.remap:
			return true
		case <-time.After(beatEvery):
			if slots.err != nil {
				return true
			}
		}
	}
	return true
}

// hasFailingMaster says whether a master may have been replaced. An idle locker must follow that too.
func (m *slotMap) hasFailingMaster() bool {
	for _, n := range m.byAddr {
		if v := n.view.Load(); v.err != nil || v.refusal == errMigrating && len(n.homes()) > 0 {
			return true
		}
	}
	return false
}

// readMasters has go-redis read its map again, and returns the master of each slot.
func (c *cluster) readMasters() ([]*redis.Client, error) {
	// ForEachMaster waits for the new map, which ReloadState does not.
	if err := c.client.ForEachMaster(c.ctx, func(context.Context, *redis.Client) error { return nil }); err != nil {
		return nil, err
	}
	masters := make([]*redis.Client, slotCount)
	for slot, tag := range slotTags() {
		var err error
		masters[slot], err = c.client.MasterForKey(c.ctx, tag)
		if errors.Is(err, redis.ErrClusterTopologyUnhealthy) {
			signal(c.remap)
		} else if err != nil {
			return nil, err
		}
	}
	return masters, nil
}

// refresh reads the map, and starts and stops nodes to match.
func (c *cluster) refresh() {
	old := c.slots.Load()
	masters, err := c.readMasters()
	if err != nil {
		if old.err != nil {
			c.slots.Store(&slotMap{err: classify(dialOrAnswer(err))})
		}
		return
	}

	next, shards := &slotMap{byAddr: map[string]*node{}}, map[string]*shard{}
	for master, homes := range c.homeSlots(masters) {
		options := master.Options()
		s := c.current[options.Addr]
		if s == nil {
			s = &shard{cluster: c}
			s.homeSlots.Store(&homes)
			s.node.Store(startNode(c.env, options, c.origin(options.Addr), s))
		} else if !slices.Equal(*s.homeSlots.Swap(&homes), homes) {
			signal(s.node.Load().beatNow)
		}
		next.byAddr[options.Addr], shards[options.Addr] = s.node.Load(), s
	}
	for slot, master := range masters {
		if master != nil {
			next.bySlot[slot] = next.byAddr[master.Options().Addr]
		}
	}
	c.slots.Store(next)
	for addr, n := range old.byAddr {
		if next.byAddr[addr] == nil {
			n.stop()
		}
	}
	c.current = shards
}

// origin returns how the locker comes to know the master at addr.
func (c *cluster) origin(addr string) origin {
	given := c.client.Options().Addrs
	if len(given) == 0 {
		given = []string{addr}
	}
	// A master that joins a later map may be one that this locker has used before.
	return origin{first: c.current == nil, loopback: !slices.ContainsFunc(given, func(addr string) bool { return !isLoopback(addr) })}
}

func dialOrAnswer(err error) error {
	if isAnswer(err) {
		return err
	}
	return dialError{err}
}

// pinned returns the one slot that has every key, if the prefix has a hash tag.
func (c *cluster) pinned() (slot uint16, ok bool) {
	return slotOf(c.prefix), hashTag(c.prefix) != c.prefix
}

// homeSlots returns for each master the end and the middle of its longest run of
// slots. Resharding takes the lowest slots first, and the random masters that
// go-redis names for slots that its map lacks make no long run.
func (c *cluster) homeSlots(masters []*redis.Client) map[*redis.Client][]uint16 {
	homes, longest, run := map[*redis.Client][]uint16{}, map[*redis.Client]int{}, 0
	for slot, master := range masters {
		if run++; slot+1 < len(masters) && masters[slot+1] == master {
			continue
		}
		if master != nil && run >= longest[master] {
			homes[master], longest[master] = []uint16{uint16(slot), uint16(slot - run/2)}, run
		}
		run = 0
	}
	if slot, ok := c.pinned(); ok {
		for master := range homes {
			if homes[master] = nil; master == masters[slot] {
				homes[master] = []uint16{slot}
			}
		}
	}
	return homes
}

// route implements router. It follows a redirection to a known node, or else the map.
func (c *cluster) route(o op) (*node, *Error) {
	slots := c.slots.Load()
	if n := slots.byAddr[cmp.Or(o.importer, o.owner)]; n != nil {
		return n, nil
	}
	if n := slots.bySlot[o.Ticket.slot]; n != nil {
		return n, nil
	}
	signal(c.remap)
	if slots.err != nil {
		return nil, slots.err
	}
	return nil, errNoNode
}

// redirect implements router.
func (c *cluster) redirect(from redirection, err error) redirection {
	movedTo, moved := redis.IsMovedError(err)
	askAt, ask := redis.IsAskError(err)
	failure := classify(err)
	gone := failure.Kind == Outage || errors.Is(failure.cause, errReplica.cause)
	if moved || ask || gone {
		signal(c.remap)
	}
	next := redirection{owner: from.owner, retried: true}
	switch {
	case gone:
		next.owner = ""
	case moved:
		next.owner = movedTo
	case ask && from.moving:
		next.importer, next.moving = askAt, true
	case ask, redis.IsTryAgainError(err):
		// The missing key may be another op's, so this one first asks here again, alone.
		next.moving = true
	}
	return next
}

// masters implements router.
func (c *cluster) masters(ctx context.Context) (nodes []*node, _ error) {
	select {
	case <-c.mapped:
	case <-time.After(c.Timeout):
	case <-ctx.Done():
	}
	slots := c.slots.Load()
	if slots.err != nil {
		return nil, slots.err
	}
	for _, n := range slots.byAddr {
		if len(n.homes()) > 0 {
			nodes = append(nodes, n)
		}
	}
	return nodes, nil
}
