package store

import (
	"crypto/rand"
	"fmt"
	"os"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/routelock/routelock/internal/spec"
)

// Readers is the limit of a shared lock: any number, of other readers.
const Readers = 0

// maxRoute bounds the text that is stored with each holder.
const maxRoute = 200

// A Ticket is one attempt on one key, from its Acquire to its Release. It is
// never acquired again: an old message or a late command would then be taken
// for the new attempt's.
type Ticket struct {
	Serial uint64

	lock, id  string
	line      string // only a cluster needs it declared; elsewhere the script names it
	exclusive bool
	slot      uint16
	// unsure is set once an attempt has gone unanswered. A copy of the Acquire
	// may then still arrive, so the Release bars the id.
	unsure atomic.Bool
	ballot *ballot // on a quorum
}

// layout names one locker's keys, channel and ids. batch.lua has the formats.
type layout struct {
	prefix  string
	cluster bool
	locker  string // random, and never used again by any process
	process string // " <pid> <host> "
	serial  atomic.Uint64
}

func newLayout(prefix string, cluster bool) (*layout, error) {
	if strings.Contains(prefix, spec.Reserved) {
		return nil, fmt.Errorf("routelock: the prefix %q contains %q, which is reserved", prefix, spec.Reserved)
	}
	if cluster && strings.Contains(prefix, "{") && hashTag(prefix) == prefix {
		return nil, fmt.Errorf("routelock: on a cluster, a { in the prefix %q must open a whole hash tag, as in {locks}", prefix)
	}
	host, _ := os.Hostname() // only shown to operators, so "" will do
	return &layout{
		prefix:  prefix,
		cluster: cluster,
		locker:  rand.Text()[:16],
		process: fmt.Sprintf(" %d %s ", os.Getpid(), strings.ReplaceAll(host, " ", "_")),
	}, nil
}

// own returns the name of one of routelock's own keys in the given slot.
func (l *layout) own(slot uint16, name string) string {
	return l.prefix + spec.Reserved + l.tag(slot) + name
}

func (l *layout) tag(slot uint16) string {
	if !l.cluster {
		return ""
	}
	return slotTags()[slot]
}

func (l *layout) inbox() string { return l.prefix + spec.Reserved + "inbox:" + l.locker }

// NewTicket returns a ticket for key that admits limit holders, and takes a
// place in the line if queues is set.
func (l *layout) NewTicket(key string, limit int, queues bool, route string) *Ticket {
	t := &Ticket{Serial: l.serial.Add(1), exclusive: limit == 1}

	// The three names are parts of one string, to allocate once.
	b := append(append(make([]byte, 0, 256), l.prefix...), key...)
	lock := len(b)
	if l.cluster {
		t.slot = slotOf(string(b))
		b = append(append(append(b, l.prefix...), spec.Reserved...), l.tag(t.slot)...)
		b = append(append(b, "line:"...), key...)
	}
	line := len(b)
	b = strconv.AppendUint(append(append(b, l.locker...), '.'), t.Serial, 10)
	b = append(strconv.AppendInt(append(b, ' '), int64(limit), 10), " 0"...)
	if queues {
		b[len(b)-1] = '1'
	}
	names := string(append(append(b, l.process...), route[:min(len(route), maxRoute)]...))
	t.lock, t.line, t.id = names[:lock], names[lock:line], names[line:]
	return t
}

// copyTo makes c the same ticket, for one node of a quorum.
func (t *Ticket) copyTo(c *Ticket) {
	c.lock, c.id, c.exclusive = t.lock, t.id, t.exclusive
}
