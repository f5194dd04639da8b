package core

import (
	"sync"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// answered says whether Redis has answered all that the Lock is waiting for.
func (k *Lock) answered() bool { return k.pending == 0 }

var spareWakes = sync.Pool{New: func() any { return make(chan struct{}, 1) }}

// await frees the mutex until ready, done or the deadline, and returns ready's
// last answer.
func (k *Lock) await(done <-chan struct{}, deadline spec.Instant, ready func() bool) bool {
	if k.willing = false; k.errand != nil {
		errand := k.errand
		k.errand = nil
		k.locker.mu.Unlock()
		errand.Run()
		k.locker.mu.Lock()
	}
	if ready() {
		return true
	}
	k.wake = spareWakes.Get().(chan struct{})
	defer func() {
		spareWakes.Put(k.wake) // a signal left in it only makes its next user look twice
		k.wake = nil
	}()
	var late <-chan time.Time
	if deadline != spec.Never {
		timer := time.NewTimer(deadline - spec.Now())
		defer timer.Stop()
		late = timer.C
	}
	for woken := true; woken && !ready(); {
		k.locker.mu.Unlock()
		if done == nil && late == nil {
			<-k.wake // much cheaper than a select
		} else {
			select {
			case <-k.wake:
			case <-done:
				woken = false
			case <-late:
				woken = false
			}
		}
		k.locker.mu.Lock()
	}
	return ready()
}

// signal wakes the caller in await, if there is one.
func (k *Lock) signal() {
	select {
	case k.wake <- struct{}{}:
	default:
	}
}
