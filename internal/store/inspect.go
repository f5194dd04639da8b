package store

import (
	"cmp"
	"context"
	"errors"
	"iter"
	"regexp"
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
	StateRevoked = "revoked"
	StateDone    = "done"
	StateForeign = "foreign"
)

// State is who holds and awaits a key.
type State struct {
	Key     string
	Waiters int
	Holders []Holder
	// source is the last node of a quorum that knows one of the holders.
	source int
}

// Holder is a grant, a KeepOnSuccess mark or a foreign value.
type Holder struct {
	State       string
	Limit, PID  int
	Host, Route string
	Fence       int64
	Age, Left   time.Duration
	id          string
}

// A grant is what the nodes of a quorum agree on, where fences and ages differ.
type grant struct {
	id   string
	done bool // its mark
}

func (h Holder) grant() grant { return grant{h.id, h.State == StateDone} }

func decodeState(waiters, holders any) *State {
	state := &State{Waiters: int(number(waiters))}
	list, _ := holders.([]any)
	for _, entry := range list {
		f, _ := entry.([]any)
		h := Holder{State: text(f[0]), id: text(f[1]), Fence: number(f[2]), Age: duration(f[3]), Left: duration(f[4])}
		if id := strings.SplitN(h.id, " ", 6); len(id) == 6 {
			h.Limit, _ = strconv.Atoi(id[1])
			h.PID, _ = strconv.Atoi(id[3])
			h.Host, h.Route = id[4], id[5]
		}
		state.Holders = append(state.Holders, h)
	}
	return state
}

// A query is an operator's operations, sent together and waited for.
type query struct {
	*Store
	answers chan *Op
	sent    int
}

func (s *Store) newQuery(size int) *query { return &query{Store: s, answers: make(chan *Op, size)} }

// Answer implements Caller.
func (q *query) Answer(op *Op) { q.answers <- op }

func (q *query) send(to topology, verb Verb, key string, fence int64) *Op {
	now := spec.Now()
	op := &Op{Verb: verb, Ticket: q.NewTicket(key, 1, false, ""), Fence: fence, Start: now, Deadline: now + q.Timeout, Caller: q}
	if err := to.Submit(op); err != nil {
		op.Result = failure(err)
	} else {
		q.sent++
	}
	return op
}

func (q *query) wait(ctx context.Context) error {
	for range q.sent {
		select {
		case <-q.answers:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// sources returns whom to ask about a key, and how many must answer.
func (s *Store) sources() (all []topology, need int) {
	if s.quorum == nil {
		return []topology{s.topology}, 1
	}
	for _, n := range s.quorum.members {
		all = append(all, n)
	}
	return all, s.quorum.majority
}

// views returns what each source knows of each key: nil where it failed.
func (s *Store) views(ctx context.Context, keys []string) ([][]*State, error) {
	sources, need := s.sources()
	q := s.newQuery(len(keys) * len(sources))
	ops := make([]*Op, 0, cap(q.answers))
	for _, key := range keys {
		for _, w := range sources {
			if s.quorum != nil && w.(*node).away.Load() {
				ops = append(ops, &Op{Result: failure(errNoMajority)})
			} else {
				ops = append(ops, q.send(w, Inspect, key, 0))
			}
		}
	}
	if err := q.wait(ctx); err != nil {
		return nil, err
	}
	views := make([][]*State, 0, len(keys))
	for answers := range slices.Chunk(ops, len(sources)) {
		var view []*State
		var errs []error
		for _, op := range answers {
			view = append(view, op.State)
			if op.Err != nil {
				errs = append(errs, op.Err)
			}
		}
		if len(sources)-len(errs) < need {
			return nil, errors.Join(errs...)
		}
		views = append(views, view)
	}
	return views, nil
}

// merge keeps the holders that need of the sources may know. The nodes of a
// quorum can differ on a fence, and then the commonest is shown.
func merge(key string, view []*State, need int) *State {
	merged := &State{Key: key}
	sightings, last := map[grant][]Holder{}, map[grant]int{}
	for i, state := range view {
		if state == nil {
			need--
			continue
		}
		merged.Waiters = state.Waiters
		for _, h := range state.Holders {
			sightings[h.grant()], last[h.grant()] = append(sightings[h.grant()], h), i
		}
	}
	for g, seen := range sightings {
		if len(seen) >= need {
			slices.SortFunc(seen, byFence)
			h := seen[len(seen)/2]
			if slices.ContainsFunc(seen, func(h Holder) bool { return h.State == StateRevoked }) {
				h.State = StateRevoked
			}
			merged.Holders, merged.source = append(merged.Holders, h), max(merged.source, last[g])
		}
	}
	slices.SortFunc(merged.Holders, byFence)
	return merged
}

func byFence(a, b Holder) int { return cmp.Compare(a.Fence, b.Fence) }

// Inspect reads who holds and awaits key.
func (s *Store) Inspect(ctx context.Context, key string) (*State, error) {
	views, err := s.views(ctx, []string{key})
	if err != nil {
		return nil, err
	}
	_, need := s.sources()
	return merge(key, views[0], need), nil
}

// Revoke ends the renewal of the grant of key with this fence, or clears its
// mark. It returns spec.ErrNotHeld if there is none.
func (s *Store) Revoke(ctx context.Context, key string, fence int64) error {
	views, err := s.views(ctx, []string{key})
	if err != nil {
		return err
	}
	var target grant
	for _, h := range holders(views[0]) {
		if h.Fence == fence {
			target = h.grant()
		}
	}
	// A grant that has ended may linger on a minority of a quorum.
	sources, need := s.sources()
	if target.id == "" || !slices.ContainsFunc(merge(key, views[0], need).Holders, func(h Holder) bool { return h.grant() == target }) {
		return spec.ErrNotHeld
	}
	q := s.newQuery(len(sources))
	var ops []*Op
	for i, h := range holders(views[0]) {
		if h.grant() == target {
			ops = append(ops, q.send(sources[i], Revoke, key, h.Fence))
		}
	}
	if err := q.wait(ctx); err != nil {
		return err
	}
	err = spec.ErrNotHeld
	for _, op := range ops {
		if op.Err != nil {
			return op.Err
		} else if op.Status == OK {
			err = nil
		}
	}
	return err
}

// holders yields each holder in a view, with the index of its source.
func holders(view []*State) iter.Seq2[int, Holder] {
	return func(yield func(int, Holder) bool) {
		for i, state := range view {
			for j := 0; state != nil && j < len(state.Holders); j++ {
				if !yield(i, state.Holders[j]) {
					return
				}
			}
		}
	}
}

// List calls yield for each held key that starts with prefix, until it returns
// false. It holds one page of keys at a time.
func (s *Store) List(ctx context.Context, prefix string, yield func(*State) bool) error {
	nodes, err := s.nodes()
	if err != nil {
		return err
	}
	sources, need := s.sources()
	spare, relied := len(sources)-need, make([]bool, len(nodes))
	for i, n := range nodes {
		for keys, err := range n.scan(ctx, prefix) {
			if err != nil {
				if spare--; spare < 0 || relied[i] {
					return err
				}
				break
			}
			views, err := s.views(ctx, keys)
			if err != nil {
				return err
			}
			for k, view := range views {
				// On a quorum the last node that has a key reports it. An earlier
				// one may have got it only after its scan.
				if state := merge(keys[k], view, need); state.source > i {
					relied[state.source] = true
				} else if len(state.Holders) > 0 && (s.quorum == nil || state.source == i) && !yield(state) {
					return nil
				}
			}
		}
	}
	return nil
}

// literal matches the start of a prefix that is the same text in any glob pattern.
var literal = regexp.MustCompile(`^[\w:/. -]*`)

// scan yields the node's lock keys that start with prefix, a page at a time.
func (n *node) scan(ctx context.Context, prefix string) iter.Seq2[[]string, error] {
	prefix = n.prefix + prefix
	pattern := literal.FindString(prefix) + "*"
	return func(yield func([]string, error) bool) {
		for cursor := "0"; ; {
			ctx, cancel := context.WithTimeout(ctx, n.Timeout)
			page, err := n.ask(ctx, "scan", cursor, "match", pattern, "count", scanPage, "type", "string").Slice()
			cancel()
			if err != nil {
				yield(nil, err)
				return
			}
			names, _ := page[1].([]any)
			var keys []string
			for _, name := range names {
				if strings.HasPrefix(text(name), prefix) && !strings.Contains(text(name), spec.Reserved) {
					keys = append(keys, text(name)[len(n.prefix):])
				}
			}
			if cursor = text(page[0]); !yield(keys, nil) || cursor == "0" {
				return
			}
		}
	}
}
