package store

import "context"

// A keyspace is the keys that a master has: all of them, or a cluster's slots. It
// has the rules in which the two differ.
type keyspace interface {
	// calls divides a batch. Each call of batch.lua is a copy of the template.
	calls(ops []op, template batchCall) []call
	// owns says whether the slot is on this master.
	owns(slot uint16) bool
	// homes lists the slots that may have the master's record, the best first.
	homes() []uint16
	// check returns why this server cannot have such a keyspace, or nil.
	check(ctx context.Context, s *session) error
	// checkRedirection returns an error if the server should never send a command elsewhere.
	checkRedirection(err error) error
	// recall returns the record to go by, of the one found and the last one known.
	recall(ctx context.Context, s *session, found masterState, known record) record
	// spread sets the grace keys of all but the home slot: each, or those that are missing.
	spread(ctx context.Context, s *session, home uint16, value int64, overwrite bool) error
	// territory returns the slots and the peers that the master's record should list.
	territory(ctx context.Context, s *session, home uint16, state masterState, read timing) (territory, error)
	// conclude takes what a beat has found, and completes its view.
	conclude(f finding, v *view)
	// lists says whether grants in the slot count. If not, the next beat hurries to change that.
	lists(slot uint16) bool
	// elects says whether other masters can promote this one's replica.
	elects() bool
	// isNamed says whether most of those take this one for the slot's master.
	isNamed(ctx context.Context, s *session, slot uint16) bool
}

// wholeServer is the keyspace of a master that is not part of a cluster.
type wholeServer struct{}

func (wholeServer) calls(ops []op, c batchCall) []call {
	c.members = make([]int, len(ops))
	for i := range ops {
		c.members[i] = i
	}
	return []call{&c}
}

func (wholeServer) checkRedirection(err error) error {
	return errorf(Refusal, "the server is a node of a cluster: use redis.NewClusterClient: %w", err)
}

func (wholeServer) recall(_ context.Context, _ *session, found masterState, _ record) record {
	return found.record
}

func (wholeServer) territory(context.Context, *session, uint16, masterState, timing) (territory, error) {
	return territory{}, nil
}

func (wholeServer) conclude(finding, *view)                                     {}
func (wholeServer) lists(uint16) bool                                           { return true }
func (wholeServer) owns(uint16) bool                                            { return true }
func (wholeServer) homes() []uint16                                             { return []uint16{0} }
func (wholeServer) check(context.Context, *session) error                       { return nil }
func (wholeServer) spread(context.Context, *session, uint16, int64, bool) error { return nil }
func (wholeServer) elects() bool                                                { return false }
func (wholeServer) isNamed(context.Context, *session, uint16) bool              { return false }
