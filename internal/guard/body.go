package guard

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"math"
	"mime"
	"net/http"
	"net/url"
	"os"
)

// readAheadBytes bounds the body that a waiting request holds in memory.
const readAheadBytes = 64 << 10

// input is what has been read of a request so far. Whatever it takes from the
// body it puts back, so the handler reads the same bytes.
type input struct {
	x                  Exchange
	r                  *http.Request
	maxBody, maxUpload int64

	queryValues url.Values
	formValues  url.Values
	body        []byte
	read        bool     // the body has been read to its end
	spill       *os.File // the part of an upload that is over maxBody
}

func (in *input) close() {
	if in.spill != nil {
		_ = in.spill.Close()
		_ = os.Remove(in.spill.Name())
	}
}

func (in *input) hasBody() bool {
	return in.r.Body != nil && in.r.Body != http.NoBody
}

func (in *input) mediaType() (string, map[string]string) {
	header := in.r.Header.Get("Content-Type")
	if header == jsonType || header == formType {
		return header, nil
	}
	mediaType, params, err := mime.ParseMediaType(header)
	if err != nil {
		return "", nil
	}
	return mediaType, params
}

// readAhead reads a small body before the request queues, because an HTTP/1
// server watches for a disconnect only once the body has been read.
func (in *input) readAhead() {
	if !in.read && in.hasBody() && in.r.ProtoMajor == 1 && in.r.ContentLength <= readAheadBytes {
		_, _ = in.peek(readAheadBytes) // an error is the handler's to meet
	}
}

// peek reads the body, but no more than one byte over limit.
func (in *input) peek(limit int64) ([]byte, error) {
	head, err := io.ReadAll(io.LimitReader(in.r.Body, min(limit, math.MaxInt64-1)+1))
	switch {
	case err != nil:
		in.replay(bytes.NewReader(head), failedReader{err})
	case int64(len(head)) > limit:
		in.replay(bytes.NewReader(head), in.r.Body)
	default:
		in.replay(bytes.NewReader(head))
	}
	return head, err
}

func (in *input) replay(parts ...io.Reader) {
	in.r.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(parts...), in.r.Body}
}

type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }

// bytes returns the whole body, for f.
func (in *input) bytes(f *field) ([]byte, error) {
	if in.read || !in.hasBody() {
		return in.body, nil
	}
	if in.r.ContentLength > in.maxBody {
		return nil, &tooLarge{f.String(), in.maxBody}
	}
	body, err := in.peek(in.maxBody)
	if cache, ok := in.x.(BodyCache); ok && cache.CachedBody() != nil {
		// The handler may bind the cached bytes or read the body.
		if len(body) > 0 && !bytes.Equal(body, cache.CachedBody()) {
			return nil, errors.New("the body differs from the copy that earlier middleware cached: make them the same")
		}
		body, err = cache.CachedBody(), nil
		in.replay(bytes.NewReader(body))
	}
	switch {
	case err != nil:
		return nil, unreadable(f, "is in a body that could not be read to its end", err)
	case int64(len(body)) > in.maxBody:
		return nil, &tooLarge{f.String(), in.maxBody}
	case len(body) == 0 && in.r.ContentLength > 0:
		return nil, fmt.Errorf("<%s> needs the body, which earlier middleware has read: have that middleware put it back", f)
	}
	in.body, in.read = body, true
	return body, nil
}

// unreadable keeps err for errors.Is and errors.As, but out of the answer.
func unreadable(f *field, reason string, err error) error {
	if limit, ok := errors.AsType[*http.MaxBytesError](err); ok {
		return &tooLarge{f.String(), limit.Limit}
	}
	return fmt.Errorf("%w: %w", f.Refuse(reason), err)
}
