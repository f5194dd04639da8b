package scenario

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

const (
	// patience is a wait that no passing test uses up.
	patience = 40 * time.Second
	// glance is how often a test looks again.
	glance = 50 * time.Millisecond

	defaultGrace = 10 * time.Second
	// shortGrace still leaves a holder on a busy machine time to renew.
	shortGrace = 3 * time.Second
	// failoverGrace outlasts a failover, and the silence between sentinels' hellos.
	failoverGrace = 6 * time.Second

	// key is the key that tests contend for. Their other keys start with it, so
	// that on a cluster all have one master.
	key = "{k}"
	// redisKey is key as Redis has it, under the default prefix.
	redisKey = "lock:" + key

	// paused is in the error of an acquire that falls in a grace period.
	paused = "grace period"
)

var (
	background = context.Background()
	longTTL    = core.TTL(time.Hour)
)

// A world is one test's own Redis deployment.
type world struct {
	*testing.T
	servers  []*redistest.Server    // those with data
	sentinel *redistest.SentinelSet // nil on other topologies
	cluster  *redistest.ClusterSet  // nil on other topologies
	quorum   bool

	grace   time.Duration // of each new process; 0 leaves the default
	remote  bool          // new processes do not take Redis for local
	referee referee
}

// A topology starts a world's servers.
type topology struct {
	name  string
	start func(*world)
}

var (
	single = topology{"single", func(w *world) { w.servers = append(w.servers, redistest.Real(w)) }}
	// replicated has nobody to promote its replica.
	replicated = topology{"replicated", func(w *world) {
		single.start(w)
		w.servers = append(w.servers, redistest.Replica(w, w.servers[0]))
	}}
	quorum = topology{"quorum", func(w *world) {
		w.quorum = true
		for range 3 {
			single.start(w)
		}
	}}
	sentinel          = sentinelWith("sentinel", 1)
	sentinelOfTwo     = sentinelWith("sentinel of two replicas", 2)
	cluster           = clusterWith("cluster", 3, 0)
	replicatedCluster = clusterWith("replicated cluster", 3, 1)
	clusterOfTwo      = clusterWith("cluster of two replicas", 3, 2)
	oneNodeCluster    = clusterWith("one-node cluster", 1, 0)
)

func sentinelWith(name string, replicas int) topology {
	return topology{name, func(w *world) {
		w.sentinel = redistest.SentinelWithReplicas(w, replicas)
		w.servers = w.sentinel.Nodes
	}}
}

func clusterWith(name string, masters, replicasEach int) topology {
	return topology{name, func(w *world) {
		w.cluster = redistest.Cluster(w, masters, replicasEach)
		w.servers = w.cluster.Nodes
	}}
}

// world starts the topology for a test that runs in parallel with the others.
func (top topology) world(t *testing.T) *world {
	t.Parallel()
	return top.worldAlone(t)
}

// worldAlone is world for a test that keeps the CPUs busy. Next to the others it
// would delay their renewals.
func (top topology) worldAlone(t *testing.T) *world {
	w := &world{T: t}
	top.start(w)
	return w
}

// on runs a test on each of the topologies.
func on(t *testing.T, topologies []topology, test func(*world)) {
	t.Parallel()
	for _, top := range topologies {
		t.Run(top.name, func(t *testing.T) { test(top.world(t)) })
	}
}

// each runs a test for each named case.
func each[C any](t *testing.T, cases map[string]C, test func(*testing.T, C)) {
	t.Parallel()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) { test(t, c) })
	}
}

// master returns the master of key; on a quorum, the first.
func (w *world) master() *redistest.Server {
	switch {
	case w.sentinel != nil:
		return w.sentinel.Master()
	case w.cluster != nil:
		return w.cluster.MasterFor(redisKey)
	}
	return w.servers[0]
}

// masters returns every master that has key.
func (w *world) masters() []*redistest.Server {
	if w.quorum {
		return w.servers
	}
	return []*redistest.Server{w.master()}
}

// awaitFailover returns the master that has taken over key from old.
func (w *world) awaitFailover(old *redistest.Server) *redistest.Server {
	if w.cluster != nil {
		return w.cluster.AwaitFailover(redisKey, old)
	}
	return w.sentinel.AwaitFailover(old)
}

// age waits until no server has started within the grace period, as in production.
func (w *world) age(grace time.Duration) { time.Sleep(grace + 2*time.Second) }

// do runs a command on each of the servers.
func (w *world) do(servers []*redistest.Server, args ...any) {
	w.Helper()
	for _, s := range servers {
		client := s.Client()
		w.must(errors.Join(client.Do(background, args...).Err(), client.Close()))
	}
}

// stat returns a field of a server's INFO.
func (w *world) stat(client *redis.Client, field string) string {
	w.Helper()
	info, err := client.Info(background, "all").Result()
	w.must(err)
	_, rest, _ := strings.Cut(info, "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return value
}

// awaitLast waits until a server that has been sent the command goes without it for that long.
func (w *world) awaitLast(client *redis.Client, command string, quiet time.Duration) {
	w.Helper()
	w.until(command+" has stopped", func() bool {
		before := w.stat(client, "cmdstat_"+command)
		time.Sleep(quiet)
		return before != "" && w.stat(client, "cmdstat_"+command) == before
	})
}

func (w *world) must(err error) {
	w.Helper()
	w.is(err, nil)
}

func (w *world) is(err, want error) {
	w.Helper()
	if !errors.Is(err, want) {
		w.Fatalf("error = %v, want %v", err, want)
	}
}

func mentions(err error, text string) bool { return err != nil && strings.Contains(err.Error(), text) }

// unavailable checks that err is ErrUnavailable, and names this cause.
func (w *world) unavailable(err error, cause string) {
	w.Helper()
	if !errors.Is(err, core.ErrUnavailable) || !mentions(err, cause) {
		w.Fatalf("error = %v, want ErrUnavailable with %q in it", err, cause)
	}
}

// eventually waits until check returns nil.
func (w *world) eventually(check func() error) {
	w.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			w.Fatalf("after %v: %v", patience, err)
		}
		time.Sleep(glance)
	}
}

// until waits until ok returns true.
func (w *world) until(what string, ok func() bool) {
	w.Helper()
	w.eventually(func() error {
		if !ok() {
			return errors.New("still waiting until " + what)
		}
		return nil
	})
}

// during calls f again and again for d.
func during(d time.Duration, f func()) {
	for end := time.Now().Add(d); time.Now().Before(end); time.Sleep(glance) {
		f()
	}
}
