package conformance

import (
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"strings"
	"testing"

	"github.com/routelock/routelock/core"
)

// generator makes requests that parsers are likely to read differently.
type generator struct {
	*rand.Rand
	template string
}

func (g generator) pick(options ...string) string { return options[g.IntN(len(options))] }

func (g generator) list(separator string, item func() string) string {
	all := make([]string, []int{0, 1, 1, 1, 1, 2, 2, 3}[g.IntN(8)])
	for i := range all {
		all[i] = item()
	}
	return strings.Join(all, separator)
}

func (g generator) object(depth int) string {
	return "{" + g.list(",", func() string {
		if depth == 0 && g.template != "<json.id>" && g.IntN(8) > 0 {
			if g.template == "<json.sub.id>" {
				return g.pick(`"sub"`, `"sub"`, `"SUB"`, `"ſub"`) + ":" + g.pick(g.object(1), g.object(1), "null")
			}
			return g.pick(`"items"`, `"items"`, `"Items"`) + ":[" + g.list(",", func() string { return g.object(1) }) + "]"
		}
		return g.pick(`"id"`, `"id"`, `"id"`, `"ID"`, `"\u0069d"`, `"i_d"`, `"x"`) + g.pick(":", " :\r\n") + g.pick(
			`7`, `8`, `7.0`, `0.7e1`, `-0`, `"7"`, `"08"`, `"\u0037"`, `"a:b"`, `"é"`, `"\ud800"`, `"&id=9&"`, `null`,
			`9007199254740992`, `9007199254740993`, `"`+uuid+`"`)
	}) + "}"
}

func (g generator) pairs() string {
	return g.list(g.pick("&", "&", "&", ";"), func() string {
		return g.pick("id", "id", "id", "ID", "%69d", "x") + "=" + g.pick("7", "8", "07", "+7", "%2B7", "%37", "%2537", "", "a+b", "%zz", "9007199254740993")
	})
}

func (g generator) request(source string) *http.Request {
	var contentType, body, query string
	switch kind := g.pick(source, source, source, source, "json", "form", "xml"); {
	case kind == "json":
		contentType, body = "application/json", g.object(0)+g.pick("", "", "", "\n", `{"id":9}`)
	case kind == "form" && g.IntN(2) == 0:
		contentType, body = formType, g.pairs()
	case kind == "form":
		contentType, body = multipartBody(g.pick("id", "id", "ID", "x"), g.pick("7", "8", " 7"), g.pick("id", "Id", "x", "file"), g.pick("7", "07", "8"))
	case kind == "xml":
		contentType, body = "application/xml", "<a><id>9</id></a>"
	}
	if g.IntN(6) == 0 {
		contentType = g.pick("", "text/plain", "application/JSON", "application/ld+json", "application/json; charset=utf-8", formType)
	}
	if source == "query" || g.IntN(3) == 0 {
		query = g.pairs()
	}
	method := g.pick("POST", "POST", "POST", "PUT", "GET", "DELETE")
	if source == "query" { // with a body, Bind is no longer reading the query
		method, contentType, body = g.pick("GET", "DELETE"), "", ""
	}
	return request(method, "/orders/1?"+query, body, "Content-Type", contentType)
}

// bound returns the ids that the framework's binder gives a handler with fields of type T.
func bound[T comparable](c call, template string) (ids []string) {
	type item struct {
		ID T `json:"id" form:"id" query:"id" xml:"id"`
	}
	var v struct {
		ID    T      `json:"id" form:"id" query:"id" xml:"id"`
		Sub   item   `json:"sub" form:"-"`
		Items []item `json:"items" form:"-"`
	}
	if c.bind(&v) != nil {
		return nil
	}
	switch template {
	case "<json.sub.id>":
		v.Items = []item{v.Sub}
	case "<json.items[].id>":
	default:
		v.Items = []item{{v.ID}}
	}
	for _, it := range v.Items {
		var unset T
		if it.ID == unset {
			continue
		}
		id := fmt.Sprint(it.ID)
		if n, ok := any(it.ID).(json.Number); ok && strings.ContainsAny(id, ".e") {
			f, _ := n.Float64()
			id = fmt.Sprint(f)
		}
		ids = append(ids, id)
	}
	return ids
}

func TestKeyIsWhatTheBinderGives(t *testing.T) {
	binders := []func(call, string) []string{bound[string], bound[int64], bound[json.Number]}
	rounds := 2000
	if !realRedis() {
		rounds = 800
	}
	onEach(t, func(e *env) {
		for template, source := range map[string]string{
			"<json.id>": "json", "<json.sub.id>": "json", "<json.items[].id>": "json", "<form.id>": "form", "<query.id>": "query",
		} {
			g := generator{rand.New(rand.NewPCG(1, uint64(len(template)))), template}
			round, compared := 0, 0
			h := e.site(site{methods: []string{"POST", "PUT", "GET", "DELETE"}, locks: []config{{key: template}}, handler: func(c call) {
				for _, id := range binders[round%len(binders)](c, template) {
					compared++
					if key, _ := core.Key(template, id); c.lock.FenceOf(key) == 0 {
						e.Errorf("%s, round %d: the handler bound %q under the lock of %q", template, round, id, c.lock.Keys())
					}
				}
			}})
			for ; round < rounds; round++ {
				if got := do(h, g.request(source)); got.status != http.StatusOK {
					e.wantBadKey(got, strings.Trim(template, "<>"))
				}
			}
			if compared < rounds/50 {
				e.Errorf("%s: only %d ids were compared", template, compared)
			}
		}
	})
}
