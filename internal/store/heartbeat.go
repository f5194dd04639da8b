package store

import (
	"context"
	"errors"
	"regexp"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

const (
	heartbeat = time.Second
	// retryPause spaces the attempts to reach a server that is away.
	retryPause = 50 * time.Millisecond
	// replicaProbe is how long a replica has to show itself where INFO is refused.
	replicaProbe = 50 * time.Millisecond
	// replicaMemory is how long a master that has lost its replicas still needs
	// one. In a planned failover the replica leaves first, to be promoted, and
	// what the old master grants until its clients follow would be lost.
	replicaMemory = 4 * time.Second
)

// beat surveys the server until ctx ends, also while no lock is in use: a
// locker can notice a loss only of data that it has seen.
func (n *node) beat(ctx context.Context) {
	for warned := false; ; {
		rest, err := heartbeat, n.survey()
		n.away.Store(err != nil)
		switch {
		case errors.Is(err, redis.ErrClosed):
			return
		case err != nil:
			rest = retryPause
		case !warned:
			warned = true
			n.warnOfEviction(ctx)
		}
		if !pause(ctx, rest, n.beatNow) {
			return
		}
	}
}

// survey counts the replicas, reads the clock, and trades history with the
// other lockers.
func (n *node) survey() error {
	ctx, cancel := context.WithTimeout(context.Background(), n.Timeout)
	defer cancel()
	if err := n.countReplicas(ctx); err != nil {
		return err
	}
	if n.cluster {
		if err := n.changeWitness(); err != nil {
			return err
		}
	}

	h, start := n.history.Load(), spec.Now()
	switch err := n.read(h); {
	case err != nil && !isRedirection(err):
		return err
	case err == nil && n.cluster:
		n.witnesses.record(h)
	}
	n.heartbeat(spec.Now() - start)

	lease, closeFor := h.report()
	keys := []string{n.own(h.slot, "longest"), n.own(h.slot, "closed")}
	reply, err := historyScript.Run(ctx, n.client, keys, millis(lease), millis(closeFor)).Slice()
	if len(reply) == 2 {
		h.learn(lease, duration(reply[0]), duration(reply[1]))
	} else if !isRefusal(err) { // a full server or a migrating slot can still serve locks
		return err
	}
	n.surveyed.Store(true)
	return nil
}

// A sighting says that a master had a replica.
type sighting struct {
	master string // its replication id, which a promotion changes; "" without INFO
	at     spec.Instant
}

var replicationID = regexp.MustCompile(`master_replid:\w+`)

func (n *node) countReplicas(ctx context.Context) error {
	if n.Replicas != AutoReplicas {
		n.replicas.Store(int64(n.Replicas))
		return nil
	}
	info, err := n.ask(ctx, "info", "replication").Text()
	present := strings.Contains(info, "state=online")
	if isRefusal(err) {
		var acks int64
		acks, err = n.ask(ctx, "wait", 1, millis(min(replicaProbe, n.Timeout/4))).Int64()
		present = acks > 0
	}
	if err != nil && !isRefusal(err) {
		signal(n.remap)
		return err
	}
	now := sighting{master: replicationID.FindString(info), at: spec.Now()}
	if present {
		n.replicated.Store(&now)
	}
	var replicas int64
	if last := n.replicated.Load(); last != nil && last.master == now.master && now.at < last.at+replicaMemory {
		replicas = 1
	}
	n.replicas.Store(replicas)
	return nil
}

var evicting = regexp.MustCompile(`maxmemory_policy:((?:volatile|allkeys)-\w+)`)

func (n *node) warnOfEviction(ctx context.Context) {
	info, _ := n.ask(ctx, "info", "memory").Text() // the server need not tell
	if policy := evicting.FindStringSubmatch(info); policy != nil {
		n.Log.Warn("routelock: this eviction policy can drop live locks; set maxmemory-policy to noeviction",
			"policy", policy[1], "redis", n.client.Options().Addr)
	}
}

// ask sends one command, once.
func (n *node) ask(ctx context.Context, args ...any) *redis.Cmd {
	cmd := redis.NewCmd(ctx, args...)
	_ = n.client.Process(ctx, once{cmd}) // the command keeps the error
	return cmd
}

// isRefusal says whether err is Redis's own answer, and not a lack of one.
func isRefusal(err error) bool {
	var server redis.Error
	return errors.As(err, &server)
}
