package faultrun

import (
	"errors"
	"slices"
	"testing"
	"time"
)

func TestChecker(t *testing.T) {
	held := func(k kind, fence int64, first, last time.Duration) hold {
		return hold{kind: k, fence: fence, first: first, last: last}
	}
	wrote := func(fence int64, w write, value uint32) hold {
		h := held(exclusive, fence, time.Duration(10*fence), time.Duration(10*fence+5))
		h.write, h.value = w, value
		return h
	}
	for name, c := range map[string]struct {
		holds   []hold
		counter uint32
		want    error
	}{
		"one after another":      {holds: []hold{held(exclusive, 1, 1, 2), held(shared, 2, 3, 4), held(semaphore, 3, 5, 6)}},
		"never live":             {holds: []hold{held(exclusive, 2, 1, 9), held(exclusive, 1, 3, 0)}},
		"readers overlap":        {holds: []hold{held(shared, 1, 1, 9), held(shared, 2, 2, 9), held(shared, 3, 3, 9)}},
		"semaphore at its limit": {holds: []hold{held(semaphore, 1, 1, 9), held(semaphore, 2, 2, 3), held(semaphore, 3, 4, 9)}},
		"a reader enters late":   {holds: []hold{held(shared, 2, 1, 2), held(shared, 1, 3, 4)}},

		"two writers":           {holds: []hold{held(exclusive, 1, 1, 5), held(exclusive, 2, 4, 9)}, want: errOverlap},
		"one instant in common": {holds: []hold{held(exclusive, 1, 1, 5), held(exclusive, 2, 5, 5)}, want: errOverlap},
		"reader joins writer":   {holds: []hold{held(exclusive, 1, 1, 9), held(shared, 2, 2, 3)}, want: errOverlap},
		"writer joins old reader": {
			holds: []hold{held(shared, 1, 1, 9), held(shared, 2, 2, 3), held(exclusive, 3, 4, 5)}, want: errOverlap,
		},
		"semaphore joins reader": {holds: []hold{held(shared, 1, 1, 9), held(semaphore, 2, 2, 3)}, want: errOverlap},
		"semaphore over its limit": {
			holds: []hold{held(semaphore, 1, 1, 9), held(semaphore, 2, 2, 9), held(semaphore, 3, 3, 4)}, want: errOverlap,
		},

		"no fence":      {holds: []hold{held(exclusive, 0, 1, 2)}, want: errFence},
		"fence repeats": {holds: []hold{held(exclusive, 1, 1, 2), held(exclusive, 1, 3, 4)}, want: errFence},
		"fence below an earlier reader's": {
			holds: []hold{held(shared, 3, 1, 2), held(shared, 1, 3, 4), held(exclusive, 2, 5, 6)}, want: errFence,
		},
		"fence falls among readers": {
			holds: []hold{held(shared, 2, 1, 9), {kind: shared, fence: 1, asked: 2, first: 3, last: 4}}, want: errFence,
		},

		"exact count":          {holds: []hold{wrote(1, accepted, 1), wrote(2, accepted, 2)}, counter: 2},
		"died after its write": {holds: []hold{wrote(1, inDoubt, 1), wrote(2, accepted, 2)}, counter: 2},
		"died before it":       {holds: []hold{wrote(1, inDoubt, 1), wrote(2, accepted, 1)}, counter: 1},
		"refused once lost":    {holds: []hold{{fence: 1, first: 1, last: 2, write: refused, refusedAt: 3}}},
		"refused while live":   {holds: []hold{{fence: 1, first: 1, last: 4, write: refused, refusedAt: 3}}, want: errCounter},
		"lost update":          {holds: []hold{wrote(1, accepted, 1), wrote(2, accepted, 1)}, counter: 1, want: errCounter},
		"counter went back":    {holds: []hold{wrote(1, accepted, 1), wrote(2, accepted, 2)}, counter: 1, want: errCounter},
		"counter ran ahead":    {holds: []hold{wrote(1, accepted, 1)}, counter: 2, want: errCounter},
	} {
		t.Run(name, func(t *testing.T) {
			for range 2 { // the order of recording must not matter
				if got := errors.Join(check(c.holds, c.counter)...); !errors.Is(got, c.want) {
					t.Errorf("got %v, want %v", got, c.want)
				}
				slices.Reverse(c.holds)
			}
		})
	}
}
