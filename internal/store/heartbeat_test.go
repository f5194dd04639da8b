package store

import (
	"errors"
	"log/slog"
	"testing"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

const testGrace = time.Hour

type deaf struct{}

func (deaf) Notified(string, uint64, int64) {}
func (deaf) Disturbed()                     {}

// newHeartbeat returns one that beats only when the test says so.
func newHeartbeat(t *testing.T, server *miniredis.Miniredis, local bool) *heartbeat {
	config := spec.Redis{Prefix: "lock:", Timeout: time.Minute, Grace: testGrace, Replicas: spec.AutoReplicas, Local: &local, Embedded: true}
	e, _ := newEnv(config, slog.New(slog.DiscardHandler), deaf{}, false)
	t.Cleanup(e.Stop)
	client := redis.NewClient(&redis.Options{Addr: server.Addr()})
	t.Cleanup(func() { _ = client.Close() })
	h := &heartbeat{node: &node{env: e, batcher: new(batcher), keyspace: wholeServer{}, options: client.Options(), origin: origin{first: true}}}
	h.connect(e.ctx)
	return h
}

// pauseLeft beats once, and returns for how many more minutes nothing is granted.
func pauseLeft(t *testing.T, h *heartbeat) int {
	t.Helper()
	v, err := h.beat()
	if err != nil {
		t.Fatal(err)
	}
	if v.grantError() == nil {
		return 0
	}
	return int((v.pausedUntil - spec.Now()).Round(time.Minute).Minutes())
}

func TestEmptyServerPausesOnceHoweverLateAnotherLockerLooks(t *testing.T) {
	server, now := miniredis.RunT(t), time.Now()
	for _, want := range []int{60, 35, 10, 0} {
		server.SetTime(now)
		if got := pauseLeft(t, newHeartbeat(t, server, false)); got != want {
			t.Errorf("%d minutes, want %d", got, want)
		}
		now = now.Add(25 * time.Minute)
		server.FastForward(25 * time.Minute)
	}
}

func TestLocalServerPausesOnlyWhenItLosesWhatALockerSaw(t *testing.T) {
	for name, harm := range map[string]func(*miniredis.Miniredis){
		"flushed": (*miniredis.Miniredis).FlushAll,
		"rolled back": func(m *miniredis.Miniredis) {
			_ = m.Set("lock:%rl:clock", formatFence(1)+formatFence(1)+formatFence(1)+formatFence(1))
		},
	} {
		server := miniredis.RunT(t)
		h := newHeartbeat(t, server, true)
		if first, second := pauseLeft(t, h), pauseLeft(t, h); first+second != 0 {
			t.Fatalf("a healthy server paused for %d and %d minutes", first, second)
		}
		if harm(server); pauseLeft(t, h) != 60 {
			t.Errorf("%s: there is no pause of one grace period", name)
		}
	}
}

func TestBeatFailsWithTheServersRefusal(t *testing.T) {
	server := miniredis.RunT(t)
	h := newHeartbeat(t, server, true)
	pauseLeft(t, h)
	server.SetError("LOADING the dataset")
	if _, err := h.beat(); !errors.As(err, new(redis.Error)) || classify(err).Kind != Outage {
		t.Errorf("got %v", err)
	}
}

func TestEachEmptyServerGivesEarlierLockersTheirMoment(t *testing.T) {
	h := newHeartbeat(t, miniredis.RunT(t), true)
	h.Embedded, h.starts = false, spec.Now() // a beat on a former server got that far
	h.connect(h.ctx)
	if _, err := h.beat(); !errors.Is(err, errStarting) {
		t.Errorf("got %v", err)
	}
}
