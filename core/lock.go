package core

import (
	"context"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/key"
	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// A Lock is a hold on one or more keys, renewed until it is released. Its
// methods are safe for concurrent use.
type Lock struct {
	locker     *Locker
	parent     context.Context
	outer      *Lock         // the Lock in parent, if any
	opts       *spec.Options // while it is acquiring
	label      string
	keep       time.Duration
	key        [1]string
	claims     []*claim // sorted by key; fixed once Acquire returns; none if it failed open
	firstClaim [1]*claim
	granted    spec.Instant
	succeeded  atomic.Bool

	// The Locker's mutex guards these.
	wake     chan struct{}
	willing  bool // its caller is about to wait for one answer, and cannot be interrupted
	errand   store.Errand
	pending  int // answers that it waits for
	released bool
	cause    error // set once its context must end
	loss     error // why it was lost
	err      error // of the release
	cancel   context.CancelCauseFunc

	inner                            atomic.Pointer[context.Context]
	innerOnce, releaseOnce, toldOnce sync.Once
}

// Key returns the key that was asked for, folded, without the Locker's prefix.
func (k *Lock) Key() string { return k.key[0] }

// Keys returns every key that the lock holds, sorted.
func (k *Lock) Keys() []string {
	keys := make([]string, len(k.claims))
	for i, c := range k.claims {
		keys[i] = c.key
	}
	return keys
}

// Fence returns the fencing token of [Lock.Key]: a number that is larger with
// each grant of that key. It is 0 if the lock failed open.
func (k *Lock) Fence() int64 { return k.FenceOf(k.Key()) }

// FenceOf returns the fencing token of one of the lock's keys, in any spelling
// that folds to it, or 0 if the lock does not hold that key.
func (k *Lock) FenceOf(name string) int64 {
	name, _ = key.Fold(name) // a bad key is not held
	if c := k.find(name); c != nil {
		return c.fence
	}
	return 0
}

func (k *Lock) find(name string) *claim {
	i, found := slices.BinarySearchFunc(k.claims, name, func(c *claim, name string) int { return strings.Compare(c.key, name) })
	if !found {
		return nil
	}
	return k.claims[i]
}

// Context returns the context to work under. It ends with the one given to
// [Locker.Acquire], on release, or with cause [ErrLost] when any key is lost.
// It carries the lock, for [FromContext] and for re-entry.
func (k *Lock) Context() context.Context { return (*lockContext)(k) }

// Succeed says that the work succeeded, so that the release applies
// [KeepOnSuccess]. [Locker.Do] and the adapters call it themselves.
func (k *Lock) Succeed() { k.succeeded.Store(true) }

// Release cancels the lock's context, frees its keys and waits for Redis, for
// [WithTimeout] at most. It returns [ErrLost] if the lock had been lost. It
// returns [ErrUnavailable] if Redis did not answer, and then goes on trying in
// the background. A second call returns the same as the first.
func (k *Lock) Release() error {
	k.releaseOnce.Do(func() {
		k.release()
		k.locker.released(k)
	})
	return k.err
}

func (k *Lock) release() {
	if k.parent.Err() != nil {
		(*lockContext)(k).current() // the parent ended first, so its error stands
	}
	k.locker.mu.Lock()
	defer k.locker.mu.Unlock()
	now := spec.Now()
	for _, c := range k.claims {
		c.expire(now)
	}
	if k.keep > 0 && k.succeeded.Load() && k.loss == nil {
		for _, c := range k.claims {
			c.keep = max(c.keep, k.keep)
		}
	}
	k.released = true
	k.end(context.Canceled) // before Redis can let the next holder in
	k.willing = len(k.claims) == 1
	k.leave(k.claims, true)
	k.await(nil, spec.Never, k.answered)
	if k.loss != nil {
		k.err = ErrLost
	}
}

func (k *Lock) lose(reason error) {
	if k.loss != nil {
		return
	}
	k.loss = reason
	k.end(ErrLost)
	if k.granted == 0 {
		k.signal() // Acquire is waiting for another key
	} else if !k.released {
		k.locker.lostLater(k)
	}
}

// end cancels the lock's context.
func (k *Lock) end(cause error) {
	if k.cause == nil {
		k.cause = cause
	}
	if k.cancel != nil {
		k.cancel(k.cause)
	}
}
