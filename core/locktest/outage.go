package locktest

import (
	"context"
	"slices"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
)

// Outage makes Redis refuse the Locker's commands until end is called or the
// test ends. Acquires and releases fail at once, with [core.ErrUnavailable]. A
// holder cannot renew, and is lost if the outage outlasts its lease in real
// time. Redis keeps its data, and the keys of [Kit.Hold] stay held.
//
// When end returns, the keys whose release failed meanwhile are free again.
func (k *Kit) Outage() (end func()) {
	k.down.Store(true)
	return func() {
		k.t.Helper()
		stale := k.staleGrants()
		k.down.Store(false)
		for key, fences := range stale {
			if !await(patience, func() bool {
				return !slices.ContainsFunc(k.fences(key), func(f int64) bool { return slices.Contains(fences, f) })
			}) {
				k.t.Errorf("locktest: %q is still held %v after the outage", key, patience)
			}
		}
	}
}

// staleGrants returns the fences that only await the retry of their release.
func (k *Kit) staleGrants() map[string][]int64 {
	k.mu.Lock()
	keys := slices.DeleteFunc(k.unreleased, func(key string) bool { return k.granted[key] > k.ended[key] })
	k.unreleased = nil
	k.mu.Unlock()
	stale := map[string][]int64{}
	for _, key := range keys {
		stale[key] = k.fences(key)
	}
	return stale
}

// fences returns those of the Locker's grants of key.
func (k *Kit) fences(key string) (fences []int64) {
	info, _ := k.other.Inspect(context.Background(), key) // an error shows as no holder
	k.mu.Lock()
	defer k.mu.Unlock()
	for _, h := range info.Holders {
		if info.Kind != core.KindDone && !k.isHold(key, h) {
			fences = append(fences, h.Fence)
		}
	}
	return fences
}

// A breaker is a go-redis hook that refuses each command while down is set.
type breaker struct{ down *atomic.Bool }

func (b breaker) DialHook(next redis.DialHook) redis.DialHook { return next }

func (b breaker) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		// A subscription that is connecting must not fail, or it would miss a message.
		if name := cmd.Name(); b.down.Load() && name != "hello" && name != "client" {
			return refusal{}
		}
		return next(ctx, cmd)
	}
}

// ProcessPipelineHook has nothing to refuse: a Locker sends no pipeline to a
// single server without replicas.
func (b breaker) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

// A refusal is a [redis.Error], an answer of the server's own. Unlike a failed
// dial, it leaves the Locker no back-off to wait out when the outage ends.
type refusal struct{}

func (refusal) Error() string { return "ERR locktest: simulated outage" }
func (refusal) RedisError()   {}
