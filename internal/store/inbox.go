package store

import (
	"context"
	"errors"
	"os"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/spec"
)

const (
	// quiet is how long a subscription may be silent before it is pinged.
	quiet = 2 * time.Second
	// The pauses between attempts to subscribe double from the least to the most.
	leastResubscribe, mostResubscribe = 25 * time.Millisecond, 30 * time.Second
	// echo is a message that a locker sends to itself, to see that it would hear.
	echo = "echo"
)

// listen keeps the locker's inbox open until the session ends. A restart breaks
// the connection, so it also tells the heartbeat when to look.
func (n *node) listen(s *session) {
	for pause := leastResubscribe; ; pause = min(2*pause, mostResubscribe) {
		start := spec.Now()
		n.receive(s)
		if s.listening.Swap(false) || spec.Now() > start+mostResubscribe {
			pause = leastResubscribe
		}
		signal(n.beatNow)
		if !sleep(s.ctx, pause, nil) {
			return
		}
	}
}

// receive serves one subscription, until it breaks or falls silent.
func (n *node) receive(s *session) {
	sub, inbox := s.client.Subscribe(s.ctx), n.inboxes()+n.locker
	defer sub.Close()
	defer context.AfterFunc(s.ctx, func() { _ = sub.Close() })() // interrupts a read
	// One command for each, as the user may be allowed only one of the channels.
	if s.sentinel && sub.Subscribe(s.ctx, helloChannel) != nil || sub.Subscribe(s.ctx, inbox) != nil {
		return
	}
	for pinged := false; ; {
		received, err := sub.ReceiveTimeout(s.ctx, max(quiet, n.Timeout))
		silent := errors.Is(err, os.ErrDeadlineExceeded) && !pinged
		if silent {
			err = sub.Ping(s.ctx)
		}
		if err != nil && !isAnswer(err) {
			return
		}
		pinged = silent

		switch received := received.(type) {
		case *redis.Subscription:
			if received.Channel == inbox {
				n.listener.Disturbed()
				n.sendEcho(s, inbox)
			}
		case *redis.Message:
			n.deliver(s, received)
		}
	}
}

// sendEcho publishes as line.lua does: from a script. Until that is heard, waiters
// poll as they do with no subscription.
func (n *node) sendEcho(s *session, inbox string) {
	for _, home := range n.homes() {
		if !isRedirection(s.client.Eval(s.ctx, "return redis.call('PUBLISH', ARGV[1], ARGV[2])", []string{n.own(home, "clock")}, inbox, echo).Err()) {
			return
		}
	}
}

func (n *node) deliver(s *session, message *redis.Message) {
	if message.Channel == helloChannel {
		s.hellos.hear(message.Payload)
		return
	}
	if message.Payload == echo {
		s.listening.Store(true)
		return
	}
	first, rest, _ := strings.Cut(message.Payload, " ")
	second, lock, _ := strings.Cut(rest, " ")
	slot := n.slot(lock)
	fence, fenceErr := strconv.ParseInt(first, 10, 64)
	serial, serialErr := strconv.ParseUint(second, 10, 64)
	if fenceErr != nil || serialErr != nil || !n.owns(slot) {
		return // a cluster repeats each message on every node
	}
	if !n.trusts(s, slot) {
		fence = 0 // the waiter must confirm it with a Renew
	}
	n.listener.Notified(strings.TrimPrefix(lock, n.prefix), serial, fence)
}

// literal matches the start of a text that is the same in any glob pattern.
var literal = regexp.MustCompile(`^[\w:/.% -]*`)

// channels returns those that have a subscriber and start with prefix.
func (s *session) channels(ctx context.Context, prefix string) ([]string, error) {
	channels, err := s.client.PubSubChannels(ctx, literal.FindString(prefix)+"*").Result()
	if err != nil && !isAnswer(err) {
		return nil, err
	}
	return slices.DeleteFunc(channels, func(channel string) bool { return !strings.HasPrefix(channel, prefix) }), nil
}

// seesSubscriptions says whether another locker's inbox would be among the channels.
// An ACL or a proxy can refuse a subscription, or hide it.
func (n *node) seesSubscriptions(ctx context.Context, s *session) bool {
	ctx, cancel := context.WithTimeout(ctx, n.Timeout/2)
	defer cancel()
	trial := n.prefix + spec.Reserved + "trial:" + n.locker
	sub := s.client.Subscribe(ctx, trial)
	defer sub.Close()
	if _, err := sub.Receive(ctx); err != nil {
		return false
	}
	seen, _ := s.channels(ctx, trial)
	return len(seen) > 0
}
