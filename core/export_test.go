package core

import (
	"math"

	"github.com/routelock/routelock/internal/store"
)

// Waiters returns how many callers in this process are in the queue for key.
func Waiters(l *Locker, key string) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	if line := l.lines[key]; line != nil {
		return line.Len()
	}
	return 0
}

// Listening says whether a hand-off of key would be heard.
func Listening(l *Locker, key string) bool {
	return l.store.Listening(l.store.NewTicket(key, store.Terms{Limit: 1}))
}

// Footprint returns the number of entries in the Locker's tables.
func Footprint(l *Locker) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return int(l.callers.Load()) + len(l.schedule.leases) + len(l.sharing) + len(l.shares) + len(l.latest) + len(l.lines) + len(l.waiting)
}

// SilenceTimers keeps the Locker from renewing or cancelling on its own.
func SilenceTimers(l *Locker) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.schedule.timer.Stop()
	l.schedule.rings = math.MinInt64 // nothing is due before that
}
