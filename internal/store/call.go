package store

import (
	_ "embed" // the scripts
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

// A script is one of the Lua programs.
type script struct {
	index        int
	source, hash string
}

var (
	//go:embed batch.lua
	batchLua string
	//go:embed line.lua
	lineLua string
	//go:embed span.lua
	spanLua string
	//go:embed record.lua
	recordLua string

	batchScript  = newScript(0, lineLua+batchLua)
	spanScript   = newScript(1, spanLua)
	recordScript = newScript(2, recordLua)
)

const scriptCount = 3

func newScript(index int, source string) *script {
	return &script{index, source, redis.NewScript(source).Hash()}
}

// A call is one run of a script, for some of a batch's operations.
type call interface {
	// encode returns the script and its arguments, with two empty ones in front
	// for the command. They are good for as long as the buffer is.
	encode(ops []op, buf *buffer) (*script, []any)
	// decode sets the results of the call's operations.
	decode(ops []op, reply any, err error, results []Result)
	// asks says whether the call is for a slot that the node is importing.
	asks() bool
}

// A buffer is the memory for the arguments of one round trip. It is used again,
// which spares the garbage collector a good part of what a lock allocates.
type buffer struct {
	args []any
	text []byte
}

var buffers = sync.Pool{New: func() any { return new(buffer) }}

// list returns two empty arguments, with room for n more.
func (b *buffer) list(n int) []any {
	start := len(b.args)
	b.args = append(b.args, make([]any, 2+n)...)
	return b.args[start : start+2 : len(b.args)]
}

// concat returns the parts as one argument.
func (b *buffer) concat(parts ...string) []byte {
	start := len(b.text)
	for _, part := range parts {
		b.text = append(b.text, part...)
	}
	return b.text[start:]
}

func (b *buffer) recycle() {
	clear(b.args)
	b.args, b.text = b.args[:0], b.text[:0]
	buffers.Put(b)
}

// run is an operation's part of a call. batch.lua wants them in this order.
type run uint8

const (
	frees run = iota
	rewrites
	takes
	extends
	others
	runCount
)

func runOf(o *Request) run {
	switch {
	case o.Ticket.limit != 1, o.Place != 0:
		return others
	case o.Verb == Mark, o.Verb == adopt:
		return rewrites
	case o.Verb == Acquire:
		return takes
	case o.Verb == Renew && o.Fence != 0:
		return extends
	case o.Verb == Release && !o.Ticket.unsure.Load():
		return frees
	}
	return others
}

// Why batch.lua did nothing.
const (
	needsLines = iota + 1
	noGraceKey
	rolledBack
)

// The length of a fence, and of a clock while no key has a line.
const fenceDigits, clockDigits = 16, 64

// clearedKind starts the name of a quorum's note of a cleared mark, after spec.Reserved.
const clearedKind = "cleared:"

// A batchCall is a call of batch.lua, for operations that share a cluster slot.
type batchCall struct {
	*layout
	slot                             uint16
	members                          []int   // its operations' indexes in the batch
	companions                       [][]int // of the first members, if any has some
	grace                            time.Duration
	seen                             int64
	lines, ledger, asking, heartbeat bool

	slotClock bool // its clock is one slot's, and so says nothing of the server

	// From the reply:
	clock   string
	refusal int64
}

func (c *batchCall) asks() bool { return c.asking }

func (c *batchCall) encode(ops []op, buf *buffer) (*script, []any) {
	leaders := c.arrange(ops)
	args := append(buf.list(6+5*len(c.members)), nil, c.own(c.slot, "clock"), c.own(c.slot, "grace"))
	plan, cleared, outdates := make([]byte, 0, 128), false, false
	for n, i := range c.members {
		o, t := &ops[i], ops[i].Ticket
		if n < len(leaders) {
			args, plan = append(args, &t.lock), append(plan, "frteo"[o.run]) // a pointer, as boxing a string allocates
		} else {
			plan = append(plan, '+')
		}
		c.lines = c.lines || t.limit != 1 || t.queues && o.Fence == 0 || t.unsure.Load() || o.Verb == inspect || o.Verb == revoke
		cleared = cleared || o.Verb == clearMark || o.Verb == inspect && t.once
		outdates = outdates || o.Verb == Resume || o.Verb == revoke || o.Verb == clearMark
	}
	declare := func(flag byte, kind string) {
		plan = append(plan, flag)
		for _, i := range leaders {
			args = append(args, buf.concat(c.prefix, spec.Reserved, c.tag(c.slot), kind, ops[i].Ticket.lock[len(c.prefix):]))
		}
	}
	if c.lines {
		declare('L', "line:")
	}
	if cleared {
		declare('C', clearedKind)
	}
	if c.ledger {
		plan, args = strconv.AppendInt(append(plan, 'E'), millis(c.grace), 10), append(args, c.own(c.slot, "ledger"))
	} else if outdates {
		plan, args = append(plan, 'D'), append(args, c.own(c.slot, "ledger"))
	}
	if c.heartbeat {
		plan = append(plan, 'H')
	}
	args[2] = len(args) - 3

	args = append(args, string(plan), &c.seen)
	for _, i := range c.members {
		args = append(args, &ops[i].Ticket.id)
	}
	var lease time.Duration
	var boxed any // most leases are the same
	for n, i := range leaders {
		switch o := &ops[i]; o.run {
		case frees:
		case others:
			p := parameters(o)
			args = append(args, fmt.Sprintf("%s %d %d %d %s", o.Verb, p[0], p[1], len(c.companionsOf(n)), o.Data))
		default:
			if o.Lease != lease || boxed == nil {
				lease, boxed = o.Lease, strconv.FormatInt(millis(o.Lease), 10)
			}
			args = append(args, boxed)
		}
	}
	for _, i := range leaders {
		if o := &ops[i]; o.run == rewrites {
			args = append(args, rewritten(o, buf))
		}
	}
	return batchScript, args
}

// rewritten returns the value that a Mark or an adopt leaves. A mark with a result
// is one that format version 1 takes for foreign, so that it never shows the result.
func rewritten(o *op, buf *buffer) []byte {
	fence, id := formatFence(o.Fence), o.Ticket.id
	switch {
	case o.Verb == adopt:
		return buf.concat("rl1:", fence, ":", id)
	case o.Data == "":
		return buf.concat("rl1:", fence, ":done:", id)
	}
	return buf.concat("rl2:", fence, ":done:", strconv.Itoa(len(id)), ":", id, o.Data)
}

// parseMark returns the fence in a mark's value, and its result if it has one.
func parseMark(value string) (fence int64, result string) {
	head, rest, _ := strings.Cut(value, ":done:")
	version, digits, _ := strings.Cut(head, ":")
	fence, _ = strconv.ParseInt(digits, 10, 64)
	digits, rest, _ = strings.Cut(rest, ":")
	if size, err := strconv.Atoi(digits); version == "rl2" && err == nil && 0 <= size && size <= len(rest) {
		return fence, rest[size:]
	}
	return fence, ""
}

// How many holders an inspect returns: at first, and on each further page.
const fewHolders, manyHolders = 16, 400

// parameters returns the numbers a and b of line.lua's verb.
func parameters(o *op) [2]int64 {
	a, b := millis(o.Lease), o.Fence
	switch ends := o.Verb == Release || o.Verb == Park; {
	case o.Verb == Acquire:
		b = o.Place
	case o.Verb == inspect && o.Fence == 0:
		a = fewHolders
	case o.Verb == inspect:
		a = manyHolders
	case ends && o.Ticket.unsure.Load():
		b = a
	case ends:
		b = 0
	}
	return [2]int64{a, b}
}

// millis rounds up, so that Redis never ends a lease before its holder does.
func millis(d time.Duration) int64 { return int64((d + time.Millisecond - 1) / time.Millisecond) }

var errOddReply = errorf(Refusal, "redis gave a reply that no script of routelock's gives").after(ran)

func (c *batchCall) decode(ops []op, reply any, err error, results []Result) {
	all := func(result Result) {
		for _, i := range c.members {
			results[i] = result
		}
	}
	if err != nil {
		all(failure(classify(err)))
		return
	}
	if c.refusal = number(reply); c.refusal != 0 {
		all(failure(errAgain))
		return
	}
	// Only a call that did nothing but free locks, or a full server, gives no clock.
	clock, plain := reply.(string)
	taken := fenceAt(clock, 0)
	if !plain {
		clock, taken = text(field(reply, 0)), number(field(reply, 1))
	}
	if taken <= 0 && (reply != "" || slices.ContainsFunc(c.members, func(i int) bool { return ops[i].Verb == Acquire })) {
		all(failure(errOddReply))
		return
	}
	c.clock = clock
	all(Result{Number: taken})
	for entry := range slices.Chunk(list(field(reply, 2)), 4) {
		n, status := number(entry[0])-1, -1
		if len(entry) == 4 {
			status = slices.Index(statusNames[:], text(entry[1]))
		}
		if n < 0 || n >= int64(len(c.members)) || status < 0 {
			all(failure(errOddReply))
			return
		}
		result := decodeResult(ops[c.members[n]].Verb, Status(status), entry[2], entry[3])
		results[c.members[n]] = result
		for _, i := range c.companionsOf(int(n)) {
			if result.Number != 0 && result.Status != Done {
				result.Number++
			}
			results[i] = result
		}
	}
}

func decodeResult(verb Verb, status Status, a, b any) Result {
	switch {
	case status == Failed && strings.Contains(text(b), "non local key"):
		// In a migrating slot the script stops at a key that it has just emptied.
		return failure(errMigrating.after(ran))
	case status == Failed:
		return failure(classify(scriptError(text(b))))
	case status == again:
		return failure(errAgain)
	case status == paused:
		return failure(errPaused)
	case verb == inspect:
		return Result{state: decodeState(a, b)}
	case status == OK && verb == Acquire && number(a) <= 0:
		return failure(errOddReply)
	case status == Done:
		fence, data := parseMark(text(b))
		return Result{Status: Done, Number: fence, Data: data}
	}
	return Result{Status: status, Number: number(a), HolderLeft: duration(b)}
}

// A scriptError is Redis's refusal of one operation, such as WRONGTYPE.
type scriptError string

func (e scriptError) Error() string { return string(e) }
func (e scriptError) RedisError()   {}

func formatFence(fence int64) string { return fmt.Sprintf("%0*d", fenceDigits, fence) }

// fenceAt returns one of the clock's four fences, or 0 if it is no clock.
func fenceAt(clock string, i int) int64 {
	if len(clock) < clockDigits || clock[0] > '5' || strings.Trim(clock, "0123456789") != "" {
		return 0
	}
	fence, _ := strconv.ParseInt(clock[fenceDigits*i:][:fenceDigits], 10, 64)
	return fence
}

// These read the parts of a reply, and give a zero for what is not there.

func list(reply any) []any             { l, _ := reply.([]any); return l }
func number(reply any) int64           { n, _ := reply.(int64); return n }
func text(reply any) string            { s, _ := reply.(string); return s }
func duration(reply any) time.Duration { return time.Duration(number(reply)) * time.Millisecond }

func field(reply any, i int) any {
	if l := list(reply); i < len(l) {
		return l[i]
	}
	return nil
}
