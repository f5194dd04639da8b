// Package redistest starts Redis for tests and benchmarks, in each topology,
// and breaks it on command. Everything listens on loopback and is stopped at
// clean-up.
//
// Real servers run the redis-server on PATH, or the binary that
// ROUTELOCK_REDIS_SERVER names. Without one the test is skipped, unless CI or
// that variable is set: then it fails.
package redistest

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"time"

	"github.com/alicebob/miniredis/v2"

	"github.com/routelock/routelock/internal/embedded"
)

// TB is the part of testing.TB that this package needs.
type TB interface {
	Helper()
	Cleanup(func())
	Fatalf(format string, args ...any)
	Skipf(format string, args ...any)
}

const (
	host = "127.0.0.1"
	// patience bounds every wait. It is only ever reached by a failing test.
	patience = time.Minute
	// busOffset is how far above its port a cluster node listens for its peers.
	busOffset = 10000
)

var ctx = context.Background()

// Mini starts an in-process Redis whose keys expire with the clock. After
// SetError or Restart they may expire a few milliseconds early; use
// a Proxy where that matters.
func Mini(t TB) *miniredis.Miniredis {
	t.Helper()
	s, err := embedded.Start()
	must(t, err)
	t.Cleanup(s.Close)
	return s.Miniredis
}

// Await polls until check returns nil, and fails the test with check's last
// error if that takes a minute.
func Await(t TB, check func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := check(); err != nil; err = check() {
		if time.Now().After(deadline) {
			t.Fatalf("redistest: still waiting after %v: %v", patience, err)
		}
		time.Sleep(5 * time.Millisecond)
	}
}

func must(t TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("redistest: %v", err)
	}
}

// says checks that a textual reply contains want.
func says(reply interface{ Result() (string, error) }, want string) error {
	text, err := reply.Result()
	if err == nil && !strings.Contains(text, want) {
		return fmt.Errorf("no %q in:\n%s", want, text)
	}
	return err
}

func binary(t TB) string {
	t.Helper()
	named := os.Getenv("ROUTELOCK_REDIS_SERVER")
	path, err := exec.LookPath(cmp.Or(named, "redis-server"))
	if err != nil && named == "" && os.Getenv("CI") == "" {
		t.Skipf("needs a real Redis: %v", err)
	}
	must(t, err)
	return path
}

// reservePort returns a TCP port that stays this test's own, also while its
// server is down. Holding the UDP port of the same number keeps other test
// processes off it, and it lies, with its cluster bus port, below the ports
// that the system hands to outgoing connections.
func reservePort(t TB) (port int) {
	t.Helper()
	Await(t, func() error {
		port = 10000 + rand.IntN(busOffset)
		for _, p := range []int{port, port + busOffset} {
			if conn, err := net.DialTimeout("tcp", address(p), time.Second); err == nil {
				_ = conn.Close()
				return fmt.Errorf("port %d is in use", p)
			}
		}
		claim, err := net.ListenPacket("udp", address(port))
		if err == nil {
			t.Cleanup(func() { _ = claim.Close() })
		}
		return err
	})
	return port
}

func address(port int) string { return net.JoinHostPort(host, strconv.Itoa(port)) }
