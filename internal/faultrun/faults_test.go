//go:build linux || darwin

package faultrun

import (
	"fmt"
	"slices"
	"time"

	"github.com/routelock/routelock/internal/redistest"
)

// A fault breaks something and mends it. While it runs, each worker has a
// holder with a lease of anchorTTL, whose key the others keep asking for.
type fault struct {
	name   string
	inject func(*run)
}

// A topology starts Redis, and says how that can be broken without leaving what
// docs/guarantees.md promises.
type topology struct {
	name  string
	start func(*run) []fault
}

var topologies = []topology{
	{"single", single},
	{"sentinel", func(r *run) []fault { return sentinel(r, false) }},
	{"sentinel-strict", func(r *run) []fault { return sentinel(r, true) }},
	{"cluster", func(r *run) []fault { return cluster(r, false) }},
	{"cluster-strict", func(r *run) []fault { return cluster(r, true) }},
	{"quorum", quorum},
}

var holderFaults = []fault{
	{"kill a holder", func(r *run) {
		w := pick(r.rng, r.workers)
		w.process.Kill()
		r.spawn(w)
	}},
	{"freeze a holder", func(r *run) {
		w := pick(r.rng, r.workers)
		w.process.Freeze()
		r.linger()
		w.process.Thaw()
	}},
	{"cut off a holder", func(r *run) { r.cut([]*worker{pick(r.rng, r.workers)}, r.servers, r.linger) }},
}

// linger lets a fault last: mostly past the short leases, sometimes past all.
func (r *run) linger() {
	time.Sleep(pick(r.rng, []time.Duration{ttl / 2, ttl * 3 / 2, ttl * 3 / 2, ttl * 2, anchorTTL + ttl/2}))
}

// cut parts workers from servers.
func (r *run) cut(from []*worker, servers []*redistest.Server, meanwhile func()) {
	for _, w := range from {
		for _, s := range servers {
			r.ledger.cut[w.index].Or(1 << slices.Index(r.servers, s))
		}
		defer r.ledger.cut[w.index].Store(0)
	}
	meanwhile()
}

func single(r *run) []fault {
	r.standalone(1)
	return serverFaults("the server", r.linger)
}

func quorum(r *run) []fault {
	r.standalone(3)
	r.redis.Quorum = true
	return serverFaults("a minority", func() {
		r.linger()
		r.awaitService(hotKeys)
	})
}

func (r *run) standalone(servers int) {
	for range servers {
		s := redistest.Real(r.t)
		r.servers, r.redis.Addrs = append(r.servers, s), append(r.redis.Addrs, s.Addr)
	}
}

// serverFaults strike one server that has no replica. It comes back from a kill empty.
func serverFaults(victim string, meanwhile func()) []fault {
	return []fault{
		{"restart " + victim, func(r *run) { pick(r.rng, r.servers).Restart() }},
		{"kill " + victim, func(r *run) {
			s := pick(r.rng, r.servers)
			s.Kill()
			meanwhile()
			s.Start()
		}},
		{"freeze " + victim, func(r *run) {
			s := pick(r.rng, r.servers)
			s.Freeze()
			meanwhile()
			s.Thaw()
		}},
		{"cut off " + victim, func(r *run) { r.cut(r.workers, []*redistest.Server{pick(r.rng, r.servers)}, meanwhile) }},
	}
}

// A replicated deployment has masters that can fail over.
type replicated struct {
	masterOf      func(key string) *redistest.Server
	awaitFailover func(key string, old *redistest.Server)
	isolate       func(*redistest.Server) (rejoin func())
}

func sentinel(r *run, strict bool) []fault {
	set := redistest.Sentinel(r.t)
	r.servers, r.settle = set.Nodes, set.Settle
	r.redis = deployment{Addrs: set.Addrs(), MasterName: redistest.MasterName, Strict: strict}
	return replicated{
		masterOf:      func(string) *redistest.Server { return set.Master() },
		awaitFailover: func(_ string, old *redistest.Server) { set.AwaitFailover(old) },
		isolate:       func(s *redistest.Server) func() { s.Isolate(); return s.Rejoin },
	}.faults(strict)
}

func cluster(r *run, strict bool) []fault {
	set := redistest.Cluster(r.t, 3, 1)
	r.servers, r.settle = set.Nodes, set.Settle
	r.redis = deployment{Addrs: set.Addrs(), Strict: strict}
	return append(replicated{
		masterOf:      set.MasterFor,
		awaitFailover: func(key string, old *redistest.Server) { set.AwaitFailover(key, old) },
		isolate:       func(s *redistest.Server) func() { set.Isolate(s); return set.Rejoin },
	}.faults(strict), fault{"migrate slots", func(r *run) {
		set.Migrate(redisKey(r.rng.IntN(hotKeys)))
		key := r.anchorKey()
		migration := set.BeginMigration(key)
		time.Sleep(ttl / 2)
		migration.MoveKeys(key) // the slot's other keys stay behind for now
		r.linger()
		migration.Finish()
	}})
}

func redisKey(key int) string { return fmt.Sprint("lock:k:", key) }

func (r *run) anchorKey() string { return redisKey(anchorKey + r.rng.IntN(workers)) }

func (d replicated) faults(strict bool) []fault {
	// depose keeps an anchor's master away until its replica has taken over.
	depose := func(remove func(*redistest.Server) (restore func())) func(*run) {
		return func(r *run) {
			key := r.anchorKey()
			old := d.masterOf(key)
			restore := remove(old)
			d.awaitFailover(key, old)
			if strict {
				time.Sleep(ttl) // it refuses until there is a replica again
			} else {
				r.awaitService(hotKeys)
			}
			restore()
		}
	}
	if strict {
		// Both leave two masters that clients can reach, which only WithReplicas makes safe.
		return []fault{
			{"freeze a master", depose(func(s *redistest.Server) func() { s.Freeze(); return s.Thaw })},
			{"split the brain", depose(d.isolate)},
		}
	}
	return []fault{
		{"kill a master", depose(func(s *redistest.Server) func() { s.Kill(); return s.Start })},
		{"restart a master", func(r *run) { d.masterOf(r.anchorKey()).Restart() }},
		{"cut off a master", func(r *run) { r.cut(r.workers, []*redistest.Server{d.masterOf(r.anchorKey())}, r.linger) }},
	}
}
