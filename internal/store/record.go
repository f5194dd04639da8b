package store

import (
	"cmp"
	"encoding/json"
	"slices"
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// This file keeps the record that pause.go goes by, and says what it asks of a write on
// a master that may have been replaced. It too does no I/O, and its times are Redis's, in ms.

const (
	// promise is how far ahead lockers bind themselves to await every replica.
	promise = 3000
	// viewLife is how long a locker may act on what one heartbeat told it.
	viewLife = 3000
	// forgetReplica is how long a replica that has gone is still counted.
	forgetReplica = 10 * 60 * 1000
)

// A record is what all lockers keep in Redis about their master. Replicas get it
// with everything else, so a promoted one can be judged by its own copy.
type record struct {
	Server string `json:"server"` // the run id of the master
	Stream string `json:"stream"` // its replication id
	Beat   int64  `json:"beat"`   // when this was written; 0 if there is no record

	// From From until Until, no write counts before this many Replicas have it.
	// Heartbeats move Until on for as long as they all keep up. So one that falls
	// behind holds everyone up only until then, and its copy shows as much.
	Replicas int   `json:"replicas"`
	From     int64 `json:"from"`
	Until    int64 `json:"until"`

	// While one of them is missing there is no such promise. But the Acking others are
	// still awaited until AckingUntil, as one that falls silent may have been promoted.
	Acking      int   `json:"acking,omitempty"`
	AckingUntil int64 `json:"ackingUntil,omitempty"`

	// Missed says that a promise has lapsed for want of a replica. Replicas are only counted,
	// so one that comes later may be taking the place of one that was promoted. They then
	// confirm nothing until the sentinels, or the cluster's masters, have.
	Missed bool `json:"missed,omitempty"`

	// Confirmed is when the master was last known not to have been replaced: all
	// its replicas still followed it, or so many of those who could replace it named
	// it that the rest were no majority.
	Confirmed int64 `json:"confirmed"`
	// Sentinels is the most that have been heard at once. Without it, a locker on
	// the small side of a split would hear one of one.
	Sentinels int `json:"sentinels,omitempty"`

	ledgerState // see ledger.go
	territory   // on a cluster; see arrival.go
}

// parseRecord returns no record for a text that is not one.
func parseRecord(encoded string) (r record) {
	if encoded == "" || json.Unmarshal([]byte(encoded), &r) != nil {
		return record{}
	}
	return r
}

// describes says whether the record was written under this master. A stream also
// changes when a first replica connects, but then there is no former one. A locker
// without INFO must assume so, also of a record from one that has INFO.
func (r record) describes(i info) bool {
	return r.Beat > 0 && (i.blind() || r.Server == i.runID && (r.Stream == i.stream || i.former == ""))
}

// follows says whether this master was promoted from the one that wrote the record.
func (i info) follows(r record) bool { return i.former != "" && i.former == r.Stream }

// isReplicated says whether every write that has counted by now is on every replica.
func (r record) isReplicated(now int64, config spec.Redis) bool {
	return r.Replicas > 0 && (config.Replicas >= r.Replicas || r.Beat >= r.From && now < r.Until)
}

// A probe is what a heartbeat learnt after reading the masterState, mostly by writing to the master.
type probe struct {
	acks int           // the replicas that acknowledged in time
	lag  time.Duration // how long that took
	// sentinels is how many are being heard, and hellos when each last named this master.
	sentinels int
	hellos    []int64
	// inCluster says that there are other masters to ask, and named that most take this
	// one for its slots' master.
	inCluster, named bool

	// before is the record as this locker last saw it. lost says that the master has lost
	// its data since, and moved that the sentinels have named another address.
	before      record
	lost, moved bool
}

// firstRecord returns the record that a new master begins with.
func (s masterState) firstRecord(config spec.Redis) record {
	r := s.record
	// Only a first use, or a promotion under the promise, confirms a master. Any other
	// may have been replaced by now.
	if r.Beat == 0 || s.inherits(config) {
		r.Confirmed = s.now
	}
	return record{Server: s.runID, Replicas: r.Replicas, Until: s.now, Missed: r.Missed, Confirmed: r.Confirmed, Sentinels: r.Sentinels}
}

// recount returns the record with the numbers of replicas and sentinels that a locker knows better.
func (r record) recount(p probe) record {
	switch {
	case p.lost: // what is left of a split would look like all that there is
		r.Replicas, r.Sentinels = max(r.Replicas, p.before.Replicas), max(r.Sentinels, p.before.Sentinels)
	case p.moved && r.Sentinels == 0: // with no hellos to go by, it must not wait for the former master
		r.Replicas = min(r.Replicas, max(p.before.Replicas-1, 0))
	}
	r.Replicas, r.Sentinels = max(r.Replicas, p.acks), max(r.Sentinels, p.sentinels)
	return r
}

// named returns when enough of those who could replace the master last named it, or 0.
func (r record) named(now int64, p probe) int64 {
	// Half of an even number will do, as the others are then no majority. That lets three
	// go on without one, after a fourth has joined to replace another.
	switch enough := max((r.Sentinels+1)/2, min(r.Sentinels, 2)); {
	case p.named:
		return now
	case enough > 0 && len(p.hellos) >= enough:
		return slices.Sorted(slices.Values(p.hellos))[len(p.hellos)-enough]
	}
	return 0
}

// advance returns the record as a heartbeat leaves it.
func (s masterState) advance(p probe, config spec.Redis) record {
	r, newMaster := s.record, !s.record.describes(s.info)
	if newMaster {
		r = s.firstRecord(config)
	}
	r.Stream, r.Beat = cmp.Or(s.stream, r.Stream), max(r.Beat, s.now)

	// A replica that is still loading is not counted while that would stop all grants.
	before, lapsed, present := r.Replicas, s.now >= r.Until, max(p.acks, s.replicas)
	if r = r.recount(p); lapsed {
		r.Replicas = max(r.Replicas, present)
	}
	r.Confirmed = max(r.Confirmed, r.named(s.now, p))

	complete := p.acks >= max(r.Replicas, present)
	switch {
	case r.Replicas == 0, r.Sentinels == 0 && !p.inCluster: // there is nobody to ask
		r.Missed = false
	case !complete:
		r.Missed = r.Missed || lapsed
	case r.Confirmed >= r.Until && s.now-r.Confirmed < promise:
		r.Missed = false
	}
	keepingUp := r.Replicas > 0 && complete && !r.Missed
	if !newMaster && (r.Replicas > before || keepingUp && lapsed) {
		r.From = s.now + viewLife // until then another locker may still await fewer
	}
	if keepingUp {
		r.Confirmed = max(r.Confirmed, s.now)
		if config.Replicas == spec.AutoReplicas || config.Replicas >= r.Replicas {
			r.Until = max(r.Until, s.now+promise)
		}
	}

	switch {
	case config.Replicas != spec.AutoReplicas:
	case p.acks >= r.Acking:
		r.Acking, r.AckingUntil = p.acks, s.now+promise
	case s.now >= r.AckingUntil: // going on with fewer takes a confirmation from after that
		r.Until, r.Acking, r.AckingUntil = max(r.Until, r.AckingUntil), p.acks, s.now+promise
	}

	// A missing replica is forgotten only by a master that is known to be the master.
	if s.now-r.Until > forgetReplica && (r.Sentinels == 0 || s.now-r.Confirmed < promise) {
		r.Replicas = present
	}
	return r
}

// worthWriting says whether next has enough news over r. With many lockers most
// heartbeats have none.
func (r record) worthWriting(next record) bool {
	const slack = 400
	return next.Beat-r.Beat > slack || next.Until-r.Until > slack || next.Confirmed-r.Confirmed > slack ||
		next.Server != r.Server || next.Stream != r.Stream || next.Replicas != r.Replicas || next.Sentinels != r.Sentinels ||
		next.Acking != r.Acking || next.Missed != r.Missed || next.ledgerState != r.ledgerState || !next.sameTerritory(r.territory)
}

// awaited returns how many replicas must acknowledge a write.
func (r record) awaited(now int64, acks int, config spec.Redis) int {
	switch {
	case config.Replicas != spec.AutoReplicas:
		return config.Replicas
	case now < r.Until:
		return r.Replicas
	case now < r.AckingUntil:
		return max(acks, r.Acking)
	}
	return acks
}

// leaseLimit returns how long after now any lease may count on a master that can be
// replaced, and whether there is such a limit.
//
// There is none while every write awaits every replica, as a promoted one would
// stop acknowledging. But a master that goes on without a replica cannot tell a
// dead one from a promoted one. A promotion would have come after the last
// confirmation, and the new master pauses for the grace period. So leases are safe
// for the grace period from that confirmation.
//
// The exception is a replica that was found as master while the promise stood, and
// so did not pause. Only a confirmation from after the promise rules that out.
func (r record) leaseLimit(now int64, awaited int, grace time.Duration) (_ time.Duration, limited bool) {
	switch {
	case r.Replicas > 0 && awaited >= r.Replicas && !r.Missed:
		return 0, false
	case r.Confirmed < r.Until:
		return 0, true
	}
	return time.Duration(r.Confirmed-now)*time.Millisecond + grace, true
}
