package key

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/routelock/routelock/internal/spec"
)

// Source is the part of a request that a placeholder reads.
type Source string

// The sources, as templates spell them.
const (
	Param  Source = "param"
	Query  Source = "query"
	Header Source = "header"
	Cookie Source = "cookie"
	Form   Source = "form"
	JSON   Source = "json"
	Ctx    Source = "ctx"
	Method Source = "method"
	Route  Source = "route"
)

// Each is the step of a JSON path that visits every element of an array.
const Each = "[]"

type filter uint8

const (
	lower filter = 1 << iota
	onlyInt
	onlyUUID
	exact
	hash
)

var filters = map[string]filter{"lower": lower, "int": onlyInt, "uuid": onlyUUID, "exact": exact, "hash": hash}

// Field is one placeholder of a template.
type Field struct {
	Source Source
	Name   string
	Path   []string // JSON only: member names and Each

	text      string // the placeholder without brackets and filters
	before    string // the literal text that precedes it
	separator rune   // what parts it from the next placeholder in its segment, or 0
	filters   filter
}

// String returns the placeholder without brackets and filters: "param.id".
func (f *Field) String() string { return f.text }

// array returns the path up to its last Each: none unless f gives many values.
func (f *Field) array() []string {
	n := len(f.Path)
	for n > 0 && f.Path[n-1] != Each {
		n--
	}
	return f.Path[:n]
}

// Many reports whether f gives a value for each element of an array. All such
// fields of a template walk the same array.
func (f *Field) Many() bool { return len(f.array()) > 0 }

// Template is a parsed key template, such as "order:<param.id|int>".
type Template struct {
	Fields []Field
	tail   string
}

// Parse checks a template. Its error wraps spec.ErrBadKey and names the fix.
func Parse(template string) (*Template, error) {
	t, err := parse(template)
	if err != nil {
		return nil, fmt.Errorf("%w: template %q: %w", spec.ErrBadKey, template, err)
	}
	return t, nil
}

// routerParam matches the likely slips "order:{id}" and "/orders/:id".
var routerParam = regexp.MustCompile(`(?i)\{(param\.\w+|\w*id)\}|/:\w`)

func parse(rest string) (*Template, error) {
	if strings.TrimSpace(rest) == "" {
		return nil, errors.New(`it is empty: name the resource, as in "order:<param.id>", or use "<route>"`)
	}
	t := new(Template)
	for {
		literal, after, more := strings.Cut(rest, "<")
		if strings.Contains(literal, ">") {
			return nil, errors.New("a > has no <: write placeholders as <param.id>")
		}
		if strings.Contains(literal, "%") {
			return nil, errors.New("% is kept for escapes: leave it out")
		}
		if !more && len(t.Fields) == 0 && routerParam.MatchString(literal) {
			return nil, errors.New("it has a router's parameter, so all requests would share one key: write <param.id>")
		}
		if !more {
			t.tail = literal
			return t, nil
		}
		inner, after, closed := strings.Cut(after, ">")
		if !closed || strings.Contains(inner, "<") {
			return nil, errors.New("a < is not closed: write placeholders as <param.id>")
		}
		f, err := parseField(inner)
		if err == nil {
			f.before = literal
			err = t.add(f)
		}
		if err != nil {
			return nil, fmt.Errorf("<%s>: %w", inner, err)
		}
		rest = after
	}
}

func (t *Template) add(f Field) error {
	if n := len(t.Fields); n > 0 && !strings.Contains(f.before, ":") {
		r, _ := utf8.DecodeRuneInString(f.before)
		if r == utf8.RuneError || unicode.IsLetter(r) || unicode.IsDigit(r) {
			return errors.New("it would run into the value before it: put a ':' between them")
		}
		t.Fields[n-1].separator = r
	}
	if f.Many() {
		i := slices.IndexFunc(t.Fields, func(g Field) bool { return g.Many() })
		if i >= 0 && !slices.Equal(t.Fields[i].array(), f.array()) {
			return errors.New("a template walks one array: give the other to AlsoLock")
		}
	}
	t.Fields = append(t.Fields, f)
	return nil
}

func parseField(inner string) (Field, error) {
	if strings.ContainsFunc(inner, unicode.IsSpace) {
		return Field{}, errors.New("remove the space")
	}
	words := strings.Split(inner, "|")
	f := Field{text: words[0]}
	for _, word := range words[1:] {
		if filters[word] == 0 {
			return f, fmt.Errorf("unknown filter %q: use lower, int, uuid, exact or hash", word)
		}
		f.filters |= filters[word]
	}
	if kinds := f.filters & (onlyInt | onlyUUID | exact); kinds&(kinds-1) != 0 {
		return f, errors.New("the filters conflict: keep one of int, uuid and exact")
	}

	source, name, dotted := strings.Cut(f.text, ".")
	if strings.HasPrefix(source, string(JSON)+Each) { // the body itself is an array
		source, name = string(JSON), f.text[len(JSON):]
	}
	f.Source, f.Name = Source(source), name
	switch f.Source {
	case Method, Route:
		if dotted {
			return f, fmt.Errorf("it takes no name: write <%s>", source)
		}
	case Param, Query, Header, Cookie, Form, Ctx, JSON:
		if name == "" {
			return f, fmt.Errorf("it needs a name, as in <%s.id>", source)
		}
	default:
		return f, fmt.Errorf("unknown source %q: use param, query, header, cookie, form, json, ctx, method or route, as in <param.id>", source)
	}
	var err error
	if f.Source == JSON {
		f.Path, err = parsePath(name)
	}
	return f, err
}

func parsePath(name string) ([]string, error) {
	var path []string
	for i, member := range strings.Split(name, ".") {
		arrays := 0
		for ; strings.HasSuffix(member, Each); arrays++ {
			member = strings.TrimSuffix(member, Each)
		}
		if strings.ContainsFunc(member, notInTag) || member == "" && (i > 0 || arrays == 0) {
			return nil, errors.New("bad JSON path: write members as <json.a.b> and arrays as <json.items[].id>")
		}
		if member != "" {
			path = append(path, member)
		}
		path = append(path, slices.Repeat([]string{Each}, arrays)...)
	}
	return path, nil
}

// notInTag reports whether r cannot be in the name of a `json` struct tag, or
// is a bracket, which here would be a mistaken index.
func notInTag(r rune) bool {
	return !unicode.IsLetter(r) && !unicode.IsDigit(r) && !strings.ContainsRune("!#$%&()*+-/:;=?@^_{}~", r)
}

// Join returns the folded key for values that came from Field.Encode, one for
// each field.
func (t *Template) Join(encoded []string) (string, error) {
	buf := make([]byte, 0, 128)
	for i := range t.Fields {
		buf = append(append(buf, t.Fields[i].before...), encoded[i]...)
	}
	return Fold(string(append(buf, t.tail...)))
}
