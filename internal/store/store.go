// Package store is all of routelock that speaks Redis.
//
// A Request goes in, and a Result comes out. On the way it passes, each file
// calling only the next:
//
//	quorum.go   on a quorum: asks every master, and counts the votes
//	sender.go   chooses the master, waits, retries and undoes
//	batcher.go  gathers the requests that are ready at the same moment into a batch
//	node.go     makes one round trip, and decides whether the replies count
//	call.go     encodes a call of batch.lua, and decodes its reply
//
// Beside that, each node has a heartbeat (heartbeat.go, beat.go) that applies the
// rule for lost locks (pause.go), and a subscription (inbox.go). What is particular to a
// cluster is in cluster.go, shard.go and arrival.go, behind the router and keyspace interfaces.
package store

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// A Listener is told what the store learns without being asked. It must not block.
type Listener interface {
	// Notified says that a waiting ticket holds its key under this fence, for
	// as long as its place was good. With a fence of 0 it says only that
	// something has changed, for a waiter or a holder.
	Notified(key string, serial uint64, fence int64)
	// Disturbed says that messages or data may have been lost.
	Disturbed()
}

// A Topology is a Redis deployment: a single master, a cluster or a quorum.
type Topology interface {
	// NewTicket returns a ticket for one attempt on key.
	NewTicket(key string, terms Terms) *Ticket
	// Do returns when Redis has answered, the timeout has passed or ctx has ended.
	Do(ctx context.Context, req Request) Result
	// DoAll is Do for requests that should travel together.
	DoAll(ctx context.Context, reqs []Request) []Result
	// Persist repeats a request that ends a hold until Redis answers it, or that is of no more use.
	Persist(req Request)
	// Inspect says who holds and awaits each key.
	Inspect(ctx context.Context, keys ...string) ([]State, error)
	// List calls yield for each held key that starts with prefix, until it
	// returns false. It holds one page of keys at a time.
	List(ctx context.Context, prefix string, yield func(State) bool) error
	// Revoke ends the grant with this fence, or returns spec.ErrNotHeld.
	Revoke(ctx context.Context, key string, fence int64) error
	// Ready returns why no lock can be granted, or nil.
	Ready(ctx context.Context) error
	// Settled says whether every release, mark and undo has reached Redis or been given up.
	Settled() bool
	// Listening says whether a hand-off to t would be heard.
	Listening(t *Ticket) bool
	// Supports returns why the topology cannot serve a verb with this limit, or nil.
	Supports(verb Verb, limit int) error
}

// A Store is one locker's way to Redis.
type Store struct {
	*env
	Topology
}

// env is what the parts of a store share.
type env struct {
	spec.Redis
	*layout
	log      *slog.Logger
	listener Listener

	ctx      context.Context // ends when the connections are to be closed
	cancel   context.CancelFunc
	running  sync.WaitGroup
	stopping atomic.Bool
	owed     atomic.Int64 // releases, marks and undos that nobody waits for
	// lastStart is when the latest wait for an empty local server's earlier lockers
	// ends. That wait counts against no timeout.
	lastStart atomic.Int64
	// keepsLedger says that a master may evict, or may have; see ledger.go.
	keepsLedger atomic.Bool
	ledgerBegan atomic.Int64 // the earliest LedgerSince of any master, or 0
}

func newEnv(config spec.Redis, log *slog.Logger, listener Listener, cluster bool) (*env, error) {
	l, err := newLayout(config.Prefix, cluster)
	if err != nil {
		return nil, err
	}
	e := &env{Redis: config, layout: l, log: log, listener: listener}
	e.lastStart.Store(int64(spec.Now()))
	e.ctx, e.cancel = context.WithCancel(context.Background())
	return e, nil
}

// New returns a store on a single server, a Sentinel master or a cluster. It
// connects in the background, with the client's options.
func New(client redis.UniversalClient, config spec.Redis, log *slog.Logger, listener Listener) (*Store, error) {
	single, _ := client.(*redis.Client)
	sharded, _ := client.(*redis.ClusterClient)
	if _, ring := client.(*redis.Ring); ring {
		return nil, errors.New("routelock: a Ring cannot hold locks, because rebalancing moves a key to a shard that does not know its holder; use one server, Sentinel, Cluster or NewQuorum")
	}
	if single == nil && sharded == nil {
		return nil, fmt.Errorf("routelock: the client must be a non-nil *redis.Client or *redis.ClusterClient, not %T", client)
	}
	e, err := newEnv(config, log, listener, sharded != nil)
	if err != nil {
		return nil, err
	}
	if sharded != nil {
		return &Store{e, &sender{env: e, router: startCluster(e, sharded)}}, nil
	}
	return &Store{e, startSingle(e, single)}, nil
}

// NewQuorum returns a store on a majority of independent masters.
func NewQuorum(clients []redis.UniversalClient, config spec.Redis, log *slog.Logger, listener Listener) (*Store, error) {
	masters, err := distinctMasters(clients)
	if err != nil {
		return nil, err
	}
	e, err := newEnv(config, log, listener, false)
	if err != nil {
		return nil, err
	}
	return &Store{e, startQuorum(e, masters)}, nil
}

// Background runs f, which owes Redis something, on a goroutine of its own.
func (e *env) Background(f func()) {
	e.owed.Add(1)
	go func() {
		defer e.owed.Add(-1)
		f()
	}()
}

// Stop gives up all retries but those of marks. Once nothing is owed it
// closes the connections, and then returns.
func (e *env) Stop() {
	e.stopping.Store(true)
	for e.owed.Load() > 0 {
		time.Sleep(time.Millisecond)
	}
	e.cancel()
	e.running.Wait()
}

// signal wakes the goroutine behind c, unless it is already due to wake.
func signal(c chan struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// sleep waits for d or a signal, and says whether ctx is still live.
func sleep(ctx context.Context, d time.Duration, wake <-chan struct{}) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-ctx.Done():
	case <-wake:
	case <-timer.C:
	}
	return ctx.Err() == nil
}
