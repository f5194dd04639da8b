package redistest

import (
	"bufio"
	"bytes"
	"math"
	"net"
	"slices"
	"strconv"
	"time"
)

const readSize = 32 << 10

// A link is one client's connection through a FaultProxy.
type link struct {
	proxy  *FaultProxy
	client net.Conn
	server *net.TCPConn
	closed chan struct{}

	// Guarded by proxy.mu.
	greeting   []byte // the first bytes that the client sent
	subscribed bool
	mute       bool
	trap       *trap // sprung, and waiting for the server's answer
}

type reply struct {
	data []byte
	due  time.Time
}

func (p *FaultProxy) connect(client net.Conn) {
	conn, err := net.Dial("tcp", p.target)
	server, ok := conn.(*net.TCPConn)
	if err != nil || !ok {
		_ = client.Close()
		return
	}
	l := &link{proxy: p, client: client, server: server, closed: make(chan struct{})}
	p.mu.Lock()
	p.links[l] = struct{}{}
	p.mu.Unlock()
	// Reading runs ahead of writing, so that a delay does not limit throughput.
	replies := make(chan reply, 1024)
	p.running.Go(l.forwardRequests)
	p.running.Go(func() { l.readReplies(replies) })
	p.running.Go(func() { l.writeReplies(replies) })
}

func (l *link) close() {
	p := l.proxy
	p.mu.Lock()
	defer p.mu.Unlock()
	if _, open := p.links[l]; !open {
		return
	}
	delete(p.links, l)
	close(l.closed)
	_ = l.client.Close()
	_ = l.server.Close()
	if l.trap != nil && l.trap.action == holdRequest {
		close(l.trap.answered) // no answer can come now
		l.trap = nil
	}
	p.changed.Broadcast()
}

// passable waits while the link is cut, and reports whether it is still open.
func (l *link) passable() bool {
	p := l.proxy
	p.mu.Lock()
	defer p.mu.Unlock()
	for {
		if _, open := p.links[l]; !open || p.cut == nil || !p.cut(l.greeting) {
			return open
		}
		p.changed.Wait()
	}
}

func (l *link) forwardRequests() {
	requests := bufio.NewScanner(l.client)
	requests.Buffer(make([]byte, readSize), math.MaxInt32)
	requests.Split(wholeRequests)
	for requests.Scan() {
		if t := l.proxy.inspect(l, requests.Bytes()); t != nil && t.action == holdRequest {
			close(t.caught)
			select {
			case <-t.deliver:
			case <-l.closed:
			}
		}
		if !l.passable() {
			return
		}
		if _, err := l.server.Write(requests.Bytes()); err != nil {
			break
		}
	}
	// The server still runs what it was sent, and then closes its side.
	if l.passable() {
		_ = l.server.CloseWrite()
	}
}

func (l *link) readReplies(replies chan<- reply) {
	defer close(replies)
	buf := make([]byte, readSize)
	for {
		n, err := l.server.Read(buf)
		if err != nil {
			return
		}
		switch delay, pass, hangUp := l.judge(buf[:n]); {
		case hangUp:
			return
		case pass:
			select {
			case replies <- reply{bytes.Clone(buf[:n]), time.Now().Add(delay)}:
			case <-l.closed:
			}
		}
	}
}

// judge decides the fate of what the server has just sent.
func (l *link) judge(data []byte) (delay time.Duration, pass, hangUp bool) {
	p := l.proxy
	p.mu.Lock()
	defer p.mu.Unlock()
	if t := l.trap; t != nil {
		l.trap = nil
		if t.action != holdRequest && bytes.HasPrefix(data, []byte("-NOSCRIPT")) {
			p.traps = slices.Insert(p.traps, 0, t)
		} else {
			l.mute = l.mute || t.action == muteReply
			hangUp = t.action == closeOnReply
			close(t.answered)
		}
	}
	l.mute = l.mute || l.subscribed && p.deaf
	return p.delay, !l.mute, hangUp
}

func (l *link) writeReplies(replies <-chan reply) {
	defer l.close()
	var alarm Alarm
	defer alarm.Close()
	for r := range replies {
		alarm.Sleep(time.Until(r.due))
		if !l.passable() {
			return
		}
		if _, err := l.client.Write(r.data); err != nil {
			return
		}
	}
	l.passable() // a cut also hides that the server has gone
}

// wholeRequests is a bufio.SplitFunc that yields all complete requests at once,
// so that a pipeline stays in one piece.
func wholeRequests(data []byte, _ bool) (int, []byte, error) {
	end := 0
	for size, _ := nextRequest(data); size > 0; size, _ = nextRequest(data[end:]) {
		end += size
	}
	if end == 0 {
		return 0, nil, nil
	}
	return end, data[:end], nil
}

// nextRequest returns the size and name of the command that data starts with,
// or 0 if it is incomplete. Bytes of another protocol are one nameless request.
func nextRequest(data []byte) (size int, name []byte) {
	if len(data) == 0 || data[0] != '*' {
		return len(data), nil
	}
	// The first line gives the number of arguments, each later one an argument's length.
	for line, args := 0, 0; line <= args; line++ {
		header, _, complete := bytes.Cut(data[size:], []byte("\r\n"))
		if !complete {
			return 0, nil
		}
		n, err := strconv.Atoi(string(bytes.TrimLeft(header, "*$")))
		if err != nil || n < 0 {
			return len(data), nil
		}
		size += len(header) + 2
		if line == 0 {
			args = n
			continue
		}
		if n > len(data)-size-2 {
			return 0, nil
		}
		if line == 1 {
			name = data[size : size+n]
		}
		size += n + 2
	}
	return size, name
}
