package spec

import "time"

// Instant is a reading of this process's monotonic clock, as the time since
// the program started. It is a third the size of a time.Time and fits an atomic.
type Instant = time.Duration

// Never is later than any Instant.
const Never Instant = 1<<63 - 1

var started = time.Now()

// Now reads the monotonic clock.
func Now() Instant { return time.Since(started) }

// Alarm calls a function at the earliest of the instants that it was set to.
// It saves a timer for each deadline. Its owner's mutex guards it.
type Alarm struct {
	ring  func()
	timer *time.Timer
	at    Instant
}

// NewAlarm returns an alarm that is not set.
func NewAlarm(ring func()) Alarm { return Alarm{ring: ring, at: Never} }

// Set makes the alarm ring at the given instant, unless it will ring earlier.
func (a *Alarm) Set(at Instant) {
	if at >= a.at {
		return
	}
	a.at = at
	if a.timer == nil {
		a.timer = time.AfterFunc(at-Now(), a.ring)
		return
	}
	a.timer.Reset(at - Now())
}

// Clear unsets the alarm. The ring function calls it before it sets a new one.
func (a *Alarm) Clear() {
	a.at = Never
	if a.timer != nil {
		a.timer.Stop()
	}
}
