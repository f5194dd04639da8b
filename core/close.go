package core

import (
	"context"
	"sync/atomic"
	"time"
)

// lockerState is where a Locker is in its life.
type lockerState = int32

const (
	open     lockerState = iota
	draining             // Shutdown: only work that has started may take keys
	closed               // Close: holders may only go on and release
)

// lifecycle is the part of a Locker that knows when it can let go of Redis.
type lifecycle struct {
	state   atomic.Int32
	callers atomic.Int64 // those that are acquiring, or have not released
	onStop  func()

	stopBegun atomic.Bool

	leaving context.Context // ends with Shutdown
	leave   context.CancelFunc
	closing chan struct{} // closed by Close
	stopped chan struct{} // closed when its connections and goroutines are gone
}

func (c *lifecycle) init(onStop func()) {
	c.onStop, c.closing, c.stopped = onStop, make(chan struct{}), make(chan struct{})
	c.leaving, c.leave = context.WithCancel(context.Background())
}

func (c *lifecycle) is(state lockerState) bool { return c.state.Load() == state }

// admit counts a caller in, until dismiss. Once the Locker is no longer open,
// that is only for work under one of its locks. It counts first and looks after,
// and Close does the reverse, so one of them always sees the other.
func (l *Locker) admit(outer *scope) error {
	l.callers.Add(1)
	for ; !l.is(open); outer = outer.lock.outer {
		if outer == nil {
			l.dismiss()
			return errClosed
		}
		if outer.lock.locker == l && outer.cause.Load() == nil {
			break
		}
	}
	return nil
}

// dismiss counts a caller out. The last one of a closed Locker stops it. It counts
// again after it has seen the state, as another may have come in before Close.
func (l *Locker) dismiss() {
	if l.callers.Add(-1) > 0 || !l.is(closed) || l.callers.Load() > 0 || l.stopBegun.Swap(true) {
		return
	}
	go func() {
		defer close(l.stopped)
		if l.store.Stop(); l.onStop != nil {
			l.onStop()
		}
	}()
}

// Close refuses new acquires and fails those who wait, with [ErrUnavailable].
// An acquire that is already on its way to Redis may still succeed. Close frees no
// lock: holders go on renewing until they release, and the last one stops the
// Locker's goroutines and connections. It never closes the Redis client. To let
// running work finish first, use [Locker.Shutdown].
//
// Close returns once the waiters have left Redis, or after [WithTimeout]. It is
// safe to repeat, and always returns nil.
func (l *Locker) Close() error {
	l.callers.Add(1) // it is itself the last caller of an idle Locker
	if l.state.Swap(closed) != closed {
		close(l.closing)
	}
	l.dismiss()

	ctx, cancel := context.WithTimeout(context.Background(), l.timeout)
	defer cancel()
	_ = l.until(ctx, func() bool {
		return isClosed(l.stopped) || len(l.schedule.leases) > 0 && len(l.waiting)+len(l.lines) == 0 && l.store.Settled()
	})
	return nil
}

// Shutdown lets the work that has started finish, and then closes the Locker. New
// acquires get [ErrUnavailable]. Waiters keep their places, holders and their
// [Lock.Go] jobs may take further keys with their lock's context, and each
// [Locker.Lead] steps down. Call it after the HTTP server's own Shutdown.
//
// It returns nil once every release and mark has reached Redis. If ctx ends first
// it closes the Locker all the same, and returns ctx's error.
func (l *Locker) Shutdown(ctx context.Context) error {
	l.state.CompareAndSwap(open, draining)
	l.leave()

	err := l.until(ctx, func() bool { return l.callers.Load() == 0 && l.store.Settled() })
	if err != nil {
		go l.Close()
		<-l.closing
		return err
	}
	return l.Close()
}

// until waits for a condition on the Locker's state.
func (l *Locker) until(ctx context.Context, holds func() bool) error {
	for ; ; time.Sleep(time.Millisecond) {
		l.mu.Lock()
		done := holds()
		l.mu.Unlock()
		if done {
			return nil
		} else if ctx.Err() != nil {
			return ctx.Err()
		}
	}
}

func (l *Locker) isStopping() bool { return l.leaving.Err() != nil || isClosed(l.closing) }
