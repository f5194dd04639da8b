package conformance

import (
	"errors"
	"fmt"
	"net/http"
	"net/netip"
	"strings"
	"testing"

	"github.com/routelock/routelock/core"
)

const uuid = "6ba7b810-9dad-11d1-80b4-00c04fd430c8"

func TestSameURLSameKey(t *testing.T) {
	// What the URL says, what it decodes to, and the key.
	cases := [][3]string{
		{"7", "7", "7"},
		{"07", "07", "7"},
		{"+7", "+7", "7"},
		{"%2B7", "+7", "7"},
		{"%34%32", "42", "42"},
		{"%c3%a9", "é", "é"},
		{"%C3%A9", "é", "é"},
		{"%2534", "%34", "%2534"},
		{"%25%33%34", "%34", "%2534"},
		{"100%25", "100%", "100%25"},
		{"a%2Cb", "a,b", "a,b"},
		{"a%20b", "a b", "a b"},
		{"a+b", "a+b", "a+b"},
		{"a:b", "a:b", "a%3Ab"},
		{"a%3ab", "a:b", "a%3Ab"},
		{"%25rl:", "%rl:", "%25rl%3A"},
		{"a%0D%0A%FF", "a\r\n\xff", "a%0D%0A%FF"},
		{"Abc", "Abc", "Abc"},
		{strings.ToUpper(uuid), uuid, uuid},
		{strings.ReplaceAll(uuid, "-", ""), uuid, uuid},
		{"%7B" + uuid + "%7D", uuid, uuid},
		{"urn:uuid:" + uuid, uuid, uuid},
	}
	onEach(t, func(e *env) {
		h := e.route(nil, order)
		for _, c := range cases {
			e.wantOK(do(h, post("/orders/"+c[0])), "order:"+c[2])
			if key, err := core.Key(order, c[1]); key != "order:"+c[2] {
				e.Errorf("core.Key(%q) = %q, %v", c[1], key, err)
			}
		}
		long := strings.Repeat("x", 5000)
		e.hold("order:" + long)
		e.wantBusy(do(h, post("/orders/"+long)))
		if got := do(h, post("/orders/"+long+"y")); got.status != http.StatusOK || len(got.body) > 512 {
			e.Errorf("another long id: %d, with a key of %d bytes", got.status, len(got.body))
		}
	})
}

// Two parameters, each of which is the other escaped, must not be confused.
func TestParameterIsNeverDecodedTwice(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.site(site{pattern: "/{a}/{b}", locks: []config{{key: "<param.a>:<param.b>"}}})
		e.wantOK(do(h, post("/%2534/%35")), "%2534:5")
		e.wantBadKey(do(h, post("/%2534/%34")), "ambiguously")
	})
}

func TestSources(t *testing.T) {
	onEach(t, func(e *env) {
		for _, c := range []struct {
			template string
			r        *http.Request
			want     string
		}{
			{"<query.n>", post("/orders/1?n=+07&x=1"), "7"},
			{"<query.n>", post("/orders/1?n=7&n=07&N=7"), "7"},
			{"<query.n>", post("/orders/1?%6e=%2534"), "%2534"},
			{"<header.x-tenant>", post("/orders/1", "X-Tenant", "acme"), "acme"},
			{"<header.Host>", post("http://shop.test/orders/1"), "shop.test"},
			{"<cookie.cart>", post("/orders/1", "Cookie", "a=1; cart=%37"), "7"},
			{"<method>:<route>", post("/orders/1"), "POST:/orders/{id}"},
			{"c:<query.code|lower>", post("/orders/1?code=SAVE10"), "c:save10"},
			{"<param.id|exact>", post("/orders/07"), "%307"},
			{"<query.a>:<query.b>", post("/orders/1?a=x:y&b=z"), "x%3Ay:z"},
			{"<query.a>:<query.b>", post("/orders/1?a=x&b=y:z"), "x:y%3Az"},
			{"maintenance", postJSON("not JSON"), "maintenance"},
		} {
			e.wantOK(do(e.route(nil, c.template), c.r), c.want)
		}

		rest := "<param.path>"
		if e.name != "gin" && e.name != "servemux" {
			rest = "<param.*>"
		}
		files := e.site(site{pattern: "/files/{path...}", locks: []config{{key: "<route>:" + rest}}})
		e.wantOK(do(files, post("/files/a/%62")), "/files/*:a/b")
		e.wantBadKey(do(files, post("/files/")), "is empty")
	})
}

func TestBadValuesNameTheField(t *testing.T) {
	onEach(t, func(e *env) {
		for _, c := range []struct {
			template string
			r        *http.Request
			detail   string
		}{
			{"<query.n>", post("/orders/1"), "query.n is missing"},
			{"<query.n>", post("/orders/1?N=1"), "query.n is missing"},
			{"<query.n>", post("/orders/1?n="), "query.n is empty"},
			{"<query.n>", post("/orders/1?n=1&n=2"), "query.n is given more than once"},
			{"<query.n>", post("/orders/1?n=1&N=2"), "query.n is given more than once"},
			{"<query.n>", post("/orders/1?n=&n=2"), "query.n is given more than once"},
			{"<header.X-Id>", post("/orders/1"), "header.X-Id is missing"},
			{"<header.X-Id>", post("/orders/1", "X-Id", "1", "X-Id", "2"), "header.X-Id is given more than once"},
			{"<cookie.c>", post("/orders/1", "Cookie", "c=1; c=2"), "cookie.c is given more than once"},
			{"<param.id|int>", post("/orders/seven"), "param.id must be an integer"},
			{"<param.id|uuid>", post("/orders/7"), "param.id must be a UUID"},
		} {
			e.wantBadKey(do(e.route(e.never, c.template), c.r), c.detail)
		}
	})
}

func TestContextValues(t *testing.T) {
	type userID uint16
	onEach(t, func(e *env) {
		h := e.site(site{locks: []config{{key: "cart:<ctx.user>", values: map[string]func(*http.Request) string{
			"user": func(r *http.Request) string { return r.Header.Get("X-User") },
		}}}})
		e.wantOK(do(h, post("/orders/1", "X-User", "07")), "cart:7")
		e.wantBadKey(do(h, post("/orders/1")), "ctx.user is empty")
		if e.native {
			stored := map[string]any{"s": "u1", "i": int64(-7), "u": userID(8), "p": new(9), "t": netip.MustParseAddr("::1")}
			h = e.site(site{stored: stored, locks: []config{{key: "<ctx.s>:<ctx.i>:<ctx.u>:<ctx.p>:<ctx.t>"}}})
			e.wantOK(do(h, post("/orders/1")), "u1:-7:8:9:%3A%3A1")
		}
	})
}

func TestSeveralKeys(t *testing.T) {
	onEach(t, func(e *env) {
		h := e.route(nil, order, core.AlsoLock("order:<query.to>"))
		e.wantOK(do(h, post("/orders/2?to=1")), "order:1 order:2")
		e.wantOK(do(h, post("/orders/2?to=02")), "order:2")
		e.wantBadKey(do(h, post("/orders/2")), "query.to is missing")
		e.hold("order:3")
		e.wantBusy(do(h, post("/orders/2?to=3")))
		e.wantFree("order:1", "order:2")
	})
}

func TestKeyFunc(t *testing.T) {
	onEach(t, func(e *env) {
		with := func(keys []string, err error) reply {
			cfg := config{keyFunc: func(*http.Request) ([]string, error) { return keys, err }, opts: []core.Option{core.AlsoLock(order)}}
			return do(e.site(site{locks: []config{cfg}}), post("/orders/7"))
		}
		e.wantOK(with([]string{"b:01", "a", "b:1"}, nil), "a b:1 order:7")
		e.wantBadKey(with(nil, nil), "nothing to lock")
		e.wantBadKey(with([]string{""}, nil), "")
		e.wantBadKey(with(nil, fmt.Errorf("order: %w", core.ErrBadKey)), "")
		e.wantProblem(with(nil, errors.New("order: no database")), http.StatusInternalServerError, "internal", "")
	})
}
