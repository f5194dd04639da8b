// This program locks one echo v4 route. It needs Redis on localhost:6379.
//
//	curl -X POST localhost:8080/orders/7/pay & curl -X POST localhost:8080/orders/7/pay
package main

import (
	"log"
	"net/http"
	"time"

	"github.com/labstack/echo/v4"
	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/echolock"
)

func main() {
	locker, err := core.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}))
	if err != nil {
		log.Fatal(err)
	}
	defer locker.Close()

	e := echo.New()
	e.POST("/orders/:id/pay", pay, echolock.New(locker, "order:<param.id>"))
	log.Print(e.Start("localhost:8080"))
}

func pay(c echo.Context) error {
	time.Sleep(time.Second) // one request at a time is here for each order, on any replica
	return c.String(http.StatusOK, "paid\n")
}
