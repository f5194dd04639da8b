package main

import (
	"context"
	"fmt"
	"net"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/labstack/echo/v4"
	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/echolock"
	"github.com/routelock/routelock/ginlock"
	"github.com/routelock/routelock/nethttplock"
)

const orderKey = "order:<param.id>"

var wait = core.Wait(10 * time.Second)

type framework struct {
	name   string
	routes func(*core.Locker, *orders) http.Handler
}

var frameworks = []framework{{"gin", ginRoutes}, {"echo", echoRoutes}, {"net/http", muxRoutes}}

func ginRoutes(locker *core.Locker, db *orders) http.Handler {
	pay := func(c *gin.Context) { c.String(db.pay(c.Request.Context(), c.Param("id"))) }
	gin.SetMode(gin.ReleaseMode)
	r := gin.New()
	r.POST("/unlocked/orders/:id/pay", pay)
	r.POST("/orders/:id/pay", ginlock.New(locker, orderKey), pay)
	r.POST("/waiting/orders/:id/pay", ginlock.New(locker, orderKey, wait), pay)
	return r
}

func echoRoutes(locker *core.Locker, db *orders) http.Handler {
	pay := func(c echo.Context) error { return c.String(db.pay(c.Request().Context(), c.Param("id"))) }
	e := echo.New()
	e.POST("/unlocked/orders/:id/pay", pay)
	e.POST("/orders/:id/pay", pay, echolock.New(locker, orderKey))
	e.POST("/waiting/orders/:id/pay", pay, echolock.New(locker, orderKey, wait))
	return e
}

func muxRoutes(locker *core.Locker, db *orders) http.Handler {
	pay := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		status, text := db.pay(r.Context(), r.PathValue("id"))
		w.WriteHeader(status)
		fmt.Fprint(w, text)
	})
	mux := http.NewServeMux()
	mux.Handle("POST /unlocked/orders/{id}/pay", pay)
	mux.Handle("POST /orders/{id}/pay", nethttplock.New(locker, orderKey)(pay))
	mux.Handle("POST /waiting/orders/{id}/pay", nethttplock.New(locker, orderKey, wait)(pay))
	return mux
}

// replica has its own Redis client, locker and port, as a process would.
type replica struct {
	name, url string
	client    *redis.Client
	locker    *core.Locker
	server    *http.Server
}

func start(ctx context.Context, f framework, options *redis.Options, db *orders) (_ *replica, err error) {
	own := *options
	r := &replica{name: f.name, client: redis.NewClient(&own)}
	defer func() {
		if err != nil {
			_ = r.client.Close()
		}
	}()
	if err := r.client.Ping(ctx).Err(); err != nil {
		return nil, fmt.Errorf("no Redis at %s: %w", options.Addr, err)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	if r.locker, err = core.New(r.client, core.WithPrefix("shop-example:")); err != nil {
		_ = listener.Close()
		return nil, err
	}
	r.url = "http://" + listener.Addr().String()
	r.server = &http.Server{Handler: f.routes(r.locker, db), ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = r.server.Serve(listener) }()
	return r, nil
}

func (r *replica) stop() {
	_ = r.locker.Close()
	_ = r.server.Shutdown(context.Background())
	_ = r.client.Close()
}
