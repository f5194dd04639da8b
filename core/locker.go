package core

import (
	"container/list"
	"context"
	"errors"
	"log/slog"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/key"
	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// A Locker takes locks on one Redis deployment. It is safe for concurrent use;
// share one across the process, so that its callers share their round trips.
type Locker struct {
	store   *store.Store
	timeout time.Duration
	reporter

	// mu guards the rest, and every claim and Lock of this Locker.
	mu       sync.Mutex
	latest   map[string]*claim     // by key: the exclusive holder, or the release on its way
	lines    map[string]*list.List // by key: this process's waiters, in Redis's order
	waiting  map[uint64]*claim     // by their tickets' serials
	schedule schedule
	alarm    spec.Alarm
	claims   int // those that have not ended
	holding  int // of which held or lost
	closed   bool
}

// New returns a Locker on a single server, a Sentinel master or a cluster: a
// *redis.Client or a *redis.ClusterClient, as the application configured it.
// It refuses a Ring. It connects in the background, so Redis may be down.
func New(client redis.UniversalClient, settings ...Setting) (*Locker, error) {
	return newLocker(settings, func(c store.Config) (*store.Store, error) { return store.New(client, c) })
}

// NewQuorum returns a Locker that holds each lock on a majority of independent
// masters, as Redlock does; give it three or five. Its waiters poll, so they
// keep their order only within a process, and it refuses [MaxHolders].
func NewQuorum(clients []redis.UniversalClient, settings ...Setting) (*Locker, error) {
	return newLocker(settings, func(c store.Config) (*store.Store, error) { return store.NewQuorum(clients, c) })
}

func newLocker(given []Setting, open func(store.Config) (*store.Store, error)) (*Locker, error) {
	s, err := resolveSettings(given)
	if err != nil {
		return nil, err
	}
	l := &Locker{
		timeout:  s.Timeout,
		reporter: reporter{log: s.Log, observers: s.observers},
		latest:   map[string]*claim{},
		lines:    map[string]*list.List{},
		waiting:  map[uint64]*claim{},
	}
	l.alarm = spec.NewAlarm(l.tick)
	s.Listener = listener{l}
	if l.store, err = open(s.Config); err != nil {
		return nil, err
	}
	return l, nil
}

// Do runs fn under a lock on key, with the lock's context, and releases the
// lock even if fn panics. It returns [Locker.Acquire]'s error, or else fn's.
// If the lock was lost the error is also [ErrLost], even when fn returned nil.
// A release that Redis did not answer is logged and retried, but not returned,
// as the work itself was done under the lock.
func (l *Locker) Do(ctx context.Context, key string, fn func(ctx context.Context) error, opts ...Option) (err error) {
	lock, err := l.Acquire(ctx, key, opts...)
	if err != nil {
		return err
	}
	defer func() {
		if lost := lock.Release(); errors.Is(lost, ErrLost) && !errors.Is(err, ErrLost) {
			err = errors.Join(lost, err)
		}
	}()
	if err = fn(lock.Context()); err == nil {
		lock.Succeed()
	}
	return err
}

// Key fills in a route's template with one value for each placeholder, in
// order, and returns the key that the route would lock. A bad value gives
// [ErrBadKey].
func Key(template string, values ...string) (string, error) { return key.Fill(template, values...) }

// Validate returns the error that [Locker.Acquire] would give for these
// options, so that a program can check them at start-up. The adapters do.
func (l *Locker) Validate(opts ...Option) error {
	return l.resolve(new(spec.Options), opts)
}

func (l *Locker) resolve(o *spec.Options, opts []Option) error {
	*o = spec.Defaults()
	for _, set := range opts {
		set(o)
	}
	if o.MaxHolders > 1 && l.store.IsQuorum() {
		return errors.New("routelock: MaxHolders is unsafe on a quorum, where different majorities would together admit too many: use a Locker from New for this lock")
	}
	return o.Check()
}

// Logger returns the logger that was set with [WithLogger], or the default.
func (l *Locker) Logger() *slog.Logger { return l.log }

// Close refuses new acquires and fails those who wait, with [ErrUnavailable].
// It frees no lock: holders go on renewing until they release, and the last
// one stops the Locker's goroutines. It never closes the Redis client.
//
// Close returns once the waiters have left Redis, or after [WithTimeout]. It is
// safe to repeat, and always returns nil.
func (l *Locker) Close() error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.closed = true
	for _, line := range l.lines {
		for e := line.Front(); e != nil; e = e.Next() {
			e.Value.(*claim).users[0].signal()
		}
	}
	l.stopIfIdle()

	for end := spec.Now() + l.timeout; spec.Now() < end; {
		if l.claims == l.holding && (l.holding > 0 || !l.store.Running()) {
			break
		}
		l.mu.Unlock()
		time.Sleep(time.Millisecond)
		l.mu.Lock()
	}
	return nil
}

func (l *Locker) stopIfIdle() {
	if l.closed && l.claims == 0 {
		l.alarm.Clear()
		l.store.Stop()
	}
}
