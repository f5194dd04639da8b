// Package spec holds what every layer shares: the sentinel errors, the
// resolved options of a lock, and the description of a held key. It imports
// nothing from this module. Package core documents and re-exports them.
package spec

import "errors"

// The outcomes that callers tell apart with errors.Is.
var (
	ErrBusy         = errors.New("routelock: busy")
	ErrDone         = errors.New("routelock: already done")
	ErrBadKey       = errors.New("routelock: bad key")
	ErrBodyTooLarge = errors.New("routelock: body too large")
	ErrUnavailable  = errors.New("routelock: unavailable")
	ErrLost         = errors.New("routelock: lock lost")
	ErrNotHeld      = errors.New("routelock: no such grant")
)

// Reserved marks routelock's own Redis keys, so no lock's key may contain it.
// It is not a valid percent escape, so an escaped request value cannot spell it.
const Reserved = "%rl:"
