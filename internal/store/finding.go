package store

import (
	"context"
	"maps"
	"sync"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// A finding is what one heartbeat made of a master. On a cluster the others go by it.
type finding struct {
	options *redis.Options
	record  record
	paused  bool
	timing  // of the reading that it went by
}

// stillHolds says whether a master that has since given away its last slot, and so has
// no heartbeat, had lost nothing by then. A restart shows in its run id. A failover leaves
// no trace on it, so any replica that took over must have had every grant.
func (f finding) stillHolds(ctx context.Context, at spec.Instant, config spec.Redis) bool {
	r := f.record
	if at-f.asked > config.Grace || r.Server == "" || r.Replicas > 0 && !r.isReplicated(f.redisTime(at), config) {
		return false
	}
	ctx, cancel := context.WithTimeout(ctx, min(config.Timeout, beatEvery)/2)
	defer cancel()
	s := newSession(ctx, f.options, config.Timeout)
	defer s.client.Close()
	return parseInfo(s.client.Info(ctx, "server").Result()).runID == r.Server
}

// findings are the latest for each of a cluster's masters, by node id.
type findings struct {
	mu   sync.Mutex
	byID map[string]finding
}

// note keeps a finding, and forgets those from before oldest.
func (f *findings) note(id string, latest finding, oldest spec.Instant) {
	f.mu.Lock()
	defer f.mu.Unlock()
	maps.DeleteFunc(f.byID, func(_ string, old finding) bool { return old.asked < oldest })
	f.byID[id] = latest
}

func (f *findings) of(id string) (finding, bool) {
	f.mu.Lock()
	defer f.mu.Unlock()
	latest, ok := f.byID[id]
	return latest, ok
}

func (f *findings) forget(id string) {
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.byID, id)
}
