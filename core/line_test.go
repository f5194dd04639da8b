package core

import (
	"slices"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
	"github.com/routelock/routelock/internal/store"
)

// lineUp queues waiters with these limits, which have no places and are not due to ask.
func lineUp(limits ...int) (l *Locker, waiters []*waiter) {
	l = &Locker{lines: map[string]*line{}}
	for _, limit := range limits {
		w := &waiter{key: "k", limit: limit, err: ErrBusy, due: spec.Never, timer: time.NewTimer(time.Hour)}
		l.enqueue(w, len(limits))
		waiters = append(waiters, w)
	}
	return l, waiters
}

// afterAGrant lets in the first of such waiters. It returns how many then ask at once,
// and whether a newcomer may.
func afterAGrant(ticket *store.Ticket, limits []int) (asking int, newcomer bool) {
	l, waiters := lineUp(limits...)
	l.dequeue(waiters[0], &lease{limit: limits[0], ticket: ticket})
	for _, w := range waiters[1:] {
		if w.due <= spec.Now() && (w.summoned || w.isNextToAsk()) {
			asking++
		}
	}
	return asking, !l.lines["k"].keepsOrder()
}

func TestWhoAsksAfterAWaiterWithNoPlaceGetsIn(t *testing.T) {
	const reader, writer = store.Readers, 1
	client := redis.NewClient(&redis.Options{Addr: miniredis.RunT(t).Addr()})
	defer client.Close()
	l, err := New(client)
	if err != nil {
		t.Fatal(err)
	}
	defer l.Close()
	ticket := l.store.NewTicket("k", store.Terms{Queues: true})
	for name, c := range map[string]struct {
		limits   []int
		asking   int
		newcomer bool
	}{
		"the next writer":          {[]int{writer, writer, writer}, 1, false},
		"all the readers":          {[]int{writer, reader, reader, reader}, 3, true},
		"no reader past a writer":  {[]int{reader, reader, reader, writer, reader}, 2, false},
		"a semaphore's waiters":    {[]int{5, 5, 5, 2}, 2, false},
		"only so many of a throng": {slices.Repeat([]int{reader}, 3*maxSummons), maxSummons, false},
	} {
		if asking, newcomer := afterAGrant(ticket, c.limits); asking != c.asking || newcomer != c.newcomer {
			t.Errorf("%s: %d ask, and a newcomer may: %v", name, asking, newcomer)
		}
	}
}

func TestWriterBehindReadersAsksOnceTheyAllHavePlaces(t *testing.T) {
	for _, numbers := range [][]int64{{1, 2, 3}, {2, 3, 1}, {1, 3, 2}} { // the order in which they reached Redis
		l, waiters := lineUp(store.Readers, store.Readers, store.Readers, 1)
		for i, number := range numbers {
			if waiters[3].due != spec.Never {
				t.Errorf("%v: it asks before reader %d has a place", numbers, i)
			}
			waiters[i].place.number = number
			waiters[i].err = errLapsed // so that its pace does not depend on a store
			l.enqueue(waiters[i], len(waiters))
		}
		if waiters[3].due > spec.Now() {
			t.Errorf("%v: it sleeps on", numbers)
		}
	}
}
