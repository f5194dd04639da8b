package scenario

import (
	"context"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
)

const (
	// firstACL is what the first release documented. It cannot run INFO, nor hear sentinels.
	firstACL = "~lock:* &lock:* +@read +@write +@scripting +@pubsub +@connection +time +wait -@dangerous"
	// documentedACL is what the docs give now.
	documentedACL = firstACL + " +info &__sentinel__:hello"
	// allButInfo lacks nothing else.
	allButInfo = "~* &* +@all -info"
)

var bothACLs = map[string]string{"documented": documentedACL, "first": firstACL}

func login(password string) tweak {
	return func(o *redis.UniversalOptions) { o.Username, o.Password = "shop", password }
}

// confine adds a user with these rules, and returns what starts its processes.
func (w *world) confine(rules string) (start func() *process) {
	if w.cluster != nil {
		rules += " +cluster|slots"
	}
	for _, s := range w.servers {
		w.must(s.Client().ACLSetUser(background, "shop", strings.Fields("on >secret resetchannels "+rules)...).Err())
	}
	return func() *process { return w.processWith(login("secret")) }
}

func TestConfinedUserIsServed(t *testing.T) {
	each(t, bothACLs, func(t *testing.T, rules string) {
		on(t, []topology{replicated, sentinel, cluster}, func(w *world) {
			w.grace = failoverGrace
			start := w.confine(rules)
			w.servesEveryKindOfLock(start(), start())
		})
	})
}

func TestDocumentedACLServesTheFirstRequest(t *testing.T) {
	w := single.world(t)
	w.must(w.probe(w.confine(documentedACL)()))
}

func TestConfinedUserAdmitsNoSecondHolderAfterAFlush(t *testing.T) {
	each(t, bothACLs, func(t *testing.T, rules string) {
		w := single.world(t)
		w.remote, w.grace = true, shortGrace
		w.outlastsACutOffHolder(w.confine(rules), flush)
	})
}

func TestDocumentedACLOutlivesSentinelsLastReplica(t *testing.T) {
	w := sentinel.world(t)
	p := w.confine(documentedACL)()
	lock := w.hold(p, key)
	stop := w.watch(p, briefOutage)
	w.servers[1].Kill()
	time.Sleep(defaultGrace + time.Second)
	stop()
	w.live(lock)
}

func TestFirstACLOutlivesACrashThatLeavesAReplica(t *testing.T) {
	w := sentinelOfTwo.world(t)
	w.grace = failoverGrace
	p, old := w.serving(w.confine(firstACL)()), w.master()
	w.age(w.grace)
	old.Kill()
	w.awaitFailover(old)
	w.serving(p)
}

// Without the sentinels' hellos, a dead replica looks like a promoted one.
func TestFirstACLStopsWithSentinelsLastReplica(t *testing.T) {
	w := sentinel.world(t)
	w.grace = failoverGrace
	p := w.confine(firstACL)()
	lock := w.hold(p, key, longTTL)
	w.servers[1].Kill()
	w.loses(lock)
	during(3*time.Second, func() { w.is(w.probe(p), core.ErrUnavailable) })
	w.servers[1].Start()
	w.serving(p)
}

// Without INFO, new connections to a master that lacks a replica look like a failover.
func TestCallerThatGivesUpStartsNoGracePeriod(t *testing.T) {
	on(t, []topology{replicated}, func(w *world) {
		p, master := w.serving(w.confine(firstACL)()), w.master()
		w.age(defaultGrace)
		master.ReplicasAmong(w.servers)[0].Kill()
		time.Sleep(briefOutage)
		w.serving(p)
		for range 3 {
			w.must(master.Client().ClientPause(background, 200*time.Millisecond).Err())
			ctx, cancel := context.WithTimeout(background, 10*time.Millisecond)
			_, _ = p.Acquire(ctx, key)
			cancel()
			time.Sleep(500 * time.Millisecond)
			if err := w.probe(p); mentions(err, paused) {
				w.Fatal(err)
			}
		}
	})
}

// The holder is connected, but has no subscription to show for it.
func TestFlushedLocalRedisIsNotFreshForAUserWithoutChannels(t *testing.T) {
	each(t, map[string]string{"no channels": "~* +@all", "cannot list them": "~* &* +@all -pubsub"}, func(t *testing.T, rules string) {
		w := single.world(t)
		w.grace = shortGrace
		start := w.confine(rules)
		first := start()
		w.must(w.probe(first)) // it waits longer, but is not refused
		w.hold(first, key, longTTL)
		time.Sleep(100 * time.Millisecond) // its next beat is now far off
		flush(w)
		w.hold(start(), key)
	})
}

func TestSilentReplicaCostsOnePauseHoweverManyProcessesStartWithoutInfo(t *testing.T) {
	w := replicated.world(t)
	w.grace = shortGrace
	start, running := w.confine(allButInfo), w.serving(w.process())
	w.age(w.grace)
	w.servers[1].Freeze()
	defer w.servers[1].Thaw()
	w.until("the replica is awaited", func() bool { return w.probe(running) != nil })
	w.serving(running)
	w.serving(start())
	for range 3 {
		w.must(w.serving(running).Ready(background))
		w.must(w.probe(start()))
	}
}
