package scenario

// During a rolling upgrade, replicas of two versions share one Redis.

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
	"github.com/routelock/routelock/internal/spec"
)

const (
	firstRelease = "4bf59bc"
	moduleRoot   = "../.."
	// replicaTTL is the TTL of each lock in testdata/replica.
	replicaTTL = 3 * time.Second
)

func TestFirstReleaseSharesARedis(t *testing.T) {
	released, current := buildReplicas(&world{T: t}) // before the parallel tests, which a compiler would starve
	each(t, map[string][2]string{
		"upgrade":  {released, current},
		"rollback": {current, released},
	}, func(t *testing.T, programs [2]string) {
		on(t, []topology{single, cluster}, func(w *world) {
			first := w.replica(programs[0])
			second := w.replica(programs[1])
			inspector := w.serving(w.process())
			for i, pair := range [][2]*replica{{first, second}, {second, first}} {
				a, b := pair[0], pair[1]
				w.excludeEachOther(a, b, fmt.Sprint("held:", i))
				w.handOffInOrder(a, b, fmt.Sprint("queued:", i), inspector)
				w.honourMarks(a, b, fmt.Sprint("done:", i))
				w.honourReaders(a, b, fmt.Sprint("read:", i))
			}
			token, err := w.hold(inspector, "parked").Park(time.Hour)
			w.must(err)
			first.answers("try x parked", "busy")
			second.answers("try x parked", "busy")
			resumed, err := inspector.Resume(background, token)
			w.must(err)
			w.must(resumed.Release())

			// The first release takes a mark with a stored response for a foreign holder.
			w.must(w.hold(inspector, "stored", core.KeepOnSuccess(time.Hour), storing("receipt")).Release())
			for _, r := range []*replica{first, second} {
				r.answers("try x stored", map[string]string{"released": "busy", "current": "done"}[r.program])
				if lines := r.log.lines("lost", "panic"); len(lines) > 0 {
					w.Errorf("%s logged %q", r.program, lines)
				}
			}
		})
	})
}

// storing makes a lock succeed with a result, as an idempotent route does.
func storing(result string) core.Option {
	return func(o *spec.Options) { o.Outcome = func() (bool, string) { return true, result } }
}

func (w *world) excludeEachOther(a, b *replica, key string) {
	fence := a.takes("try", "x", key, 0)
	time.Sleep(replicaTTL + time.Second) // only renewal keeps it from here on
	b.answers("try x "+key, "busy")
	b.answers("read x "+key, "busy")
	a.answers("release x", "released")
	b.takes("try", "x", key, fence)
	b.answers("release x", "released")
}

func (w *world) handOffInOrder(a, b *replica, key string, inspector *process) {
	fence := a.takes("try", "0", key, 0)
	line := []*replica{a, b, a, b, b, a}
	for i := 1; i < len(line); i++ {
		line[i].say(fmt.Sprint("wait ", i, " ", key))
		w.until("the waiter has queued", func() bool { return w.inspect(inspector, key).Waiters == i })
	}
	for i, r := range line {
		if i > 0 {
			fence = r.granted(strconv.Itoa(i), fence)
		}
		r.answers(fmt.Sprint("release ", i), "released")
	}
}

func (w *world) honourMarks(a, b *replica, key string) {
	a.takes("try", "x", key, 0)
	b.say("wait waiter " + key)
	a.answers("succeed x", "released")
	if answer := b.hear("waiter"); answer != "done" {
		w.Fatalf("the waiter's answer is %q", answer)
	}
	b.answers("try x "+key, "done")
}

func (w *world) honourReaders(a, b *replica, key string) {
	fence := b.takes("read", "x", key, a.takes("read", "x", key, 0))
	b.answers("release x", "released")
	b.answers("try writer "+key, "busy")
	b.say("wait writer " + key)
	a.answers("release x", "released")
	b.granted("writer", fence)
	b.answers("release writer", "released")
}

// buildReplicas builds testdata/replica against the first release, and against
// this tree.
func buildReplicas(w *world) (released, current string) {
	const source = "internal/scenario/testdata/replica"
	archive, err := exec.Command("git", "-C", moduleRoot, "archive", firstRelease).Output()
	if err != nil && os.Getenv("CI") == "" {
		w.Skipf("needs commit %s from the git history: %v", firstRelease, err)
	}
	w.must(err)
	run := func(dir string, input []byte, name string, args ...string) {
		cmd := exec.Command(name, args...)
		cmd.Dir, cmd.Stdin = dir, bytes.NewReader(input)
		if output, err := cmd.CombinedOutput(); err != nil {
			w.Fatalf("%v: %v\n%s", cmd, err, output)
		}
	}
	tree, bin := w.TempDir(), w.TempDir()
	run(tree, archive, "tar", "-xf", "-")
	w.must(os.CopyFS(filepath.Join(tree, source), os.DirFS(filepath.Join(moduleRoot, source))))
	released, current = filepath.Join(bin, "released"), filepath.Join(bin, "current")
	run(tree, nil, "go", "build", "-buildvcs=false", "-o", released, "./"+source)
	run(moduleRoot, nil, "go", "build", "-buildvcs=false", "-o", current, "./"+source)
	return released, current
}

// A replica is a running testdata/replica.
type replica struct {
	w       *world
	program string
	input   io.Writer
	output  *bufio.Scanner
	unread  map[string]string // answers that came ahead of another, by name
	log     logbook
}

// replica starts a program, and returns once it is granted locks.
func (w *world) replica(program string) *replica {
	r := &replica{w: w, program: filepath.Base(program), unread: map[string]string{}}
	cmd := exec.Command(program, w.clientOptions(new(process))[0].Addrs...)
	input, err := cmd.StdinPipe()
	w.must(err)
	output, err := cmd.StdoutPipe()
	w.must(err)
	r.input, r.output, cmd.Stderr = input, bufio.NewScanner(output), &r.log
	redistest.Spawn(w, cmd)
	w.eventually(func() error {
		r.say("try first " + freeKey())
		if answer := r.hear("first"); !strings.HasPrefix(answer, "granted") {
			return fmt.Errorf("%s: %s", r.program, answer)
		}
		return nil
	})
	r.answers("release first", "released")
	return r
}

func (r *replica) say(line string) {
	r.w.Helper()
	_, err := fmt.Fprintln(r.input, line)
	r.w.must(err)
}

// hear returns the next answer for the lock with this name.
func (r *replica) hear(name string) string {
	r.w.Helper()
	for r.unread[name] == "" {
		if !r.output.Scan() {
			r.w.Fatalf("%s has ended: %q", r.program, r.log.lines(""))
		}
		about, answer, _ := strings.Cut(r.output.Text(), " ")
		r.unread[about] = answer
	}
	defer delete(r.unread, name)
	return r.unread[name]
}

func (r *replica) answers(line, want string) {
	r.w.Helper()
	r.say(line)
	if got := r.hear(strings.Fields(line)[1]); got != want {
		r.w.Fatalf("%s answers %q with %q, want %q", r.program, line, got, want)
	}
}

// takes asks for a key, and returns its fence, which must be above after.
func (r *replica) takes(verb, name, key string, after int64) (fence int64) {
	r.w.Helper()
	r.say(verb + " " + name + " " + key)
	return r.granted(name, after)
}

// granted is takes for a key that has been asked for.
func (r *replica) granted(name string, after int64) (fence int64) {
	r.w.Helper()
	answer := r.hear(name)
	if _, err := fmt.Sscanf(answer, "granted %d", &fence); err != nil || fence <= after {
		r.w.Fatalf("%s answers %q for %s, want a fence above %d", r.program, answer, name, after)
	}
	return fence
}
