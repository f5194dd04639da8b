package main

import (
	"log"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"
)

// load runs callers in closed loops, first to warm up and then for length.
// Each gets its operation from caller, and is timed until it has finished.
// With a client, the sample also has that server's CPU time.
func load(callers int, length time.Duration, server *redis.Client, caller func(i int) (op func())) sample {
	ops := make([]func(), callers)
	for i := range ops {
		ops[i] = caller(i)
	}
	spin(ops, length/5)

	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	cpu := serverCPU(server)
	start := time.Now()
	count, times := spin(ops, length)
	elapsed := time.Since(start)
	cpu = serverCPU(server) - cpu
	runtime.ReadMemStats(&after)
	return sample{
		rate:     count / elapsed.Seconds(),
		p99:      percentile99(times),
		redisCPU: cpu / count * 1e6,
		allocs:   float64(after.Mallocs-before.Mallocs) / count,
	}
}

func spin(ops []func(), length time.Duration) (count float64, times []time.Duration) {
	const kept = 2000 // timings for each caller; beyond that, the clock would be part of the load
	var stop atomic.Bool
	var mu sync.Mutex
	var wg sync.WaitGroup
	time.AfterFunc(length, func() { stop.Store(true) })
	for _, op := range ops {
		wg.Go(func() {
			var own []time.Duration
			n := 0
			for ; n == 0 || !stop.Load(); n++ {
				if n >= kept {
					op()
					continue
				}
				start := time.Now()
				op()
				own = append(own, time.Since(start))
			}
			mu.Lock()
			defer mu.Unlock()
			count, times = count+float64(n), append(times, own...)
		})
	}
	wg.Wait()
	return count, times
}

func percentile99(times []time.Duration) (ms float64) {
	if len(times) == 0 {
		return 0
	}
	slices.Sort(times)
	return times[len(times)*99/100].Seconds() * 1000
}

func serverCPU(server *redis.Client) (seconds float64) {
	if server == nil {
		return 0
	}
	return info(server, "used_cpu_sys") + info(server, "used_cpu_user")
}

func info(server *redis.Client, field string) float64 {
	_, rest, _ := strings.Cut(must(server.Info(background).Result()), "\n"+field+":")
	value, _, _ := strings.Cut(rest, "\r")
	return must(strconv.ParseFloat(value, 64))
}

var serial atomic.Int64

// freshKey returns a key that no earlier round can have left anything on.
func freshKey() string { return "order:" + strconv.FormatInt(serial.Add(1), 10) }

func expect(ok bool, what string) {
	if !ok {
		log.Panic("expected ", what)
	}
}

func nothing() {}
