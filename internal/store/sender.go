package store

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// persistence is the least time for which a Release or a Mark is tried again.
const persistence = time.Minute

// A router knows which master serves a key.
type router interface {
	// route returns the master for the next attempt.
	route(op op) (*node, *Error)
	// redirect returns where to go after an attempt that failed with err.
	redirect(from redirection, err error) redirection
	// masters returns those that can have locks.
	masters(ctx context.Context) ([]*node, error)
}

// single is the router of a deployment with one master.
type single struct{ *node }

func startSingle(e *env, client *redis.Client) *sender {
	return &sender{env: e, router: single{startNode(e, client.Options(), origin{true, isLoopback(client.Options().Addr)}, wholeServer{})}}
}

func (s single) route(op) (*node, *Error)                 { return s.node, nil }
func (s single) redirect(redirection, error) redirection  { return redirection{} }
func (s single) masters(context.Context) ([]*node, error) { return []*node{s.node}, nil }

// A sender is the Topology of a single master or a cluster. It owns all retries:
// go-redis would send a command again after a lost reply, and not say so.
type sender struct {
	*env
	router
	retrying atomic.Int64 // its share of what the store owes
}

// A job is a Request, and what its attempts have come to.
type job struct {
	op
	receipt receipt // of the attempt that is on its way
	result  Result
	effect  effect // the most that a failed attempt may have done
	over    bool
}

// Do implements Topology.
func (s *sender) Do(ctx context.Context, req Request) Result {
	jobs := [1]job{{op: newOp(req)}}
	s.run(ctx, jobs[:])
	return jobs[0].result
}

// DoAll implements Topology.
func (s *sender) DoAll(ctx context.Context, reqs []Request) []Result {
	jobs, results := make([]job, len(reqs)), make([]Result, len(reqs))
	for i := range jobs {
		jobs[i].op = newOp(reqs[i])
	}
	s.run(ctx, jobs)
	for i := range jobs {
		results[i] = jobs[i].result
	}
	return results
}

// run does the jobs, and cleans up after those that fail.
func (s *sender) run(ctx context.Context, jobs []job) {
	s.try(ctx, jobs)
	for i := range jobs {
		s.cleanUp(&jobs[i])
	}
}

// try makes attempts until each job is over, or the timeout has passed. The
// first needs no timer, as its batch has a deadline.
func (s *sender) try(ctx context.Context, jobs []job) {
	deadline, over := s.attempt(ctx, jobs)
	for pause := time.Duration(0); !over; pause = min(2*pause+time.Millisecond, 200*time.Millisecond) {
		if slices.ContainsFunc(jobs, func(j job) bool { return j.result.Err == errStarting }) {
			deadline = spec.Now() + s.Timeout + pause // that wait is not Redis's slowness
		}
		ctx, cancel := context.WithTimeout(ctx, deadline-spec.Now())
		if over = !sleep(ctx, pause/4, nil); !over {
			_, over = s.attempt(ctx, jobs)
		}
		cancel()
	}
}

// attempt sends each job that is not over once. It returns one timeout from when
// it began, and says whether all are over now.
func (s *sender) attempt(ctx context.Context, jobs []job) (deadline spec.Instant, over bool) {
	for i := range jobs {
		if j := &jobs[i]; !j.over {
			n, err := s.route(j.op)
			if j.receipt = (receipt{refusal: err}); err == nil {
				j.receipt = n.submit(ctx, &j.op, len(jobs) == 1)
			}
			if deadline == 0 && j.receipt.batch != nil {
				deadline = j.receipt.batch.deadline
			}
		}
	}
	if over = true; deadline == 0 {
		deadline = spec.Now() + s.Timeout
	}
	for i := range jobs {
		if j := &jobs[i]; !j.over {
			s.collect(ctx, j)
			over = over && j.over
		}
	}
	return deadline, over
}

// collect waits for the job's attempt. If ctx ends first, the job keeps its receipt.
func (s *sender) collect(ctx context.Context, j *job) {
	result, answered := j.receipt.wait(ctx.Done())
	if !answered {
		if j.over = true; j.result.Err == nil { // else the last attempt's error says more
			j.result = failure(errTimeout)
		}
		return
	}
	j.receipt, j.result, j.over = receipt{}, result, result.Err == nil || !result.Err.retry
	if result.Err == nil {
		if j.Verb == Release && result.Status == Lost && j.effect != none {
			j.result.Status = OK // the attempt whose reply was lost had released it
		}
		return
	}
	j.effect, j.redirection = max(j.effect, result.Err.effect), s.redirect(j.redirection, result.Err)
	if result.Err.effect == unknown && (j.Verb == Acquire || j.Verb == Resume) {
		j.Ticket.unsure.Store(true)
	}
}

// cleanUp sees to it, in the background, that a job which did not succeed leaves
// Redis as its caller believes it to be.
func (s *sender) cleanUp(j *job) {
	takes := j.Verb == Acquire || j.Verb == Resume
	switch status := j.result.Status; {
	case takes && status != OK && status != Queued && (j.effect != none || j.receipt.batch != nil):
	case status == Failed && (j.Verb == Release || j.Verb == Mark):
	default:
		return
	}
	s.finish(*j)
}

func (s *sender) finish(j job) {
	s.retrying.Add(1)
	s.Background(func() {
		defer s.retrying.Add(-1)
		if j.receipt.batch != nil { // an undo must not overtake it
			s.collect(context.Background(), &j)
		}
		granted := j.effect != none || j.result.Status == OK || j.result.Status == Queued
		switch {
		case j.Verb == Acquire && granted:
			s.Persist(Request{Verb: Release, Ticket: j.Ticket, Lease: j.Lease})
		case j.Verb == Resume && granted:
			s.Persist(Request{Verb: Park, Ticket: j.Ticket, Lease: max(j.ParkedUntil-spec.Now(), time.Millisecond), Data: j.Data})
		case (j.Verb == Release || j.Verb == Mark) && j.result.Status == Failed:
			s.Persist(j.Request)
		}
	})
}

// Persist implements Topology. When the store stops, only a mark is still worth
// another attempt, as anything else runs out with its lease.
func (s *sender) Persist(req Request) {
	giveUp := spec.Now() + persistence
	if req.Verb != Mark {
		giveUp = max(giveUp, spec.Now()+req.Lease, req.ParkedUntil)
	}
	for pause := 10 * time.Millisecond; spec.Now() < giveUp; pause = min(2*pause, 400*time.Millisecond) {
		jobs := []job{{op: newOp(req)}}
		if s.try(context.Background(), jobs); jobs[0].result.Status != Failed || s.stopping.Load() && req.Verb != Mark {
			return
		}
		time.Sleep(pause/2 + rand.N(pause/2))
	}
}

// Ready implements Topology.
func (s *sender) Ready(ctx context.Context) error {
	nodes, err := s.masters(ctx)
	return errors.Join(append(each(nodes, func(n *node) error { return n.ready(ctx) }), err)...)
}

// Listening implements Topology.
func (s *sender) Listening(t *Ticket) bool {
	n, err := s.route(op{Ticket: t})
	return err == nil && n.listening()
}

// Settled implements Topology.
func (s *sender) Settled() bool { return s.owed.Load() == 0 }

// Supports implements Topology.
func (s *sender) Supports(Verb, int) error { return nil }

// each calls f for all the items at once.
func each[T, R any](items []T, f func(T) R) []R {
	results, done := make([]R, len(items)), make(chan struct{})
	for i, item := range items {
		go func() {
			results[i] = f(item)
			done <- struct{}{}
		}()
	}
	for range items {
		<-done
	}
	return results
}
