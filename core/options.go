package core

import (
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// An Option shapes one lock, on a route or in [Locker.Acquire].
type Option func(*options)

type options = spec.Options

// TTL sets how long a crashed holder keeps the lock. A live one renews it
// at least every third of d, so d need not cover the work. The default is 10 s, and the
// least 50 ms. However long d is, a holder that cannot reach Redis is cancelled
// within the grace period; see [WithGracePeriod]. With d under 9 s it can also be
// cancelled when a replica fails, as renewals wait for that one for a few seconds.
func TTL(d time.Duration) Option { return func(o *options) { o.TTL = d } }

// Wait sets how long to queue for a busy key before [ErrBusy]. The default, 0,
// refuses at once. However short d is, Redis has [WithTimeout] to answer. The
// caller also waits out an outage or a grace period, and gets [ErrUnavailable]
// only if that outlasts d.
func Wait(d time.Duration) Option { return func(o *options) { o.Wait = d } }

// MaxHold ends the lease d after the grant at the latest; the holder is
// cancelled with [ErrLost] just before. With d no longer than the TTL this is
// a fixed expiry. By default there is no limit. The least is 50 ms.
func MaxHold(d time.Duration) Option { return func(o *options) { o.MaxHold = d } }

// MaxWaiters sets how many callers in this process may queue for one key. More
// get [ErrBusy] at once. The default is 1,024.
func MaxWaiters(n int) Option { return func(o *options) { o.MaxWaiters = n } }

// FailOpen runs the work unlocked when Redis is down, where the default is
// [ErrUnavailable]. It does so at once, even with [Wait], and [FromContext] then
// reports false. Only an outage fails open: not a grace period, a server that
// refuses the commands, a key that is known to be held, or a closed Locker. If
// this process holds one of the keys, an outage gives [ErrBusy], also at once.
func FailOpen() Option { return func(o *options) { o.FailOpen = true } }

// Shared makes a read lock, which overlaps other shared holders only. A reader
// queues behind a waiting writer. The default is an exclusive lock.
func Shared() Option { return func(o *options) { o.Shared = true } }

// MaxHolders makes a semaphore: up to n holders at once. The default is 1.
// Where callers disagree on n, one enters only if its own limit and that of
// every holder allow it. A quorum refuses this option.
func MaxHolders(n int) Option { return func(o *options) { o.MaxHolders = n } }

// AlsoLock adds a key, or on a route a template. All the keys are held or none,
// and opposing orders cannot deadlock. A lock has at most 1,000 keys.
func AlsoLock(key string) Option {
	return func(o *options) { o.Also = append(o.Also, key) }
}

// KeepOnSuccess makes the key answer [ErrDone] for d after the work succeeded.
// A failure frees it for a retry. Success is a nil error in [Locker.Do], a
// status under 400 on a route, and [Lock.Succeed] otherwise; Succeed and
// [Lock.Fail] overrule the others. Work that succeeds after its lock was lost is
// marked too, unless another holds the key by then. It is off by default, and
// needs an exclusive lock on a single key.
//
// Keys are folded, so "007" is done once "7" is: on a route, give an opaque id such
// as a webhook event's the filter |exact.
//
// A process that dies between the work and the mark repeats the work. Where that
// must not happen, back the lock with a unique constraint.
func KeepOnSuccess(d time.Duration) Option { return func(o *options) { o.Keep = d } }

// Label names the lock in an [Event], in logs and in [Holder.Route]. It becomes
// a metric's label, so leave ids out of it. On a route the default is the
// template; elsewhere it is empty.
func Label(name string) Option { return func(o *options) { o.Label = name } }
