package store

import (
	"context"
	"errors"
	"os"
	"strconv"
	"strings"

	"github.com/redis/go-redis/v9"
)

// listen keeps the locker's inbox open on this node until ctx ends. The
// connection is also a tripwire: a restart breaks it, even where the user may
// not subscribe.
func (n *node) listen(ctx context.Context) {
	for {
		err := n.receive(ctx)
		n.subscribed.Store(false)
		if ctx.Err() == nil {
			n.history.Load().sever()
		}
		if errors.Is(err, redis.ErrClosed) || !pause(ctx, retryPause, nil) {
			return
		}
		signal(n.beatNow)
	}
}

// receive serves one subscription, until it breaks or falls silent.
func (n *node) receive(ctx context.Context) error {
	sub := n.client.Subscribe(ctx)
	defer sub.Close()
	defer context.AfterFunc(ctx, func() { _ = sub.Close() })() // interrupts a read
	if err := sub.Subscribe(ctx, n.inbox()); err != nil {
		return err
	}
	for pinged := false; ; {
		received, err := sub.ReceiveTimeout(ctx, max(heartbeat, n.Timeout))
		quiet := errors.Is(err, os.ErrDeadlineExceeded) && !pinged
		if quiet {
			err = sub.Ping(ctx)
		}
		if err != nil && !redis.IsPermissionError(err) {
			return err
		}
		pinged = quiet

		switch received := received.(type) {
		case *redis.Subscription:
			n.Listener.Subscribed()
			n.subscribed.Store(true)
		case *redis.Message:
			n.deliver(received.Payload)
		}
	}
}

// deliver passes on one of line.lua's messages.
func (n *node) deliver(message string) {
	first, rest, _ := strings.Cut(message, " ")
	second, lock, _ := strings.Cut(rest, " ")
	fence, fenceErr := strconv.ParseInt(first, 10, 64)
	serial, serialErr := strconv.ParseUint(second, 10, 64)
	if fenceErr != nil || serialErr != nil || !n.owns(lock) {
		return // a cluster repeats each message on every node
	}
	if fence == 0 {
		n.Listener.Changed(serial)
		return
	}
	if !n.surveyed.Load() || n.replicas.Load() > 0 || n.history.Load().closed(0) {
		fence = 0 // the grant counts only once a Check has passed vet
	}
	n.Listener.Granted(serial, fence)
}
