//go:build !linux

package redistest

import (
	"os/exec"
	"time"
)

func dieWithParent(*exec.Cmd) {}

// Alarm sleeps as precisely as the system allows.
type Alarm struct{}

// Sleep pauses for at least d.
func (*Alarm) Sleep(d time.Duration) { time.Sleep(d) }

// Close does nothing on this system.
func (*Alarm) Close() {}
