//go:build linux || darwin

package faultrun

import (
	"context"
	"net"
	"slices"
	"sync/atomic"
)

// A wire is a worker's connection to a server. If it carries anything while the
// two are cut off from each other, it drops that and all that follows, without
// closing. It is no proxy, as one that stood in every path would be the first
// thing to saturate under load.
type wire struct {
	*net.TCPConn
	cut    *atomic.Uint32
	server uint32 // its bit in cut
	silent atomic.Bool
}

// dialer makes wires to the servers, and plain connections to sentinels.
func dialer(servers []string, cut *atomic.Uint32) func(context.Context, string, string) (net.Conn, error) {
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := new(net.Dialer).DialContext(ctx, network, addr)
		if i := slices.Index(servers, addr); i >= 0 && err == nil {
			return &wire{TCPConn: conn.(*net.TCPConn), cut: cut, server: 1 << i}, nil
		}
		return conn, err
	}
}

func (w *wire) drops() bool {
	if w.cut.Load()&w.server != 0 {
		w.silent.Store(true)
	}
	return w.silent.Load()
}

func (w *wire) Write(p []byte) (int, error) {
	if w.drops() {
		return len(p), nil
	}
	return w.TCPConn.Write(p)
}

func (w *wire) Read(p []byte) (int, error) {
	for {
		if n, err := w.TCPConn.Read(p); err != nil || !w.drops() {
			return n, err
		}
	}
}
