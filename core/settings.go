package core

import (
	"fmt"
	"log/slog"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// A Setting configures a [Locker], in [New] or [NewQuorum].
type Setting func(*settings)

type settings struct {
	store.Config
	observers []Observer
	err       error
}

func resolveSettings(given []Setting) (settings, error) {
	s := settings{Config: store.Config{Prefix: "lock:", Timeout: time.Second, Replicas: store.AutoReplicas}}
	for _, set := range given {
		set(&s)
	}
	if s.Log == nil {
		s.Log = slog.Default()
	}
	if s.Timeout <= 0 || s.Timeout > spec.MaxDuration {
		return s, fmt.Errorf("routelock: WithTimeout(%v) is out of range: it must be positive, and under ten years", s.Timeout)
	}
	return s, s.err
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
			s.observers = append(s.observers, observer)
		}
	}
}

// WithReplicas makes a grant or renewal count only once n replicas have it,
// even if the master has lost them; that also holds in a split brain. With 0
// none is awaited. By default one is, for as long as the master has any.
func WithReplicas(n int) Setting {
	return func(s *settings) {
		if s.Replicas = n; n < 0 {
			s.err = fmt.Errorf("routelock: WithReplicas(%d) is negative: use 0 to await no replica", n)
		}
	}
}
