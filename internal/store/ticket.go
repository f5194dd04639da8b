package store

import (
	"bytes"
	"crypto/rand"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync/atomic"

	"github.com/routelock/routelock/internal/spec"
)

// Readers is the limit of a shared lock: any number, of other readers.
const Readers = 0

// maxRoute bounds the text that is stored with each holder.
const maxRoute = 200

// zeros pad the serial of an id that may enter a line. Redis keeps a zset whose members
// have 64 bytes or less as a plain list, and searching that doubles what readers cost.
var zeros = bytes.Repeat([]byte("0"), 64)

// Terms say how a ticket asks for its key.
type Terms struct {
	Limit  int  // how many holders it admits, or Readers
	Queues bool // it takes a place in the line if the key is held
	Once   bool // it will mark the key, so it must miss no earlier mark
	Route  string
}

// A Ticket is one attempt on one key, from its Acquire to its Release. It is
// never acquired again: an old message or a late command would then be taken
// for the new attempt's.
type Ticket struct {
	Serial uint64

	lock, id     string
	limit        int32
	queues, once bool
	slot         uint16
	// unsure is set once an attempt has gone unanswered. A copy of the Acquire
	// may then still arrive, so the Release bars the id.
	unsure  atomic.Bool
	members []memberTicket // on a quorum
}

// Queues says whether Redis keeps a place for the ticket if the key is held. A quorum does not.
func (t *Ticket) Queues() bool { return t.queues }

// layout names one locker's keys, channel and ids. docs/design.md has the formats.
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

func (l *layout) slot(lock string) uint16 {
	if !l.cluster {
		return 0
	}
	return slotOf(lock)
}

func (l *layout) tag(slot uint16) string {
	if !l.cluster {
		return ""
	}
	return slotTags()[slot]
}

// inboxes is how every locker's channel starts.
func (l *layout) inboxes() string { return l.prefix + spec.Reserved + "inbox:" }

// NewTicket returns a ticket for key.
func (l *layout) NewTicket(key string, terms Terms) *Ticket {
	return l.ticket(key, l.locker, l.serial.Add(1), terms)
}

// Parking returns the ticket that holds key while it is parked under name,
// which is letters and digits, and the Data for a Park or a Resume. The ticket's
// Release undoes a Park, even one that has yet to arrive.
func (l *layout) Parking(key, name, route string) (t *Ticket, data string) {
	t = l.ticket(key, name, 0, Terms{Limit: 1, Route: route})
	t.unsure.Store(true)
	return t, t.id
}

func (l *layout) ticket(key, owner string, serial uint64, terms Terms) *Ticket {
	t := &Ticket{Serial: serial, limit: int32(terms.Limit), queues: terms.Queues, once: terms.Once}

	// The lock and the id are parts of one string, to allocate once.
	b := append(append(make([]byte, 0, 256), l.prefix...), key...)
	split := len(b)
	b = strconv.AppendUint(append(append(b, owner...), '.'), serial, 10)
	b = append(strconv.AppendInt(append(b, ' '), int64(terms.Limit), 10), " 0"...)
	if terms.Queues {
		b[len(b)-1] = '1'
	}
	b = append(append(b, l.process...), terms.Route[:min(len(terms.Route), maxRoute)]...)
	if short := len(zeros) - len(b[split:]); short > 0 && (terms.Limit != 1 || terms.Queues) {
		b = slices.Insert(b, split+len(owner)+1, zeros[:short]...)
	}
	names := string(b)
	t.lock, t.id = names[:split], names[split:]
	t.slot = l.slot(t.lock)
	return t
}
