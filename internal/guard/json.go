package guard

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net/http"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/routelock/routelock/internal/key"
	"github.com/routelock/routelock/internal/spec"
)

const (
	jsonType = "application/json"

	// maxElements bounds an array before its repeated keys collapse.
	maxElements = 10 * spec.MaxKeys
)

// A jsonStep enters a member, or with a nil object each element of an array.
// The object type is a struct with that one member, so that encoding/json
// matches names here exactly as it will for the handler's struct.
type jsonStep struct {
	name   string
	object reflect.Type
}

func jsonSteps(path []string) []jsonStep {
	steps := make([]jsonStep, len(path))
	for i, name := range path {
		if name != key.Each {
			tag := reflect.StructTag(`json:"` + name + `,"`)
			steps[i] = jsonStep{name, reflect.StructOf([]reflect.StructField{{Name: "M", Type: reflect.TypeFor[member](), Tag: tag}})}
		}
	}
	return steps
}

// member refuses a repeat with another value: a struct would take the last or
// merge them, a map would mind their case, and other parsers take the first.
type member struct{ raw []byte }

var errRepeated = errors.New("repeated member")

func (m *member) UnmarshalJSON(raw []byte) error {
	if m.raw != nil && !bytes.Equal(m.raw, raw) {
		return errRepeated
	}
	m.raw = bytes.Clone(raw)
	return nil
}

// json returns the encoded values at f's path: at least one.
func (in *input) json(f *field) ([]string, error) {
	mediaType, _ := in.mediaType()
	if mediaType != jsonType && !strings.HasSuffix(mediaType, "+json") {
		return nil, f.Refuse("needs Content-Type " + jsonType)
	}
	body, err := in.bytes(f)
	if err != nil {
		return nil, err
	}
	if len(body) == 0 {
		return nil, f.Refuse("is missing: the body is empty")
	}
	values, err := f.walk(nil, body, f.steps)
	if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
		return nil, f.Refuse(fmt.Sprintf("needs a body of plain UTF-8 JSON, with no byte order mark: it is malformed at byte %d", syntax.Offset))
	}
	if err != nil {
		return nil, err
	}
	if len(values) == 0 {
		return nil, f.Refuse("is empty")
	}
	if in.r.Method == http.MethodGet || !plainJSON(in.r) {
		// gin's ShouldBind reads the query in place of such a body.
		for _, step := range f.steps {
			for _, value := range named(step.name, in.query()) {
				if other, _ := f.Encode(value); !slices.Contains(values, other) {
					return nil, f.Refuse("is also in the query, with a different value")
				}
			}
		}
	}
	return values, nil
}

func plainJSON(r *http.Request) bool {
	header := r.Header.Get("Content-Type")
	return header == jsonType || strings.HasPrefix(header, jsonType+";")
}

// walk appends the values that steps lead to in raw.
func (f *field) walk(values []string, raw []byte, steps []jsonStep) ([]string, error) {
	switch {
	case raw == nil:
		return nil, f.Refuse("is missing")
	case string(raw) == "null":
		return nil, f.Refuse("is null")
	case len(values) == maxElements:
		return nil, f.Refuse(fmt.Sprintf("has more than %d elements", maxElements))
	case len(steps) == 0:
		value, err := f.scalar(raw)
		return append(values, value), err
	case steps[0].object == nil:
		return f.walkArray(values, raw, steps[1:])
	}
	object := reflect.New(steps[0].object)
	err := json.Unmarshal(raw, object.Interface())
	if _, wrongType := errors.AsType[*json.UnmarshalTypeError](err); wrongType {
		return nil, f.Refuse("is missing: an object was expected")
	}
	if errors.Is(err, errRepeated) {
		return nil, f.Refuse(ambiguous)
	}
	if err != nil {
		return nil, err
	}
	return f.walk(values, object.Elem().Field(0).Addr().Interface().(*member).raw, steps[1:])
}

func (f *field) walkArray(values []string, raw []byte, rest []jsonStep) ([]string, error) {
	if len(rest) == len(f.steps)-1 { // the whole body, which nothing has checked yet
		if err := json.Unmarshal(raw, new(member)); err != nil {
			return nil, err
		}
	}
	array := json.NewDecoder(bytes.NewReader(raw))
	if open, _ := array.Token(); open != json.Delim('[') {
		return nil, f.Refuse("is missing: an array was expected")
	}
	var element json.RawMessage
	for array.More() {
		err := array.Decode(&element)
		if err == nil {
			values, err = f.walk(values, element, rest)
		}
		if err != nil {
			return nil, err
		}
	}
	return values, nil
}

func (f *field) scalar(raw []byte) (string, error) {
	var text string
	switch {
	case raw[0] == '{' || raw[0] == '[':
		return "", f.Refuse("must be a string or a number")
	case raw[0] == '"':
		if err := json.Unmarshal(raw, &text); err != nil {
			return "", err
		}
	case raw[0] == 't' || raw[0] == 'f' || !bytes.ContainsAny(raw, ".eE"):
		text = string(raw)
	default: // only a float64 binds this, and it is exact up to 2^53
		n, err := strconv.ParseFloat(string(raw), 64)
		if err != nil || math.Abs(n) >= 1<<53 {
			return "", f.Refuse("is too large for a fraction or an exponent: write it as an integer or a string")
		}
		text = strconv.FormatFloat(n, 'f', -1, 64)
	}
	return f.Encode(text)
}
