package core_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

// shortGrace is for tests that wait out a grace period.
const shortGrace = 5 * time.Second

// sitsOut restarts a server under a holder. The holder must learn of it, and
// nobody may enter before a holder that had not could have stopped.
func (w *world) sitsOut(key string, restart func()) {
	w.Helper()
	holder, idle := w.warm(core.WithGracePeriod(shortGrace)), w.warm(core.WithGracePeriod(shortGrace))
	w.inspect(idle, key) // on a cluster, it may not have reached this key's master yet
	asked := time.Now()
	lock := w.hold(holder, key, longTTL)
	restart()

	w.until("the idle locker sees the restart", func() bool {
		_, err := idle.Acquire(background, key)
		w.is(err, core.ErrUnavailable)
		return strings.Contains(err.Error(), "grace period")
	})
	w.refused(core.ErrUnavailable, idle, key, core.FailOpen())
	w.loses(lock)
	next := w.eventuallyHold(idle, key)
	if time.Since(asked) < shortGrace || next.Fence() <= lock.Fence() {
		w.Fatalf("fence %d after %d, granted %v later", next.Fence(), lock.Fence(), time.Since(asked))
	}
}

func TestRestartIsSatOut(t *testing.T) {
	r := newRig(t)
	r.sitsOut("k", r.server.Restart)
}

func TestHoldersLearnOfARestartAtOnce(t *testing.T) {
	r := newRig(t)
	l := r.warm(core.WithGracePeriod(time.Hour)) // so that no renewal is due
	lock, waiter := r.hold(l, "k", longTTL), r.join(l, "k", longTTL, core.FailOpen(), core.Wait(3*time.Second))
	r.server.Restart()
	r.loses(lock)
	r.result(waiter, core.ErrUnavailable)

	// The word spreads to a process that starts now, and to format version 1.
	r.until("the restart is on record", func() bool { return r.clients[0].Exists(background, r.prefix+"%rl:closed").Val() == 1 })
	r.refused(core.ErrUnavailable, r.locker(), "k", core.TTL(shortTTL))
}

func TestRestartFromAnOldSnapshotIsNoticed(t *testing.T) {
	r := newRig(t)
	l := r.warm()
	r.each("save")
	lock := r.hold(l, "k", longTTL)
	r.server.Restart()
	r.loses(lock)
	r.refused(core.ErrUnavailable, l, "k")
	r.is(lock.Release(), core.ErrLost)
}

func TestNewProcessDistrustsASnapshotThatLooksRecent(t *testing.T) {
	r := newRig(t)
	l := r.proxied.warm()
	r.each("save")
	r.hold(l, "k", longTTL)
	r.proxy.Cut()
	r.proxy.CloseConns()
	r.server.Restart()
	r.refused(core.ErrUnavailable, r.locker(), "k")
	r.proxy.Heal()
}

func TestRestartThatKeepsItsDataKeepsItsLocks(t *testing.T) {
	r := newRig(t, "--appendonly", "yes", "--appendfsync", "always")
	l := r.warm(core.WithGracePeriod(shortGrace))
	lock := r.hold(l, "k", longTTL)
	r.server.Restart()
	r.eventuallyHold(l, "other")
	r.refused(core.ErrBusy, r.locker(), "k")
	r.is(lock.Release(), nil)
}

func TestServerWithoutReplicasPaysNothing(t *testing.T) {
	r := newRig(t)
	waits := r.proxy.Count("\r\nwait\r\n")
	if r.proxied.warm(); waits() > 0 {
		t.Fatalf("%d WAITs", waits())
	}
}

func TestReplicaMustAcknowledge(t *testing.T) {
	r := newRig(t)
	replica := redistest.Replica(t, r.server)
	timeout := core.WithTimeout(time.Second)
	auto, strict, off := r.warm(timeout), r.warm(timeout, core.WithReplicas(1)), r.warm(core.WithReplicas(0))
	renewing := r.hold(auto, "renewing", core.TTL(shortTTL))
	if replica.Client().Exists(background, r.prefix+"renewing").Val() != 1 {
		t.Fatal("the grant counted before the replica had it")
	}
	handed := r.hold(off, "handed")
	waiter := r.join(strict, "handed", core.Wait(2*time.Second))

	replica.Freeze()
	r.is(handed.Release(), nil)
	r.refused(core.ErrUnavailable, auto, "k", longTTL, core.FailOpen())
	r.eventuallyHold(off, "k") // it was undone
	r.loses(renewing)
	r.result(waiter, core.ErrUnavailable)

	replica.Kill()
	r.eventuallyHold(auto, "alone")
	r.refused(core.ErrUnavailable, strict, "strict")
}

// survivesFailover kills the master of a held key.
func (w *world) survivesFailover(master *redistest.Server) {
	w.Helper()
	a, b := w.warm(core.WithTimeout(time.Second)), w.warm(core.WithTimeout(time.Second))
	lock, waiter := w.eventuallyHold(a, "{k}", longTTL), w.join(b, "{k}", longTTL, core.Wait(time.Hour))
	master.Kill()
	w.eventuallyHold(b, "{k}other")
	w.eventuallyHold(a, "{k}third")
	w.stillWaits(waiter)
	w.is(lock.Release(), nil)
	if next := w.result(waiter, nil); next.Fence() <= lock.Fence() {
		w.Fatalf("fence %d after %d", next.Fence(), lock.Fence())
	}
}

func TestSentinelFailoverKeepsLocks(t *testing.T) {
	t.Parallel()
	set := redistest.Sentinel(t)
	single(set.Client()).world(t).survivesFailover(set.Master())
}

func TestPlannedFailoverLosesNoGrant(t *testing.T) {
	t.Parallel()
	set := redistest.Sentinel(t)
	w := single(set.Client()).world(t)
	l, old := w.warm(core.WithTimeout(time.Second)), set.Master()
	sentinel := redis.NewSentinelClient(&redis.Options{Addr: set.Addrs()[0]})
	defer sentinel.Close()
	w.is(sentinel.Failover(background, redistest.MasterName).Err(), nil)
	promoted := set.Nodes[1-slices.Index(set.Nodes, old)].Client()
	var locks []*core.Lock
	w.until("the new master grants", func() bool {
		switched := strings.Join(sentinel.GetMasterAddrByName(background, redistest.MasterName).Val(), ":") != old.Addr
		lock, err := l.Acquire(background, fmt.Sprint("k", prefixes.Add(1)), longTTL)
		if err == nil {
			locks = append(locks, lock)
		}
		return switched && err == nil
	})
	for _, lock := range locks {
		if promoted.Exists(background, w.prefix+lock.Key()).Val() == 0 {
			t.Errorf("the new master lacks %s", lock.Key())
		}
		w.is(lock.Release(), nil)
	}
}

func TestClusterFailoverKeepsLocks(t *testing.T) {
	t.Parallel()
	cluster := redistest.Cluster(t, 3, 1)
	single(cluster.Client()).world(t).survivesFailover(cluster.MasterFor("{k}"))
}

func TestSlotMigratesUnderHeldLocks(t *testing.T) {
	t.Parallel()
	cluster := redistest.Cluster(t, 3, 0)
	w := single(cluster.Client()).world(t)
	a, b, ttl := w.warm(), w.warm(), core.TTL(2*shortTTL)
	stays, moves, freed := w.hold(a, "{k}stays", ttl), w.hold(a, "{k}moves", ttl), w.hold(a, "{k}freed", longTTL)
	reader, waiter := w.hold(a, "{r}", ttl, core.Shared()), w.join(b, "{r}", ttl)

	// Exclusive holders outlast a slot that is stuck half way.
	migration := cluster.BeginMigration("{k}")
	migration.MoveKeys(w.prefix + "{k}moves")
	readers := cluster.BeginMigration("{r}")
	w.keeps(moves, 3*shortTTL)
	w.is(freed.Release(), nil)
	late := w.start(background, b, "{k}stays")
	readers.MoveKeys()
	w.keeps(reader, 3*shortTTL)
	migration.Finish()
	readers.Finish()

	w.hold(b, "{k}freed")
	w.stillWaits(waiter)
	w.stillWaits(late)
	w.is(errors.Join(stays.Release(), moves.Release(), reader.Release()), nil)
	w.result(late, nil)
	if next := w.result(waiter, nil); next.Fence() <= reader.Fence() {
		t.Fatalf("fence %d after %d", next.Fence(), reader.Fence())
	}
}

// A crowded batch spans its node's slots, and must stay out of one that moves.
func TestCrowdedBatchesRespectAMigratingSlot(t *testing.T) {
	t.Parallel()
	cluster := redistest.Cluster(t, 3, 0)
	w := single(cluster.Client()).world(t)
	a, b := w.warm(), w.warm(core.WithTimeout(time.Second))
	ahead := time.Now().Add(time.Hour).UnixMicro()
	w.is(w.hold(a, "item:1").Release(), nil)
	master := cluster.MasterFor(w.prefix + "item:1").Client()
	own := master.ClusterGetKeysInSlot(background, cluster.Slot(w.prefix+"item:1"), 10).Val()
	clock := own[slices.IndexFunc(own, func(name string) bool { return strings.HasSuffix(name, "clock") })]
	w.is(master.SetRange(background, clock, 0, fmt.Sprint(ahead)).Err(), nil)

	lock := w.hold(a, "item:0", append(items(100), core.TTL(2*shortTTL))...)
	if lock.FenceOf("item:1") <= ahead {
		t.Fatalf("fence %d in a slot whose clock was at %d", lock.FenceOf("item:1"), ahead)
	}
	migration := cluster.BeginMigration(w.prefix + "item:0")
	migration.MoveKeys()
	w.keeps(lock, 3*shortTTL)
	var crowd []core.Option
	for i := range 100 {
		crowd = append(crowd, core.AlsoLock(fmt.Sprint("other:", i)))
	}
	w.refused(core.ErrUnavailable, b, "item:0", crowd...)
	migration.Finish()
	w.is(lock.Release(), nil)
	w.empties()
}

func TestSpanningReleaseThatRedisRefusesIsRetried(t *testing.T) {
	t.Parallel()
	cluster := redistest.Cluster(t, 3, 0)
	w, nodes := single(cluster.Client()).world(t), quorumOf(cluster.Nodes...).world(t)
	lock := w.hold(w.warm(), "item:0", items(40)...)
	nodes.each("acl", "setuser", "default", "-del")
	w.is(lock.Release(), core.ErrUnavailable)
	nodes.each("acl", "setuser", "default", "+del")
	w.empties()
}

func TestMigrationNeitherFailsOpenNorKeepsADepartedWaiter(t *testing.T) {
	t.Parallel()
	cluster := redistest.Cluster(t, 3, 0)
	w := single(cluster.Client()).world(t)
	a, b := w.warm(), w.warm(core.WithTimeout(time.Second))
	lock := w.hold(a, "{k}", longTTL)
	ctx, cancel := context.WithCancel(background)
	waiter := w.start(ctx, b, "{k}", longTTL)
	w.until("it has queued", func() bool { return core.Waiters(b, "{k}") == 1 })
	migration := cluster.BeginMigration("{k}")
	migration.MoveKeys(w.prefix + "{k}")
	cancel()
	w.result(waiter, context.Canceled)
	w.refused(core.ErrUnavailable, b, "{k}", core.FailOpen())
	migration.Finish()
	w.is(lock.Release(), nil)
	w.empties()
}

func TestFullQuorumStillRenews(t *testing.T) {
	t.Parallel()
	w := quorumOf(threeServers(t)...).world(t)
	lock := w.hold(w.warm(), "k", core.TTL(shortTTL))
	w.each("config", "set", "maxmemory", 1)
	w.keeps(lock, 2*shortTTL)
}

func TestStalledShardHoldsUpNoOther(t *testing.T) {
	t.Parallel()
	cluster := redistest.Cluster(t, 3, 0)
	w := single(cluster.Client()).world(t)
	l, stalled := w.warm(), cluster.Nodes[0]
	var lost, kept []*core.Lock
	for i := range 20 {
		key := fmt.Sprint("k", i)
		if lock := w.hold(l, key, core.TTL(shortTTL)); cluster.MasterFor(w.prefix+key) == stalled {
			lost = append(lost, lock)
		} else {
			kept = append(kept, lock)
		}
	}
	stalled.Freeze()
	defer stalled.Thaw()
	w.loses(lost[0])
	w.keeps(kept[0], 2*shortTTL)
	for _, lock := range kept {
		w.is(lock.Release(), nil)
	}
}

func TestQuorumNeedsOnlyAMajority(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w := quorumOf(servers...).world(t)
	a, b := w.warm(), w.warm(core.WithTimeout(500*time.Millisecond))
	servers[0].Freeze()
	var lock *core.Lock
	w.beatsTheClientTimeout(func() {
		w.is(w.hold(a, "k", longTTL).Release(), nil)
		lock = w.hold(a, "k", core.TTL(shortTTL))
	})
	w.keeps(lock, shortTTL*3/2)
	w.refused(core.ErrBusy, b, "k")

	servers[1].Freeze()
	w.refused(core.ErrUnavailable, b, "partial", longTTL)
	w.loses(lock)
	servers[0].Thaw()
	servers[1].Thaw()
	w.is(lock.Release(), core.ErrLost)
	w.until("the partial grants are gone", func() bool {
		return !strings.Contains(strings.Join(w.leftovers(), " ")+" ", w.prefix+"partial ")
	})
}

func TestQuorumCountsANodeThatGrantsLate(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w := quorumOf(servers...).world(t)
	l := w.warm()
	servers[0].Freeze()
	lock := w.hold(l, "k", longTTL)
	servers[1].Freeze()
	defer servers[1].Thaw()
	released := make(chan error)
	go func() { released <- lock.Release() }()
	w.until("the release has begun", func() bool { return w.clients[2].Exists(background, w.prefix+"k").Val() == 0 })
	servers[0].Thaw()
	w.is(<-released, nil)
}

// One node of three is behind, as it can be when a majority has answered.
func TestOperatorsSeeWhatAQuorumAgreesOn(t *testing.T) {
	t.Parallel()
	w := quorumOf(threeServers(t)...).world(t)
	l, key := w.warm(), w.prefix+"k"
	lock := w.hold(l, "k", longTTL)
	var value string
	w.until("every node has the grant", func() bool {
		value = w.clients[0].Get(background, key).Val()
		return w.clients[1].Get(background, key).Val() == value && w.clients[2].Get(background, key).Val() == value
	})
	w.is(l.Revoke(background, "k", lock.Fence()), nil)
	w.is(w.clients[1].Set(background, key, value, 0).Err(), nil)
	if info := w.inspect(l, "k"); !info.Holders[0].Revoked {
		t.Errorf("%+v, want it revoked", info)
	}

	w.loses(lock)
	w.is(lock.Release(), core.ErrLost)
	w.empties()
	w.is(w.clients[1].Set(background, key, value, 0).Err(), nil)
	w.is(l.Revoke(background, "k", lock.Fence()), core.ErrNotHeld)
}

func TestQuorumListsAKeyThatANodeGetsLate(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w, proxy := quorumOf(servers...).world(t), redistest.Proxy(t, servers[1].Addr)
	w.clients[1] = dial(t, proxy.Addr)
	l, key := w.warm(), w.prefix+"k"
	for _, server := range servers[1:] {
		w.is(server.Client().Set(background, key, "theirs", 0).Err(), nil)
	}
	caught, deliver := proxy.Hold("scan")
	go func() {
		<-caught // the first node has been scanned
		w.clients[0].Set(background, key, "theirs", 0)
		deliver()
	}()
	listed := 0
	for _, err := range l.List(background, "k") {
		w.is(err, nil)
		listed++
	}
	if listed != 1 {
		t.Fatalf("the key was listed %d times", listed)
	}
}

func TestQuorumFencesRiseAcrossMajorities(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w := quorumOf(servers...).world(t)
	ahead := time.Now().Add(time.Hour).UnixMicro()
	w.is(w.clients[0].Set(background, w.prefix+"%rl:clock", strings.Repeat(fmt.Sprint(ahead), 4), 0).Err(), nil)
	servers[2].Freeze()
	first := w.hold(w.locker(), "k")
	w.is(first.Release(), nil)
	servers[2].Thaw()
	servers[0].Kill()
	if next := w.eventuallyHold(w.locker(), "k"); first.Fence() <= ahead || next.Fence() <= first.Fence() {
		t.Fatalf("fence %d after %d, with one clock at %d", next.Fence(), first.Fence(), ahead)
	}
}

func TestRestartedQuorumNodeSitsOut(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w := quorumOf(servers...).world(t)
	a, b := w.warm(), w.warm()
	w.inspect(b, "k")
	w.is(w.clients[2].Set(background, w.prefix+"k", "theirs", 0).Err(), nil)
	w.hold(a, "k", longTTL) // on nodes 0 and 1
	w.is(w.clients[2].Del(background, w.prefix+"k").Err(), nil)

	servers[1].Restart()
	w.until("it has been told", func() bool { return w.clients[1].Exists(background, w.prefix+"%rl:closed").Val() == 1 })
	w.refused(core.ErrBusy, b, "k") // nodes 1 and 2 would be a majority
	w.hold(b, "other")
}

// aclLine is the rule set of the first release, which has no INFO.
const aclLine = "~lock:* &lock:* +@read +@write +@scripting +@pubsub +@connection +time +wait -@dangerous"

func (w *world) addUser(server *redistest.Server, rules string) {
	w.is(server.Client().ACLSetUser(background, "shop", strings.Fields("on >secret resetchannels "+rules)...).Err(), nil)
}

func TestConfinedUserOnACluster(t *testing.T) {
	t.Parallel()
	cluster := redistest.Cluster(t, 3, 0)
	client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs(), Username: "shop", Password: "secret"})
	t.Cleanup(func() { _ = client.Close() })
	w := single(client).world(t)
	w.prefix = "lock:"
	for _, node := range cluster.Nodes {
		w.addUser(node, aclLine+" +cluster|slots")
	}
	w.handsOff()
	w.is(w.hold(w.locker(), "item:0", items(100)...).Release(), nil)
}

func TestConfinedUser(t *testing.T) {
	for name, rules := range map[string]string{"channels": aclLine, "no channels": strings.Replace(aclLine, "&lock:*", "resetchannels", 1)} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			replica := redistest.Replica(t, r.server)
			r.addUser(r.server, rules)
			client := redis.NewClient(&redis.Options{Addr: r.server.Addr, Username: "shop", Password: "secret"})
			defer client.Close()
			w := r.via(client)
			w.prefix, w.deaf = "lock:", name == "no channels"
			w.handsOff()

			// It cannot ask INFO, and still finds the replica.
			l := w.warm(core.WithTimeout(time.Second))
			r.until("a grant waits for the replica", func() bool {
				replica.Freeze()
				defer replica.Thaw()
				return errors.Is(l.Do(background, "k2", func(context.Context) error { return nil }), core.ErrUnavailable)
			})
		})
	}
}

func TestTLS(t *testing.T) {
	t.Parallel()
	single(redistest.RealTLS(t).Client()).world(t).handsOff()
}

// handsOff uses each kind of Redis command that a Locker sends.
func (w *world) handsOff() {
	w.Helper()
	a, b := w.warm(), w.warm()
	lock := w.hold(a, "k", core.Shared(), core.TTL(shortTTL))
	waiter := w.join(b, "k", core.TTL(shortTTL))
	w.keeps(lock, shortTTL)
	w.is(lock.Release(), nil)
	next := w.result(waiter, nil)
	for info, err := range a.List(background, "k") {
		w.is(err, nil)
		w.is(a.Revoke(background, info.Key, info.Holders[0].Fence), nil)
	}
	w.loses(next)
	w.is(next.Release(), core.ErrLost)
}

func TestStandbyWithAnOldSnapshotPausesHoweverLongItHasBeenUp(t *testing.T) {
	r := newRig(t)
	standby, settings := redistest.Real(t).Client(), []core.Setting{core.WithGracePeriod(time.Second), core.WithLocalRedis(false)}
	l := r.warm(settings...)
	for _, key := range []string{"clock", "grace", "master"} {
		key = r.prefix + "%rl:" + key
		r.is(standby.Restore(background, key, 0, r.clients[0].Dump(background, key).Val()).Err(), nil)
	}
	time.Sleep(3 * time.Second)
	first := r.hold(l, "k")
	r.server.Kill()
	r.eventuallyHold(r.via(standby).locker(settings...), "k")
	r.is(context.Cause(first.Context()), core.ErrLost)
}

// One after another, over this link, their waits would run out first.
func TestReadersThatWaitOnAQuorumEnterTogether(t *testing.T) {
	t.Parallel()
	servers := threeServers(t)
	w := quorumOf(servers...).world(t)
	var proxies []*redistest.FaultProxy
	for i, server := range servers {
		proxies = append(proxies, redistest.Proxy(t, server.Addr))
		w.clients[i] = dial(t, proxies[i].Addr)
	}
	l := w.warm()
	writer, readers := w.hold(l, "k"), make([]*attempt, 400)
	for i := range readers {
		readers[i] = w.start(background, l, "k", core.Shared())
	}
	w.until("all have queued", func() bool { return core.Waiters(l, "k") == len(readers) })
	for _, proxy := range proxies {
		proxy.SetDelay(50 * time.Millisecond)
	}
	w.is(writer.Release(), nil)
	for _, reader := range readers {
		w.result(reader, nil)
	}
	for _, proxy := range proxies {
		proxy.SetDelay(0)
	}
}
