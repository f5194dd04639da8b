package guard

import (
	"bufio"
	"net"
	"net/http"
	"strconv"
	"time"
)

const (
	// tailBytes covers the closing bracket of a JSON body and the space after it.
	tailBytes = 8
	// buffered is a body size that net/http keeps until the chain has returned.
	buffered = 1024
	// flushGrace is how long a handler that flushed a whole response has to
	// return, before the client gets the last bytes with the lock still held.
	flushGrace = 100 * time.Millisecond
)

// Writer records the status and holds back the last bytes of the body until
// the lock is released. Otherwise a client could have its whole response, send
// its next request, and be refused by its own previous one.
type Writer struct {
	// To is the framework's writer.
	To http.ResponseWriter
	// Code is the response's status: 0 while the handler has written nothing.
	Code int

	declared int64 // Content-Length, or 0
	written  int64
	tail     [tailBytes]byte
	held     int
	finished bool

	// While grace runs its goroutine owns tail and To. It closes sent when done.
	grace *time.Timer
	sent  chan struct{}
}

// Header implements http.ResponseWriter.
func (w *Writer) Header() http.Header { return w.To.Header() }

// Unwrap serves http.ResponseController.
func (w *Writer) Unwrap() http.ResponseWriter { return w.To }

// BodyBytes is how much the handler has written, sent or not.
func (w *Writer) BodyBytes() int64 { return w.written }

// WriteHeader implements http.ResponseWriter.
func (w *Writer) WriteHeader(code int) {
	if w.grace != nil { // the header has been sent
		return
	}
	if code >= http.StatusOK || code == http.StatusSwitchingProtocols {
		w.begin(code)
	}
	w.To.WriteHeader(code)
}

func (w *Writer) begin(code int) {
	if w.Code == 0 {
		w.Code = code
	}
}

// Write implements http.ResponseWriter.
func (w *Writer) Write(p []byte) (int, error) {
	if w.grace != nil && len(p) == 0 {
		return 0, nil
	}
	w.hold()
	w.begin(http.StatusOK)
	if w.written == 0 {
		if length := w.To.Header()["Content-Length"]; len(length) > 0 {
			w.declared, _ = strconv.ParseInt(length[0], 10, 64)
		}
	}
	w.written += int64(len(p))
	keep := 0
	switch {
	case w.finished, w.declared > 0 && w.written > w.declared: // the server refuses the excess, but not the tail
	case w.written > buffered:
		keep = tailBytes
	case w.written == w.declared:
		keep = 1 // in case of a Flush
	}
	// Of the old tail followed by p, the last keep bytes are the new tail.
	fromP := min(keep, len(p))
	if err := w.send(max(0, w.held-(keep-fromP))); err != nil {
		return 0, err
	}
	if n, err := w.To.Write(p[:len(p)-fromP]); err != nil {
		return n, err
	}
	w.held += copy(w.tail[w.held:], p[len(p)-fromP:])
	return len(p), nil
}

// send writes the first n bytes of the tail.
func (w *Writer) send(n int) error {
	if n == 0 {
		return nil
	}
	_, err := w.To.Write(w.tail[:n])
	w.held = copy(w.tail[:], w.tail[n:w.held])
	return err
}

// Flush implements http.Flusher.
func (w *Writer) Flush() { _ = w.FlushError() }

// FlushError sends all that a stream has written. Only when that would
// complete the response does the tail wait, for at most flushGrace.
func (w *Writer) FlushError() error {
	if w.grace != nil {
		return nil
	}
	w.begin(http.StatusOK)
	if w.held == 0 || w.written != w.declared {
		return w.flushAll()
	}
	if err := http.NewResponseController(w.To).Flush(); err != nil {
		return err
	}
	w.sent = make(chan struct{})
	w.grace = time.AfterFunc(flushGrace, func() {
		defer close(w.sent)
		_ = w.flushAll()
	})
	return nil
}

func (w *Writer) flushAll() error {
	if err := w.send(w.held); err != nil {
		return err
	}
	return http.NewResponseController(w.To).Flush()
}

// Hijack implements http.Hijacker.
func (w *Writer) Hijack() (net.Conn, *bufio.ReadWriter, error) {
	w.hold()
	if err := w.send(w.held); err != nil {
		return nil, nil, err
	}
	conn, rw, err := http.NewResponseController(w.To).Hijack()
	if err == nil {
		w.begin(http.StatusSwitchingProtocols)
	}
	return conn, rw, err
}

// hold takes the tail back from the grace timer.
func (w *Writer) hold() {
	if w.grace != nil && !w.grace.Stop() {
		<-w.sent
	}
	w.grace = nil
}

// finish sends the tail, once the lock is released.
func (w *Writer) finish() {
	w.finished = true
	_ = w.send(w.held) // an error means that the client has gone
}
