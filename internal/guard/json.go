package guard

import (
	"bytes"
	"encoding/json/jsontext"
	"errors"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/routelock/routelock/internal/key"
)

// This file decides whether a body is JSON to every binder. jsonwalk.go reads it.

const jsonType = "application/json"

// otherFormats are the words in a content type that send a binder to another
// parser, which could find another id in the same bytes.
var otherFormats = []string{"xml", "yaml", "toml", "protobuf", "msgpack", "bson", "cbor", "multipart"}

// json returns f's values: one, or one for each element of its array. The
// first call reads the body, for every field in paths.
func (in *input) json(paths *jsonPaths, f *field) ([]key.Value, error) {
	if in.jsonValues == nil {
		body, err := in.jsonBody(f)
		if err != nil {
			return nil, err
		}
		in.jsonValues, err = paths.read(body)
		if syntax, ok := errors.AsType[*jsontext.SyntacticError](err); ok {
			err = f.Refuse(in.malformed(body, syntax))
		}
		if err != nil {
			return nil, err
		}
	}
	values := in.jsonValues[f.column]
	if len(values) == 0 {
		if _, err := f.Absent("is empty"); err != nil {
			return nil, err
		}
	}
	return values, in.queryAgrees(f, values)
}

// malformed gives the reason why body is not JSON, and quotes none of it.
func (in *input) malformed(body []byte, err *jsontext.SyntacticError) string {
	switch {
	case bytes.HasPrefix(body, []byte("\ufeff")):
		return "needs JSON with no byte order mark"
	case bytes.IndexByte(body[:min(len(body), 4)], 0) >= 0:
		return "needs JSON in UTF-8, not UTF-16 or UTF-32"
	case !opensJSON(body) && in.encoded():
		return "is in a body that could not be decompressed to JSON: check its Content-Encoding"
	case !opensJSON(body):
		return "needs a JSON body, and this one is not JSON"
	case errors.Is(err, io.ErrUnexpectedEOF):
		return "is in JSON that is cut short"
	}
	return fmt.Sprintf("is in JSON that is malformed at byte %d", err.ByteOffset+1)
}

func opensJSON(body []byte) bool {
	body = bytes.TrimLeft(body, jsonSpace)
	return len(body) > 0 && (body[0] == '{' || body[0] == '[')
}

// jsonBody does not insist on a JSON content type. Senders use text/plain, or
// none, and a handler that expects JSON decodes the body whatever it is called.
func (in *input) jsonBody(f *field) ([]byte, error) {
	needsJSON := func(why string) error { return f.Refuse("needs Content-Type " + jsonType + ": " + why) }
	mediaType := in.mediaType()
	if in.hasBody() && slices.ContainsFunc(otherFormats, func(word string) bool { return strings.Contains(mediaType, word) }) {
		return nil, needsJSON("the one that was sent names another format")
	}
	// curl -d calls everything a form. JSON without an & is one field, whose
	// name begins with a bracket, so a form's binder finds nothing in it.
	const readsAsForm = "the body was sent as a form, and has form fields"
	isForm := strings.Contains(mediaType, "form-urlencoded")
	if isForm && len(in.r.PostForm) > 0 { // earlier middleware has consumed it
		return nil, needsJSON(readsAsForm)
	}
	body, err := in.text(f)
	if err != nil {
		return nil, err
	}
	if isForm && len(body) > 0 && (bytes.ContainsRune(body, '&') || !opensJSON(body)) {
		return nil, needsJSON(readsAsForm)
	}
	return body, nil
}

// queryAgrees refuses a query that a binder could read in place of the body.
// gin's ShouldBind does so for a GET and for any other content type than plain
// JSON. echo's and fiber's fill in from it what the body lacks.
func (in *input) queryAgrees(f *field, values []key.Value) error {
	if in.r.URL.RawQuery == "" {
		return nil
	}
	header := in.r.Header.Get("Content-Type")
	plain := header == jsonType || strings.HasPrefix(header, jsonType+";")
	complete := len(values) > 0 && !slices.Contains(values, key.Value{})
	if plain && complete && in.r.Method != http.MethodGet {
		return nil
	}
	// A struct field with no form tag is bound by its name in Go. That is most
	// likely the member's name without its punctuation, but could be any that
	// has a capital.
	anyCapital := !strings.HasSuffix(in.mediaType(), "json")
	given := matching(func(name string) bool {
		first, _ := utf8.DecodeRuneInString(name)
		if anyCapital && unicode.IsUpper(first) {
			return true
		}
		words := strings.Split(plainName(name), ".")
		return slices.ContainsFunc(f.Path, func(member string) bool {
			return member != key.Each && (sameLetters(member, name) || sameLetters(member, words[len(words)-1]))
		})
	}, in.query())
	inBody := make(map[string]bool, len(values))
	for _, value := range values {
		inBody[value.Text] = true
	}
	for _, text := range given {
		if value, err := f.Encode(text); err != nil || !inBody[value.Text] {
			return f.Refuse("may be read from the query, which has a different value: send it in the body alone, as " + jsonType)
		}
	}
	return nil
}

// sameLetters compares names without their case and punctuation.
func sameLetters(a, b string) bool {
	letters := func(r rune) rune {
		if unicode.IsLetter(r) || unicode.IsDigit(r) {
			return r
		}
		return -1
	}
	return strings.EqualFold(strings.Map(letters, a), strings.Map(letters, b))
}
