package locktest_test

import (
	"context"
	"errors"
	"net/http"
	"net/http/httptest"
	"testing"
	"time"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/core/locktest"
	"github.com/routelock/routelock/nethttplock"
)

var t *testing.T // in real code, the test's argument

func Example() {
	kit := locktest.New(t)
	kit.Hold("order:42")

	err := kit.Locker.Do(t.Context(), "order:42", func(context.Context) error { return nil })
	if !errors.Is(err, core.ErrBusy) {
		t.Errorf("got %v, want ErrBusy", err)
	}
}

func ExampleKit_Lose() {
	kit := locktest.New(t)

	err := kit.Locker.Do(t.Context(), "order:42", func(ctx context.Context) error {
		kit.Lose("order:42")
		return context.Cause(ctx)
	})
	if !errors.Is(err, core.ErrLost) {
		t.Errorf("got %v, want ErrLost", err)
	}
}

func ExampleKit_Advance() {
	kit := locktest.New(t)
	kit.Abandon("report", time.Minute)
	kit.Advance(time.Minute)

	if err := kit.Locker.Do(t.Context(), "report", func(context.Context) error { return nil }); err != nil {
		t.Errorf("the crashed replica still blocks the job: %v", err)
	}
}

// The rest is the code of docs/testing.md.

// newApp stands for your router. charge stands for a dependency that tests fake.
func newApp(locker *core.Locker, charge func(), opts ...core.Option) http.Handler {
	handler := http.HandlerFunc(func(http.ResponseWriter, *http.Request) { charge() })
	mux := http.NewServeMux()
	mux.Handle("POST /orders/{id}/pay", nethttplock.New(locker, "order:<param.id>", opts...)(handler))
	return mux
}

func wantStatus(t *testing.T, app http.Handler, path string, want int) {
	t.Helper()
	w := httptest.NewRecorder()
	app.ServeHTTP(w, httptest.NewRequest(http.MethodPost, path, nil))
	if w.Code != want {
		t.Errorf("POST %s: status %d, want %d", path, w.Code, want)
	}
}

func TestBusyOrder(t *testing.T) {
	kit := locktest.New(t)
	app := newApp(kit.Locker, func() {})
	kit.Hold("order:42")
	wantStatus(t, app, "/orders/42/pay", http.StatusConflict)
	wantStatus(t, app, "/orders/43/pay", http.StatusOK)
}

func TestLockLostWhileCharging(t *testing.T) {
	kit := locktest.New(t)
	app := newApp(kit.Locker, func() { kit.Lose("order:42") })
	wantStatus(t, app, "/orders/42/pay", http.StatusServiceUnavailable)
}

func TestRedisDown(t *testing.T) {
	kit := locktest.New(t)
	app := newApp(kit.Locker, func() {})
	end := kit.Outage()
	wantStatus(t, app, "/orders/42/pay", http.StatusServiceUnavailable)
	end()
	wantStatus(t, app, "/orders/42/pay", http.StatusOK)
}

func TestRepeatIsRefusedForAnHour(t *testing.T) {
	kit := locktest.New(t)
	app := newApp(kit.Locker, func() {}, core.KeepOnSuccess(time.Hour))
	wantStatus(t, app, "/orders/42/pay", http.StatusOK)
	kit.Advance(59 * time.Minute)
	wantStatus(t, app, "/orders/42/pay", http.StatusConflict)
	kit.Advance(time.Minute)
	wantStatus(t, app, "/orders/42/pay", http.StatusOK)
}

func TestPaymentWaitsItsTurn(t *testing.T) {
	kit := locktest.New(t)
	app := newApp(kit.Locker, func() {}, core.Wait(time.Minute))
	release := kit.Hold("order:42")
	go func() {
		kit.AwaitWaiters("order:42", 1)
		release()
	}()
	wantStatus(t, app, "/orders/42/pay", http.StatusOK)
}
