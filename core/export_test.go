package core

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
	return l.store.Listening(l.store.NewTicket(key, 1, false, ""))
}

// Footprint returns the number of entries in the Locker's tables.
func Footprint(l *Locker) int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.claims + l.holding + len(l.latest) + len(l.lines) + len(l.waiting) + len(l.schedule)
}

// SilenceAlarm keeps the Locker from renewing or cancelling on its own.
func SilenceAlarm(l *Locker) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.alarm.Clear()
}
