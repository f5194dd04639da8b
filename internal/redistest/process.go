package redistest

import (
	"os/exec"
	"runtime"
	"sync/atomic"
)

// Process is a child process that ends at clean-up. On Linux it also ends when
// the test process is killed.
type Process struct {
	t      TB
	cmd    *exec.Cmd
	exited chan struct{}
	frozen atomic.Bool
}

// Spawn starts cmd.
func Spawn(t TB, cmd *exec.Cmd) *Process {
	t.Helper()
	p := &Process{t: t, cmd: cmd, exited: make(chan struct{})}
	dieWithParent(cmd)
	started := make(chan error)
	go func() {
		defer close(p.exited)
		// To Linux the parent is the thread, so it must outlive the child.
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := cmd.Start()
		started <- err
		if err == nil {
			_ = cmd.Wait() // being killed is the usual end
		}
	}()
	must(t, <-started)
	t.Cleanup(p.Kill)
	return p
}

// Kill ends the process as a crash would, and returns once it is gone.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill() // it may have ended already
	<-p.exited
}

// Freeze suspends the process. It skips the test on a system that cannot.
func (p *Process) Freeze() {
	p.frozen.Store(true)
	p.suspend(true)
}

// Thaw undoes Freeze.
func (p *Process) Thaw() {
	p.suspend(false)
	p.frozen.Store(false)
}
