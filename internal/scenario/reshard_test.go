package scenario

// A slot that changes its master brings along what the former one may have lost.

import (
	"slices"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

// lastOfItsMaster gives key's master no other slot, so that it leaves the map with that one.
var lastOfItsMaster = topology{"the master's last slot", func(w *world) {
	cluster.start(w)
	w.cluster.Strip(w.master(), redisKey)
}}

func TestPauseTravelsWithItsSlot(t *testing.T) {
	w := cluster.world(t)
	w.grace = failoverGrace
	holder, running := w.process(), w.serving(w.process())
	w.age(w.grace)
	w.hold(holder, key, longTTL)
	holder.cutOff()
	flush(w)
	w.pauses(running)
	w.cluster.Migrate(redisKey)
	w.hold(w.process(), key)
}

func TestPauseFollowsAGraceKeyThatHasLeftAheadOfItsSlot(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	holder, running := w.process(), w.serving(w.process())
	w.hold(holder, key, longTTL)
	migration := w.cluster.BeginMigration(redisKey)
	source := migration.From.Client()
	inSlot := source.ClusterGetKeysInSlot(background, w.cluster.Slot(redisKey), 100).Val()
	migration.MoveKeys(slices.DeleteFunc(inSlot, func(name string) bool { return name == redisKey })...)
	holder.cutOff()
	w.must(source.FlushAll(background).Err())
	w.until("the source is paused", func() bool { return mentions(running.Ready(background), paused) })
	migration.Finish()
	w.hold(running, key)
}

// forget has the holder take a key, and its master restart from an earlier snapshot while
// no process can see that. The snapshot has the slot's clock and grace key, so nothing in
// the slot shows the loss.
func (w *world) forget(holder *process, key string, others ...*process) {
	w.Helper()
	master := w.cluster.MasterFor(key)
	w.do([]*redistest.Server{master}, "save")
	w.hold(holder, key, longTTL)
	for _, p := range append(others, holder) {
		p.cutOff()
	}
	master.Restart()
	w.cluster.Settle()
}

func TestSlotThatLeavesBeforeItsMasterIsPausedAdmitsNoSecondHolder(t *testing.T) {
	each(t, map[string]bool{"a new process": true, "one that was cut off": false}, func(t *testing.T, isNew bool) {
		on(t, []topology{cluster, lastOfItsMaster}, func(w *world) {
			holder, next := w.settled(w.process()), w.settled(w.process())
			w.forget(holder, key, next)
			w.cluster.Migrate(redisKey)
			if isNew {
				next = w.process()
			}
			next.reconnect()
			w.hold(next, key)
		})
	})
}

// The new master has no record, and the one that it replaces has left the map.
func TestSlotThatGoesToANewMasterAdmitsNoSecondHolder(t *testing.T) {
	const inSlot8191 = "{42163}" // it has the record of key's master
	w := clusterWith("four masters", 4, 0).world(t)
	fresh := w.servers[3]
	w.cluster.Strip(w.master(), redisKey, inSlot8191)
	w.cluster.Strip(fresh)
	w.forget(w.settled(w.process()), key)
	w.cluster.MigrateTo(redisKey, fresh)
	w.cluster.Migrate(inSlot8191)
	w.hold(w.process(), key)
}

// The slot brings back the record that its master once kept there, which lists it.
func TestSlotThatReturnsAdmitsNoSecondHolder(t *testing.T) {
	const inSlot10921 = "{4812}"
	w := cluster.world(t)
	holder, first := w.settled(w.process()), w.cluster.MasterFor(inSlot10921)
	w.cluster.Migrate(inSlot10921)
	w.must(w.hold(holder, inSlot10921).Release())
	w.until("the first master has a record again", func() bool { return len(first.Client().Keys(background, "*master").Val()) > 0 })
	w.forget(holder, inSlot10921)
	w.cluster.MigrateTo(inSlot10921, first)
	w.hold(w.process(), inSlot10921)
}

// The former master is still the same process, and the promoted one never had a heartbeat.
func TestSlotThatLeavesAPromotedReplicaAdmitsNoSecondHolder(t *testing.T) {
	w := replicatedCluster.world(t)
	old := w.master()
	w.cluster.Strip(old, redisKey)
	holder, next := w.settled(w.process()), w.settled(w.process())
	replicas := old.ReplicasAmong(w.servers)
	old.Isolate()
	w.hold(holder, key, longTTL)
	holder.cutOff()
	next.cutOff()
	w.do(replicas, "cluster", "failover", "force")
	w.awaitFailover(old)
	old.Rejoin()
	w.cluster.Settle()
	w.cluster.Migrate(redisKey)
	next.reconnect()
	w.hold(next, key)
}

func TestMigrationFromAHealthyMasterPausesNothing(t *testing.T) {
	on(t, []topology{cluster, lastOfItsMaster}, func(w *world) {
		w.grace = 2 * patience // no pause would end in time
		running := w.settled(w.process())
		w.cluster.Migrate(redisKey)
		w.serving(running)
		w.serving(w.process())
	})
}

func TestMigrationWhileNoProcessRunsPausesNothing(t *testing.T) {
	w := cluster.world(t)
	w.grace = 2 * patience
	w.must(w.settled(w.process()).Close())
	w.cluster.Migrate(redisKey)
	w.serving(w.process())
}

// None of them saw the former master, and none lives for a grace period.
func TestShortLivedProcessesGetANewSlot(t *testing.T) {
	w := lastOfItsMaster.world(t)
	w.grace = shortGrace
	w.must(w.settled(w.process()).Close())
	w.cluster.Migrate(redisKey)
	w.eventually(func() error {
		p := w.process()
		defer p.Close()
		return w.probe(p)
	})
}

func TestMovingTheSlotOfAPrefixsHashTagCostsAGracePeriodAndIsNotReady(t *testing.T) {
	w := cluster.world(t)
	p := w.settled(w.process(core.WithPrefix(key)))
	w.age(defaultGrace)
	w.cluster.Migrate(key)
	w.until("it is not ready", func() bool { return mentions(p.Ready(background), "migrated") })
	w.settled(p)
	w.must(w.probe(p))
}

func TestMasterOutOfReachDelaysOnlyNewSlotsAndEachForOneGracePeriod(t *testing.T) {
	const resident, second = "{d}", "{29289}" // in a slot of key's next master, and in another of its present one
	w := cluster.world(t)
	p := w.settled(w.process())
	p.cutOff(w.servers[1:]...)
	w.cluster.Migrate(redisKey)
	w.unavailable(w.refusal(p, key), "migrated")
	w.cluster.Migrate(second)
	w.must(w.hold(p, resident).Release())
	w.must(w.refusal(p, second, core.Wait(defaultGrace+4*time.Second)))
}

func TestMigrationToAMasterOutOfReachProlongsNoPause(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	p := w.settled(w.process())
	const neighbour = "{c}" // in a lower slot of the same master
	migration := w.cluster.BeginMigration(redisKey)
	p.cutOff(slices.DeleteFunc(w.cluster.Masters(), func(s *redistest.Server) bool { return s == migration.To })...)
	w.must(w.cluster.MasterFor(neighbour).Client().FlushAll(background).Err())
	w.hold(p, neighbour)
}
