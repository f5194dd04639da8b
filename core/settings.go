package core

import (
	"fmt"
	"log/slog"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// A Setting configures a [Locker], in [New] or [NewQuorum].
type Setting func(*settings)

type settings = spec.Settings[Observer]

func resolveSettings(given []Setting) (settings, error) {
	s := settings{Prefix: "lock:", Timeout: time.Second, Grace: 10 * time.Second, Replicas: spec.AutoReplicas}
	for _, set := range given {
		set(&s)
	}
	if s.Log == nil {
		s.Log = slog.Default()
	}
	switch {
	case s.Timeout <= 0 || s.Timeout > spec.MaxDuration:
		return s, fmt.Errorf("routelock: WithTimeout(%v) is out of range: it must be positive, and under ten years", s.Timeout)
	case s.Grace < time.Second || s.Grace > spec.MaxDuration:
		return s, fmt.Errorf("routelock: WithGracePeriod(%v) is out of range: use 1s to ten years", s.Grace)
	}
	return s, s.Err
}

// WithPrefix sets the text before each key in Redis. The default is "lock:".
// It may be empty.
func WithPrefix(prefix string) Setting { return func(s *settings) { s.Prefix = prefix } }

// WithTimeout sets how long Redis has for one exchange. The default is 1 s.
func WithTimeout(d time.Duration) Setting { return func(s *settings) { s.Timeout = d } }

// WithLogger sets where the Locker reports lost locks, failed releases, failing
// open, outages and revocations. The default is [slog.Default].
func WithLogger(logger *slog.Logger) Setting { return func(s *settings) { s.Log = logger } }

// WithObserver adds a receiver of each lock's events. By default there is none,
// and events cost nothing.
func WithObserver(observer Observer) Setting {
	return func(s *settings) {
		if observer != nil {
			s.Observers = append(s.Observers, observer)
		}
	}
}

// WithReplicas makes a grant, a renewal or a mark count only once n replicas have
// it, and never fewer. If n is all that there are, a failover loses no mark and
// needs no grace period; but while one is away, nothing is granted. With 0 none is
// awaited. By default all are, but one that falls behind for 3 s is left behind.
func WithReplicas(n int) Setting {
	return func(s *settings) {
		if s.Replicas = n; n < 0 {
			s.Err = fmt.Errorf("routelock: WithReplicas(%d) is negative: use 0 to await no replica", n)
		}
	}
}

// WithGracePeriod sets how long a holder may go on without hearing from Redis,
// and so how long a Redis that may have lost locks grants none: on first use, and
// after a restart, a flush or an unplanned failover. The default is 10 s, and the
// least 1 s. With Sentinel keep it at 6 s or more, as sentinels speak every 2 s.
//
// Every process that shares the keys must have the same d. To change it, deploy
// the new value while Redis is healthy.
func WithGracePeriod(d time.Duration) Setting { return func(s *settings) { s.Grace = d } }

// WithLocalRedis says whether Redis is private to this machine or stack, so that
// no holder can be cut off from it. An empty one is then used after a short wait,
// with no grace period. By default a loopback address or a Unix socket is local.
// Say true for a compose file or CI, and false for a sidecar or a tunnel.
func WithLocalRedis(local bool) Setting { return func(s *settings) { s.Local = &local } }

// WithUnsafeEviction accepts a Redis with maxmemory and an allkeys-* policy, which
// is otherwise refused. When it is full it can drop a live lock or a mark: two
// holders are then possible, and work that was done may be repeated.
func WithUnsafeEviction() Setting { return func(s *settings) { s.UnsafeEviction = true } }
