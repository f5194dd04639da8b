package core

import (
	"context"
	"slices"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

type lockKey struct{}

// FromContext returns the innermost lock that ctx carries: in a handler, the
// route's. It reports false if there is none, or if that lock failed open.
func FromContext(ctx context.Context) (*Lock, bool) {
	lock, _ := ctx.Value(lockKey{}).(*Lock)
	if lock == nil || len(lock.claims) == 0 {
		return nil, false
	}
	return lock, true
}

// lockContext is a Lock as a context. The cancellable context inside it is
// made on first use, so work that never looks does not pay for it.
type lockContext Lock

func (c *lockContext) Deadline() (time.Time, bool) { return c.parent.Deadline() }

func (c *lockContext) Done() <-chan struct{} { return c.current().Done() }

func (c *lockContext) Err() error { return c.current().Err() }

func (c *lockContext) Value(key any) any {
	if key == (lockKey{}) {
		return (*Lock)(c)
	}
	if inner := c.inner.Load(); inner != nil {
		return (*inner).Value(key) // context.Cause looks for it this way, after calling Err
	}
	return c.parent.Value(key)
}

// current returns the inner context. It reads the clock first: a process that
// was paused must see its loss even before the Locker's alarm has run. It must
// not take the mutex, under which a nested lock's cancellation calls it.
func (c *lockContext) current() context.Context {
	c.innerOnce.Do(c.makeInner)
	inner := *c.inner.Load()
	now := spec.Now()
	if inner.Err() == nil && slices.ContainsFunc(c.claims, func(c *claim) bool { return now >= spec.Instant(c.safe.Load()) }) {
		c.cancel(ErrLost)
	}
	return inner
}

func (c *lockContext) makeInner() {
	inner, cancel := context.WithCancelCause(c.parent)
	c.locker.mu.Lock()
	if c.cause != nil {
		// Keep this cause, even if the parent has ended since.
		defer cancel(nil)
		inner, cancel = context.WithCancelCause(context.WithoutCancel(c.parent))
		cancel(c.cause)
	}
	c.cancel = cancel
	c.inner.Store(&inner)
	c.locker.mu.Unlock()
}
