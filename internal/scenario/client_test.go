package scenario

// A Locker has connections of its own, made with the options of the client that
// the application gave it and goes on using.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/auth"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

func TestApplicationThatExhaustsItsPoolDelaysNoLock(t *testing.T) {
	on(t, []topology{single, sentinel, cluster, quorum}, func(w *world) {
		const pool, blockers, ttl = 20, 25, 2 * time.Second
		p := w.processWith(func(o *redis.UniversalOptions) { o.PoolSize = pool })
		lock := w.hold(p, key, core.TTL(ttl))
		for _, client := range p.clients {
			for range blockers {
				go client.BLPop(background, 0, key+"jobs") // until the client is closed
			}
		}
		for _, s := range w.masters() {
			client := s.Client()
			w.until("the pool is taken", func() bool { return w.stat(client, "blocked_clients") == fmt.Sprint(pool) })
		}
		during(ttl*3/2, func() { w.must(w.probe(p)) })
		w.live(lock)
	})
}

// The old master stays writable for ten seconds, and closes no connection.
func TestLockerFollowsSentinelsSwitchWithTheApplication(t *testing.T) {
	w := sentinel.world(t)
	p, old, promoted := w.serving(w.process()), w.servers[0], w.servers[1].Client()
	w.age(defaultGrace)
	w.sentinel.Failover()
	runID := w.stat(promoted, "run_id")
	w.until("the application has switched", func() bool { return strings.Contains(p.clients[0].Info(background).Val(), runID) })

	lock := w.hold(p, key)
	if promoted.Exists(background, redisKey).Val() != 1 {
		w.Error("the new master lacks the lock")
	}
	if w.stat(old.Client(), "role") != "master" {
		w.Error("the locker followed only once the old master had been demoted")
	}
	w.must(lock.Release())
}

// A tracer counts what redisotel would make a span of.
type tracer struct {
	spans    atomic.Int64
	pointers atomic.Int64 // arguments that it would print as an address
}

func (t *tracer) DialHook(next redis.DialHook) redis.DialHook {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		t.record()
		return next(ctx, network, addr)
	}
}

func (t *tracer) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		t.record(cmd)
		return next(ctx, cmd)
	}
}

func (t *tracer) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return func(ctx context.Context, cmds []redis.Cmder) error {
		t.record(cmds...)
		return next(ctx, cmds)
	}
}

func (t *tracer) record(cmds ...redis.Cmder) {
	t.spans.Add(1)
	for _, cmd := range cmds {
		if slices.ContainsFunc(cmd.Args(), func(arg any) bool { return reflect.ValueOf(arg).Kind() == reflect.Pointer }) {
			t.pointers.Add(1)
		}
	}
}

func TestIdleLockerMakesNoSpans(t *testing.T) {
	on(t, []topology{single, sentinel, cluster, quorum}, func(w *world) {
		var traced tracer
		p := new(process)
		for _, options := range w.clientOptions(p) {
			client := redis.NewUniversalClient(options)
			if client.AddHook(&traced); w.cluster != nil {
				client.(*redis.ClusterClient).OnNewNode(func(node *redis.Client) { node.AddHook(&traced) })
			}
			p.clients = append(p.clients, client)
		}
		w.serving(w.open(p))
		w.must(p.clients[0].Ping(background).Err())
		time.Sleep(2 * time.Second) // it has found every master

		before := traced.spans.Load()
		time.Sleep(6 * time.Second)
		if idle := traced.spans.Load() - before; before == 0 || idle > 0 || traced.pointers.Load() > 0 {
			w.Errorf("%d spans before, %d while idle, and %d statements with pointers", before, idle, traced.pointers.Load())
		}
	})
}

func TestLockerUsesTheClientsTLS(t *testing.T) {
	w := topology{start: func(w *world) { w.servers = append(w.servers, redistest.RealTLS(w)) }}.world(t)
	w.servesEveryKindOfLock(w.processOn(w.master().Client()), w.processOn(w.master().Client()))
}

// No other way leads to the server: the name does not resolve, and nothing
// listens on the port.
func TestLockerUsesTheClientsDialer(t *testing.T) {
	w := single.world(t)
	const addr = remoteHost + ":1"
	start := func() *process {
		return w.processWith(func(o *redis.UniversalOptions) {
			at(addr)(o)
			through(map[string]string{addr: w.master().Addr})(o)
		}, core.WithLocalRedis(true))
	}
	w.servesEveryKindOfLock(start(), start())
}

func TestLockerUsesTheClientsDatabaseAndOnConnect(t *testing.T) {
	on(t, []topology{single, sentinel}, func(w *world) {
		w.confine(documentedACL)
		p := w.processWith(func(o *redis.UniversalOptions) {
			o.DB = 3
			o.OnConnect = func(ctx context.Context, conn *redis.Conn) error {
				_ = conn.AuthACL(ctx, "shop", "secret") // a sentinel has no such user
				return nil
			}
		})
		w.hold(p, key)
		client := w.master().Client()
		if w.stat(client, "db0") != "" || p.clients[0].Exists(background, redisKey).Val() != 1 {
			w.Error("the locker's keys are not in the client's database")
		}
		for line := range strings.Lines(client.ClientList(background).Val()) {
			if strings.Contains(line, "cmd=eval") && !strings.Contains(line, "user=shop") {
				w.Errorf("a connection skipped OnConnect: %s", line)
			}
		}
	})
}

// A vault hands out a password that changes.
type vault struct {
	mu        sync.Mutex
	password  string
	listeners []auth.CredentialsListener
}

func (v *vault) credentials() (user, password string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	return "shop", v.password
}

func (v *vault) Subscribe(listener auth.CredentialsListener) (auth.Credentials, auth.UnsubscribeFunc, error) {
	v.mu.Lock()
	defer v.mu.Unlock()
	v.listeners = append(v.listeners, listener)
	return auth.NewBasicCredentials("shop", v.password), func() error { return nil }, nil
}

func (v *vault) rotate(password string) {
	v.mu.Lock()
	v.password = password
	listeners := slices.Clone(v.listeners)
	v.mu.Unlock()
	for _, listener := range listeners {
		listener.OnNext(auth.NewBasicCredentials("shop", password))
	}
}

func TestLockerFollowsRotatingCredentials(t *testing.T) {
	each(t, map[string]func(*redis.UniversalOptions, *vault){
		"provider": func(o *redis.UniversalOptions, v *vault) { o.CredentialsProvider = v.credentials },
		"provider with a context": func(o *redis.UniversalOptions, v *vault) {
			o.CredentialsProviderContext = func(context.Context) (string, string, error) {
				user, password := v.credentials()
				return user, password, nil
			}
		},
		"streaming provider": func(o *redis.UniversalOptions, v *vault) { o.StreamingCredentialsProvider = v },
	}, func(t *testing.T, provide func(*redis.UniversalOptions, *vault)) {
		on(t, []topology{single, cluster}, func(w *world) {
			const ttl = 3 * time.Second
			w.confine(documentedACL)
			v := &vault{password: "secret"}
			p := w.processWith(func(o *redis.UniversalOptions) { provide(o, v) })
			lock := w.hold(p, key, core.TTL(ttl))

			w.do(w.servers, "acl", "setuser", "shop", ">next")
			v.rotate("next")
			w.do(w.servers, "acl", "setuser", "shop", "<secret")
			w.do(w.servers, "client", "kill", "user", "shop")
			time.Sleep(ttl)
			w.live(lock)
			w.must(errors.Join(w.probe(p), lock.Release()))
		})
	})
}

// named makes a process whose connections can be told from the test's.
func named(o *redis.UniversalOptions) { o.ClientName = "shop" }

// connections counts the open connections of named processes.
func (w *world) connections() func() int {
	var clients []*redis.Client
	for _, s := range w.servers {
		clients = append(clients, s.Client())
	}
	return func() (n int) {
		for _, client := range clients {
			n += strings.Count(client.ClientList(background).Val(), " name=shop ")
		}
		return n
	}
}

func TestClosingTheLockerLeavesOnlyTheClientsConnections(t *testing.T) {
	on(t, []topology{single, sentinel, cluster, quorum}, func(w *world) {
		p, open := w.serving(w.processWith(named)), w.connections()
		w.must(p.Close())
		for _, client := range p.clients {
			w.must(client.Ping(background).Err())
		}
		w.until("the locker's connections are closed", func() bool {
			applications := 0
			for _, client := range p.clients {
				for pool := client.PoolStats(); pool != nil; pool = (*redis.PoolStats)(pool.PipelineStats) {
					applications += int(pool.TotalConns)
				}
			}
			return open() == applications
		})
	})
}

func TestLockerAndClientAreClosedSeparately(t *testing.T) {
	on(t, []topology{single, cluster, quorum}, func(w *world) {
		p, open := w.processWith(named), w.connections()
		lock := w.hold(p, key, core.TTL(2*time.Second))
		for _, client := range p.clients {
			w.must(client.Close())
		}
		time.Sleep(3 * time.Second)
		w.live(lock)
		w.must(lock.Release())
		w.must(p.Close())
		w.until("every connection is closed", func() bool { return open() == 0 })
	})
}

// The locker dials through a Sentinel client, so it makes no new connection without it.
func TestLockerSaysThatItsSentinelClientIsClosed(t *testing.T) {
	on(t, []topology{sentinel}, func(w *world) {
		p, open := w.serving(w.processWith(named)), w.connections()
		w.must(p.clients[0].Close())
		for _, s := range w.servers {
			w.must(s.Client().ClientKillByFilter(background, "TYPE", "normal").Err())
		}
		if _, err := p.Acquire(background, key); !errors.Is(err, core.ErrUnavailable) || !errors.Is(err, redis.ErrClosed) {
			w.Errorf("got %v", err)
		}
		w.must(p.Close())
		w.until("every connection is closed", func() bool { return open() == 0 })
	})
}

func TestIdleLockerDoesNotReadTheClustersMapAgain(t *testing.T) {
	each(t, map[string]time.Duration{"default": 0, "never": math.MaxInt64}, func(t *testing.T, interval time.Duration) {
		w := oneNodeCluster.world(t)
		w.settled(w.processOn(redis.NewClusterClient(&redis.ClusterOptions{Addrs: w.cluster.Addrs(), ClusterStateReloadInterval: interval})))
		w.awaitLast(w.servers[0].Client(), "cluster|shards", 1500*time.Millisecond)
	})
}
