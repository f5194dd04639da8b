//go:build unix

package redistest

import "syscall"

func (p *Process) suspend(on bool) {
	signal := syscall.SIGCONT
	if on {
		signal = syscall.SIGSTOP
	}
	must(p.t, p.cmd.Process.Signal(signal))
}
