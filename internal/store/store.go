// Package store is all of routelock that speaks Redis.
//
// Its caller submits an Op and is called back with the answer. An Op goes to
// the topology (a node, a cluster of nodes or a quorum of nodes), waits in a
// node's batcher, leaves with others as a call of batch.lua, and is vetted
// against the node's replicas and history before its answer counts.
package store

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// AutoReplicas asks for one acknowledgement where the master has replicas.
const AutoReplicas = -1

// Config is a locker's settings.
type Config struct {
	Prefix   string
	Timeout  time.Duration
	Replicas int
	Log      *slog.Logger
	Listener Listener
}

// A Listener is told what the store learns without being asked.
type Listener interface {
	// Granted says that a waiter's ticket holds its key until the end of the
	// waiter's lease. With a fence of 0, a Check must confirm it.
	Granted(serial uint64, fence int64)
	// Changed says that a ticket was revoked, or that its key is done.
	Changed(serial uint64)
	// Subscribed says that messages may have been missed until now.
	Subscribed()
	// DataLost says that Redis may have forgotten any ticket.
	DataLost()
}

// A topology knows which servers an operation concerns.
type topology interface {
	// Submit hands op to the store without blocking. If it returns an error,
	// op was not sent and gets no answer. Check, Renew and Release never do.
	Submit(op *Op) error
	// Listening says whether a hand-off to t would be heard.
	Listening(t *Ticket) bool
	nodes() ([]*node, error)
}

// A Store is one locker's way to Redis.
type Store struct {
	*env
	topology
	quorum *quorum // nil on other topologies
}

// env is what the parts of a store share.
type env struct {
	Config
	*layout
	ctx     context.Context // ends when the store stops
	cancel  context.CancelFunc
	running atomic.Int64
	remap   chan struct{} // asks a cluster to read its map again
}

func newEnv(config Config, cluster bool) (*env, error) {
	l, err := newLayout(config.Prefix, cluster)
	if err != nil {
		return nil, err
	}
	e := &env{Config: config, layout: l, remap: make(chan struct{}, 1)}
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e, nil
}

// spawn starts a goroutine that Running counts.
func (e *env) spawn(f func()) {
	e.running.Add(1)
	go func() {
		defer e.running.Add(-1)
		f()
	}()
}

// New returns a store on a single server, a Sentinel master or a cluster. It
// connects in the background.
func New(client redis.UniversalClient, config Config) (*Store, error) {
	single, _ := client.(*redis.Client)
	sharded, _ := client.(*redis.ClusterClient)
	if _, ring := client.(*redis.Ring); ring {
		return nil, errors.New("routelock: a Ring cannot hold locks, because rebalancing moves a key to a shard that does not know its holder; use one server, Sentinel, Cluster or NewQuorum")
	}
	if single == nil && sharded == nil {
		return nil, fmt.Errorf("routelock: the client must be a non-nil *redis.Client or *redis.ClusterClient, not %T", client)
	}
	e, err := newEnv(config, sharded != nil)
	if err != nil {
		return nil, err
	}
	if sharded != nil {
		return &Store{env: e, topology: newCluster(e, sharded)}, nil
	}
	return &Store{env: e, topology: newNode(e, single, e.newHistory(0)).start()}, nil
}

// NewQuorum returns a store on a majority of independent masters.
func NewQuorum(clients []redis.UniversalClient, config Config) (*Store, error) {
	masters, err := distinctMasters(clients)
	if err != nil {
		return nil, err
	}
	e, err := newEnv(config, false)
	if err != nil {
		return nil, err
	}
	q := &quorum{env: e, majority: len(masters)/2 + 1}
	for _, master := range masters {
		q.members = append(q.members, newNode(e, master, e.newHistory(0)).start())
	}
	return &Store{env: e, topology: q, quorum: q}, nil
}

func distinctMasters(clients []redis.UniversalClient) ([]*redis.Client, error) {
	if len(clients) == 0 {
		return nil, errors.New("routelock: a quorum needs clients: give it three or five")
	}
	var masters []*redis.Client
	for i, client := range clients {
		master, _ := client.(*redis.Client)
		if master == nil {
			return nil, fmt.Errorf("routelock: client %d of the quorum must be a non-nil *redis.Client, not %T", i, client)
		}
		// Every Sentinel client has the same placeholder for an address.
		addr := master.Options().Addr
		for j, other := range masters {
			if other == master || addr == other.Options().Addr && addr != "FailoverClient" {
				return nil, fmt.Errorf("routelock: clients %d and %d of the quorum are the same server: each must be an independent master", j, i)
			}
		}
		masters = append(masters, master)
	}
	return masters, nil
}

// IsQuorum says whether the store is a quorum, which has no line in Redis, as
// its nodes would order waiters differently.
func (s *Store) IsQuorum() bool { return s.quorum != nil }

// Stop tells the store's goroutines to end. It does not wait for them.
func (s *Store) Stop() { s.cancel() }

// Running says whether any of the store's goroutines is left.
func (s *Store) Running() bool { return s.running.Load() > 0 }
