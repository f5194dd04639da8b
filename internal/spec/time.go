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

// Time returns the time at which the clock reads i.
func Time(i Instant) time.Time { return started.Add(i) }
