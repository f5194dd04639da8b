package store

import (
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// newFakeQuorum returns a quorum of three whose members are a function, for synctest's clock.
func newFakeQuorum(t *testing.T, answer func(member int, o op) Result) *quorum {
	q := &quorum{majority: 2}
	for i := range 3 {
		s := newFakeSender(t, func(o op, _ int) Result { return answer(i, o) })
		q.env, q.members = s.env, append(q.members, &member{sender: s.sender, index: i})
	}
	t.Cleanup(func() { time.Sleep(time.Hour) }) // for the members that are still at work
	return q
}

func acquireOnce(t *testing.T, q *quorum) Result {
	return q.Do(t.Context(), Request{Verb: Acquire, Ticket: q.NewTicket("k", Terms{Limit: 1, Once: true}), Lease: time.Minute})
}

func TestQuorumsAcquireHasOneTimeoutForAllItsRounds(t *testing.T) {
	for name, votes := range map[string][3]Status{"the fence": {OK, OK, OK}, "a minority's mark": {OK, OK, Done}} {
		synctest.Test(t, func(t *testing.T) {
			q := newFakeQuorum(t, func(member int, o op) Result {
				time.Sleep(800 * time.Millisecond)
				if o.Verb == Acquire {
					return Result{Status: votes[member], Number: 1}
				}
				return Result{state: new(State)}
			})
			start := time.Now()
			if result := acquireOnce(t, q); result.Status == OK || time.Since(start) != q.Timeout {
				t.Errorf("%s: %+v after %v", name, result, time.Since(start))
			}
		})
	}
}

func TestQuorumNeverReplaysTheResultOfAnOlderMark(t *testing.T) {
	stale, current, evicted := Result{Status: Done, Number: 1, Data: "revoked"}, Result{Status: Done, Number: 2, Data: "receipt"}, Result{Status: Done, Number: 2}
	for _, c := range []struct {
		votes  [3]Result // in the order in which they come
		status Status
		data   string
	}{
		{[3]Result{current, stale, current}, Done, "receipt"},
		{[3]Result{stale, current, current}, Done, "receipt"},
		{[3]Result{evicted, current, stale}, Done, "receipt"},
		{[3]Result{stale, evicted, evicted}, Done, ""},
		{[3]Result{stale, notReached, notReached}, Failed, ""},
	} {
		synctest.Test(t, func(t *testing.T) {
			q := newFakeQuorum(t, func(member int, o op) Result {
				if time.Sleep(time.Duration(member) * time.Millisecond); o.Verb == Acquire {
					return c.votes[member]
				}
				return Result{state: &State{Holders: []Holder{{State: StateDone, Fence: current.Number, id: "second"}}}}
			})
			if got := acquireOnce(t, q); got.Status != c.status || got.Data != c.data {
				t.Errorf("%+v: got %+v", c, got)
			}
		})
	}
}

func TestMinoritysMarkIsNoAnswerUntilAMajoritySaysThatItStands(t *testing.T) {
	stale := Result{Status: Done, Number: 1, Data: "revoked"}
	for name, others := range map[string]Result{"are slow": {Number: 5}, "are down": notReached} {
		synctest.Test(t, func(t *testing.T) {
			q := newFakeQuorum(t, func(member int, o op) Result {
				switch time.Sleep(600 * time.Millisecond); {
				case o.Verb == inspect:
					return Result{state: new(State)}
				case member == 2:
					return stale
				}
				return others
			})
			if got := acquireOnce(t, q); got.Status != Failed || got.Err.Kind != Delay {
				t.Errorf("the others %s: got %+v", name, got)
			}
		})
	}
}

func TestWhichMarkStands(t *testing.T) {
	older, newer := Holder{State: StateDone, Fence: 1, id: "a.1"}, Holder{State: StateDone, Fence: 2, id: "a.2"}
	has := func(mark Holder) *State { return &State{Holders: []Holder{mark}} }
	revoked := func(mark Holder) *State {
		return &State{cleared: Holder{Fence: mark.Fence, id: mark.id}}
	}
	for name, c := range map[string]struct {
		states memberStates
		want   []Holder
	}{
		"one member's":                       {memberStates{has(older), {}, nil}, []Holder{older}},
		"the newer of two":                   {memberStates{has(older), has(newer), {}}, []Holder{newer}},
		"not a revoked one":                  {memberStates{has(older), revoked(older), nil}, nil},
		"not that, under another fence":      {memberStates{has(Holder{State: StateDone, Fence: 9, id: older.id}), revoked(older), nil}, nil},
		"not one from before a revoked one":  {memberStates{has(older), revoked(newer), nil}, nil},
		"one from after a revoked one":       {memberStates{has(newer), revoked(older), nil}, []Holder{newer}},
		"a late one that reached a majority": {memberStates{has(older), has(older), revoked(newer)}, []Holder{older}},
	} {
		if got, _ := c.states.merge("k", 2); !slices.Equal(got.Holders, c.want) {
			t.Errorf("%s: got %+v", name, got.Holders)
		}
	}
}

func TestMarkOfAMemberThatFallsSilentStandsUnlessItWasRevoked(t *testing.T) {
	for want, others := range map[Status]State{Done: {}, OK: {cleared: Holder{Fence: 1, id: "a.1"}}} {
		synctest.Test(t, func(t *testing.T) {
			q := newFakeQuorum(t, func(member int, o op) Result {
				switch {
				case member == 2 && o.Verb == Acquire:
					return Result{Status: Done, Number: 1}
				case member == 2:
					return notReached
				}
				return Result{Number: 5, state: &others}
			})
			if got := acquireOnce(t, q); got.Status != want {
				t.Errorf("got %+v, want %s", got, statusNames[want])
			}
		})
	}
}

func TestRevokedMarkIsNoHolder(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		answers := []Result{
			notReached,
			{Number: 5, state: &State{cleared: Holder{Fence: 1, id: "a.1"}}},
			{Status: Done, Number: 1, state: &State{Holders: []Holder{{State: StateDone, Fence: 1, id: "a.1"}}}},
		}
		q := newFakeQuorum(t, func(member int, _ op) Result { return answers[member] })
		if got := acquireOnce(t, q); got.Status != Failed || got.Err.Kind != Delay {
			t.Errorf("got %+v", got)
		}
	})
}
