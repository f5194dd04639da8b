package store

import (
	"context"
	"net"
	"net/netip"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
	"github.com/redis/go-redis/v9/maintnotifications"
)

// A session is the locker's own connections to one server process. Anything that
// suggests another process behind the address ends it, and the next session is
// not used before a heartbeat has looked at its server.
type session struct {
	client   *redis.Client
	dial     func(ctx context.Context, network, addr string) (net.Conn, error)
	sentinel bool
	ctx      context.Context
	end      context.CancelFunc

	loaded    [scriptCount]atomic.Bool
	listening atomic.Bool
	hellos    hellos

	runID, remote identity
}

// An identity is something that must be the same on all of a session's connections.
type identity struct {
	mu    sync.Mutex
	value string
}

// is says whether value is the first one given. "" is unknown, and always passes.
func (id *identity) is(value string) bool {
	id.mu.Lock()
	defer id.mu.Unlock()
	if id.value == "" {
		id.value = value
	}
	return value == "" || value == id.value
}

func (id *identity) String() string {
	id.mu.Lock()
	defer id.mu.Unlock()
	return id.value
}

// sentinelAddr is what every Sentinel client has in place of an address.
const sentinelAddr = "FailoverClient"

// newSession makes a client that connects and logs in as the application's does,
// but has a pool of its own, no hooks, the locker's timeout and no retries.
func newSession(ctx context.Context, app *redis.Options, timeout time.Duration) *session {
	s := &session{dial: app.Dialer, sentinel: app.Addr == sentinelAddr}
	s.ctx, s.end = context.WithCancel(ctx)

	o := *app
	o.PoolSize, o.MinIdleConns, o.MaxIdleConns, o.MaxActiveConns = 2*(maxLanes+spareLanes)+4, 0, 0, 0
	o.PoolFIFO, o.PipelinePoolSize, o.MaxConcurrentDials = false, -1, 0
	o.ReadTimeout, o.WriteTimeout, o.PoolTimeout, o.ContextTimeoutEnabled = timeout, timeout, timeout, true
	o.MaxRetries, o.DialerRetries = -1, 1
	o.PushNotificationProcessor, o.ClientSideCache, o.ClientSideCacheConfig = nil, nil, nil
	// go-redis changes the application's copy of this as it connects, so that may not be read.
	o.MaintNotificationsConfig = &maintnotifications.Config{Mode: maintnotifications.ModeDisabled}
	o.Dialer = s.connect
	o.OnConnect = func(ctx context.Context, conn *redis.Conn) error {
		if app.OnConnect != nil {
			if err := app.OnConnect(ctx, conn); err != nil {
				return err
			}
		}
		text, err := conn.Info(ctx, "server").Result()
		if err != nil && !isAnswer(err) {
			return err
		}
		return s.expect(&s.runID, parseInfo(text, nil).runID)
	}
	s.client = redis.NewClient(&o)
	return s
}

// connect dials. A Sentinel client's dialer first asks a sentinel for the master.
func (s *session) connect(ctx context.Context, network, addr string) (net.Conn, error) {
	conn, err := s.dial(ctx, network, addr)
	if err != nil {
		return nil, dialError{err}
	}
	if s.sentinel {
		if err := s.expect(&s.remote, conn.RemoteAddr().String()); err != nil {
			_ = conn.Close()
			return nil, err
		}
	}
	return conn, nil
}

// reopen makes up for the connection that a batch has lost at its deadline. Connecting takes
// several round trips, so on a slow link no batch would ever get further than that.
func (s *session) reopen() { _ = s.client.Ping(s.ctx) }

func (s *session) expect(id *identity, value string) error {
	if id.is(value) {
		return nil
	}
	s.end()
	return errChanged.after(none)
}

// isLoopback says whether an address names this machine.
func isLoopback(addr string) bool {
	host, _, err := net.SplitHostPort(addr)
	if err != nil {
		return strings.Contains(addr, "/") // a Unix socket
	}
	ip, err := netip.ParseAddr(host)
	return host == "" || host == "localhost" || err == nil && ip.IsLoopback()
}

// command fills in the first two arguments of a script's call. The first call in
// a session sends the source.
func (s *session) command(ctx context.Context, sc *script, args []any) *redis.Cmd {
	if args[0], args[1] = "eval", &sc.source; s.loaded[sc.index].Load() {
		args[0], args[1] = "evalsha", &sc.hash
	}
	return redis.NewCmd(ctx, args...)
}

// reply returns the outcome of a script's call. A server that has lost a script
// has probably restarted, or been replaced behind a proxy.
func (s *session) reply(sc *script, cmd *redis.Cmd) (any, error) {
	reply, err := cmd.Result()
	switch {
	case err == nil && !s.loaded[sc.index].Load():
		s.loaded[sc.index].Store(true)
	case redis.HasErrorPrefix(err, "NOSCRIPT"), redis.IsReadOnlyError(err):
		s.end()
	}
	return reply, err
}

// eval runs a script. args has two empty places in front, as for command.
func (s *session) eval(ctx context.Context, sc *script, args []any) (any, error) {
	cmd := s.command(ctx, sc, args)
	_ = s.client.Process(ctx, cmd) // cmd keeps the error
	return s.reply(sc, cmd)
}

// transmit sends the calls on one connection, with a WAIT for the replicas behind
// them. It sets their results, and returns how many replicas have their writes.
func (s *session) transmit(ctx context.Context, calls []call, ops []op, results []Result, replicas int, wait time.Duration) (acks int, _ error) {
	buf := buffers.Get().(*buffer)
	defer buf.recycle()
	if len(calls) == 1 && replicas == 0 && !calls[0].asks() {
		sc, args := calls[0].encode(ops, buf)
		reply, err := s.eval(ctx, sc, args)
		calls[0].decode(ops, reply, err, results)
		return 0, nil
	}
	pipe := s.client.Pipeline()
	scripts, cmds := make([]*script, len(calls)), make([]*redis.Cmd, len(calls))
	for i, c := range calls {
		if c.asks() {
			pipe.Do(ctx, "asking")
		}
		var args []any
		scripts[i], args = c.encode(ops, buf)
		cmds[i] = s.command(ctx, scripts[i], args)
		_ = pipe.Process(ctx, cmds[i])
	}
	acked := redis.NewIntCmd(ctx, "wait", replicas, millis(wait))
	if replicas > 0 {
		_ = pipe.Process(ctx, acked)
	}
	_, _ = pipe.Exec(ctx) // each command keeps its error
	for i, c := range calls {
		reply, err := s.reply(scripts[i], cmds[i])
		c.decode(ops, reply, err, results)
	}
	return int(acked.Val()), acked.Err()
}

// ended returns an error if the session is over.
func (s *session) ended() error {
	if s.ctx.Err() != nil {
		return errChanged
	}
	return nil
}
