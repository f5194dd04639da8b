package store

import "github.com/routelock/routelock/internal/spec"

// This file is the rule for lost locks:
//
//	No holder goes on for longer than the grace period without hearing from
//	Redis. So a master that may not know of every lease grants nothing for that long.
//
// It does no I/O and reads no clock. Every time in it is Redis's, in ms.

// A masterState is what a heartbeat finds on the master.
type masterState struct {
	now int64
	info
	record record
	// graceEnd is the grace key: nothing is granted before then. A negative one
	// says when a locker found a local server empty, and did not pause.
	graceEnd    int64
	hasGraceKey bool
	// firstFence and lastFence are the clock's, or 0 if there is none.
	firstFence, lastFence int64
}

// isEmpty says whether the master has no lock data.
func (s masterState) isEmpty() bool { return !s.hasGraceKey && s.lastFence == 0 }

// started returns the latest time at which its process can have started.
func (s masterState) started() int64 { return s.now - millis(s.uptime) }

// inherits says whether the master was promoted with every write that has counted.
func (s masterState) inherits(config spec.Redis) bool {
	return s.follows(s.record) && s.started() <= s.record.Beat && s.record.isReplicated(s.now, config)
}

// history is what this locker knows that Redis may not.
type history struct {
	lastBeat    int64 // when its last heartbeat ended, or 0
	rolledBack  bool  // the clock has been behind a fence that it saw
	reconnected bool
	// newToLocal says that this is its first look at a server on this machine.
	newToLocal bool
	// accompanied says that another locker is subscribed to such a server.
	accompanied bool
}

// A pause is a time until which nothing may be granted, and why.
type pause struct {
	until  int64
	reason string
}

const reasonEmpty = "it has no lock data: this is its first use, or it was flushed or replaced " +
	"(in development and CI, core.WithLocalRedis(true) skips this wait on first use)"

// pause returns how long the master must grant nothing, for all that it and this
// locker know. That may be in the past.
func (s masterState) pause(h history, config spec.Redis) pause {
	grace := millis(config.Grace)
	empty := s.isEmpty()
	switch {
	case h.newToLocal && s.record.Beat == 0 && (!empty || !h.accompanied):
		return pause{until: -s.now}
	case empty:
		return pause{s.now + grace, reasonEmpty}
	case h.rolledBack:
		return pause{s.now + grace, "it has lost writes"}
	case h.lastBeat > 0 && -s.graceEnd > h.lastBeat:
		return pause{-s.graceEnd + grace, "it was emptied"}
	}
	p := s.takeover(h, config)
	if began := s.firstFence/1000 + grace; !s.hasGraceKey && began > p.until {
		return pause{began, "its lock data is new"} // only lockers of format version 1 have used it
	}
	return p
}

// takeover returns the pause for a master that may not be the one that wrote the record.
func (s masterState) takeover(h history, config spec.Redis) pause {
	r, grace := s.record, millis(config.Grace)
	written := r.Beat
	if written == 0 {
		written = s.lastFence / 1000
	}
	stale := s.now-written > promise

	switch {
	case s.blind():
		// A lapsed promise costs one pause, and another only for a locker that has been here since.
		paidFor := s.graceEnd-grace >= max(r.Until, h.lastBeat)
		lagging := r.Replicas > 0 && config.Replicas < r.Replicas && s.now >= r.Until && !paidFor
		if h.reconnected && (stale || lagging) && (s.denied || !h.newToLocal) && !config.Embedded {
			return pause{s.now + grace, "its lock data is not recent, and without INFO that may be a restart or a failover (give the user +info)"}
		}
	case r.describes(s.info):
	case s.inherits(config):
	case s.former != "" && (r.Beat > 0 || stale):
		return pause{s.now + grace, "it was promoted, and may lack a grant of the former master's"}
	case r.Beat > 0 && (!h.newToLocal || r.Replicas > 0):
		// Its uptime says nothing here: a standby may have had its snapshot for hours.
		return pause{s.now + grace, "it has restarted, or has taken another server's place"}
	default:
		return pause{s.started() + grace, "it has just started"}
	}
	return pause{}
}
