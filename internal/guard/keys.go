package guard

import (
	"cmp"
	"encoding"
	"fmt"
	"net/http"
	"net/url"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/routelock/routelock/internal/key"
	"github.com/routelock/routelock/internal/spec"
)

// template is a key.Template with its fields made ready to read requests.
type template struct {
	*key.Template
	fields []*field
}

type field struct {
	*key.Field
	header string     // the canonical name, for a header
	steps  []jsonStep // for a JSON path
}

func compile(source string) (template, error) {
	parsed, err := key.Parse(source)
	if err != nil {
		return template{}, err
	}
	t := template{Template: parsed}
	for i := range parsed.Fields {
		f := &parsed.Fields[i]
		t.fields = append(t.fields, &field{f, http.CanonicalHeaderKey(f.Name), jsonSteps(f.Path)})
	}
	return t, nil
}

// keys returns a request's keys. The usual single key needs no slice.
func (g *Guard[C]) keys(c C, in *input) (first string, also []string, err error) {
	keys := make([]string, 0, 1)
	if g.cfg.KeyFunc != nil {
		own, err := g.cfg.KeyFunc(c)
		if err != nil {
			return "", nil, err
		}
		if len(own) == 0 {
			return "", nil, &key.Error{Field: "the request", Reason: "names nothing to lock"}
		}
		keys = append(keys, own...)
	}
	for _, t := range g.templates {
		if keys, err = g.render(keys, t, c, in); err != nil {
			return "", nil, err
		}
	}
	return keys[0], append(also, keys[1:]...), nil
}

// render appends t's key, or one for each element if t walks an array.
func (g *Guard[C]) render(keys []string, t template, c C, in *input) ([]string, error) {
	values := make([]string, 0, 8)
	var columns [][]string // by field, the values of those that have many
	var array *field
	rows := 0
	for i, f := range t.fields {
		var value string
		var err error
		if f.Many() {
			columns = append(columns, make([][]string, i+1-len(columns))...)
			columns[i], err = in.json(f)
			array, rows = f, len(columns[i])
		} else {
			value, err = g.value(f, c, in)
		}
		if err != nil {
			return nil, err
		}
		values = append(values, value)
	}
	if array == nil {
		k, err := t.Join(values)
		return append(keys, k), err
	}

	seen := make(map[string]bool, min(rows, spec.MaxKeys))
	for row := range rows {
		for i, column := range columns {
			if column != nil {
				values[i] = column[row]
			}
		}
		k, err := t.Join(values)
		if err != nil {
			return nil, err
		}
		if !seen[k] {
			seen[k], keys = true, append(keys, k)
		}
		if len(seen) > spec.MaxKeys {
			return nil, array.Refuse(fmt.Sprintf("names more than %d resources", spec.MaxKeys))
		}
	}
	return keys, nil
}

// value returns the encoded value of a field that has one.
func (g *Guard[C]) value(f *field, c C, in *input) (string, error) {
	switch f.Source {
	case key.Param:
		return in.param(f)
	case key.Query:
		return f.from(in.query())
	case key.Header:
		if f.header == "Host" { // net/http moves it out of the header
			return f.Encode(in.r.Host)
		}
		return f.agree(in.r.Header[f.header])
	case key.Cookie:
		return f.agree(cookies(in.r, f.Name))
	case key.Form:
		return in.form(f)
	case key.JSON:
		values, err := in.json(f)
		if err != nil {
			return "", err
		}
		return values[0], nil
	case key.Ctx:
		if fn := g.cfg.Values[f.Name]; fn != nil {
			return f.Encode(fn(c))
		}
		return f.stored(in.x.Value(f.Name))
	case key.Method:
		return f.Encode(in.r.Method)
	default:
		if in.x.Pattern() == "" {
			return "", fmt.Errorf("<route> is not known yet: %s", onTheRoute)
		}
		return f.Encode(in.x.Pattern())
	}
}

const (
	onTheRoute = "put the middleware on the route or its group, where it runs after the router"
	ambiguous  = "is given more than once, with different values"
)

// param decodes a path parameter unless the router has. Which routers do
// depends on their settings and on the URL, so the URL decides: the value was
// cut from either its decoded or its escaped path.
func (in *input) param(f *field) (string, error) {
	value, ok := in.x.Param(f.Name)
	if !ok {
		return "", fmt.Errorf("route %q has no path parameter %q: use one that it has, or %s", in.x.Pattern(), f.Name, onTheRoute)
	}
	decoded, err := url.PathUnescape(value)
	if err != nil || decoded == value {
		return f.Encode(value)
	}
	u, cut := in.r.URL, value
	if pattern := in.x.Pattern() + "/"; strings.Contains(pattern, "/{"+f.Name+"}/") || strings.Contains(pattern, "/:"+f.Name+"/") {
		cut = "/" + value + "/"
	}
	inEscaped := strings.Contains(cmp.Or(u.RawPath, u.EscapedPath())+"/", cut)
	inDecoded := strings.Contains(u.Path+"/", cut)
	switch {
	case inEscaped && !inDecoded:
		value = decoded
	case inEscaped && u.RawPath != "":
		return "", f.Refuse("is percent-encoded ambiguously: escape only what a path requires")
	}
	return f.Encode(value)
}

func (in *input) query() url.Values {
	if in.queryValues == nil {
		in.queryValues = in.r.URL.Query()
	}
	return in.queryValues
}

// cookies decodes as gin does, so that what gin reads as one value is one key.
func cookies(r *http.Request, name string) []string {
	var values []string
	for _, cookie := range r.CookiesNamed(name) {
		value, err := url.QueryUnescape(cookie.Value)
		if err != nil {
			value = cookie.Value
		}
		values = append(values, value)
	}
	return values
}

// from returns the value that every binder finds in sets. One of them must
// have it by its exact name, since gin's binders look for no other.
func (f *field) from(sets ...url.Values) (string, error) {
	if !slices.ContainsFunc(sets, func(set url.Values) bool { return set.Has(f.Name) }) {
		return "", f.Refuse("is missing")
	}
	return f.agree(named(f.Name, sets...))
}

// named returns the values under name in any letter case, as echo finds them.
func named(name string, sets ...url.Values) []string {
	var found []string
	for _, set := range sets {
		for k, values := range set {
			if strings.EqualFold(k, name) {
				found = append(found, values...)
			}
		}
	}
	return found
}

// agree encodes values, which must all name one resource.
func (f *field) agree(values []string) (string, error) {
	if len(values) == 0 {
		return "", f.Refuse("is missing")
	}
	first, err := f.Encode(values[0])
	for _, value := range values[1:] {
		if other, _ := f.Encode(value); other != first {
			return "", f.Refuse(ambiguous)
		}
	}
	return first, err
}

// stored encodes what earlier middleware put in the framework's context.
func (f *field) stored(value any) (string, error) {
	v := reflect.Indirect(reflect.ValueOf(value))
	if !v.IsValid() {
		return "", fmt.Errorf("nothing is stored under %q: put the middleware that sets it before the lock, or add it to Config.Values", f.Name)
	}
	if m, ok := value.(encoding.TextMarshaler); ok {
		text, err := m.MarshalText()
		if err != nil {
			return "", fmt.Errorf("<%s>: %w", f, err)
		}
		return f.Encode(string(text))
	}
	switch {
	case v.Kind() == reflect.String:
		return f.Encode(v.String())
	case v.CanInt():
		return f.Encode(strconv.FormatInt(v.Int(), 10))
	case v.CanUint():
		return f.Encode(strconv.FormatUint(v.Uint(), 10))
	}
	return "", fmt.Errorf("<%s> is a %T: store a string, an integer or a TextMarshaler, or add it to Config.Values", f, value)
}
