// This program locks one gin route. It needs Redis on localhost:6379.
//
//	curl -X POST localhost:8080/orders/7/pay & curl -X POST localhost:8080/orders/7/pay
package main

import (
	"log"
	"net/http"
	"time"

	"github.com/gin-gonic/gin"
	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/ginlock"
)

func main() {
	locker, err := core.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}))
	if err != nil {
		log.Fatal(err)
	}
	defer locker.Close()

	r := gin.Default()
	r.POST("/orders/:id/pay", ginlock.New(locker, "order:<param.id>"), pay)
	log.Print(r.Run("localhost:8080"))
}

func pay(c *gin.Context) {
	time.Sleep(time.Second) // one request at a time is here for each order, on any replica
	c.String(http.StatusOK, "paid\n")
}
