package core_test

import (
	"context"
	"errors"
	"fmt"
	"log"
	"time"

	"github.com/alicebob/miniredis/v2"
	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
)

// exampleLocker stands in for a Locker on the application's Redis.
func exampleLocker() (locker *core.Locker, stop func()) {
	server, err := miniredis.Run()
	if err != nil {
		log.Fatal(err)
	}
	client := redis.NewClient(&redis.Options{Addr: server.Addr()})
	if locker, err = core.New(client, core.WithTimeout(10*time.Second)); err != nil {
		log.Fatal(err)
	}
	return locker, func() {
		_ = locker.Close()
		_ = client.Close()
		server.Close()
	}
}

func ExampleLocker_Do() {
	locker, stop := exampleLocker()
	defer stop()

	err := locker.Do(context.Background(), "order:42", func(ctx context.Context) error {
		lock, _ := core.FromContext(ctx)
		fmt.Println("working on", lock.Key())
		return nil
	}, core.Wait(time.Second))
	fmt.Println(err)
	// Output:
	// working on order:42
	// <nil>
}

func ExampleLocker_Acquire() {
	locker, stop := exampleLocker()
	defer stop()
	ctx := context.Background()

	lock, err := locker.Acquire(ctx, "account:a", core.AlsoLock("account:b"))
	if err != nil {
		fmt.Println(err)
		return
	}
	defer func() { fmt.Println("release:", lock.Release()) }()

	_, err = locker.Acquire(ctx, "account:b")
	fmt.Println(lock.Keys(), errors.Is(err, core.ErrBusy))
	// Output:
	// [account:a account:b] true
	// release: <nil>
}

func ExampleKeepOnSuccess() {
	locker, stop := exampleLocker()
	defer stop()

	for range 2 {
		err := locker.Do(context.Background(), "invoice-run:march", func(context.Context) error {
			fmt.Println("sending invoices")
			return nil
		}, core.KeepOnSuccess(time.Hour))
		fmt.Println("already done:", errors.Is(err, core.ErrDone))
	}
	// Output:
	// sending invoices
	// already done: false
	// already done: true
}

func ExampleKey() {
	fmt.Println(core.Key("order:<param.id>", "007"))
	// Output: order:7 <nil>
}

func ExampleLocker_List() {
	locker, stop := exampleLocker()
	defer stop()

	err := locker.Do(context.Background(), "order:42", func(ctx context.Context) error {
		for info, err := range locker.List(ctx, "order:") {
			if err != nil {
				return err
			}
			fmt.Println(info.Key, info.Kind, info.Holders[0].Route, info.Waiters)
		}
		return nil
	}, core.Label("refund job"))
	fmt.Println(err)
	// Output:
	// order:42 exclusive refund job 0
	// <nil>
}
