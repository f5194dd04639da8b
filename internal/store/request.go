package store

import (
	"time"

	"github.com/routelock/routelock/internal/spec"
)

// Verb says what a Request asks of Redis. The values are line.lua's names.
type Verb string

// The verbs. An Acquire or a Resume that fails is undone by the store, and a
// Release or a Mark that fails is tried again in the background.
const (
	// Acquire takes the key or, if the ticket queues, a place in its line.
	Acquire Verb = "acquire"
	// Renew extends a holder's or a waiter's lease, and says which it now is.
	Renew Verb = "renew"
	// Release ends a hold or a wait.
	Release Verb = "release"
	// Mark ends a hold, and makes the key answer Done for the Lease.
	Mark Verb = "mark"
	// Park ends a hold, and keeps the key for the Lease under the name in Data.
	Park Verb = "park"
	// Resume takes a key that is parked under the name in Data.
	Resume Verb = "resume"

	adopt     Verb = "adopt"
	revoke    Verb = "revoke"
	clearMark Verb = "clear"
	inspect   Verb = "inspect"
)

// A Request is one operation on one key.
type Request struct {
	Verb   Verb
	Ticket *Ticket
	Lease  time.Duration
	Fence  int64  // the holder's, or 0 for a waiter
	Place  int64  // for an Acquire, one in the line that the waiter has lost and may have again
	Data   string // a Mark's result, or the id from Parking
	// ParkedUntil is, for a Resume or the undo of a Park, how long the key stays parked if that fails.
	ParkedUntil spec.Instant
}

// grants says whether the request can make its ticket a holder.
func (r *Request) grants() bool {
	return r.Verb == Acquire || r.Verb == Resume || r.Verb == Renew && r.Fence == 0
}

// durable says whether a success must survive a failover.
func (r *Request) durable() bool {
	return r.Verb != Release && r.Verb != inspect && r.Verb != revoke
}

// Status is Redis's answer to a Request.
type Status uint8

// The answers.
const (
	OK     Status = iota
	Busy          // another holds the key
	Queued        // the ticket has a place in the line
	Done          // the key is marked; for a Mark, after its holder had lost it
	Lost          // Redis knows no such holder or waiter
	Failed
	paused
	Revoked
	again
	statusCount
)

// statusNames are the scripts' words for the answers.
var statusNames = [statusCount]string{"ok", "busy", "queued", "done", "lost", "failed", "paused", "revoked", "again"}

// A Result is the answer to a Request.
type Result struct {
	Status Status
	// Number is the fence if OK, and the mark's if Done. If Queued it is the place,
	// which rises with arrival.
	Number int64
	// Until is how long an OK or Queued ticket may count on its lease.
	Until spec.Instant
	// HolderLeft is, if Queued, what is left of the holder's lease, or negative.
	HolderLeft time.Duration
	// Data is, if Done, the result that was stored with the mark.
	Data string
	// Err is why it Failed.
	Err *Error

	state *State // of an inspect
}

func failure(err *Error) Result { return Result{Status: Failed, Err: err} }
