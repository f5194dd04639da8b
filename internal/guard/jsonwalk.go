package guard

import (
	"bytes"
	"encoding/json/jsontext"
	"fmt"
	"math"
	"slices"
	"strconv"

	"github.com/routelock/routelock/internal/key"
)

// jsonPaths is the tree of every JSON path in a Guard's templates, so that one
// pass over a body finds them all. A node stands for one place in the body.
type jsonPaths struct {
	name    []byte       // of the member that leads here
	fields  []*field     // whose paths lead here or further
	ends    []*field     // whose paths end here
	members []*jsonPaths // where paths go on, if this is an object
	each    *jsonPaths   // where they go on, if this is an array
}

// add is called on the root.
func (node *jsonPaths) add(f *field) {
	f.column = len(node.fields)
	node.fields = append(node.fields, f)
	for _, step := range f.Path {
		node = node.child(step)
		node.fields = append(node.fields, f)
	}
	node.ends = append(node.ends, f)
}

func (node *jsonPaths) child(step string) *jsonPaths {
	if step == key.Each {
		if node.each == nil {
			node.each = new(jsonPaths)
		}
		return node.each
	}
	i := node.member([]byte(step))
	if i < 0 {
		i, node.members = len(node.members), append(node.members, &jsonPaths{name: []byte(step)})
	}
	return node.members[i]
}

// member matches names as encoding/json does for a struct: without their case.
func (node *jsonPaths) member(name []byte) int {
	return slices.IndexFunc(node.members, func(m *jsonPaths) bool { return bytes.EqualFold(m.name, name) })
}

// asEncodingJSON accepts what the handler's decoder will.
var asEncodingJSON = []jsontext.Options{jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true)}

// read is called on the root, and returns the values of each of its fields.
// Its error is a refusal, or the decoder's.
func (node *jsonPaths) read(body []byte) ([][]key.Value, error) {
	w := jsonWalk{body: body, values: make([][]key.Value, len(node.fields))}
	if len(body) == 0 {
		return w.values, w.absent(node, "is missing: the body is empty")
	}
	w.Decoder = jsontext.NewDecoder(bytes.NewBuffer(body), asEncodingJSON...)
	if err := w.visit(node); err != nil {
		return nil, err
	}
	if len(bytes.Trim(body[w.InputOffset():], jsonSpace)) > 0 {
		return nil, node.fields[0].Refuse(fmt.Sprintf("needs a body of one JSON value, but more follows byte %d", w.InputOffset()))
	}
	return w.values, nil
}

const jsonSpace = " \t\r\n"

// jsonWalk is one pass over one body.
type jsonWalk struct {
	*jsontext.Decoder
	body   []byte
	values [][]key.Value // by field.column
}

// visit reads the next value, which is at node.
func (w *jsonWalk) visit(node *jsonPaths) error {
	switch kind := w.PeekKind(); {
	case kind == '{' && node.each == nil && node.ends == nil:
		return w.object(node)
	case kind == '[' && node.members == nil && node.ends == nil:
		return w.array(node.each)
	}
	raw, err := w.ReadValue()
	switch {
	case err != nil:
		return err
	case raw.Kind() == 'n':
		return w.absent(node, "is null")
	case node.members != nil && raw.Kind() != '{':
		return node.members[0].fields[0].Refuse("is missing: an object was expected")
	case node.each != nil && raw.Kind() != '[':
		return node.each.fields[0].Refuse("is missing: an array was expected")
	}
	for _, f := range node.ends {
		value, err := f.fromJSON(raw)
		if err == nil {
			err = w.found(f, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// object refuses a member that is repeated with another value: a struct would
// take the last or merge them, a map would mind their case, and other parsers
// take the first.
func (w *jsonWalk) object(node *jsonPaths) error {
	var few [4][]byte
	seen := append(few[:0], make([][]byte, len(node.members))...) // each member's text
	if _, err := w.ReadToken(); err != nil {
		return err
	}
	for w.PeekKind() != '}' {
		name, err := w.ReadValue()
		if err != nil {
			return err
		}
		i, start := node.member(unquote(name)), w.InputOffset()
		if i >= 0 && seen[i] == nil {
			err = w.visit(node.members[i])
		} else {
			_, err = w.ReadValue()
		}
		if err != nil {
			return err
		}
		if i < 0 {
			continue
		}
		text := bytes.TrimLeft(w.body[start:w.InputOffset()], ":"+jsonSpace)
		if seen[i] != nil && !bytes.Equal(seen[i], text) {
			return node.members[i].fields[0].Refuse(ambiguous)
		}
		seen[i] = text
	}
	if _, err := w.ReadToken(); err != nil {
		return err
	}
	for i, member := range node.members {
		if seen[i] != nil {
			continue
		}
		if err := w.absent(member, missing); err != nil {
			return err
		}
	}
	return nil
}

func (w *jsonWalk) array(each *jsonPaths) error {
	_, err := w.ReadToken()
	for err == nil && w.PeekKind() != ']' {
		err = w.visit(each)
	}
	if err == nil {
		_, err = w.ReadToken()
	}
	return err
}

// absent gives each field at or below node one absent value, which keeps the
// fields of one array in step.
func (w *jsonWalk) absent(node *jsonPaths, reason string) error {
	for _, f := range node.fields {
		value, err := f.Absent(reason)
		if err == nil {
			err = w.found(f, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *jsonWalk) found(f *field, value key.Value) error {
	if len(w.values[f.column]) == maxElements {
		return f.tooManyElements()
	}
	w.values[f.column] = append(w.values[f.column], value)
	return nil
}

// unquote decodes a string that the decoder has accepted.
func unquote(quoted []byte) []byte {
	text := quoted[1 : len(quoted)-1]
	if slices.ContainsFunc(text, func(c byte) bool { return c == '\\' || c >= 0x80 }) {
		text, _ = jsontext.AppendUnquote(nil, quoted) // invalid UTF-8 becomes U+FFFD, as in encoding/json
	}
	return text
}

func (f *field) fromJSON(raw jsontext.Value) (key.Value, error) {
	switch kind := raw.Kind(); {
	case kind == '{' || kind == '[':
		return key.Value{}, f.Refuse("must be a string or a number")
	case kind == '"':
		return f.Encode(string(unquote(raw)))
	case kind != '0' || !bytes.ContainsAny(raw, ".eE"):
		return f.Encode(string(raw))
	}
	// Only a float64 binds this, and it is exact up to 2^53.
	n, err := strconv.ParseFloat(string(raw), 64)
	if err != nil || math.Abs(n) >= 1<<53 {
		return key.Value{}, f.Refuse("is too large for a fraction or an exponent: write it as an integer or a string")
	}
	return f.Encode(strconv.FormatFloat(n, 'f', -1, 64))
}
