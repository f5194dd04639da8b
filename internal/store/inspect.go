package store

import (
	"context"
	"iter"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// scanPage is how many keys List asks for, and inspects, at a time.
const scanPage = 256

// The states of a Holder besides a plain hold, as line.lua names them.
const (
	StateRevoked   = "revoked"
	StateDone      = "done"
	StateParked    = "parked"
	StateForeign   = "foreign"
	StateMalformed = "malformed" // it starts as routelock's values do, but is none
	StateWrongType = "wrong type"
	stateCleared   = "cleared"
)

// State is who holds and awaits a key.
type State struct {
	Key     string
	Waiters int
	Holders []Holder // by fence
	cleared Holder   // on a node of a quorum: the newest mark that was revoked
}

// Holder is a grant, a mark, a parked key or a foreign value.
type Holder struct {
	State       string
	Limit, PID  int
	Host, Route string
	Fence       int64
	Age, Left   time.Duration
	id          string
}

func decodeState(waiters, holders any) *State {
	state := &State{Waiters: int(number(waiters))}
	for _, f := range list(holders) {
		h := Holder{State: text(field(f, 0)), id: text(field(f, 1)), Fence: number(field(f, 2)), Age: duration(field(f, 3)), Left: duration(field(f, 4))}
		id := strings.SplitN(h.id, " ", 6)
		switch {
		case h.State == stateCleared:
			state.cleared = h
			continue
		case len(id) == 6:
			h.Limit, _ = strconv.Atoi(id[1])
			h.PID, _ = strconv.Atoi(id[3])
			h.Host, h.Route = id[4], id[5]
		case h.State != StateForeign:
			h.State = StateMalformed
		}
		state.Holders = append(state.Holders, h)
	}
	return state
}

// Inspect implements Topology.
func (s *sender) Inspect(ctx context.Context, keys ...string) ([]State, error) {
	return s.inspect(ctx, keys, Terms{Limit: 1})
}

func (s *sender) inspect(ctx context.Context, keys []string, terms Terms) ([]State, error) {
	reqs, states := make([]Request, len(keys)), make([]State, len(keys))
	for i, key := range keys {
		reqs[i] = Request{Verb: inspect, Ticket: s.NewTicket(key, terms)}
	}
	for i, page := range s.DoAll(ctx, reqs) {
		if page.Err != nil && strings.Contains(page.Err.Error(), "WRONGTYPE") {
			page = Result{state: &State{Holders: []Holder{{State: StateWrongType, Left: -1}}}}
		}
		// Many holders take several calls, so that none blocks Redis for long.
		for full := fewHolders; ; full = manyHolders {
			if page.Err != nil {
				return nil, page.Err
			} else if page.state == nil {
				return nil, errOddReply
			}
			holders := page.state.Holders
			states[i] = State{keys[i], page.state.Waiters, append(states[i].Holders, holders...), page.state.cleared}
			if len(holders) < full {
				break
			}
			reqs[i].Fence = holders[len(holders)-1].Fence
			page = s.Do(ctx, reqs[i])
		}
	}
	return states, nil
}

// Revoke implements Topology.
func (s *sender) Revoke(ctx context.Context, key string, fence int64) error {
	switch result := s.Do(ctx, Request{Verb: revoke, Ticket: s.NewTicket(key, Terms{Limit: 1}), Fence: fence}); result.Status {
	case OK:
		return nil
	case Failed:
		return result.Err
	}
	return spec.ErrNotHeld
}

// List implements Topology.
func (s *sender) List(ctx context.Context, prefix string, yield func(State) bool) error {
	for names, err := range s.scan(ctx, prefix) {
		if err != nil {
			return err
		}
		states, err := s.Inspect(ctx, lockKeys(names)...)
		if err != nil {
			return err
		}
		for _, state := range states {
			if len(state.Holders) > 0 && !yield(state) {
				return nil
			}
		}
	}
	return nil
}

// lockKeys removes routelock's own keys from the names.
func lockKeys(names []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return strings.Contains(name, spec.Reserved) })
}

// scan yields the keys that start with prefix, a page at a time, without the locker's own prefix.
func (s *sender) scan(ctx context.Context, prefix string) iter.Seq2[[]string, error] {
	return func(yield func([]string, error) bool) {
		nodes, err := s.masters(ctx)
		if err != nil {
			yield(nil, err)
		}
		for _, n := range nodes {
			for cursor, more := uint64(0), true; more; more = cursor != 0 {
				var keys []string
				if keys, cursor, err = n.scan(ctx, s.prefix+prefix, cursor); !yield(keys, err) || err != nil {
					return
				}
			}
		}
	}
}

func (n *node) scan(ctx context.Context, prefix string, cursor uint64) (keys []string, next uint64, _ error) {
	v, failure := n.view.Load(), (*Error)(nil)
	if !v.usable() {
		v, failure = n.fresh(ctx)
	}
	if failure != nil {
		return nil, 0, failure
	}
	names, next, err := v.session.client.Scan(ctx, cursor, literal.FindString(prefix)+"*", scanPage).Result()
	if err != nil {
		return nil, 0, classify(err)
	}
	for _, name := range names {
		if strings.HasPrefix(name, prefix) {
			keys = append(keys, name[len(n.prefix):])
		}
	}
	return keys, next, nil
}
