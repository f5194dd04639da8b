package main

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"strconv"
	"time"

	"github.com/routelock/routelock/internal/redistest"
)

// The delaying proxy and the HTTP load run in a process of their own, so that
// they do not share the scheduler and the heap of what is being measured.
const childRole = "ROUTELOCK_BENCH_CHILD"

// ask starts a child, and returns the first line that it prints.
func ask(s *scope, role, addr string, d time.Duration, n int) string {
	cmd := exec.Command(os.Args[0], addr, d.String(), strconv.Itoa(n))
	cmd.Env, cmd.Stderr = append(os.Environ(), childRole+"="+role, "GOMAXPROCS=1"), os.Stderr
	must(cmd.StdinPipe()) // it ends when this closes
	lines := bufio.NewScanner(must(cmd.StdoutPipe()))
	redistest.Spawn(s, cmd)
	expect(lines.Scan(), "an answer from the "+role)
	return lines.Text()
}

// delayed returns an address at which addr is a round trip further away.
func delayed(s *scope, addr string, roundTrip time.Duration) string {
	if roundTrip == 0 {
		return addr
	}
	return ask(s, "proxy", addr, roundTrip, 0)
}

// requestRate posts to addr over keep-alive connections, each for its own order.
func requestRate(s *scope, addr string, length time.Duration, connections int) float64 {
	return must(strconv.ParseFloat(ask(s, "client", addr, length, connections), 64))
}

func runChild() bool {
	role := os.Getenv(childRole)
	if role == "" {
		return false
	}
	addr, d, n := os.Args[1], must(time.ParseDuration(os.Args[2])), must(strconv.Atoi(os.Args[3]))
	if role == "proxy" {
		proxy := redistest.Proxy(new(scope), addr)
		proxy.SetDelay(d)
		fmt.Println(proxy.Addr)
	} else {
		fmt.Println(load(n, d, nil, func(i int) func() { return poster(addr, i) })[rate])
	}
	must(io.Copy(io.Discard, os.Stdin))
	return true
}

func poster(addr string, order int) func() {
	conn := must(net.Dial("tcp", addr))
	request := fmt.Appendf(nil, "POST /orders/%d/pay HTTP/1.1\r\nHost: shop\r\nContent-Length: 0\r\n\r\n", order)
	buffer := make([]byte, 1024)
	return func() {
		must(conn.Write(request))
		response := buffer[:must(conn.Read(buffer))]
		expect(bytes.HasPrefix(response, []byte("HTTP/1.1 204")) && bytes.HasSuffix(response, []byte("\r\n\r\n")), "a whole 204")
	}
}
