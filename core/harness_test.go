package core_test

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/logging"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

const (
	// shortTTL is for tests that outlive a lease. It leaves a busy machine
	// some hundreds of milliseconds to renew.
	shortTTL = 900 * time.Millisecond
	// patience is a wait that no passing test uses up.
	patience = 30 * time.Second
)

var (
	background = context.Background()
	quiet      = core.WithLogger(slog.New(slog.DiscardHandler))
	prefixes   atomic.Int64
)

func init() { logging.Disable() }

// A deployment is one topology. Its clients are one for each independent
// master: several on a quorum, and otherwise one.
type deployment struct {
	clients []redis.UniversalClient
	quorum  bool
}

func single(client redis.UniversalClient) deployment {
	return deployment{clients: []redis.UniversalClient{client}}
}

func quorumOf(servers ...*redistest.Server) deployment {
	d := deployment{quorum: true}
	for _, s := range servers {
		d.clients = append(d.clients, s.Client())
	}
	return d
}

func threeServers(t *testing.T) []*redistest.Server {
	return []*redistest.Server{redistest.Real(t), redistest.Real(t), redistest.Real(t)}
}

func dial(t *testing.T, addr string) *redis.Client {
	client := redis.NewClient(&redis.Options{Addr: addr})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

// A world is one test's share of a deployment, under a prefix of its own.
type world struct {
	*testing.T
	deployment
	prefix string
	deaf   bool // its user may not subscribe
}

func (d deployment) world(t *testing.T) *world {
	return &world{T: t, deployment: d, prefix: fmt.Sprintf("t%d:", prefixes.Add(1))}
}

// via returns the same world, reached by another client.
func (w *world) via(client redis.UniversalClient) *world {
	return &world{T: w.T, deployment: single(client), prefix: w.prefix}
}

// locker returns a new Locker, as another replica would have. Unless a test
// sets its own, the timeout is too long to matter.
func (w *world) locker(settings ...core.Setting) *core.Locker {
	w.Helper()
	settings = append([]core.Setting{quiet, core.WithPrefix(w.prefix), core.WithTimeout(10 * time.Second)}, settings...)
	open := func() (*core.Locker, error) { return core.New(w.clients[0], settings...) }
	if w.quorum {
		open = func() (*core.Locker, error) { return core.NewQuorum(w.clients, settings...) }
	}
	l, err := open()
	w.is(err, nil)
	w.Cleanup(func() { _ = l.Close() })
	return l
}

// warm returns a Locker that has talked to Redis and subscribed. A subscription
// makes holders renew, and a trap that is set for a release would catch that.
func (w *world) warm(settings ...core.Setting) *core.Locker {
	w.Helper()
	l := w.locker(settings...)
	redistest.Await(w, func() error { // first, so that connecting does not use up the short lease
		_, err := l.Inspect(background, "warm-up")
		return err
	})
	w.until("it has subscribed", func() bool { return w.quorum || w.deaf || core.Listening(l, "warm-up") })
	w.is(w.eventuallyHold(l, "warm-up", core.TTL(shortTTL)).Release(), nil)
	return l
}

func (w *world) is(err, want error) {
	w.Helper()
	if !errors.Is(err, want) {
		w.Fatalf("error = %v, want %v", err, want)
	}
}

func (w *world) hold(l *core.Locker, key string, opts ...core.Option) *core.Lock {
	w.Helper()
	lock, err := l.Acquire(background, key, opts...)
	w.is(err, nil)
	w.Cleanup(func() { _ = lock.Release() })
	return lock
}

// eventuallyHold is hold for a key or a server that is about to come free.
func (w *world) eventuallyHold(l *core.Locker, key string, opts ...core.Option) (lock *core.Lock) {
	w.Helper()
	redistest.Await(w, func() (err error) {
		lock, err = l.Acquire(background, key, opts...)
		return err
	})
	w.Cleanup(func() { _ = lock.Release() })
	return lock
}

func (w *world) refused(want error, l *core.Locker, key string, opts ...core.Option) {
	w.Helper()
	lock, err := l.Acquire(background, key, opts...)
	if err == nil {
		_ = lock.Release()
	}
	w.is(err, want)
}

// An attempt is an Acquire that runs in the background.
type attempt struct {
	done chan struct{}
	lock *core.Lock
	err  error
}

func (w *world) start(ctx context.Context, l *core.Locker, key string, opts ...core.Option) *attempt {
	a := &attempt{done: make(chan struct{})}
	go func() {
		defer close(a.done)
		a.lock, a.err = l.Acquire(ctx, key, append([]core.Option{core.Wait(patience)}, opts...)...)
	}()
	return a
}

// join starts a waiter, and returns once it is in the queue.
func (w *world) join(l *core.Locker, key string, opts ...core.Option) *attempt {
	w.Helper()
	before := core.Waiters(l, key)
	a := w.start(background, l, key, opts...)
	w.until("the waiter has queued", func() bool { return core.Waiters(l, key) > before })
	return a
}

func (w *world) result(a *attempt, want error) *core.Lock {
	w.Helper()
	w.closes(a.done)
	w.is(a.err, want)
	if a.lock != nil {
		w.Cleanup(func() { _ = a.lock.Release() })
	}
	return a.lock
}

func (w *world) stillWaits(a *attempt) {
	w.Helper()
	select {
	case <-a.done:
		w.Fatalf("the waiter left the queue with error %v", a.err)
	default:
	}
}

func (w *world) closes(c <-chan struct{}) {
	w.Helper()
	select {
	case <-c:
	case <-time.After(2 * patience):
		w.Fatal("timed out")
	}
}

func (w *world) loses(lock *core.Lock) {
	w.Helper()
	w.closes(lock.Context().Done())
	w.is(context.Cause(lock.Context()), core.ErrLost)
}

// keeps fails if the lock is lost within d.
func (w *world) keeps(lock *core.Lock, d time.Duration) {
	w.Helper()
	select {
	case <-lock.Context().Done():
		w.Fatalf("the lock ended: %v", context.Cause(lock.Context()))
	case <-time.After(d):
	}
}

func (w *world) until(what string, ok func() bool) {
	w.Helper()
	redistest.Await(w, func() error {
		if !ok() {
			return errors.New("still waiting until " + what)
		}
		return nil
	})
}

func (w *world) inspect(l *core.Locker, key string) core.Info {
	w.Helper()
	info, err := l.Inspect(background, key)
	w.is(err, nil)
	return info
}

// each runs a command on every independent master.
func (w *world) each(args ...any) {
	w.Helper()
	for _, client := range w.clients {
		w.is(client.Do(background, args...).Err(), nil)
	}
}

// leftovers returns the locks and lines that are in Redis.
func (w *world) leftovers() (keys []string) {
	var mu sync.Mutex
	collect := func(ctx context.Context, node *redis.Client) error {
		found, err := node.Keys(ctx, w.prefix+"*").Result()
		mu.Lock()
		defer mu.Unlock()
		for _, key := range found {
			if !strings.Contains(key, "%rl:") || strings.Contains(key, "line:") {
				keys = append(keys, key)
			}
		}
		return err
	}
	for _, client := range w.clients {
		if cluster, ok := client.(*redis.ClusterClient); ok {
			w.is(cluster.ForEachMaster(background, collect), nil)
		} else {
			w.is(collect(background, client.(*redis.Client)), nil)
		}
	}
	return keys
}

// empties waits until nothing is left. With a TTL of an hour, that shows that
// it was removed and did not merely expire.
func (w *world) empties() {
	w.Helper()
	redistest.Await(w, func() error {
		if keys := w.leftovers(); len(keys) > 0 {
			return fmt.Errorf("left behind: %q", keys)
		}
		return nil
	})
}

var longTTL = core.TTL(time.Hour)

// A logbook is a logger's output.
type logbook struct {
	mu   sync.Mutex
	text strings.Builder
}

func (b *logbook) Write(p []byte) (int, error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.text.Write(p)
}

func (b *logbook) count(text string) int {
	b.mu.Lock()
	defer b.mu.Unlock()
	return strings.Count(b.text.String(), text)
}

func (b *logbook) setting() core.Setting {
	return core.WithLogger(slog.New(slog.NewTextHandler(b, nil)))
}
