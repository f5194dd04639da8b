// Shop runs three replicas of a payment service, on gin, echo and net/http,
// and races payments for one order across them: without a lock, with a lock
// that refuses, and with a lock that queues.
//
//	go run ./examples/shop                                # embedded Redis
//	go run ./examples/shop -redis redis://localhost:6379  # a real one
//	go run ./examples/shop -serve                         # stay up, for curl
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/embedded"
	"github.com/routelock/routelock/nethttplock/lockadmin"
)

func main() {
	redisURL := flag.String("redis", "", "`URL` of a Redis server, such as redis://localhost:6379 (default: an embedded one)")
	serve := flag.Bool("serve", false, "stay up and print curl commands, in place of the race")
	flag.Parse()

	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, os.Stdout, *redisURL, *serve)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "shop:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, out io.Writer, redisURL string, serve bool) error {
	if redisURL == "" {
		server, err := embedded.Start()
		if err != nil {
			return err
		}
		defer server.Close()
		redisURL = "redis://" + server.Addr()
	}
	options, err := redis.ParseURL(redisURL)
	if err != nil {
		return fmt.Errorf("-redis takes a URL such as redis://localhost:6379: %w", err)
	}

	db := &orders{chargeTime: 200 * time.Millisecond, charges: map[int]int{}}
	if serve {
		db.chargeTime = 3 * time.Second // long enough to send a second request by hand
	}
	var replicas []*replica
	for _, f := range frameworks {
		r, err := start(ctx, f, options, db)
		if err != nil {
			return err
		}
		defer r.stop()
		replicas = append(replicas, r)
	}
	if serve {
		return stayUp(ctx, out, replicas)
	}
	return race(ctx, out, replicas, db)
}

// stayUp is what -serve does.
func stayUp(ctx context.Context, out io.Writer, replicas []*replica) error {
	for _, r := range replicas {
		fmt.Fprintf(out, "%-9s %s\n", r.name, r.url)
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	// Only this machine can connect. Checking Host also keeps out a web page
	// whose name has been pointed at it.
	local := func(r *http.Request) bool { return r.Host == listener.Addr().String() }
	admin := &http.Server{Handler: lockadmin.New(replicas[0].locker, local), ReadHeaderTimeout: 10 * time.Second}
	go func() { _ = admin.Serve(listener) }()
	defer admin.Close()
	fmt.Fprintf(out, "\nWatch and revoke the locks at http://%s/\n", listener.Addr())

	for i, m := range modes {
		fmt.Fprintf(out, "\n# %s\n", m.name)
		for _, r := range replicas {
			fmt.Fprintf(out, "curl -s -X POST %s%s/orders/%d/pay & ", r.url, m.prefix, i+1)
		}
		fmt.Fprintln(out, "wait")
	}
	fmt.Fprintln(out, "\nA charge takes three seconds. Ctrl-C stops the shop.")
	<-ctx.Done()
	return nil
}
