// This program locks one ServeMux route. It needs Redis on localhost:6379.
//
//	curl -X POST localhost:8080/orders/7/pay & curl -X POST localhost:8080/orders/7/pay
package main

import (
	"fmt"
	"log"
	"net/http"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/nethttplock"
)

func main() {
	locker, err := core.New(redis.NewClient(&redis.Options{Addr: "localhost:6379"}))
	if err != nil {
		log.Fatal(err)
	}
	defer locker.Close()

	mux := http.NewServeMux()
	mux.Handle("POST /orders/{id}/pay", nethttplock.New(locker, "order:<param.id>")(http.HandlerFunc(pay)))
	log.Print(http.ListenAndServe("localhost:8080", mux))
}

func pay(w http.ResponseWriter, _ *http.Request) {
	time.Sleep(time.Second) // one request at a time is here for each order, on any replica
	fmt.Fprintln(w, "paid")
}
