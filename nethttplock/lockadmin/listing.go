package lockadmin

import (
	"cmp"
	"context"
	"encoding/base64"
	"errors"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/key"
)

const (
	maxKeys         = 200
	maxHolders      = 5
	maxExactHolders = 500
)

// A listing is what the page shows, and the JSON form of it. Its totals cover
// every key that was read, also those that were left out.
type listing struct {
	Prefix  string `json:"prefix"`
	Keys    int    `json:"keys"`
	Holders int    `json:"holders"`
	Queues  int    `json:"queues"`
	Waiters int    `json:"waiters"`
	// Cut says that keys were read but left out; TimedOut, that some were not read.
	Cut      bool    `json:"cut"`
	TimedOut bool    `json:"timed_out"`
	Error    string  `json:"error,omitempty"`
	Took     millis  `json:"took_ms"`
	Locks    []*lock `json:"locks"`
}

type lock struct {
	// Key is for reading. ID is the key's bytes in a form that survives JSON
	// and HTML forms, which both alter some.
	Key         string    `json:"key"`
	ID          string    `json:"id,omitempty"`
	Kind        core.Kind `json:"kind"`
	Limit       int       `json:"limit,omitempty"`
	Waiters     int       `json:"waiters"`
	Holders     []holder  `json:"holders"`
	MoreHolders int       `json:"more_holders"`

	Raw   string `json:"-"`
	Exact bool   `json:"-"`
}

type holder struct {
	Host     string `json:"host"`
	PID      int    `json:"pid"`
	Route    string `json:"route"`
	Fence    int64  `json:"fence,string"`
	Age      millis `json:"age_ms"`
	TimeLeft millis `json:"time_left_ms"`
	Revoked  bool   `json:"revoked"`
}

// list reads the keys under prefix, in memory that does not grow with them.
func (h *handler) list(ctx context.Context, prefix string) *listing {
	ctx, cancel := context.WithTimeout(ctx, h.scanTime)
	defer cancel()
	start, l := time.Now(), &listing{Prefix: prefix, Locks: []*lock{}}
	if err := h.scan(ctx, l); ctx.Err() != nil {
		l.TimedOut = true
	} else if err != nil {
		l.Error = readable(err.Error())
	}
	l.trim()
	l.Took = millis(time.Since(start).Milliseconds())
	return l
}

func (h *handler) scan(ctx context.Context, l *listing) error {
	// Asking for the prefix as a key finds it in any spelling, however the scan ends.
	exact, err := h.locker.Inspect(ctx, l.Prefix)
	if err != nil && !errors.Is(err, core.ErrBadKey) {
		return err
	}
	if len(exact.Holders) > 0 {
		l.add(exact, true)
	}
	select {
	case h.scans <- struct{}{}:
		defer func() { <-h.scans }()
	case <-ctx.Done():
		return ctx.Err()
	}
	for info, err := range h.locker.List(ctx, l.Prefix) {
		if err != nil {
			return err
		}
		if len(exact.Holders) == 0 || info.Key != exact.Key {
			l.add(info, false)
		}
	}
	return nil
}

func (l *listing) add(info core.Info, exact bool) {
	l.Keys++
	l.Waiters += info.Waiters
	l.Queues += min(info.Waiters, 1)
	if info.Kind != core.KindDone {
		l.Holders += len(info.Holders)
	}
	if l.Locks = append(l.Locks, describe(info, exact)); len(l.Locks) == 2*maxKeys {
		l.trim()
	}
}

// trim drops the repeats that a scan can give, and keeps the most urgent keys.
func (l *listing) trim() {
	seen := make(map[string]bool, len(l.Locks))
	l.Locks = slices.DeleteFunc(l.Locks, func(k *lock) bool {
		repeat := seen[k.Key]
		seen[k.Key] = true
		return repeat
	})
	slices.SortFunc(l.Locks, byUrgency)
	if len(l.Locks) > maxKeys {
		l.Locks, l.Cut = l.Locks[:maxKeys], true
	}
}

// byUrgency compares fences and not ages, which are read at different moments:
// a fence is Redis's time at the grant.
func byUrgency(a, b *lock) int {
	return cmp.Or(
		first(a.Exact, b.Exact),
		cmp.Compare(b.Waiters, a.Waiters),
		first(a.Kind != core.KindDone, b.Kind != core.KindDone),
		first(a.Kind != core.KindForeign, b.Kind != core.KindForeign),
		cmp.Compare(a.Holders[0].Fence, b.Holders[0].Fence),
		cmp.Compare(a.Key, b.Key),
	)
}

// first orders true before false.
func first(a, b bool) int {
	switch {
	case a == b:
		return 0
	case a:
		return -1
	}
	return 1
}

func describe(info core.Info, exact bool) *lock {
	shown := min(len(info.Holders), maxHolders)
	if exact {
		shown = min(len(info.Holders), maxExactHolders)
	}
	k := &lock{
		Key: readable(info.Key), Kind: info.Kind, Limit: info.Limit, Waiters: info.Waiters,
		MoreHolders: len(info.Holders) - shown, Exact: exact,
	}
	if len(info.Key) <= key.MaxLen { // a longer one is foreign, and may be of any size
		k.Raw, k.ID = info.Key, base64.RawURLEncoding.EncodeToString([]byte(info.Key))
	}
	for _, h := range info.Holders[:shown] {
		k.Holders = append(k.Holders, holder{
			Host: readable(h.Host), PID: h.PID, Route: readable(h.Route), Fence: h.Fence,
			Age: millis(h.Age.Milliseconds()), TimeLeft: millis(h.TimeLeft.Milliseconds()), Revoked: h.Revoked,
		})
	}
	return k
}

// readable returns s, or a Go string literal if s could pass for other text:
// it has invisible characters, invalid UTF-8, outer space or a leading quote.
func readable(s string) string {
	if len(s) > key.MaxLen {
		return strconv.Quote(s[:key.MaxLen]) + "…"
	}
	hidden := func(r rune) bool { return !strconv.IsPrint(r) }
	if !utf8.ValidString(s) || strings.ContainsFunc(s, hidden) || strings.TrimSpace(s) != s || strings.HasPrefix(s, `"`) {
		return strconv.Quote(s)
	}
	return s
}
