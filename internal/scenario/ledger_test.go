package scenario

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

// These tests are of servers that begin or cease to evict.

// earlierKeys is enough for some to be evicted: Redis samples its victims, and could miss a few.
const earlierKeys = 20

func earlier(kind string, i int) string { return fmt.Sprint(key, kind, ":", i) }

func (w *world) markEarlierKeys(p *process) {
	for i := range earlierKeys {
		w.markDone(p, earlier("done", i))
	}
}

// earlierKeysAre checks that p is refused each earlier key of that kind, with that error.
func (w *world) earlierKeysAre(p *process, kind string, want error) {
	w.Helper()
	for i := range earlierKeys {
		w.is(w.refusal(p, earlier(kind, i)), want)
	}
}

// awaitLedger waits until one of the master's ledgers has that many entries.
func (w *world) awaitLedger(master *redistest.Server, entries int64) {
	client := master.Client()
	w.until("the ledger has them", func() bool {
		return slices.ContainsFunc(client.Keys(background, "*ledger").Val(), func(ledger string) bool {
			return client.HLen(background, ledger).Val() >= entries
		})
	})
}

// awaitBackfilled waits until the master's record says that its ledger is complete.
func (w *world) awaitBackfilled(master *redistest.Server) {
	client := master.Client()
	w.until("it is backfilled", func() bool {
		return slices.ContainsFunc(client.Keys(background, "*%rl:*master").Val(), func(record string) bool {
			return strings.Contains(client.Get(background, record).Val(), "backfilled")
		})
	})
}

// evictAfterBackfill awaits the ledger, fills the master, and checks that the earlier keys are still done.
func (w *world) evictAfterBackfill(master *redistest.Server, entries int64) {
	w.awaitLedger(master, entries)
	master.FillCache(key + "cache:")
	w.earlierKeysAre(w.serving(w.process()), "done", core.ErrDone)
}

func TestLimitThatIsSetLaterEvictsNoEarlierLockOrMark(t *testing.T) {
	on(t, []topology{single, cluster}, func(w *world) {
		holder := w.serving(w.process())
		w.markEarlierKeys(holder)
		for i := range earlierKeys {
			w.hold(holder, earlier("held", i), longTTL)
		}
		w.limitMemory("volatile-ttl")
		w.evictAfterBackfill(w.master(), 2*earlierKeys)
		w.earlierKeysAre(w.newcomer(), "held", core.ErrBusy)
	})
}

func TestLimitThatIsSetWhileNoLockerRunsEvictsNoEarlierMark(t *testing.T) {
	w := single.world(t)
	first := w.serving(w.process())
	w.markEarlierKeys(first)
	w.must(first.Close())
	w.limitMemory("volatile-ttl")
	w.serving(w.process())
	w.evictAfterBackfill(w.master(), earlierKeys)
}

func TestPromotedReplicaWithALimitEvictsNoEarlierMark(t *testing.T) {
	w := clusterWith("cluster", 1, 1).world(t)
	w.grace = failoverGrace
	p, old := w.serving(w.process()), w.master()
	w.markEarlierKeys(p)
	replicas := old.ReplicasAmong(w.servers)
	replicas[0].LimitMemory("volatile-ttl")
	w.do(replicas, "cluster", "failover")
	w.evictAfterBackfill(w.awaitFailover(old), earlierKeys)
}

func TestBackfillThatFailsIsTriedAgain(t *testing.T) {
	w := single.world(t)
	proxy := redistest.Proxy(t, w.servers[0].Addr)
	w.markEarlierKeys(w.serving(w.processAt(proxy.Addr)))
	dropped := proxy.DropReply("scan")
	w.limitMemory("volatile-ttl")
	<-dropped
	w.evictAfterBackfill(w.master(), earlierKeys)
}

func TestBackfillFindsTheMarksOfALockerThatHearsOfTheLimitLater(t *testing.T) {
	w := single.world(t)
	prompt, late := w.serving(w.process()), w.serving(w.process())
	w.must(late.Ready(background)) // its next heartbeat is a second away
	w.limitMemory("volatile-ttl")
	w.must(prompt.Ready(background))
	w.until("the first scan", func() bool { return w.scans() != "" })
	w.markEarlierKeys(late)
	w.must(late.Close())
	w.evictAfterBackfill(w.master(), earlierKeys)
}

func (w *world) scans() string { return w.stat(w.master().Client(), "cmdstat_scan") }

func TestNewLockerDoesNotScanAServerWhoseLedgerIsComplete(t *testing.T) {
	each(t, map[string]bool{"limited from the start": true, "limited later": false}, func(t *testing.T, fromTheStart bool) {
		w := single.world(t)
		if fromTheStart {
			w.limitMemory("volatile-ttl")
		}
		w.markEarlierKeys(w.serving(w.process()))
		before := ""
		if !fromTheStart {
			w.limitMemory("volatile-ttl")
			w.awaitBackfilled(w.master())
			before = w.scans()
		}
		w.must(w.serving(w.process()).Ready(background))
		if after := w.scans(); after != before {
			t.Errorf("scans: %q, and then %q", before, after)
		}
	})
}

func TestMigratingSlotHoldsUpNoOtherSlotsBackfill(t *testing.T) {
	const many = 600 // more than one page of the scan
	w := cluster.world(t)
	w.grace = shortGrace
	p, master := w.settled(w.process()), w.master()
	other := ""
	for i := 0; other == "" || w.cluster.MasterFor(other) != master; i++ {
		other = fmt.Sprint("{", i, "}")
	}
	w.markEarlierKeys(p)
	for i := range many {
		w.markDone(p, fmt.Sprint(other, i))
	}
	w.cluster.BeginMigration(redisKey)
	w.limitMemory("volatile-ttl")
	w.awaitLedger(master, many)
}

func TestSlotThatArrivesAfterItsNewMastersBackfillGetsAnother(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	w.markEarlierKeys(w.settled(w.process()))
	migration := w.cluster.BeginMigration(redisKey)
	w.limitMemory("volatile-ttl")
	w.awaitBackfilled(migration.To)
	migration.Finish()
	w.evictAfterBackfill(migration.To, earlierKeys)
}

func TestSlotThatArrivesLongAfterTheLedgerBeganCostsNoScan(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	w.limitMemory("volatile-lru")
	first := w.settled(w.process())
	w.markEarlierKeys(first)
	w.must(first.Close())
	since := regexp.MustCompile(`"ledgerSince":\d+`)
	aDayAgo := fmt.Sprint(`"ledgerSince":`, time.Now().Add(-24*time.Hour).UnixMilli())
	for _, s := range w.servers {
		client := s.Client()
		for _, record := range client.Keys(background, "*%rl:*master").Val() {
			w.must(client.Set(background, record, since.ReplaceAllString(client.Get(background, record).Val(), aDayAgo), 0).Err())
		}
	}

	p := w.settled(w.process())
	w.cluster.Migrate(redisKey)
	w.earlierKeysAre(w.serving(p), "done", core.ErrDone)
	w.must(p.Ready(background))
	if scans := w.scans(); scans != "" {
		t.Error("its new master was scanned:", scans)
	}
}

func TestBackfillEndsWhenTheOnlySlotLeavesItsMaster(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	w.settled(w.process(core.WithPrefix(key)))
	former := w.cluster.MasterFor(key).Client()
	w.limitMemory("volatile-ttl")
	w.until("the first scan", func() bool { return w.stat(former, "cmdstat_scan") != "" })
	w.awaitBackfilled(w.cluster.Migrate(key).To)
	w.awaitLast(former, "scan", 4*time.Second) // longer than the pause between two
}

func TestOneLockerScansForAll(t *testing.T) {
	const lockers = 8
	w := single.world(t)
	for range lockers {
		w.serving(w.process())
	}
	w.limitMemory("volatile-ttl")
	w.awaitBackfilled(w.master())
	var calls int // each is a whole pass, as the server has few keys
	if _, err := fmt.Sscanf(w.scans(), "calls=%d", &calls); err != nil || calls >= lockers {
		t.Errorf("%d lockers made %d scans (%v)", lockers, calls, err)
	}
}

func TestAnotherLockerFinishesTheBackfillOfOneThatHasGone(t *testing.T) {
	w := single.world(t)
	first := w.serving(w.process())
	w.limitMemory("volatile-ttl")
	w.until("the first scan", func() bool { return w.scans() != "" })
	w.must(first.Close())
	w.serving(w.process())
	w.awaitBackfilled(w.master())
}

func TestLimitThatIsSetLaterBringsBackNoMarkThatAQuorumRevoked(t *testing.T) {
	w := quorum.world(t)
	w.grace = shortGrace
	p, admin := w.settled(w.process()), w.settled(w.process())
	present, away := w.servers[:2], w.servers[2].Client()
	w.markEarlierKeys(p)
	w.until("every node has the marks", func() bool { return len(away.Keys(background, "*done:*").Val()) == earlierKeys })
	admin.cutOff(present...)
	for i := range earlierKeys {
		w.must(admin.Revoke(background, earlier("done", i), w.inspect(p, earlier("done", i)).Holders[0].Fence))
	}
	w.limitMemory("volatile-ttl")
	for _, s := range present {
		w.awaitBackfilled(s)
		s.FillCache(key + "cache:")
	}
	for i := range earlierKeys {
		w.must(w.refusal(p, earlier("done", i), core.KeepOnSuccess(time.Hour)))
	}
}

func TestWhatWasEvictedStaysWhenTheLimitIsLifted(t *testing.T) {
	w := single.world(t)
	w.limitMemory("volatile-ttl")
	holder, rival := w.serving(w.process()), w.serving(w.process())
	w.markEarlierKeys(holder)
	for i := range earlierKeys {
		w.hold(holder, earlier("held", i), longTTL)
	}
	w.fillCache()
	w.do(w.servers, "config", "set", "maxmemory", "0")
	w.must(rival.Ready(background))
	for _, p := range []*process{rival, w.newcomer()} {
		w.earlierKeysAre(p, "held", core.ErrBusy)
		w.earlierKeysAre(p, "done", core.ErrDone)
	}
}

func TestWhatWasEvictedStaysWhenItsSlotMovesToAMasterWithoutALimit(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	w.master().LimitMemory("volatile-ttl")
	p := w.settled(w.process())
	w.markEarlierKeys(p)
	w.master().FillCache(key + "cache:")
	w.cluster.BeginMigration(redisKey).Finish()
	for _, p := range []*process{w.serving(p), w.serving(w.process())} {
		w.earlierKeysAre(p, "done", core.ErrDone)
	}
}

func TestLockThatIsReleasedWhileTheLimitIsLiftedStaysFree(t *testing.T) {
	w := single.world(t)
	w.limitMemory("volatile-ttl")
	p := w.serving(w.process())
	lock := w.hold(p, key, longTTL)
	w.do(w.servers, "config", "set", "maxmemory", "0")
	w.must(p.Ready(background))
	w.must(lock.Release())
	w.limitMemory("volatile-ttl")
	w.must(p.Ready(background))
	w.must(w.refusal(p, key))
}

// A locker without INFO assumes that Redis evicts. Others hear of its ledger at their next heartbeat.
func TestLedgerDoesNotBringBackWhatALockerWithoutOneHasEnded(t *testing.T) {
	w := single.world(t)
	plain := w.serving(w.process())
	keeper := w.serving(w.confine(allButInfo)())
	token, err := w.hold(keeper, key+"parked").Park(time.Hour)
	w.must(err)
	w.markDone(keeper, key+"done")

	resumed, err := plain.Resume(background, token)
	w.must(err)
	w.must(resumed.Release())
	w.must(plain.Revoke(background, key+"done", w.inspect(plain, key+"done").Holders[0].Fence))

	if again, err := keeper.Resume(background, token); err == nil {
		t.Error("the token was resumed twice")
		_ = again.Release()
	}
	w.must(w.refusal(keeper, key+"parked"))
	w.must(w.refusal(keeper, key+"done"))
}

func TestLockersWithAndWithoutInfoPauseNothing(t *testing.T) {
	on(t, []topology{single, cluster}, func(w *world) {
		plain := w.settled(w.process())
		blind := w.settled(w.confine(allButInfo)())
		for range 3 {
			time.Sleep(500 * time.Millisecond) // long enough for a heartbeat to rewrite the record
			for _, p := range []*process{blind, plain} {
				w.must(p.Ready(background))
				w.must(w.probe(p))
			}
		}
	})
}
