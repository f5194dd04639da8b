package nethttplock_test

import (
	"errors"
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"
	"strings"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/nethttplock"
)

func ExampleNew() {
	locker, stop := newLocker()
	defer stop()

	pay := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		lock, _ := core.FromContext(r.Context())
		fmt.Fprint(w, "holding ", lock.Key())
	})
	mux := http.NewServeMux()
	mux.Handle("POST /orders/{id}/pay", nethttplock.New(locker, "order:<param.id>")(pay))
	post(mux, "/orders/007/pay", "")
	// Output: 200 holding order:7
}

// A webhook runs once for each event, and a repeat is acknowledged.
func ExampleNewWithConfig() {
	locker, stop := newLocker()
	defer stop()

	once := nethttplock.NewWithConfig(nethttplock.Config{
		Locker:  locker,
		Key:     "event:<json.id>",
		Options: []core.Option{core.KeepOnSuccess(72 * time.Hour)},
		ErrorHandler: func(w http.ResponseWriter, r *http.Request, err error) {
			if errors.Is(err, core.ErrDone) {
				fmt.Fprint(w, "seen before")
				return
			}
			nethttplock.DefaultErrorHandler(w, r, err)
		},
	})
	webhook := once(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.WriteHeader(http.StatusAccepted)
		fmt.Fprint(w, "processed")
	}))
	post(webhook, "/webhook", `{"id": "evt_1"}`)
	post(webhook, "/webhook", `{"id": "evt_1"}`)
	// Output:
	// 202 processed
	// 200 seen before
}

func newLocker() (locker *core.Locker, stop func()) {
	server, err := miniredis.Run()
	if err == nil {
		locker, err = core.New(redis.NewClient(&redis.Options{Addr: server.Addr()}))
	}
	if err != nil {
		log.Fatal(err)
	}
	return locker, func() {
		_ = locker.Close()
		server.Close()
	}
}

func post(h http.Handler, path, body string) {
	w, r := httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, path, strings.NewReader(body))
	r.Header.Set("Content-Type", "application/json")
	h.ServeHTTP(w, r)
	fmt.Println(w.Code, w.Body)
}
