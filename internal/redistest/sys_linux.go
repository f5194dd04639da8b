package redistest

import (
	"os"
	"os/exec"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

func dieWithParent(cmd *exec.Cmd) {
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}

// Alarm sleeps to within tens of microseconds. In an idle process time.Sleep
// can be a whole millisecond late, because the runtime polls in milliseconds;
// a timer descriptor wakes the poller on time. The zero value is ready for one
// goroutine to use.
type Alarm struct {
	fd    int
	timer *os.File
}

// Sleep pauses for at least d.
func (a *Alarm) Sleep(d time.Duration) {
	if d <= 0 {
		return
	}
	end := time.Now().Add(d)
	if a.timer == nil {
		if fd, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC); err == nil {
			a.fd, a.timer = fd, os.NewFile(uintptr(fd), "timer")
		}
	}
	if a.timer != nil && unix.TimerfdSettime(a.fd, 0, &unix.ItimerSpec{Value: unix.NsecToTimespec(int64(d))}, nil) == nil {
		var expiries [8]byte
		_, _ = a.timer.Read(expiries[:])
	}
	time.Sleep(time.Until(end)) // nothing is left, unless the descriptor failed
}

// Close frees the alarm's descriptor.
func (a *Alarm) Close() { _ = a.timer.Close() }
