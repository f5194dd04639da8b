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

// afterAGrant lines up waiters with these limits and no places, and lets the first
// in. It returns how many then ask at once, and whether a newcomer may.
func afterAGrant(ticket *store.Ticket, limits []int) (asking int, newcomer bool) {
	l := &Locker{lines: map[string]*line{}}
	var waiters []*waiter
	for _, limit := range limits {
		w := &waiter{key: "k", limit: limit, err: ErrBusy, due: spec.Never, timer: time.NewTimer(time.Hour)}
		l.enqueue(w, len(limits))
		waiters = append(waiters, w)
	}
	l.dequeue(waiters[0], &lease{limit: limits[0], ticket: ticket})
	for _, w := range waiters[1:] {
		if w.due <= spec.Now() && (w.summoned || w.mayAsk()) {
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
