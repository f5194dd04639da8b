package store

import (
	"slices"
	"testing"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// The rule reads no clock, so these tests simply say what time it is.
const (
	t0    = 1_700_000_000_000
	grace = 10_000
)

var defaults = spec.Redis{Grace: grace * time.Millisecond, Replicas: spec.AutoReplicas}

// steady is a master that has had one healthy replica for a minute.
func steady() masterState {
	return masterState{
		now: t0, hasGraceKey: true, firstFence: (t0 - 60_000) * 1000, lastFence: (t0 - 500) * 1000,
		info:   info{runID: "A", stream: "a", uptime: time.Hour, replicas: 1},
		record: record{Server: "A", Stream: "a", Beat: t0 - 500, Replicas: 1, Until: t0 + 2500, Confirmed: t0 - 500},
	}
}

func promote(s *masterState) { s.runID, s.stream, s.former, s.replicas = "B", "b", "a", 0 }

func TestMasterPausesUnlessItKnowsEveryLease(t *testing.T) {
	const no = 0
	type scene struct {
		*masterState
		*history
		config *spec.Redis
	}
	empty := func(s scene) { *s.masterState = masterState{now: t0, info: s.info} }
	behind := func(s scene) { s.info, s.reconnected, s.record.Until = info{denied: true}, true, t0-30_000 }
	for name, c := range map[string]struct {
		change func(scene)
		want   int64 // ms from now
	}{
		"nothing happened":                                 {func(scene) {}, no},
		"no locker for an hour":                            {func(s scene) { s.now += 3_600_000 }, no},
		"first replica attached":                           {func(s scene) { s.stream = "new" }, no},
		"restarted with data":                              {func(s scene) { s.runID, s.uptime = "B", 2*time.Second }, grace},
		"a standby with a snapshot":                        {func(s scene) { s.runID = "B" }, grace},
		"local, just restarted":                            {func(s scene) { s.runID, s.uptime, s.newToLocal, s.record.Replicas = "B", 2*time.Second, true, 0 }, 8000},
		"local, restarted long ago":                        {func(s scene) { s.runID, s.uptime, s.newToLocal, s.record.Replicas = "B", 11*time.Second, true, 0 }, no},
		"restarted, and its snapshot names the old stream": {func(s scene) { promote(s.masterState); s.uptime = 0 }, grace},
		"empty":                        {empty, grace},
		"empty and local":              {func(s scene) { empty(s); s.newToLocal = true }, no},
		"empty, local and in use":      {func(s scene) { empty(s); s.newToLocal, s.accompanied = true, true }, grace},
		"a newcomer found it empty":    {func(s scene) { s.lastBeat, s.graceEnd = t0-5000, -(t0 - 4000) }, 6000},
		"clock went back":              {func(s scene) { s.rolledBack = true }, grace},
		"planned failover":             {func(s scene) { promote(s.masterState) }, no},
		"promoted after the promise":   {func(s scene) { promote(s.masterState); s.now += 2500 }, grace},
		"promoted as it was caught up": {func(s scene) { promote(s.masterState); s.record.From = t0 }, grace},
		"promoted, never awaited":      {func(s scene) { promote(s.masterState); s.record.Replicas = 0 }, grace},
		"promoted twice":               {func(s scene) { promote(s.masterState); s.former = "c" }, grace},
		"promoted, always awaited":     {func(s scene) { promote(s.masterState); s.now += 60_000; s.config.Replicas = 1 }, no},
		"promoted, one of two awaited": {func(s scene) { promote(s.masterState); s.now += 60_000; s.config.Replicas, s.record.Replicas = 1, 2 }, grace},
		"demoted and promoted again":   {func(s scene) { s.stream, s.former = "c", "b" }, grace},
		"no INFO, recent":              {func(s scene) { s.info, s.reconnected = info{denied: true}, true }, no},
		"no INFO, stale":               {func(s scene) { s.info, s.reconnected = info{denied: true}, true; s.now += 4000 }, grace},
		"no INFO, a replica is behind": {behind, grace},
		"no INFO, paused for that":     {func(s scene) { behind(s); s.graceEnd = t0 - 20_000 + grace }, no},
		"no INFO, reconnected since":   {func(s scene) { behind(s); s.graceEnd, s.lastBeat = t0-20_000+grace, t0-1000 }, grace},
		"upgraded":                     {func(s scene) { s.hasGraceKey, s.record = false, record{} }, no},
		"upgraded just after a flush":  {func(s scene) { s.hasGraceKey, s.record, s.firstFence = false, record{}, (t0-3000)*1000 }, 7000},
	} {
		s, h, config := steady(), history{}, defaults
		c.change(scene{&s, &h, &config})
		if got := max(s.pause(h, config).until-s.now, 0); got != c.want {
			t.Errorf("%s: a pause of %d ms, want %d", name, got, c.want)
		}
	}
}

// beat moves the time on, and applies a heartbeat.
func (s *masterState) beat(after int64, p probe) {
	s.now += after
	s.record = s.advance(p, defaults)
}

// Whenever the master has gone on without its replica, every copy of the record
// that the replica could have must make it pause.
func TestReplicaThatWasLeftBehindPauses(t *testing.T) {
	s := steady()
	copies := []record{s.record}
	for range 20 {
		s.beat(500, probe{acks: 0})
		copies = append(copies, s.record) // it may only be slow
		if s.record.awaited(s.now, 0, defaults) > 0 {
			if s.now-t0 >= promise {
				t.Fatalf("it is still awaited after %d ms", s.now-t0)
			}
			continue
		}
		for _, copied := range copies {
			promoted := s
			promote(&promoted)
			if promoted.record = copied; promoted.pause(history{}, defaults).until <= s.now {
				t.Fatalf("at %d ms it would not pause on %+v", s.now-t0, copied)
			}
		}
	}

	// Back again, it is trusted only once every locker must be awaiting it.
	for back := s.now + 1000; s.now < back+2*viewLife; {
		s.beat(1000, probe{acks: 1})
		promoted := s
		promote(&promoted)
		if pauses := promoted.pause(history{}, defaults).until > s.now; pauses != (s.now < back+viewLife) {
			t.Fatalf("%d ms after its return, pauses = %v", s.now-back, pauses)
		}
	}
}

func TestNewReplicaHoldsNobodyUpWhileItLoads(t *testing.T) {
	s := steady()
	s.replicas = 2
	for range 10 {
		if s.beat(1000, probe{acks: 1}); s.record.awaited(s.now, 1, defaults) != 1 {
			t.Fatalf("%+v", s.record)
		}
	}
	if s.record.Replicas != 2 || s.record.Until > s.now {
		t.Fatalf("%+v promises a replica that has never answered", s.record)
	}
}

func TestLoneMasterGoesOnOnlyWhileMostSentinelsNameIt(t *testing.T) {
	s := steady()
	leaseLimit := func() time.Duration {
		h, _ := s.record.leaseLimit(s.now, s.record.awaited(s.now, 0, defaults), defaults.Grace)
		return h
	}
	s.beat(0, probe{acks: 1, sentinels: 3})
	s.beat(0, probe{acks: 1, sentinels: 1}) // two are away for a while
	if s.beat(4000, probe{sentinels: 1, hellos: []int64{t0 + 4000}}); leaseLimit() != 0 {
		t.Fatalf("a leaseLimit of %v for one that hears one of three", leaseLimit())
	}
	if s.beat(0, probe{hellos: []int64{t0 + 2000, t0 + 2900}}); leaseLimit() != 0 {
		t.Fatalf("a leaseLimit of %v by hellos from before the promise ran out", leaseLimit())
	}
	if s.beat(1000, probe{hellos: []int64{t0 + 4900, t0 + 4000}}); leaseLimit() != 9*time.Second {
		t.Fatalf("a leaseLimit of %v, want the grace period from the older hello", leaseLimit())
	}
	if s.beat(time.Hour.Milliseconds(), probe{hellos: []int64{s.now + time.Hour.Milliseconds()}}); leaseLimit() > 0 || s.record.Replicas != 1 {
		t.Fatalf("%+v has forgotten who is missing", s.record)
	}
}

// The one that falls silent may have been promoted, and would lack every mark from then on.
func TestLastReplicaIsAwaitedEvenWhileAnotherIsMissing(t *testing.T) {
	s := steady()
	s.record.Replicas = 2
	named := func(acks int) probe { return probe{acks: acks, sentinels: 1, hellos: []int64{s.now}} }
	for range 10 {
		s.beat(1000, named(1))
	}
	if s.beat(1000, named(0)); s.record.awaited(s.now, 0, defaults) != 1 {
		t.Fatalf("%+v goes on alone at once", s.record)
	}
	s.beat(promise, named(0)) // its hello is from before that wait was over
	if limit, _ := s.record.leaseLimit(s.now, s.record.awaited(s.now, 0, defaults), defaults.Grace); limit > 0 {
		t.Fatalf("%+v goes on by an old hello", s.record)
	}
	s.beat(1000, named(0))
	if limit, _ := s.record.leaseLimit(s.now, 0, defaults.Grace); limit <= 0 || s.record.awaited(s.now, 0, defaults) != 0 {
		t.Fatalf("%+v does not go on", s.record)
	}
}

func TestMasterIsConfirmedWhenTheOtherSentinelsAreNoMajority(t *testing.T) {
	for sentinels, enough := range map[int]int{1: 1, 2: 2, 3: 2, 4: 2, 5: 3, 6: 3} {
		for heard := range sentinels + 1 {
			s := steady()
			s.beat(1000, probe{sentinels: sentinels, hellos: slices.Repeat([]int64{t0}, heard)})
			if confirmed := s.record.Confirmed == t0; confirmed != (heard >= enough) {
				t.Errorf("with %d of %d, confirmed = %v", heard, sentinels, confirmed)
			}
		}
	}
}

func TestOnlyAPromotionUnderThePromiseConfirmsANewMaster(t *testing.T) {
	for name, c := range map[string]struct {
		change    func(*masterState)
		confirmed bool
	}{
		"promoted under the promise": {promote, true},
		"promoted, and found late":   {func(s *masterState) { promote(s); s.now += 8000 }, false},
		"restarted":                  {func(s *masterState) { promote(s); s.uptime = 0 }, false},
		"another server":             {func(s *masterState) { s.runID, s.replicas = "B", 0 }, false},
	} {
		s := steady()
		c.change(&s)
		s.beat(0, probe{})
		if limit, _ := s.record.leaseLimit(s.now, 0, defaults.Grace); (limit > 0) != c.confirmed {
			t.Errorf("%s: leases count for %v", name, limit)
		}
	}
}
