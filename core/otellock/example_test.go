package otellock_test

import (
	"log"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/core/otellock"
)

// With no options, metrics and spans go to OpenTelemetry's global providers.
func ExampleNew() {
	rdb := redis.NewClient(&redis.Options{Addr: "localhost:6379"})

	locker, err := core.New(rdb, core.WithObserver(otellock.New()))
	if err != nil {
		log.Fatal(err)
	}
	defer locker.Close()
}
