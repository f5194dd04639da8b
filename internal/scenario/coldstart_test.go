package scenario

// An empty Redis may be new, or may have forgotten its holders. It is taken for
// new only if it is local, and no other locker is there.

import (
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

func TestFreshLocalRedisServesTheFirstRequest(t *testing.T) {
	on(t, []topology{single, replicated, sentinel, cluster, quorum}, func(w *world) {
		w.must(w.probe(w.newcomer()))
		w.must(w.probe(w.newcomer()))
	})
}

func TestProcessesThatStartTogetherOnAFreshLocalRedisAreServed(t *testing.T) {
	on(t, []topology{single, cluster, quorum}, func(w *world) {
		for _, p := range []*process{w.newcomer(), w.newcomer(), w.newcomer()} {
			w.must(w.probe(p))
		}
	})
}

func TestFreshMiniredisServesTheFirstRequest(t *testing.T) {
	t.Parallel()
	w := &world{T: t}
	w.must(w.probe(w.processOn(redis.NewClient(&redis.Options{Addr: redistest.Mini(t).Addr()}))))
}

func TestFreshRedisOnAUnixSocketServesTheFirstRequest(t *testing.T) {
	t.Parallel()
	w := &world{T: t}
	dir, err := os.MkdirTemp("", "") //nolint:usetesting // t.TempDir is too long for a socket's path
	w.must(err)
	defer os.RemoveAll(dir)
	socket := filepath.Join(dir, "redis")
	redistest.Real(t, "--unixsocket", socket)
	w.must(w.probe(w.processOn(redis.NewClient(&redis.Options{Network: "unix", Addr: socket}))))
}

func TestRemoteRedisThatIsCalledLocalServesTheFirstRequest(t *testing.T) {
	w := single.world(t)
	w.remote = true
	w.must(w.probe(w.process(core.WithLocalRedis(true))))
}

func TestColdStartPausesAndNamesTheSettingThatSkipsIt(t *testing.T) {
	each(t, map[string]func(*world) *process{
		"remote":           func(w *world) *process { w.remote = true; return w.process() },
		"called not local": func(w *world) *process { return w.process(core.WithLocalRedis(false)) },
	}, func(t *testing.T, start func(*world) *process) {
		w := single.world(t)
		w.grace = shortGrace
		w.age(w.grace)
		began := time.Now()
		p := start(w)
		w.unavailable(w.probe(p, core.FailOpen()), paused)
		w.unavailable(p.Ready(background), paused)

		w.eventually(func() error { return p.Ready(background) })
		if took := time.Since(began); took < w.grace {
			w.Errorf("ready after %v", took)
		}
		w.must(w.probe(p))
		w.must(w.probe(start(w))) // the pause was for the whole fleet
		if len(p.log.lines("WithLocalRedis")) == 0 {
			w.Error("no log line names WithLocalRedis")
		}
	})
}

// The holder is still subscribed, but hears nothing.
func TestFlushedLocalRedisWithAnotherLockerIsNotFresh(t *testing.T) {
	on(t, []topology{single, cluster, quorum}, func(w *world) {
		w.grace = shortGrace
		w.age(w.grace)
		subscribed := func() *process {
			p := w.process()
			for _, s := range w.masters() {
				client := s.Client()
				w.until("a locker has subscribed", func() bool { return len(client.PubSubChannels(background, "*").Val()) > 0 })
			}
			return p
		}
		w.outlastsACutOffHolder(subscribed, flush)
	})
}

func TestRestartedLocalRedisWaitsForItsLockersToReturn(t *testing.T) {
	w := single.world(t)
	w.grace = shortGrace
	lock := w.hold(w.process(), key, longTTL)
	restartEmpty(w)
	w.hold(w.process(), key)
	w.loses(lock)
}

// A cluster's master refuses every command for two seconds after it starts, so its
// earlier lockers have had no more time to return than the new ones.
func TestRestartedLocalClusterWaitsForItsLockersToReturn(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	lock := w.hold(w.process(), key, longTTL)
	w.cluster.MasterFor(key).Restart()
	var newcomers []*atomic.Int64
	for range 4 {
		newcomers = append(newcomers, w.contend(w.process()))
		time.Sleep(25 * time.Millisecond) // so that they look at different moments
	}
	w.loses(lock)
	w.until("a newcomer has the key", func() bool {
		return slices.ContainsFunc(newcomers, func(grants *atomic.Int64) bool { return grants.Load() > 0 })
	})
}
