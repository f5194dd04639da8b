package store

import (
	"context"
	_ "embed" // the scripts
	"errors"
	"fmt"
	"net"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"
)

var (
	//go:embed batch.lua
	batchLua string
	//go:embed line.lua
	lineLua string
	//go:embed history.lua
	historyLua string

	batchSource   = strings.Replace(batchLua, "-- include line.lua", lineLua, 1)
	batchHash     = redis.NewScript(batchSource).Hash()
	historyScript = redis.NewScript(historyLua)
)

// run is an operation's part of a call. batch.lua wants them in this order.
type run uint8

const (
	frees run = iota
	takes
	others
	extends
	runCount
)

func runOf(op *Op) run {
	switch {
	case !op.Ticket.exclusive:
		return others
	case op.Verb == Acquire:
		return takes
	case op.Verb == Renew:
		return extends
	case op.Verb == Release && op.Keep == 0 && !op.Ticket.unsure.Load():
		return frees
	}
	return others
}

// A call is one run of batch.lua, for operations that share a cluster slot
// unless it spans.
type call struct {
	ops     [runCount][]*Op
	clock   string // the clock's key; "" makes it a bare call
	seen    int64
	asking  bool
	spans   bool
	reloads bool // the server has lost the script, perhaps by a restart
	cmd     *redis.Cmd
}

func (c *call) add(op *Op) {
	r := runOf(op)
	c.ops[r] = append(c.ops[r], op)
}

// all yields the operations in the script's order.
func (c *call) all(yield func(*Op) bool) {
	for _, ops := range c.ops {
		for _, op := range ops {
			if !yield(op) {
				return
			}
		}
	}
}

// once is a command that go-redis will not send again after a lost reply. The
// batcher does that itself, as it must know which commands may have run twice.
type once struct{ *redis.Cmd }

func (once) NoRetry() bool { return true }

// command encodes the call. With withSource it also loads the script.
func (c *call) command(ctx context.Context, withSource bool) once {
	count := len(c.ops[frees]) + len(c.ops[takes]) + len(c.ops[others]) + len(c.ops[extends])
	args := append(make([]any, 0, 3*count+8), "evalsha", &batchHash, nil)
	if withSource {
		args[0], args[1] = "eval", &batchSource
	}

	var floor int64
	for op := range c.all {
		args = append(args, &op.Ticket.lock) // a pointer, as boxing a string allocates
		if op.Verb == Renew {
			floor = max(floor, op.Fence)
		}
	}
	if c.clock != "" {
		args = append(args, &c.clock)
		for op := range c.all {
			if op.Ticket.line != "" && runOf(op) != extends {
				args = append(args, &op.Ticket.line)
			}
		}
	}
	if args[2] = len(args) - 3; c.spans {
		args = slices.Insert(args, 2, any(1), any(&c.clock), "span")
	}

	args = append(args, len(c.ops[frees]), len(c.ops[takes]), &c.seen, "")
	if n, m := len(c.ops[others]), len(c.ops[extends]); n+m > 0 || c.reloads {
		args[len(args)-1] = fmt.Sprint(n, m, floor, c.reloads)
	}
	for op := range c.all {
		args = append(args, &op.Ticket.id)
	}
	for _, op := range c.ops[others] {
		args = append(args, sentence(op))
	}
	for _, op := range c.ops[extends] {
		args = append(args, millis(op.Lease), &op.Fence)
	}
	leases := c.ops[takes]
	for n := len(leases); n > 1 && leases[n-1].Lease == leases[n-2].Lease; n-- {
		leases = leases[:n-1]
	}
	for _, op := range leases {
		args = append(args, millis(op.Lease))
	}
	c.cmd = redis.NewCmd(ctx, args...)
	return once{c.cmd}
}

// millis rounds up, so that Redis never ends a lease before its holder does.
func millis(d time.Duration) int64 { return int64((d + time.Millisecond - 1) / time.Millisecond) }

// sentence spells an operation for line.lua.
func sentence(op *Op) string {
	verb, a, b := "inspect", int64(0), int64(0)
	switch op.Verb {
	case Acquire:
		verb, a = "acquire", millis(op.Lease)
	case Check, Renew:
		verb, a, b = "keep", millis(op.Lease), op.Fence
	case Release:
		verb, a = "release", millis(op.Keep)
		if op.Ticket.unsure.Load() {
			b = millis(op.Lease)
		}
	case Revoke:
		verb, a = "revoke", op.Fence
	}
	return verb + " " + strconv.FormatInt(a, 10) + " " + strconv.FormatInt(b, 10)
}

// decode gives each operation its reply, and returns the clock.
func (c *call) decode() (clock string, err error) {
	if err := c.cmd.Err(); err != nil {
		for op := range c.all {
			if blame(op, err); c.spans {
				op.detour = detour{} // a redirection concerns the clock's slot
			}
		}
		return "", err
	}
	var fence int64
	var exceptions []any
	if reply, listed := c.cmd.Val().([]any); listed {
		clock, fence = text(reply[0]), number(reply[1])
		exceptions, _ = reply[2].([]any)
	} else if clock = text(c.cmd.Val()); clock != "" {
		fence = fenceAt(clock, 0)
	}
	for op := range c.all {
		op.reply = Result{Number: fence}
	}
	for _, entry := range exceptions {
		fields, _ := entry.([]any)
		op := c.at(int(number(fields[0])) - 1)
		op.reply = Result{Status: Status(number(fields[1])), Number: number(fields[2])}
		switch {
		case op.reply.Status == again:
			op.fail(errAlone, bounced)
		case op.reply.Status == Failed:
			blameScript(op, text(fields[2]))
		case op.Verb == Inspect:
			op.reply.State = decodeState(fields[2], fields[3])
		default:
			op.reply.Expires = duration(fields[3])
		}
	}
	return clock, nil
}

// fenceAt returns one of the clock's four fences.
func fenceAt(clock string, i int) int64 {
	fence, _ := strconv.ParseInt(clock[16*i:16*i+16], 10, 64)
	return fence
}

func (c *call) at(index int) *Op {
	r := 0
	for ; index >= len(c.ops[r]); r++ {
		index -= len(c.ops[r])
	}
	return c.ops[r][index]
}

func number(field any) int64           { n, _ := field.(int64); return n }
func text(field any) string            { s, _ := field.(string); return s }
func duration(field any) time.Duration { return time.Duration(number(field)) * time.Millisecond }

// blame records an error of the whole call, and what it means for a retry.
func blame(op *Op, err error) {
	var dial *net.OpError
	switch addr, asking, redirected := redirection(err); {
	case redirected && (!asking || op.detour.moving):
		op.fail(err, bounced)
		op.detour = detour{addr: addr, asking: asking, moving: asking}
	case asking, redis.IsTryAgainError(err):
		// The missing key may be another's, so op first asks here again, alone.
		op.fail(err, bounced)
		op.detour = detour{moving: true}
	case redis.HasErrorPrefix(err, "NOSCRIPT"), redis.IsReadOnlyError(err):
		op.fail(err, bounced)
	case isRefusal(err), errors.Is(err, redis.ErrClosed):
		op.fail(err, refused)
	case errors.As(err, &dial) && dial.Op == "dial":
		op.fail(err, offline)
	default:
		op.fail(err, unknown)
	}
}

func redirection(err error) (addr string, asking, ok bool) {
	if addr, ok = redis.IsMovedError(err); ok {
		return addr, false, true
	}
	addr, ok = redis.IsAskError(err)
	return addr, ok, ok
}

func isRedirection(err error) bool {
	_, _, ok := redirection(err)
	return ok
}

// blameScript records an error of op alone. In a migrating slot the script
// stops half way at a key that it has just emptied; a retry finishes the work.
func blameScript(op *Op, message string) {
	o := refused
	if strings.Contains(message, "non local key") || strings.Contains(message, "migrat") {
		o = unknown
	}
	op.fail(scriptError(message), o)
}

// scriptError is Redis's refusal of one operation, such as WRONGTYPE.
type scriptError string

func (e scriptError) Error() string { return "redis: " + string(e) }
