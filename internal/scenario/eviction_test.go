package scenario

import (
	"fmt"
	"testing"

	"github.com/routelock/routelock/core"
)

func (w *world) limitMemory(policy string) {
	for _, s := range w.servers {
		s.LimitMemory(policy)
	}
}

// fillCache writes three times what the masters of key have room for.
func (w *world) fillCache() {
	for _, s := range w.masters() {
		s.FillCache(key + "cache:")
	}
}

func TestVolatileEvictionAdmitsNoSecondHolderAndRepeatsNoWork(t *testing.T) {
	each(t, map[string]string{"lru": "volatile-lru", "ttl": "volatile-ttl"}, func(t *testing.T, policy string) {
		on(t, []topology{single, sentinel, cluster, quorum}, func(w *world) {
			const keys = 20 // Redis samples its victims, and could miss a few
			name := func(kind string, i int) string { return fmt.Sprint(key, kind, ":", i) }
			w.limitMemory(policy)
			holder, rival := w.serving(w.process()), w.serving(w.process())
			var readers []*core.Lock
			for i := range keys {
				w.hold(holder, name("held", i), longTTL)
				w.markDone(holder, name("done", i))
				readers = append(readers, w.enter(holder, name("read", i), longTTL, core.Shared()))
			}

			w.fillCache()
			if w.stat(w.master().Client(), "evicted_keys") == "0" {
				w.Fatal("nothing was evicted")
			}
			for _, p := range []*process{rival, w.newcomer()} {
				w.must(w.probe(p))
				for i := range keys {
					w.is(w.refusal(p, name("held", i)), core.ErrBusy)
					w.is(w.refusal(p, name("done", i)), core.ErrDone)
					w.is(w.refusal(p, readers[i].Key()), core.ErrBusy)
				}
			}
		})
	})
}

// Other readers may have been evicted with a reader, and have a grace period to
// show themselves. Nothing is left to wait for after that.
func TestReleaseFreesAKeyThatWasEvictedWithoutWaitingOutItsTTL(t *testing.T) {
	each(t, map[string]core.Option{"exclusive": core.MaxHolders(1), "shared": core.Shared()}, func(t *testing.T, kind core.Option) {
		w := single.world(t)
		w.grace = shortGrace
		w.limitMemory("volatile-ttl")
		lock := w.enter(w.serving(w.process()), key, longTTL, kind)
		w.fillCache()
		_ = lock.Release() // it may count as lost
		w.must(w.refusal(w.process(), key, core.Wait(3*w.grace)))
	})
}

func TestAllkeysEvictionIsRefusedByName(t *testing.T) {
	on(t, []topology{single, sentinel, cluster, quorum}, func(w *world) {
		const policy = "allkeys-lru"
		w.limitMemory(policy)
		p := w.newcomer()
		w.unavailable(w.probe(p), policy)
		w.must(w.probe(w.serving(w.process(core.WithUnsafeEviction()))))
		w.fillCache()
		w.unavailable(w.probe(p), policy)
	})
}

func TestRefusalFollowsAChangeOfPolicy(t *testing.T) {
	w := single.world(t)
	p := w.serving(w.process())
	w.limitMemory("allkeys-lfu")
	w.until("it names the policy", func() bool { return mentions(w.probe(p), "allkeys-lfu") })
	w.limitMemory("noeviction")
	w.serving(p)
}

func TestPolicyWithoutAMemoryLimitIsHarmless(t *testing.T) {
	w := single.world(t)
	w.do(w.servers, "config", "set", "maxmemory-policy", "allkeys-lru")
	w.must(w.probe(w.process()))
}
