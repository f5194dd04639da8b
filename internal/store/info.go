package store

import (
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

// info is what a server says of itself, in INFO.
type info struct {
	runID     string        // new with each process; "" if the server does not say
	uptime    time.Duration // at least this, and less than two seconds more
	stream    string        // the id of its replication stream
	former    string        // the stream that it followed before its promotion, if any
	isReplica bool
	replicas  int    // those that are connected, in whatever state
	policy    string // how it evicts, or "" if it cannot
	denied    bool   // the user may not ask
}

func parseInfo(text string, err error) info {
	fields := map[string]string{}
	for line := range strings.Lines(text) {
		name, value, _ := strings.Cut(strings.TrimSpace(line), ":")
		fields[name] = value
	}
	number := func(name string) int { n, _ := strconv.Atoi(fields[name]); return max(n, 0) }
	i := info{
		runID: fields["run_id"],
		// Redis subtracts two times in whole seconds, so its figure can run ahead by one.
		uptime:    time.Duration(number("uptime_in_seconds")-1) * time.Second,
		stream:    fields["master_replid"],
		isReplica: fields["role"] == "slave" || fields["role"] == "replica",
		replicas:  number("connected_slaves"),
		denied:    redis.IsPermissionError(err),
	}
	if former := fields["master_replid2"]; strings.Trim(former, "0") != "" {
		i.former = former
	}
	if policy := fields["maxmemory_policy"]; policy != "noeviction" && fields["maxmemory"] != "0" {
		i.policy = policy
	}
	return i
}

// blind says whether INFO cannot tell one server process from another.
func (i info) blind() bool { return i.runID == "" }

// mayEvict says whether keys that have a TTL can be evicted, for all that the user may know.
func (i info) mayEvict() bool { return i.policy != "" || i.denied }

// evictsAnything says whether even a key with no TTL can be evicted.
func (i info) evictsAnything() bool {
	return i.policy != "" && !strings.HasPrefix(i.policy, "volatile-")
}
