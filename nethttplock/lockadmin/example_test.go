package lockadmin_test

import (
	"context"
	"crypto/subtle"
	"errors"
	"log"
	"net/http"
	"os"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/go-chi/chi/v5"
	"github.com/labstack/echo/v4"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/nethttplock/lockadmin"
)

// These stand for the application's own.
var (
	locker     *core.Locker
	isOperator func(*http.Request) bool
)

func ExampleNew() {
	mux, chiRouter, ginRouter, echoRouter := http.NewServeMux(), chi.NewRouter(), gin.New(), echo.New()

	admin := lockadmin.New(locker, isOperator) // isOperator is a func(*http.Request) bool

	mux.Handle("/ops/locks", admin)
	chiRouter.Handle("/ops/locks", admin)
	ginRouter.Any("/ops/locks", gin.WrapH(admin))
	echoRouter.Any("/ops/locks", echo.WrapHandler(admin))
}

// A browser asks for a password only after a 401, so that comes before the page.
func ExampleNew_basicAuth() {
	password := []byte(os.Getenv("LOCKS_PASSWORD"))
	authorize := func(r *http.Request) bool {
		_, given, _ := r.BasicAuth()
		return len(password) > 0 && subtle.ConstantTimeCompare([]byte(given), password) == 1
	}
	admin := lockadmin.New(locker, authorize)

	http.HandleFunc("/ops/locks", func(w http.ResponseWriter, r *http.Request) {
		if !authorize(r) {
			w.Header().Set("WWW-Authenticate", `Basic realm="locks"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		admin.ServeHTTP(w, r)
	})
}

// A program can do what the page does, through the Locker.
func Example_withoutThePage() {
	ctx := context.Background()
	for info, err := range locker.List(ctx, "order:") {
		if err != nil {
			log.Fatal(err)
		}
		if h := info.Holders[0]; info.Kind == core.KindExclusive && h.Age > time.Hour {
			if err := locker.Revoke(ctx, info.Key, h.Fence); err != nil && !errors.Is(err, core.ErrNotHeld) {
				log.Fatal(err)
			}
		}
	}
}
