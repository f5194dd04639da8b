package core

import (
	"context"
	"crypto/rand"
	"crypto/sha256"
	"encoding/base64"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// Park ends the lock, but keeps its keys taken for d with no process behind them.
// Others get [ErrBusy] or queue meanwhile. Whoever has the token can take the keys
// up again with [Locker.Resume], on any replica. So treat it as a secret: Redis
// and [Locker.Inspect] know only its hash. The token does contain the keys' names.
//
// The lock's context is cancelled, so park last; a later Release does nothing. It
// returns [ErrLost] or [ErrUnavailable] if the keys could not be parked, and they
// are then released. Any other error leaves the lock as it was: only an exclusive
// lock that nothing else uses can be parked, and none on a quorum.
func (k *Lock) Park(d time.Duration) (token string, err error) {
	l := k.locker
	if d < time.Millisecond || d > spec.MaxDuration {
		return "", fmt.Errorf("routelock: Park(%v) is out of range: use 1ms to ten years", d)
	}
	if err := l.store.Supports(store.Park, 1); err != nil {
		return "", err
	}
	leases, err := k.endForParking()
	if err != nil {
		return "", err
	}
	defer l.dismiss()

	p := parking{until: time.Now().Add(d), key: k.Key(), aliases: k.aliases}
	for _, e := range leases {
		p.keys = append(p.keys, e.key)
	}
	token = p.newToken()
	reqs, undo := make([]store.Request, len(leases)), make([]store.Request, len(leases))
	for i, e := range leases {
		parked, data := l.store.Parking(e.key, nameOf(token), k.route)
		reqs[i] = store.Request{Verb: store.Park, Ticket: e.ticket, Lease: d, Fence: e.fence, Data: data}
		undo[i] = store.Request{Verb: store.Release, Ticket: parked, Lease: l.validity(e.ttl), ParkedUntil: spec.Now() + d}
	}
	var loss, failure error
	for _, result := range l.store.DoAll(context.Background(), reqs) {
		if result.Status == store.Failed {
			failure = unavailable(result.Err)
		} else if result.Status != store.OK {
			loss = lossOf(result)
		}
	}
	if err = lossError(loss, failure); err == nil {
		l.forget(leases)
	} else {
		token = ""
		l.store.Background(func() { // each key is now the holder's or parked
			_, _ = l.release(leases)
			l.store.DoAll(context.Background(), undo)
		})
	}
	l.reportEnd(k, loss, failure)
	return token, err
}

// endForParking ends the lock, and returns its leases.
func (k *Lock) endForParking() ([]*lease, error) {
	k.locker.mu.Lock()
	defer k.locker.mu.Unlock()
	for _, e := range k.leases {
		e.expire()
	}
	switch {
	case k.working == 0 || k.loss != nil:
		return nil, ErrLost
	case len(k.leases) == 0:
		return nil, unavailable(errors.New("the lock failed open, so there is nothing to park"))
	case slices.ContainsFunc(k.leases, func(e *lease) bool { return e.limit != 1 }):
		return nil, errors.New("routelock: only an exclusive lock can be parked: remove Shared or MaxHolders")
	case k.working > 1 || slices.ContainsFunc(k.leases, func(e *lease) bool { return len(e.users) > 1 || e.mark != nil }):
		return nil, errors.New("routelock: the lock cannot be parked while other work uses it: park the outermost lock, with no job running")
	}
	k.working = 0
	for _, s := range append(k.dependents, &k.main) {
		s.end(context.Canceled)
	}
	return k.leave(k.leases, nil), nil
}

// Resume takes up the keys that [Lock.Park] left, with larger fences. Of all who
// try one token, one succeeds. The others get [ErrLost], as does a token that has
// run out, was revoked or is not one. After [ErrUnavailable] or ctx's error the keys
// are parked again in the background. Try the token again once that has had
// [WithTimeout] to reach Redis, or it may still look used.
//
// Of the options, [TTL], [MaxHold], [KeepOnSuccess] and [Label] apply. To give the
// keys back, resume and release.
func (l *Locker) Resume(ctx context.Context, token string, opts ...Option) (*Lock, error) {
	a, err := l.prepare(ctx, opts)
	if err != nil {
		return nil, err
	}
	defer a.recycle()
	if err := l.store.Supports(store.Resume, 1); err != nil {
		return nil, err
	}
	p, ok := parseToken(token)
	switch {
	case !ok:
		return nil, fmt.Errorf("%w: that is not a token from Park", ErrLost)
	case a.limit() != 1 || len(a.Also) > 0 || a.FailOpen:
		return nil, errors.New("routelock: Resume takes the exclusive lock that was parked: remove Shared, MaxHolders, AlsoLock and FailOpen")
	case a.Keep > 0 && len(p.keys)-len(p.aliases) > 1:
		return nil, spec.ErrSeveralKeys
	}
	a.lock.key[0], a.lock.aliases = p.key, p.aliases
	return a.run(func() error { return a.resume(p, nameOf(token)) })
}

// resume takes the first key alone, so that it decides a race, and then the rest.
func (a *acquisition) resume(p parking, name string) error {
	l := a.locker
	var reqs []store.Request
	for _, key := range p.keys {
		req := a.request(key, false)
		_, req.Data = l.store.Parking(key, name, a.lock.route)
		req.Verb, req.ParkedUntil = store.Resume, spec.Now()+time.Until(p.until)
		reqs = append(reqs, req)
	}
	results := []store.Result{l.store.Do(a.ctx, reqs[0])}
	if results[0].Status == store.OK {
		results = append(results, l.send(a.ctx, reqs[1:], nil)...)
	}

	var err error
	for _, result := range results {
		if result.Status == store.Failed && err == nil {
			err = unavailable(result.Err)
		} else if result.Status != store.Failed && result.Status != store.OK {
			err = ErrLost
		}
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	for i, result := range results {
		if result.Status != store.OK {
			continue
		}
		if errors.Is(err, ErrUnavailable) { // the token must work again
			again := store.Request{Verb: store.Park, Ticket: reqs[i].Ticket, Lease: max(time.Until(p.until), time.Millisecond), Data: reqs[i].Data}
			l.store.Background(func() { l.store.Persist(again) })
		} else if held, late := a.hold(p.keys[i], reqs[i].Ticket, result); late == nil {
			a.lock.leases = append(a.lock.leases, held)
		} else {
			err = ErrLost
		}
	}
	return err
}

// A parking is what a token says, besides its secret.
type parking struct {
	until         time.Time
	key           string
	keys, aliases []string // sorted
}

// A token is, in base64, a random secret, the end of the parking in Unix ms, and
// for each key a byte that says what it is to the lock, its length and its name.
const secretBytes = 16

const (
	otherKey = iota
	ownKey
	aliasKey
)

func (p parking) newToken() string {
	b := make([]byte, secretBytes)
	_, _ = rand.Read(b) // it never fails
	b = binary.AppendUvarint(b, uint64(p.until.UnixMilli()))
	for _, key := range p.keys {
		role := byte(otherKey)
		if _, isAlias := slices.BinarySearch(p.aliases, key); isAlias {
			role = aliasKey
		} else if key == p.key {
			role = ownKey
		}
		b = append(binary.AppendUvarint(append(b, role), uint64(len(key))), key...)
	}
	return base64.RawURLEncoding.EncodeToString(b)
}

// parseToken checks the token's form. Redis checks the rest, by its hash.
func parseToken(token string) (p parking, ok bool) {
	b, err := base64.RawURLEncoding.DecodeString(token)
	if err != nil || len(b) < secretBytes {
		return p, false
	}
	until, n := binary.Uvarint(b[secretBytes:])
	if n <= 0 {
		return p, false
	}
	p.until = time.UnixMilli(int64(until))
	for b = b[secretBytes+n:]; len(b) > 0; {
		size, n := binary.Uvarint(b[1:])
		if n <= 0 || size > uint64(len(b)-1-n) || len(p.keys) >= 2*spec.MaxKeys {
			return p, false
		}
		key := string(b[1+n:][:size])
		if key == "" || strings.Contains(key, spec.Reserved) {
			return p, false
		}
		switch p.keys = append(p.keys, key); b[0] {
		case ownKey:
			p.key = key
		case aliasKey:
			p.aliases = append(p.aliases, key)
		}
		b = b[1+n+len(key):]
	}
	return p, p.key != ""
}

// nameOf returns the name under which Redis knows a token.
func nameOf(token string) string {
	sum := sha256.Sum256([]byte(token))
	return hex.EncodeToString(sum[:16])
}
