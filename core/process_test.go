package core_test

import (
	"bufio"
	"context"
	"flag"
	"fmt"
	"io"
	"os"
	"os/exec"
	"runtime"
	"strconv"
	"testing"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

const childAddr, childPrefix = "ROUTELOCK_TEST_CHILD_ADDR", "ROUTELOCK_TEST_CHILD_PREFIX"

func TestMain(m *testing.M) {
	if addr := os.Getenv(childAddr); addr != "" {
		child(addr, os.Getenv(childPrefix))
		return
	}
	// The tests mostly wait for leases, so more of them than CPUs can run at once.
	_ = flag.Set("test.parallel", strconv.Itoa(max(6, runtime.GOMAXPROCS(0)))) // the command line still overrides it
	m.Run()
}

// child is another replica. It holds "stuck" and waits for "theirs". Once
// cancelled it stays in its handler until its input ends.
func child(addr, prefix string) {
	l, _ := core.New(redis.NewClient(&redis.Options{Addr: addr}), core.WithPrefix(prefix), core.WithTimeout(patience), quiet)
	go func() { _, _ = l.Acquire(background, "theirs", core.Wait(patience)) }()
	err := l.Do(background, "stuck", func(ctx context.Context) error {
		fmt.Println("holding")
		for {
			if info, _ := l.Inspect(ctx, "theirs"); len(info.Holders) == 1 {
				if mine, _ := l.Inspect(ctx, "stuck"); mine.Waiters == 1 {
					fmt.Println("sees", info.Holders[0].PID)
					break
				}
			}
		}
		<-ctx.Done()
		fmt.Println(context.Cause(ctx))
		_, err := io.Copy(io.Discard, os.Stdin)
		return err
	}, core.TTL(3*shortTTL), core.Label("child"))
	fmt.Println(err)
}

// startChild returns the child, its input, and a check of its next line.
func (r rig) startChild() (*redistest.Process, *exec.Cmd, io.Closer, func(string)) {
	cmd := exec.Command(os.Args[0])
	cmd.Env = append(os.Environ(), childAddr+"="+r.server.Addr, childPrefix+"="+r.prefix)
	input, err := cmd.StdinPipe()
	r.is(err, nil)
	output, err := cmd.StdoutPipe()
	r.is(err, nil)
	lines := bufio.NewScanner(output)
	expect := func(want string) {
		r.Helper()
		if lines.Scan(); lines.Text() != want {
			r.Fatalf("the child said %q, want %q", lines.Text(), want)
		}
	}
	process := redistest.Spawn(r, cmd)
	expect("holding")
	return process, cmd, input, expect
}

func TestKilledHolderFreesItsKey(t *testing.T) {
	r := newRig(t)
	process, _, _, _ := r.startChild()
	waiter := r.join(r.locker(), "stuck")
	process.Kill()
	r.is(r.result(waiter, nil).Release(), nil)
	r.empties()
}

func TestOperatorRevokesAnotherProcess(t *testing.T) {
	r := newRig(t)
	l := r.locker()
	r.hold(l, "theirs")
	_, cmd, input, expect := r.startChild()
	waiter := r.join(l, "stuck")
	expect(fmt.Sprint("sees ", os.Getpid()))
	r.until("the child's waiter shows", func() bool { return r.inspect(l, "theirs").Waiters == 1 })

	holder := r.inspect(l, "stuck").Holders[0]
	if holder.PID != cmd.Process.Pid || holder.Route != "child" {
		t.Fatalf("%+v", holder)
	}
	r.is(l.Revoke(background, "stuck", holder.Fence), nil)
	expect(core.ErrLost.Error())
	r.stillWaits(waiter)
	r.is(input.Close(), nil)
	r.result(waiter, nil)
}
