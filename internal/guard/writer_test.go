package guard

import (
	"bytes"
	"errors"
	"io"
	"math/rand/v2"
	"net/http"
	"net/http/httptest"
	"strconv"
	"testing"
	"testing/synctest"
	"time"
)

func TestWriterPassesEveryByteAndHoldsOnlyTheTail(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 500 {
		to := httptest.NewRecorder()
		w := Writer{To: to}
		var want []byte
		for range random.IntN(20) {
			p := make([]byte, random.IntN([]int{3, 12, 2000}[random.IntN(3)]))
			for i := range p {
				p[i] = byte(random.Uint32())
			}
			if n, err := w.Write(p); n != len(p) || err != nil {
				t.Fatalf("wrote %d of %d: %v", n, len(p), err)
			}
			want = append(want, p...)
			held := len(want) - to.Body.Len()
			if held > tailBytes || len(want) > buffered && len(p) > 0 && held == 0 {
				t.Fatalf("%d of %d bytes are held", held, len(want))
			}
			if random.IntN(5) == 0 {
				if w.Flush(); to.Body.Len() != len(want) {
					t.Fatalf("a stream's Flush sent %d of %d bytes", to.Body.Len(), len(want))
				}
			}
		}
		if w.finish(); !bytes.Equal(to.Body.Bytes(), want) {
			t.Fatalf("the body differs: %d bytes for %d", to.Body.Len(), len(want))
		}
	}
}

func TestFlushOfAWholeResponse(t *testing.T) {
	for _, size := range []int{1, 100, 64 << 10} {
		for _, goesOn := range []bool{false, true} {
			synctest.Test(t, func(t *testing.T) {
				to := httptest.NewRecorder()
				w := Writer{To: to}
				w.Header().Set("Content-Length", strconv.Itoa(size))
				_, _ = w.Write(make([]byte, size))
				w.Flush()
				w.Flush()
				if goesOn {
					time.Sleep(2 * flushGrace)
				}
				w.hold()
				time.Sleep(2 * flushGrace) // a slow release
				if whole := to.Body.Len() == size; whole != goesOn || !to.Flushed {
					t.Errorf("handler goes on: %v; %d of %d bytes were sent before the release", goesOn, to.Body.Len(), size)
				}
				if w.finish(); to.Body.Len() != size {
					t.Errorf("%d of %d bytes were sent", to.Body.Len(), size)
				}
			})
		}
	}
}

func TestEarlyHintsAreNotTheStatus(t *testing.T) {
	w := Writer{To: httptest.NewRecorder()}
	for _, code := range []int{http.StatusEarlyHints, http.StatusBadGateway, http.StatusOK} {
		w.WriteHeader(code)
	}
	if w.Code != http.StatusBadGateway {
		t.Errorf("the status is %d", w.Code)
	}
}

func TestWritePastContentLengthLeavesTheResponseWhole(t *testing.T) {
	const size = 2000
	server := httptest.NewServer(http.HandlerFunc(func(to http.ResponseWriter, _ *http.Request) {
		w := Writer{To: to}
		defer w.finish()
		w.Header().Set("Content-Length", strconv.Itoa(size))
		_, _ = w.Write(make([]byte, size))
		if _, err := w.Write([]byte("\n")); !errors.Is(err, http.ErrContentLength) {
			t.Errorf("the excess gave %v", err)
		}
	}))
	defer server.Close()
	response, err := server.Client().Get(server.URL)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	if body, err := io.ReadAll(response.Body); len(body) != size || err != nil {
		t.Fatalf("read %d bytes: %v", len(body), err)
	}
}
