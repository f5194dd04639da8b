package store

import (
	"cmp"
	"context"
	"slices"

	"github.com/routelock/routelock/internal/spec"
)

// memberStates are what each member of a quorum knows of one key; nil where it did
// not answer.
type memberStates []*State

// inspectAll returns the members' states of each key, if a majority gave theirs.
func (q *quorum) inspectAll(ctx context.Context, keys []string) ([]memberStates, error) {
	all := make([]memberStates, len(keys))
	for i := range all {
		all[i] = make(memberStates, len(q.members))
	}
	return all, q.needMajority(each(q.members, func(m *member) error {
		if m.isDown() {
			return errTimeout
		}
		states, err := m.inspect(ctx, keys, Terms{Limit: 1, Once: true})
		for i := range states {
			all[i][slices.Index(q.members, m)] = &states[i]
		}
		return err
	}))
}

// A holderCopy is one member's record of a holder. Members agree on the id, but
// not always on the fence or the age.
type holderCopy struct {
	member int
	Holder
}

// isRevoked says whether a member knows that this mark was revoked, or a newer one.
func (o memberStates) isRevoked(mark Holder) bool {
	return slices.ContainsFunc(o, func(s *State) bool {
		return s != nil && s.cleared.id != "" && (mark.Fence <= s.cleared.Fence || mark.id == s.cleared.id)
	})
}

// holders returns the copies of each holder that counts. That is the newest mark that
// a majority has, or that anyone has and nobody knows to be revoked. Or else it is
// each grant that a majority may have.
func (o memberStates) holders(majority int) (counted [][]holderCopy) {
	type grant struct {
		id   string
		done bool
	}
	seen, silent := map[grant][]holderCopy{}, 0
	for member, state := range o {
		if state == nil {
			silent++
			continue
		}
		for _, h := range state.Holders {
			g := grant{h.id, h.State == StateDone}
			seen[g] = append(seen[g], holderCopy{member, h})
		}
	}
	var mark []holderCopy
	for g, copies := range seen {
		switch {
		case !g.done && len(copies)+silent >= majority:
			counted = append(counted, copies)
		case !g.done, len(copies) < majority && o.isRevoked(copies[0].Holder):
		case mark == nil || copies[0].Fence > mark[0].Fence:
			mark = copies
		}
	}
	if mark != nil {
		return [][]holderCopy{mark}
	}
	return counted
}

// merge returns the key's state, and the last member that knows one of its holders.
func (o memberStates) merge(key string, majority int) (merged State, last int) {
	merged.Key = key
	for _, copies := range o.holders(majority) {
		last = max(last, copies[len(copies)-1].member)
		slices.SortFunc(copies, func(a, b holderCopy) int { return cmp.Compare(a.Fence, b.Fence) })
		h := copies[len(copies)/2].Holder // the commonest fence
		if slices.ContainsFunc(copies, func(s holderCopy) bool { return s.State == StateRevoked }) {
			h.State = StateRevoked
		}
		merged.Holders = append(merged.Holders, h)
	}
	slices.SortFunc(merged.Holders, func(a, b Holder) int { return cmp.Compare(a.Fence, b.Fence) })
	return merged, last
}

// Inspect implements Topology.
func (q *quorum) Inspect(ctx context.Context, keys ...string) ([]State, error) {
	all, err := q.inspectAll(ctx, keys)
	if err != nil {
		return nil, err
	}
	states := make([]State, len(keys))
	for i, o := range all {
		states[i], _ = o.merge(keys[i], q.majority)
	}
	return states, nil
}

// standingMark returns the fence of the key's mark, after a minority has told of one
// with this fence. If it was revoked while they were away, they are told now.
func (q *quorum) standingMark(ctx context.Context, t *Ticket, told int64) (fence int64, marked bool, _ error) {
	key := t.lock[len(q.prefix):]
	all, err := q.inspectAll(ctx, []string{key})
	if err != nil {
		return 0, false, err
	}
	states, found := all[0], false
	if state, _ := states.merge(key, q.majority); state.isMarked() {
		return state.Holders[0].Fence, true, nil
	}
	for member, state := range states {
		if state != nil && state.isMarked() {
			found = found || state.Holders[0].Fence >= told
			_ = q.clear(ctx, q.members[member], key, state.Holders[0]) // or else the next caller does
		}
	}
	// Those who told of it may have fallen silent since. Their word stands.
	return told, !found && slices.Contains(states, nil) && !states.isRevoked(Holder{Fence: told}), nil
}

func (s *State) isMarked() bool { return len(s.Holders) > 0 && s.Holders[0].State == StateDone }

func (q *quorum) clear(ctx context.Context, member *member, key string, mark Holder) error {
	req := Request{Verb: clearMark, Ticket: member.NewTicket(key, Terms{Limit: 1}), Lease: max(mark.Left, 0) + q.Timeout, Fence: mark.Fence, Data: mark.id}
	if result := member.Do(ctx, req); result.Err != nil {
		return result.Err
	}
	return nil
}

// Revoke implements Topology.
func (q *quorum) Revoke(ctx context.Context, key string, fence int64) error {
	all, err := q.inspectAll(ctx, []string{key})
	if err != nil {
		return err
	}
	for _, copies := range all[0].holders(q.majority) {
		if !slices.ContainsFunc(copies, func(s holderCopy) bool { return s.Fence == fence }) {
			continue
		}
		if mark := copies[0].Holder; mark.State == StateDone {
			return q.needMajority(each(q.members, func(m *member) error {
				if m.isDown() {
					return errTimeout
				}
				return q.clear(ctx, m, key, mark)
			}))
		}
		errs := each(copies, func(s holderCopy) error { return q.members[s.member].Revoke(ctx, key, s.Fence) })
		if i := slices.IndexFunc(errs, func(err error) bool { return err != nil && err != spec.ErrNotHeld }); i >= 0 { //nolint:errorlint // it is never wrapped
			return errs[i]
		}
		if slices.Contains(errs, nil) {
			return nil
		}
	}
	return spec.ErrNotHeld
}

// List implements Topology. The last member that has a key reports it, since an
// earlier one may have got it only after its scan.
func (q *quorum) List(ctx context.Context, prefix string, yield func(State) bool) error {
	spare, relied := q.spare(), make([]bool, len(q.members))
	for member, m := range q.members {
		for names, err := range m.scan(ctx, prefix) {
			if err != nil {
				if spare--; spare < 0 || relied[member] {
					return err
				}
				break
			}
			keys := lockKeys(names)
			all, err := q.inspectAll(ctx, keys)
			if err != nil {
				return err
			}
			for i, o := range all {
				if state, last := o.merge(keys[i], q.majority); last > member {
					relied[last] = true
				} else if len(state.Holders) > 0 && last == member && !yield(state) {
					return nil
				}
			}
		}
	}
	return nil
}
