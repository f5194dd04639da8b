//go:build !unix

package redistest

func (p *Process) suspend(bool) { p.t.Skipf("this system cannot suspend a process") }
