package conformance

import (
	"bytes"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"mime/multipart"
	"net/http"
	"reflect"
	"runtime"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	chimiddleware "github.com/go-chi/chi/v5/middleware"
	"github.com/gofiber/fiber/v3"
	"github.com/gofiber/fiber/v3/middleware/compress"
	"github.com/labstack/echo/v4"
	echomiddleware "github.com/labstack/echo/v4/middleware"
	echov5 "github.com/labstack/echo/v5"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/echolock"
	"github.com/routelock/routelock/echolock/echo5"
	"github.com/routelock/routelock/fiberlock"
	"github.com/routelock/routelock/internal/redistest"
	"github.com/routelock/routelock/nethttplock"
)

const charges = "charges:<header.X-User>"

func idempotentSite(handler func(call), own rules, opts ...core.Option) site {
	return site{methods: []string{"GET", "QUERY", "POST", "PUT"}, handler: handler, locks: []config{{key: charges, opts: opts, rules: &own}}}
}

func (e *env) idempotent(handler func(call), opts ...core.Option) http.Handler {
	return e.site(idempotentSite(handler, rules{}, opts...))
}

// charge is one user's request with this key and body.
func charge(key, body string, headers ...string) *http.Request {
	return request(http.MethodPost, "/orders/7", body, append(headers, "X-User", "u", idempotencyKey, key)...)
}

// counting answers with the number of its runs.
func counting() func(call) {
	var runs atomic.Int32
	return func(c call) { _, _ = fmt.Fprint(c.w, runs.Add(1)) }
}

func (e *env) wantRun(got reply, body string) {
	e.Helper()
	if e.wantOK(got, body); isReplay(got) {
		e.Errorf("%.40q is a replay", got.body)
	}
}

func (e *env) wantReplay(got reply, body string) {
	e.Helper()
	if e.wantOK(got, body); !isReplay(got) {
		e.Errorf("%.40q is not a replay", got.body)
	}
}

func (e *env) wantReused(got reply) {
	e.Helper()
	e.wantProblem(got, http.StatusUnprocessableEntity, "key-reused", "")
}

func TestQueryNeedsNoIdempotencyKeyAndIsNotReplayed(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.idempotent(counting())
		e.wantRun(do(h, request("QUERY", "/orders/7", "{}")), "1")
		for _, run := range []string{"2", "3"} {
			e.wantRun(do(h, request("QUERY", "/orders/7", "{}", "X-User", "u", idempotencyKey, "7")), run)
		}
	})
}

func TestIdempotencyKey(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.idempotent(counting())
		e.wantRun(do(h, request("GET", "/orders/7", "")), "1")
		e.wantRun(do(h, request("GET", "/orders/7", "", "X-User", "u", idempotencyKey, "7")), "2")

		e.wantBadKey(do(h, post("/orders/7", "X-User", "u")), "header.Idempotency-Key is missing")
		e.wantBadKey(do(h, post("/orders/7", idempotencyKey, "7")), "header.X-User is missing")
		e.wantBadKey(do(h, charge("a", "", idempotencyKey, "b")), "more than once")
		for bad, detail := range map[string]string{
			"": "empty", `""`: "empty", `"a`: "malformed", `"a"b"`: "malformed", `"a\b"`: "malformed", "a\tb": "malformed",
			strings.Repeat("k", 256): "longer than 255",
		} {
			e.wantBadKey(do(h, charge(bad, "")), detail)
		}

		const id = "0e8a1c52-7b3d-4f6a-9c21-5d4e3f2a1b0c"
		for i, key := range []string{
			"7", "07", "+7", id, strings.ToUpper(id), strings.ReplaceAll(id, "-", ""), "urn:uuid:" + id, "a:b", "a%3Ab", "%rl:x",
			`a"b\c`, "é", strings.Repeat(":", 255), strings.Repeat(":", 254) + "x",
		} {
			e.wantRun(do(h, charge(key, "")), fmt.Sprint(3+i))
			e.wantReplay(do(h, charge(key, "")), fmt.Sprint(3+i))
			e.wantReplay(do(h, charge(fmt.Sprintf("%q", key), "")), fmt.Sprint(3+i))
		}
	})
}

func TestNobodyGetsAnothersResponse(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.idempotent(counting())
		for i, pair := range [][2]string{{"7", "k"}, {"007", "k"}, {"8", "k"}, {"a:b", "c"}, {"a", "b:c"}, {"u", "cart"}} {
			e.wantRun(do(h, post("/orders/7", "X-User", pair[0], idempotencyKey, pair[1])), fmt.Sprint(1+i))
		}
		e.wantOK(do(e.route(nil, charges+":cart"), post("/orders/7", "X-User", "u")), "charges:u:cart")
	})
}

func TestSameKeyWithAnotherRequest(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.idempotent(func(c call) { _, _ = io.Copy(c.w, c.r.Body) })
		send := func(method, target, body string) reply {
			return do(h, request(method, target, body, "X-User", "u", idempotencyKey, "k"))
		}
		e.wantRun(send("POST", "/orders/7?a=1&b=2", "10 EUR"), "10 EUR")
		e.wantReused(send("PUT", "/orders/7?a=1&b=2", "10 EUR"))
		e.wantReused(send("POST", "/orders/8?a=1&b=2", "10 EUR"))
		e.wantReused(send("POST", "/orders/7?a=1&b=3", "10 EUR"))
		e.wantReused(send("POST", "/orders/7?a=1&b=2", "99 EUR"))
		e.wantReused(send("POST", "/orders/7?a=1&b=2", ""))
		e.wantReplay(send("POST", "/orders/7?b=2&a=1", "10 EUR"), "10 EUR")

		e.wantRun(do(h, chunked(charge("chunked", "a"))), "a")
		e.wantReplay(do(h, charge("chunked", "a")), "a")

		e.wantRun(do(h, charge("gzip", "\x1f\x8b\x08 an archive")), "\x1f\x8b\x08 an archive")

		small := idempotentSite(e.never, rules{})
		small.locks[0].maxBody = 10
		e.wantProblem(do(e.site(small), charge("large", "more than ten")), http.StatusRequestEntityTooLarge, "body-too-large", "10 bytes")
	})
}

// uploadOf has a new boundary each time.
func uploadOf(note, filename, file string) *http.Request {
	var body bytes.Buffer
	form := multipart.NewWriter(&body)
	part, _ := form.CreateFormFile("scan", filename)
	_, _ = io.WriteString(part, file)
	_ = form.WriteField("note", note)
	_ = form.WriteField("id", "7")
	_ = form.Close()
	return charge("k", body.String(), "Content-Type", form.FormDataContentType())
}

func TestRetriedUploadIsTheSameRequestOnEveryFramework(t *testing.T) {
	file := strings.Repeat("x", 1<<20+100) // more than stays in memory
	onEach(t, func(e *env) {
		s := idempotentSite(func(c call) { says(c.r.FormValue("note"))(c) }, rules{})
		s.locks[0].key = "order:<form.id>"
		h := e.site(s)
		e.wantRun(do(h, uploadOf("n", "a.pdf", file)), "n")
		e.wantReused(do(h, uploadOf("m", "a.pdf", file)))
		e.wantReused(do(h, uploadOf("n", "b.pdf", file)))
		e.wantReused(do(h, uploadOf("n", "a.pdf", file+"y")))
		for _, other := range frameworks {
			e.wantReplay(do(other.on(e.locker, s), uploadOf("n", "a.pdf", file)), "n")
		}
		parsed := uploadOf("n", "a.pdf", file)
		if err := parsed.ParseMultipartForm(2 << 20); err != nil {
			e.Fatal(err)
		}
		e.wantReplay(do(frameworks[0].on(e.locker, s), parsed), "n")

		related := func(boundary, text string) *http.Request {
			return charge("related", fmt.Sprintf("--%s\r\n\r\n%s\r\n--%[1]s--\r\n", boundary, text), "Content-Type", "multipart/related; boundary="+boundary)
		}
		h = e.idempotent(counting())
		e.wantRun(do(h, related("one", "a")), "1")
		e.wantReplay(do(h, related("two", "a")), "1")
		e.wantReused(do(h, related("two", "b")))
	})
}

func TestRetryWhileTheFirstIsRunning(t *testing.T) {
	onEach(t, func(e *env) {
		entered, finish := make(chan *core.Lock), make(chan bool)
		first := async(e.idempotent(func(c call) {
			entered <- c.lock
			await(e, finish, "the test")
			says("receipt")(c)
		}), charge("k", ""))
		key := await(e, entered, "the handler").Key()
		other := e.newLocker(e.addr)
		e.wantBusy(do(e.on(other, idempotentSite(e.never, rules{})), charge("k", "")))

		var waiters []<-chan reply
		for _, locker := range []*core.Locker{e.locker, e.locker, other, other} {
			waiters = append(waiters, async(e.on(locker, idempotentSite(e.never, rules{}, core.Wait(patience))), charge("k", "")))
		}
		redistest.Await(e, func() error {
			if info, _ := other.Inspect(e.Context(), key); info.Waiters < len(waiters) {
				return fmt.Errorf("%d are waiting", info.Waiters)
			}
			return nil
		})
		close(finish)
		e.wantRun(await(e, first, "the first"), "receipt")
		for _, waiter := range waiters {
			e.wantReplay(await(e, waiter, "a waiter"), "receipt")
		}
	})
}

func TestResponseThatWasNotKeptIsNeverRunAgain(t *testing.T) {
	const limit = 1 << 20
	onEach(t, func(e *env) {
		server := e.listen(e.idempotent(says(strings.Repeat("x", limit))))
		e.wantRun(e.send(server, charge("fits", "")), strings.Repeat("x", limit))
		e.wantReplay(e.send(server, charge("fits", "")), strings.Repeat("x", limit))

		unkept := map[string]func(call){
			"large":   says(strings.Repeat("x", limit+1)),
			"evicted": says("x"),
		}
		if !e.onFasthttp() {
			unkept["streamed"] = func(c call) { says("x")(c); c.w.(http.Flusher).Flush() }
			unkept["trailer"] = func(c call) { says("x")(c); c.w.Header().Set(http.TrailerPrefix+"Sum", "1") }
			unkept["hijacked"] = func(c call) {
				conn, _, _ := c.w.(http.Hijacker).Hijack()
				_, _ = io.WriteString(conn, "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\nx")
				_ = conn.Close()
			}
		}
		retry := e.idempotent(e.never, core.Wait(patience))
		for name, respond := range unkept {
			if got := e.send(e.listen(e.idempotent(respond)), charge(name, "")); got.status != http.StatusOK || got.body == "" {
				e.Errorf("%s: got %d", name, got.status)
			}
			if name == "evicted" {
				e.evictResponse(name)
			} else {
				e.wantReused(do(retry, charge(name, "another")))
			}
			e.wantProblem(do(retry, charge(name, "")), http.StatusConflict, "done", "")
		}
	})
}

// evictResponse leaves the mark as the ledger puts it back: without its result.
func (e *env) evictResponse(key string) {
	name := "lock:charges:u:%key:" + key
	var fence int64
	var size int
	value := e.redis.Get(e.Context(), name).Val()
	if _, err := fmt.Sscanf(value, "rl2:%d:done:%d:", &fence, &size); err != nil {
		e.Fatalf("Redis had %q", value)
	}
	e.redis.Set(e.Context(), name, fmt.Sprintf("rl1:%d:done:%s", fence, strings.SplitN(value, ":", 5)[4][:size]), time.Minute)
}

func TestFiberBodyStreamIsNotKept(t *testing.T) {
	e := newEnv(t, framework{})
	app := fiber.New()
	app.Post("/orders/7", fiberlock.Idempotent(e.locker, charges), func(c fiber.Ctx) error { return c.SendStream(strings.NewReader("x")) })
	server := e.listen(serving(app))
	e.wantRun(e.send(server, charge("k", "")), "x")
	e.wantProblem(e.send(server, charge("k", "")), http.StatusConflict, "done", "")
}

// decoded is a reply as the client's program sees it, without the header fields of the transfer.
func (e *env) decoded(got reply) reply {
	if got.header.Get("Content-Encoding") == "gzip" {
		text, err := gzip.NewReader(strings.NewReader(got.body))
		if err != nil {
			e.Fatal(err)
		}
		body, _ := io.ReadAll(text)
		got.body = string(body)
	}
	for _, name := range []string{"Content-Encoding", "Content-Length", "Date", "Vary", "Etag", "Idempotent-Replayed"} {
		got.header.Del(name)
	}
	return got
}

func TestAnyFrameworkReplaysAnothersResponse(t *testing.T) {
	binary := make([]byte, 70000)
	for i := range binary {
		binary[i] = byte(i * i >> 3)
	}
	handlers := map[string]func(call){
		"json": func(c call) { c.json(http.StatusCreated, strings.Repeat("é", 3000)) },
		"binary": func(c call) {
			c.w.Header()["Link"] = []string{"</a>", "</b>"}
			c.w.Header().Set("Content-Type", "application/pdf")
			c.w.Header().Set("Content-Length", fmt.Sprint(len(binary)))
			_, _ = c.w.Write(binary[:5])
			_, _ = c.w.Write(binary[5:])
		},
		"untyped":  says("<html>" + strings.Repeat("x", 2000)),
		"empty":    func(c call) { c.w.Header().Set("Location", "/7"); c.w.WriteHeader(http.StatusNoContent) },
		"redirect": func(c call) { c.w.Header().Set("Location", "/7"); c.w.WriteHeader(http.StatusSeeOther) },
	}
	s := idempotentSite(func(c call) { handlers[c.r.Header.Get("X-Kind")](c) }, rules{})
	e, servers := newEnv(t, framework{}), map[string]*server{}
	for _, e.framework = range frameworks {
		for name, server := range e.behindEachMiddleware(s) {
			if name == "none" || name == "compress" || name == "chi's Compress" && e.name != "echo5" || name == "echo's Gzip" && e.name == "echo5" {
				servers[e.name+" behind "+name] = server
			}
		}
	}
	for first, origin := range servers {
		for kind := range handlers {
			get := func(server *server, accepts string) reply {
				return e.send(server, charge(first+kind, "{}", "X-Kind", kind, "Accept-Encoding", accepts))
			}
			want := e.decoded(get(origin, "gzip"))
			for second, server := range servers {
				for _, accepts := range []string{"gzip", "identity"} {
					got := get(server, accepts)
					if !isReplay(got) || accepts == "identity" && got.header.Get("Content-Encoding") != "" {
						t.Errorf("%s from %s, on %s for %s: %d %v", kind, first, second, accepts, got.status, got.header)
					}
					if got = e.decoded(got); !reflect.DeepEqual(got, want) {
						t.Errorf("%s from %s, on %s for %s: got %d %v and %d bytes, want %d %v and %d bytes",
							kind, first, second, accepts, got.status, got.header, len(got.body), want.status, want.header, len(want.body))
					}
				}
			}
		}
	}
}

func TestCompressionInsideIsNotStored(t *testing.T) {
	e := newEnv(t, framework{})
	v4, app := echo.New(), fiber.New()
	v4.POST("/orders/7", func(c echo.Context) error { return c.String(http.StatusOK, document) },
		echolock.Idempotent(e.locker, charges), echomiddleware.Gzip())
	app.Post("/orders/7", fiberlock.Idempotent(e.locker, charges), compress.New(), func(c fiber.Ctx) error { return c.SendString(document) })
	plain := nethttplock.Idempotent(e.locker, charges)(chimiddleware.Compress(gzip.BestSpeed)(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/plain")
		_, _ = io.WriteString(w, document)
	})))
	for i, h := range []http.Handler{v4, serving(app), plain} {
		server := e.listen(h)
		e.wantRun(e.send(server, charge(fmt.Sprint(i), "", "Accept-Encoding", "gzip, br")), document)
		e.wantReplay(e.send(server, charge(fmt.Sprint(i), "")), document)
	}
}

func TestReplayHasTheHandlersHeaderAndFreshOuterOnes(t *testing.T) {
	onEach(t, func(e *env) {
		var requests atomic.Int32
		s := idempotentSite(func(c call) {
			header := c.w.Header()
			for name, value := range map[string]string{"Set-Cookie": "s=1", "Date": "Mon, 01 Jan 2001 00:00:00 GMT", "Keep-Alive": "5", "Connection": "X-Hop", "X-Hop": "1", "X-Own": "1"} {
				header.Set(name, value)
			}
			header.Add("Link", "own")
			says("x")(c)
		}, rules{})
		s.before = func(set func(name, value string)) {
			n := fmt.Sprint(requests.Add(1))
			set("X-Request-Id", n)
			set("Link", n)
		}
		h := e.site(s)
		if got := do(h, charge("k", "")); got.header.Get("Set-Cookie") == "" || got.header.Get("X-Request-Id") != "1" {
			e.Errorf("the first has %v", got.header)
		}
		got := do(h, charge("k", "")).header
		got.Del("Content-Length")
		want := http.Header{
			"X-Own": {"1"}, "X-Request-Id": {"2"}, "Link": {"2", "own"}, "Content-Type": {"text/plain; charset=utf-8"}, "Idempotent-Replayed": {"true"},
		}
		if !reflect.DeepEqual(got, want) {
			e.Errorf("the replay has %v", got)
		}
	})
}

func TestIdempotencySettings(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.site(idempotentSite(counting(), rules{Header: "x-request-key", Optional: true, MaxResponseBytes: 1}, core.KeepOnSuccess(time.Minute)))
		e.wantRun(do(h, charge("k", "")), "1")
		e.wantRun(do(h, charge("k", "")), "2")
		e.wantRun(do(h, charge("k", "", "X-Request-Key", "minute")), "3")
		e.wantReplay(do(h, charge("other", "", "X-Request-Key", "minute")), "3")
		e.wantBadKey(do(h, charge("k", "", "X-Request-Key", `"`)), "header.X-Request-Key is malformed")

		tight := e.site(idempotentSite(says("xx"), rules{MaxResponseBytes: 1}))
		e.wantRun(do(tight, charge("day", "")), "xx")
		e.wantProblem(do(tight, charge("day", "")), http.StatusConflict, "done", "")
		for key, keep := range map[string]time.Duration{"minute": time.Minute, "day": 24 * time.Hour} {
			if left := e.redis.PTTL(e.Context(), "lock:charges:u:%key:"+key).Val(); left > keep || left < keep/2 {
				e.Errorf("a response for a %s is kept for %v", key, left)
			}
		}
	})
}

func TestKeepFailures(t *testing.T) {
	onEach(t, func(e *env) {
		try := func(key string, handler func(call)) reply {
			return do(e.site(idempotentSite(handler, rules{KeepFailures: true})), charge(key, ""))
		}
		failures := map[string]func(call){"402": func(c call) { c.json(http.StatusPaymentRequired, "declined") }}
		if e.name != "gin" { // which leaves recorded errors to outer middleware
			failures["error"] = func(c call) { c.fail(errors.New("no")) }
		}
		for name, fail := range failures {
			first, retry := try(name, fail), try(name, e.never)
			if first.status < http.StatusBadRequest || retry.status != first.status || retry.body != first.body || !isReplay(retry) {
				e.Errorf("%s: got %v, then %v", name, first, retry)
			}
		}
		try("panic", func(call) { panic("no") })
		e.wantProblem(try("panic", e.never), http.StatusConflict, "done", "")

		try("overruled", func(c call) { c.lock.Fail(); c.w.WriteHeader(http.StatusBadGateway) })
		e.wantRun(try("overruled", says("again")), "again")

		holder, nested := e.hold("account"), idempotentSite(says("paid"), rules{KeepFailures: true})
		nested.locks = append(nested.locks, config{key: "account"})
		e.wantBusy(do(e.site(nested), charge("busy", "")))
		_ = holder.Release()
		e.wantRun(do(e.site(nested), charge("busy", "")), "paid")
	})
}

func TestIdempotentWithABackgroundJob(t *testing.T) {
	endings := map[string]func() error{
		"success": func() error { return nil },
		"error":   func() error { return errors.New("no") },
		"panic":   func() error { panic("no") },
	}
	onEach(t, func(e *env) {
		for name, end := range endings {
			finish := make(chan bool)
			first := e.send(e.listen(e.idempotent(func(c call) {
				c.lock.Go(func(ctx context.Context) error {
					if await(e, finish, "the test"); ctx.Err() != nil {
						e.Errorf("the job's context ended: %v", ctx.Err())
					}
					return end()
				})
				c.json(http.StatusAccepted, "job 1")
			})), charge(name, ""))
			if first.status != http.StatusAccepted {
				e.Errorf("%s: got %v", name, first)
			}
			e.wantBusy(do(e.on(e.newLocker(e.addr), idempotentSite(e.never, rules{})), charge(name, "")))
			close(finish)
			retry := do(e.idempotent(says("again"), core.Wait(patience)), charge(name, ""))
			if name != "success" {
				e.wantRun(retry, "again")
			} else if retry.status != first.status || retry.body != first.body || !isReplay(retry) {
				e.Errorf("got %v, then %v", first, retry)
			}
		}
	})
}

func TestStoredResponseIsNotShown(t *testing.T) {
	onEach(t, func(e *env) {
		var shown strings.Builder
		s := idempotentSite(says("secret"), rules{})
		s.locks[0].onError = func(_ http.ResponseWriter, err error) bool { fmt.Fprintf(&shown, "%v %#v", err, err); return false }
		e.locker = e.newLocker(e.addr, core.WithObserver(func(_ context.Context, event core.Event) { fmt.Fprintf(&shown, "%+v", event) }))
		h := e.site(s)
		e.wantRun(do(h, charge("k", "")), "secret")
		e.wantReplay(do(h, charge("k", "")), "secret")
		e.wantReused(do(h, charge("k", "another")))
		for info, err := range e.locker.List(e.Context(), "") {
			fmt.Fprintf(&shown, "listed %+v %v", info, err)
		}
		if all := shown.String() + e.log.String(); strings.Contains(all, "secret") || strings.Count(all, "listed") != 1 {
			e.Errorf("shown: %s", all)
		}
	})
}

func TestFirstRequestCostsTwoRoundTripsAndAReplayOne(t *testing.T) {
	onEach(t, func(e *env) {
		proxy := redistest.Proxy(e, e.addr)
		e.locker = e.newLocker(proxy.Addr)
		h := e.idempotent(says("x"))
		e.wantRun(do(h, charge("warm", "")), "x")
		trips := proxy.Count("counted")
		if e.wantRun(do(h, charge("counted", "")), "x"); trips() != 2 {
			e.Errorf("the first request made %d", trips())
		}
		if e.wantReplay(do(h, charge("counted", "")), "x"); trips() != 3 {
			e.Errorf("with the replay there were %d", trips())
		}
	})
}

func TestRacingRetriesOnEveryFrameworkRunOnce(t *testing.T) {
	e, handler := newEnv(t, framework{}), counting()
	var racing sync.WaitGroup
	for _, f := range frameworks {
		h := f.on(e.newLocker(e.addr), idempotentSite(handler, rules{}, core.Wait(patience)))
		for range 8 {
			racing.Go(func() { e.wantOK(do(h, charge("k", "")), "1") })
		}
	}
	racing.Wait()
}

// sink counts a response's bytes.
type sink struct {
	header http.Header
	bytes  int
}

func (w *sink) Header() http.Header         { return w.header }
func (w *sink) WriteHeader(int)             {}
func (w *sink) Write(p []byte) (int, error) { w.bytes += len(p); return len(p), nil }

func TestMemoryIsBoundedWhateverTheResponsesSize(t *testing.T) {
	const size, allowed = 128 << 20, 16 << 20
	body := make([]byte, size)
	onNetHTTP(t, func(e *env) {
		for _, piece := range []int{32 << 10, size} {
			h, w := e.idempotent(func(c call) {
				for sent := 0; sent < size; sent += piece {
					_, _ = c.w.Write(body[:piece])
				}
			}), &sink{header: http.Header{}}
			var before, after runtime.MemStats
			runtime.ReadMemStats(&before)
			h.ServeHTTP(w, charge(fmt.Sprint(piece), ""))
			runtime.ReadMemStats(&after)
			if used := after.TotalAlloc - before.TotalAlloc; used > allowed || w.bytes != size {
				e.Errorf("in writes of %d: %d bytes were sent, and %d allocated", piece, w.bytes, used)
			}
		}
	})
}

func TestEcho5OuterMiddlewareSeesAReplay(t *testing.T) {
	e, v5 := newEnv(t, framework{}), echov5.New()
	v5.Use(func(next echov5.HandlerFunc) echov5.HandlerFunc {
		return func(c *echov5.Context) error {
			err := next(c)
			if response, _ := echov5.UnwrapResponse(c.Response()); response.Status != http.StatusCreated || response.Size != 1 {
				t.Errorf("a logger would see %d and %d bytes", response.Status, response.Size)
			}
			return err
		}
	})
	v5.POST("/orders/7", func(c *echov5.Context) error { return c.String(http.StatusCreated, "x") }, echo5.Idempotent(e.locker, charges))
	if do(v5, charge("k", "")); !isReplay(do(v5, charge("k", ""))) {
		t.Error("no replay")
	}
}
