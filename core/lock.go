package core

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/routelock/routelock/internal/key"
	"github.com/routelock/routelock/internal/spec"
)

// A verdict says whether work succeeded.
type verdict = int32

const (
	undecided verdict = iota
	succeeded
	failed
)

// A Lock is a hold on one or more keys, renewed until it is released. Its
// methods are safe for concurrent use.
type Lock struct {
	// These are fixed once Acquire returns.
	locker       *Locker
	outer        *scope // of the lock that it was acquired under, if any
	key          [1]string
	aliases      []string // those of its keys that only spell another differently
	label, route string
	keep         time.Duration
	outcome      func() (succeeded bool, result string)
	leases       []*lease // sorted by key; none if it failed open
	firstLease   [1]*lease
	granted      spec.Instant

	main    scope        // the acquirer's part of the work, which Release ends
	ruling  atomic.Int32 // the verdict of Succeed or Fail
	release sync.Once
	err     error // of Release

	// The Locker's mutex guards these.
	working    int      // the main scope and the jobs that have not ended
	dependents []*scope // jobs, and detached locks inside it: a loss cancels them too
	verdict    verdict  // of the jobs, or else of the main scope
	result     string
	loss       error   // why it was lost
	awaiting   *waiter // while Acquire waits for one of its keys

	lossReport sync.Once
}

func (k *Lock) init(ctx context.Context, l *Locker, o *options) {
	k.locker, k.label, k.route, k.keep, k.outcome, k.working = l, o.Label, cmp.Or(o.Route, o.Label), o.Keep, o.Outcome, 1
	k.outer, _ = ctx.Value(scopeKey{}).(*scope)
	k.leases, k.main.lock, k.main.parent = k.firstLease[:0], k, ctx
}

// Key returns the key that was asked for, folded, without the Locker's prefix.
func (k *Lock) Key() string { return k.key[0] }

// Keys returns every key that the lock holds, sorted.
func (k *Lock) Keys() []string {
	keys := make([]string, 0, len(k.leases))
	for _, e := range k.leases {
		if _, isAlias := slices.BinarySearch(k.aliases, e.key); !isAlias {
			keys = append(keys, e.key)
		}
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
	if e := k.find(name); e != nil {
		return e.fence
	}
	return 0
}

func (k *Lock) find(name string) *lease {
	i, found := slices.BinarySearchFunc(k.leases, name, func(e *lease, name string) int { return strings.Compare(e.key, name) })
	if !found {
		return nil
	}
	return k.leases[i]
}

// Context returns the context to work under. It ends with the one given to
// [Locker.Acquire], on release, or with cause [ErrLost] when any key is lost.
// It carries the lock, for [FromContext] and for re-entry, so goroutines that
// share it share the lock, and do not exclude each other.
func (k *Lock) Context() context.Context { return &k.main }

// Succeed says that the work succeeded, so that the release applies
// [KeepOnSuccess]. It overrules a route's status, and the result of [Locker.Do]'s
// or [Lock.Go]'s function. Of Succeed and [Lock.Fail], the last call counts.
func (k *Lock) Succeed() { k.ruling.Store(succeeded) }

// Fail says that the work failed, whatever its status or result, so that a retry
// may run it again. It suits a sender that is told to retry in the body of a 200.
func (k *Lock) Fail() { k.ruling.Store(failed) }

// Release cancels the lock's context, frees its keys and waits for Redis, for
// [WithTimeout] at most. It returns [ErrLost] if the lock had been lost. It
// returns [ErrUnavailable] if Redis did not answer, and then goes on trying in
// the background; under [KeepOnSuccess] the work may then be repeated. A second
// call returns the same as the first.
//
// While a function from [Lock.Go] runs, the keys stay held and Release returns at once.
func (k *Lock) Release() error { return k.releaseWith(false) }

// releaseWith is Release for work that says by itself whether it succeeded.
func (k *Lock) releaseWith(success bool) error {
	k.release.Do(func() {
		result := ""
		if k.outcome != nil {
			success, result = k.outcome()
		}
		if k.main.parent.Err() != nil {
			k.main.current() // the parent ended first, so its error stands
		}
		k.err = k.finish(&k.main, success, result)
	})
	return k.err
}

// Go runs fn in a new goroutine, and keeps the lock until both fn has returned and
// the lock is released. So a handler can answer 202 at once. Under [KeepOnSuccess]
// the work has succeeded if every such fn returned nil, whatever the handler
// answered. An error is logged, and so is a panic, which counts as one.
//
// fn's context has the values of the lock's, and ends only when the lock is lost.
// If the lock is over already, fn gets a context that has ended with [ErrLost].
func (k *Lock) Go(fn func(ctx context.Context) error) {
	l, job := k.locker, &scope{lock: k, parent: context.WithoutCancel(k.main.parent)}
	l.mu.Lock()
	if k.working > 0 {
		k.working++
		k.dependents = append(k.dependents, job)
	}
	joined := k.working > 0
	if !joined || k.loss != nil {
		job.end(ErrLost)
	}
	l.mu.Unlock()

	go func() {
		err := errors.New("its goroutine exited") // unless fn returns or panics
		defer func() {
			if p := recover(); p != nil {
				err = fmt.Errorf("panic: %v\n%s", p, debug.Stack())
			}
			if err != nil {
				l.log.ErrorContext(job.parent, "routelock: a background job failed", "key", k.Key(), "label", k.label, "error", err)
			}
			if joined {
				_ = k.finish(job, err == nil, "") // it logs a failure
			}
		}()
		err = fn(job)
	}()
}

// finish ends one part of the work. The last part to end releases the leases.
func (k *Lock) finish(s *scope, success bool, result string) error {
	l := k.locker
	l.mu.Lock()
	if k.working == 0 { // it was parked
		l.mu.Unlock()
		return nil
	}
	for _, e := range k.leases {
		e.expire()
	}
	s.end(context.Canceled) // before Redis can let the next holder in
	for enclosing := s; enclosing != nil; enclosing = enclosing.lock.outer {
		if outer := enclosing.lock; outer.locker == l {
			outer.dependents = slices.DeleteFunc(outer.dependents, func(d *scope) bool { return d == s })
		}
	}
	k.judge(s, success, result)
	loss := k.loss
	if k.working--; k.working > 0 {
		l.mu.Unlock()
		return lossError(loss, nil)
	}
	if k.keep > 0 && cmp.Or(k.ruling.Load(), k.verdict) == succeeded {
		for _, e := range k.leases {
			if e.mark == nil || e.mark.keep < k.keep {
				e.mark = &mark{k.keep, k.result}
			}
		}
	}
	var room [1]*lease
	unused := k.leave(k.leases, room[:0])
	l.mu.Unlock()

	defer l.dismiss()
	gone, failure := l.release(unused)
	loss = cmp.Or(loss, gone)
	l.reportEnd(k, loss, failure)
	return lossError(loss, failure)
}

// judge notes how a part of the work ended. Jobs outrank the main scope, and a
// failed job the other jobs.
func (k *Lock) judge(s *scope, success bool, result string) {
	isJob := s != &k.main
	if !isJob {
		k.result = result
	}
	switch {
	case isJob && !success:
		k.verdict = failed
	case success && k.verdict == undecided:
		k.verdict = succeeded
	}
}

// lossError is the error of a release. A loss outranks a failure to release,
// except where that leaves successful work unmarked.
func lossError(loss, failure error) error {
	switch {
	case loss == nil:
		return failure
	case errors.As(failure, new(unmarked)):
		return errors.Join(ErrLost, failure)
	}
	return ErrLost
}

// lose cancels all the work under the lock. It needs the Locker's mutex.
func (k *Lock) lose(reason error) {
	if k.loss != nil {
		return
	}
	k.loss = reason
	if k.granted == 0 { // Acquire is still at work, and will give up
		if k.awaiting != nil {
			signal(k.awaiting.wake)
		}
		return
	}
	k.main.end(ErrLost)
	for _, s := range k.dependents {
		s.end(ErrLost)
	}
	k.locker.reportLossLater(k, reason)
}

// detach keeps the cancellation of the acquiring context from the lock's, but
// not its deadline, nor the loss of an enclosing lock. It needs the Locker's mutex.
func (k *Lock) detach() {
	k.main.deadline, _ = k.main.parent.Deadline()
	k.main.parent = context.WithoutCancel(k.main.parent)
	for outer := k.outer; outer != nil; outer = outer.lock.outer {
		if outer.lock.locker == k.locker {
			outer.lock.dependents = append(outer.lock.dependents, &k.main)
		}
	}
}
