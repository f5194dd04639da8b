package scenario

// A slot that changes its master brings along what the former one may have lost.

import (
	"slices"
	"testing"

	"github.com/routelock/routelock/internal/redistest"
)

// lastOfItsMaster gives key's master no other slot, so that it leaves the map with that one.
var lastOfItsMaster = topology{"the master's last slot", func(w *world) {
	cluster.start(w)
	w.cluster.Strip(redisKey)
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

// The snapshot has the slot's clock and grace key, so nothing in the slot shows the loss.
func TestSlotThatLeavesBeforeItsMasterIsPausedAdmitsNoSecondHolder(t *testing.T) {
	each(t, map[string]bool{"a new process": true, "one that was cut off": false}, func(t *testing.T, isNew bool) {
		on(t, []topology{cluster, lastOfItsMaster}, func(w *world) {
			w.grace = 2 * defaultGrace // the holder must outlast the restart and the migration
			holder, next := w.settled(w.process()), w.settled(w.process())
			w.do(w.masters(), "save")
			lock := w.hold(holder, key, longTTL)
			holder.cutOff()
			next.cutOff()
			w.master().Restart()
			w.cluster.Settle()
			w.cluster.Migrate(redisKey)
			if isNew {
				next = w.process()
			}
			next.reconnect()
			w.live(lock)
			w.hold(next, key)
		})
	})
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

func TestMasterOutOfReachDelaysOnlyANewSlotAndOnlyForTheGracePeriod(t *testing.T) {
	w := cluster.world(t)
	w.grace = shortGrace
	first := w.settled(w.process())
	const resident = "{d}" // in a slot that key's next master has always had
	migration := w.cluster.BeginMigration(redisKey)
	w.must(first.Close())
	migration.Finish()
	p := w.process()
	p.cutOff(migration.To)
	w.hold(p, resident)
	w.hold(p, key)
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
