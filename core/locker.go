package core

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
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
	store          *store.Store
	timeout, grace time.Duration
	reporter
	lifecycle

	// mu guards these, and the Locker's waiters, leases and Locks.
	mu       sync.Mutex
	schedule schedule           // every lease that has a user
	sharing  map[uint64]*lease  // the shared ones, by their tickets' serials
	waiting  map[uint64]*waiter // by their tickets' serials
	latest   map[string]*lease  // by key: the exclusive holder, or the release on its way
	lines    map[string]*line   // by key
	shares   map[string]share   // by key
}

// New returns a Locker on a single server, a Sentinel master or a cluster: a
// *redis.Client or a *redis.ClusterClient. It refuses a Ring.
//
// The Locker makes its own connections with the client's options, so the
// application's commands and hooks do not affect it, and only [Locker.Close] or
// [Locker.Shutdown] stops it. It connects in the background, so Redis may be
// down; [Locker.Ready] says whether it works.
func New(client redis.UniversalClient, settings ...Setting) (*Locker, error) {
	return newLocker(settings, func(config spec.Redis, l *Locker) (*store.Store, error) {
		return store.New(client, config, l.log, listener{l})
	})
}

// NewQuorum returns a Locker that holds each lock on a majority of independent
// masters, as Redlock does; give it three or five. Its waiters poll, so they
// keep their order only within a process, and it refuses [MaxHolders] and [Lock.Park].
func NewQuorum(clients []redis.UniversalClient, settings ...Setting) (*Locker, error) {
	return newLocker(settings, func(config spec.Redis, l *Locker) (*store.Store, error) {
		return store.NewQuorum(clients, config, l.log, listener{l})
	})
}

func newLocker(given []Setting, open func(spec.Redis, *Locker) (*store.Store, error)) (*Locker, error) {
	s, err := resolveSettings(given)
	if err != nil {
		return nil, err
	}
	l := &Locker{
		timeout:  s.Timeout,
		grace:    s.Grace,
		reporter: reporter{log: s.Log, observers: s.Observers},
		sharing:  map[uint64]*lease{},
		waiting:  map[uint64]*waiter{},
		latest:   map[string]*lease{},
		lines:    map[string]*line{},
		shares:   map[string]share{},
	}
	l.init(s.OnStop)
	l.schedule = newSchedule(l.renewDue)
	if l.store, err = open(s.Redis, l); err != nil {
		return nil, err
	}
	return l, nil
}

// Do runs fn under a lock on key, with the lock's context, and releases the
// lock even if fn panics. It returns [Locker.Acquire]'s error, or else fn's.
// If the lock was lost the error is also [ErrLost], even when fn returned nil.
//
// A release that Redis did not answer is logged and retried, but not returned,
// as the work itself was done under the lock. Under [KeepOnSuccess] it is
// returned, as [ErrUnavailable]: the work is done, but may be repeated.
func (l *Locker) Do(ctx context.Context, key string, fn func(ctx context.Context) error, opts ...Option) error {
	lock, err := l.Acquire(ctx, key, opts...)
	if err != nil {
		return err
	}
	return lock.do(fn)
}

func (k *Lock) do(fn func(ctx context.Context) error) (err error) {
	returned := false
	defer func() {
		ended := k.releaseWith(returned && err == nil)
		if errors.Is(ended, ErrLost) && !errors.Is(err, ErrLost) || errors.As(ended, new(unmarked)) {
			err = errors.Join(ended, err)
		}
	}()
	err = fn(k.Context())
	returned = true
	return err
}

// Key fills in a route's template with one value for each placeholder, in
// order, and returns the key that the route would lock. A bad value gives
// [ErrBadKey].
func Key(template string, values ...string) (string, error) { return key.Fill(template, values...) }

// Validate returns the error that [Locker.Acquire] would give for these
// options, so that a program can check them at start-up. The adapters do.
func (l *Locker) Validate(opts ...Option) error {
	return l.resolve(new(options), opts)
}

func (l *Locker) resolve(o *options, opts []Option) error {
	*o = spec.Defaults()
	for _, set := range opts {
		set(o)
	}
	if err := l.store.Supports(store.Acquire, o.MaxHolders); err != nil {
		return err
	}
	return o.Check()
}

// Ready asks Redis, and returns nil if locks can be granted: on a cluster by every
// master, and on a quorum by most. Otherwise the error is [ErrUnavailable] or
// ctx's, and says why not, and for a grace period how much of it is left. It suits
// a readiness probe, and a check at start-up.
func (l *Locker) Ready(ctx context.Context) error {
	if l.isStopping() {
		return errClosed
	}
	return operatorError(ctx, l.store.Ready(ctx))
}

// Logger returns the logger that was set with [WithLogger], or the default.
func (l *Locker) Logger() *slog.Logger { return l.log }

// holdsExclusively says whether a caller in this process has key to itself. It needs the mutex.
func (l *Locker) holdsExclusively(key string) bool {
	e := l.latest[key]
	return e != nil && e.isLive()
}

// listener is the Locker as the store sees it.
type listener struct{ *Locker }

// Notified implements store.Listener.
func (l listener) Notified(key string, serial uint64, fence int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if w := l.waiting[serial]; w != nil {
		w.notify(fence)
	} else if e := cmp.Or(l.sharing[serial], l.latest[key]); fence == 0 && e != nil && e.ticket.Serial == serial && e.state == live {
		l.schedule.set(e, spec.Now()) // it may have been revoked
	}
}

// Disturbed implements store.Listener. Holders, and the first waiter on each key,
// ask Redis again, though not all at once.
func (l listener) Disturbed() {
	const spacing = 10 * time.Microsecond
	l.mu.Lock()
	defer l.mu.Unlock()
	now, delay := spec.Now(), time.Duration(0)
	for _, e := range slices.Clone(l.schedule.leases) {
		if delay += spacing; e.state == live {
			l.schedule.set(e, min(now+delay, e.due))
		}
	}
	for _, q := range l.lines {
		delay += spacing
		waiterAt(q.Front()).hurry(now + delay)
	}
}
