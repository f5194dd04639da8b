package main

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/internal/redistest"
)

// wideCallers is a size that nothing was tuned to.
const wideCallers = 40

// usualHeaders are what a browser and a proxy add to each request.
var usualHeaders = strings.Fields(`Accept Accept-Encoding Accept-Language Origin Referer User-Agent Sec-Ch-Ua Sec-Ch-Ua-Mobile
	Sec-Ch-Ua-Platform Sec-Fetch-Dest Sec-Fetch-Mode Sec-Fetch-Site Traceparent X-Forwarded-For X-Forwarded-Proto`)

// A shape is one way to use a lock. The zero value is an exclusive lock on the
// path's id, on one server.
type shape struct {
	name     string
	options  []core.Option
	keys     int  // in one lock, through a JSON array on a route
	oneKey   bool // every caller has the same id
	freshIDs bool // every request has a new id
	nested   bool
	clients  func(*scope) func(*scope) []redis.UniversalClient

	// A key source, which the engine does not have.
	template    string
	contentType string
	body        func(id string) string
}

func padded(size int, format string) func(string) string {
	return func(id string) string { return fmt.Sprintf(format, id, strings.Repeat("x", size-len(format)-20)) }
}

func wide() (all []experiment) {
	const jsonType, formType, partsType = "application/json", "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
	const jsonBody, formBody = `{"id":%s,"note":"%s"}`, "id=%s&note=%s"
	const partsBody = "--b\r\nContent-Disposition: form-data; name=id\r\n\r\n%s\r\n--b\r\nContent-Disposition: form-data; name=f; filename=f\r\n\r\n%s\r\n--b--\r\n"
	options := func(opts ...core.Option) []core.Option { return opts }
	for _, sh := range []shape{
		{name: "exclusive"},
		{name: "exclusive, one key with Wait", oneKey: true, options: options(core.Wait(patience))},
		{name: "shared, one key", oneKey: true, options: options(core.Shared())},
		{name: "semaphore of 8, one key with Wait", oneKey: true, options: options(core.MaxHolders(8), core.Wait(patience))},
		{name: "KeepOnSuccess", freshIDs: true, options: options(core.KeepOnSuccess(time.Second))},
		{name: "re-entered", nested: true},
		{name: "2 keys", keys: 2},
		{name: "1,000 keys", keys: 1000},
		{name: "query", template: "<query.id>"},
		{name: "header", template: "<header.X-Id>"},
		{name: "cookie", template: "<cookie.id>"},
		{name: "ctx, method and route", template: "<ctx.user>:<method>:<route>"},
		{name: "JSON, 1 KB", template: "<json.id>", contentType: jsonType, body: padded(1e3, jsonBody)},
		{name: "JSON, 1 MB", template: "<json.id>", contentType: jsonType, body: padded(1e6, jsonBody)},
		{name: "form, 1 KB", template: "<form.id>", contentType: formType, body: padded(1e3, formBody)},
		{name: "form, 1 MB", template: "<form.id>", contentType: formType, body: padded(1e6, formBody)},
		{name: "multipart, 1 KB", template: "<form.id>", contentType: partsType, body: padded(1e3, partsBody)},
		{name: "multipart, 1 MB", template: "<form.id>", contentType: partsType, body: padded(1e6, partsBody)},
		{name: "Sentinel", clients: func(s *scope) func(*scope) []redis.UniversalClient {
			client := redistest.Sentinel(s).Client()
			return func(*scope) []redis.UniversalClient { return []redis.UniversalClient{client} }
		}},
		{name: "Cluster", clients: func(s *scope) func(*scope) []redis.UniversalClient { return clusterSite(s, wideCallers).clients }},
		{name: "quorum", clients: func(s *scope) func(*scope) []redis.UniversalClient {
			at, _ := quorumSite(s, wideCallers)
			return at.clients
		}},
	} {
		all = append(all, experiment{name: sh.name, length: 0.25, entrants: sh.entrants})
	}
	return all
}

// entrants are the engine and each adapter, which is called without a socket.
func (sh shape) entrants(s *scope) []entrant {
	var clients func(*scope) []redis.UniversalClient
	if sh.clients != nil {
		clients = sh.clients(s)
	} else {
		clients = site{addrs: []string{redistest.Real(s).Addr}, callers: wideCallers}.clients
	}
	entrants := []entrant{{"engine", func(s *scope, length time.Duration) sample {
		if sh.template != "" {
			return nil
		}
		l := newLocker(s, clients(s), core.WithTimeout(patience))
		return load(wideCallers, length, nil, func(int) func() { return sh.engineCaller(l) })
	}}}
	for _, r := range routers {
		entrants = append(entrants, entrant{r.name, func(s *scope, length time.Duration) sample {
			handler := r.adapted(sh.route(newLocker(s, clients(s), core.WithTimeout(patience))))
			return load(wideCallers, length, nil, func(int) func() { return sh.httpCaller(handler) })
		}})
	}
	return entrants
}

func (sh shape) id() string {
	if sh.oneKey {
		return "0"
	}
	return strconv.FormatInt(serial.Add(1), 10)
}

func (sh shape) engineCaller(l *core.Locker) func() {
	key, options := "order:"+sh.id(), sh.options
	for range max(sh.keys-1, 0) {
		options = append(options, core.AlsoLock(freshKey()))
	}
	idle := func(context.Context) error { return nil }
	work := idle
	if sh.nested {
		work = func(ctx context.Context) error { return l.Do(ctx, key, idle) }
	}
	return func() {
		if sh.freshIDs {
			key = freshKey()
		}
		check(l.Do(background, key, work, options...))
	}
}

func (sh shape) route(l *core.Locker) route {
	r := route{locker: l, template: "order:<param.id>", options: sh.options, depth: 1}
	switch {
	case sh.template != "":
		r.template = "order:" + sh.template
	case sh.keys > 0:
		r.template = "order:<json.items[].id>"
	case sh.nested:
		r.depth = 2
	}
	return r
}

// status is a ResponseWriter that allocates nothing.
type status struct {
	header http.Header
	code   int
}

func (w *status) Header() http.Header         { return w.header }
func (w *status) WriteHeader(code int)        { w.code = code }
func (w *status) Write(p []byte) (int, error) { return len(p), nil }

// freshPath is the next request's path, or "" if it stays the same.
func (sh shape) freshPath() string {
	if !sh.freshIDs {
		return ""
	}
	return "/orders/" + sh.id() + "/pay"
}

func (sh shape) httpCaller(handler http.Handler) func() {
	id, contentType := sh.id(), sh.contentType
	var body []byte
	if sh.body != nil {
		body = []byte(sh.body(id))
	}
	if sh.keys > 0 {
		items := make([]string, sh.keys)
		for i := range items {
			items[i] = `{"id":` + sh.id() + `,"count":1}`
		}
		body, contentType = []byte(`{"items":[`+strings.Join(items, ",")+`]}`), "application/json"
	}
	reader := bytes.NewReader(body)
	r := httptest.NewRequest(http.MethodPost, "/orders/"+id+"/pay?id="+id, reader)
	r.Header = http.Header{"Content-Type": {contentType}, "X-Id": {id}, "Cookie": {"id=" + id}}
	for _, name := range usualHeaders {
		r.Header.Set(name, strings.Repeat("x", 30))
	}
	if app, ok := handler.(fiberApp); ok {
		return app.caller(r, body, sh.freshPath)
	}
	w, unread := &status{header: http.Header{}}, io.NopCloser(reader)
	return func() {
		if path := sh.freshPath(); path != "" {
			r.URL.Path = path
		}
		reader.Reset(body)
		r.Body, w.code = unread, 0
		handler.ServeHTTP(w, r)
		expect(w.code == http.StatusNoContent, "a 204")
	}
}
