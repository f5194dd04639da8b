package key

import (
	"errors"
	"strconv"
	"strings"
	"testing"
	"unicode"
	"unicode/utf8"
	stduuid "uuid"

	googleuuid "github.com/google/uuid"

	"github.com/routelock/routelock/internal/spec"
)

const id = "6ba7b810-9dad-11d1-80b4-00c04fd430c8"

var (
	bare = strings.ReplaceAll(id, "-", "")

	folds = map[string]string{
		"order:07":                          "order:7",
		"order:+7: 7 :-007:-0":              "order:7:7:-7:0",
		"07:":                               "7:",
		"u:" + strings.ToUpper(id):          "u:" + id,
		"u:" + bare + ":x":                  "u:" + id + ":x",
		"{" + id + "}:{" + bare + "}":       id + ":" + id,
		"u:URN:uuid:" + id:                  "u:" + id,
		"urn:uuid:urn:uuid:" + bare:         id,
		"12345678123456781234567812345678":  "12345678-1234-5678-1234-567812345678",
		"+12345678123456781234567812345678": "12345678-1234-5678-1234-567812345678",
		strings.Repeat("0", 31) + "7":       "7",
		"o:65F0AABBCCDDEEFF00112233 ":       "o:65f0aabbccddeeff00112233",
		"01arz3ndektsv4rrffq69g5fav":        "01ARZ3NDEKTSV4RRFFQ69G5FAV",
		"0X00F067AA0BA902B7":                "0x00f067aa0ba902b7",
		"u:" + id + "\n":                    "u:" + id,
		"00-00-5E-00-53-AF:0000.5e00.53af":  "00%3A00%3A5e%3A00%3A53%3Aaf:00%3A00%3A5e%3A00%3A53%3Aaf",
	}
	unchanged = []string{
		"order:7", "a::b:", ":", "-7", "7.0", "0x7", "1_000", "v07", "+", "Order:Abc", "{user}:1", "a b", "Zoë 東京", "100%", "%37",
		"u:" + id, "urn:uuid:7", "burn:uuid:" + id, "00000000-0000-0000-0000-000000000007", strings.Repeat("x", MaxLen),
		"CAFE", "DEADBEEFDEADBEE", "0ujtsYcgvSTl8PAuAdqWYSMnLOv", "81arz3ndektsv4rrffq69g5fav", "01arz3ndektsv4rrffq69g5fau",
		"65f0aabbccddeeff00112233", "01ARZ3NDEKTSV4RRFFQ69G5FAV",
	}
)

func TestFold(t *testing.T) {
	for in, want := range folds {
		if got, err := Fold(in); got != want || err != nil {
			t.Errorf("Fold(%q) = %q, %v; want %q", in, got, err, want)
		}
	}
	for _, in := range unchanged {
		var got string
		if allocs := testing.AllocsPerRun(10, func() { got, _ = Fold(in) }); got != in || allocs != 0 {
			t.Errorf("Fold(%q) = %q, with %v allocations", in, got, allocs)
		}
	}
	for _, in := range []string{"", "a" + spec.Reserved + "b"} {
		if _, err := Fold(in); !errors.Is(err, spec.ErrBadKey) {
			t.Errorf("Fold(%q): %v", in, err)
		}
	}
}

func TestLongKeysStayReadableAndDistinct(t *testing.T) {
	for _, long := range []string{"order:" + strings.Repeat("東", 1000), "order:" + strings.Repeat("a:", 1000)} {
		a, _ := Fold(long + "a")
		b, _ := Fold(long + "b")
		if a == b || len(a) > MaxLen || !strings.HasPrefix(a, long[:100]) || !utf8.ValidString(a) {
			t.Errorf("got %q and %q", a, b)
		}
	}
}

func TestFill(t *testing.T) {
	for _, c := range []struct {
		template, values, want string
	}{
		{"order:<param.id>", "+07", "order:7"},
		{"order-<param.id>.pdf", "07", "order-7.pdf"},
		{"<param.id>", "x" + id + "y", id},
		{"<param.id>", "urn:uuid:" + bare, id},
		{"<param.a>:<param.b>", "a:b,c", "a%3Ab:c"},
		{"<param.a>/<param.b>", "a/b,c/d", "a%2Fb/c/d"},
		{"<param.a>:x", "%rl", "%25rl:x"},
		{"<param.a|lower>", "ſAVE-É", "save-é"},
		{"<param.a|exact>", "7", "7"},
		{"<param.a|exact>", "007", "%3007"},
		{"<param.a|exact>", bare, "%36" + bare[1:]},
		{"<param.a|int>", strings.Repeat("0", 31) + "7", "7"},
		{"<param.a|uuid>", strings.Repeat("0", 31) + "7", "00000000-0000-0000-0000-000000000007"},
		{"<param.a|hash|lower>", "ABC", "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad"},
		{"<json.items[].id>", "7", "7"},
		{"<route>", "POST /a/{id}/{rest...}", "/a/{id}/*"},
		{"<route>", "/a/:id/*rest", "/a/{id}/*"},
		{"<route>", "/a/{id:[0-9]{4}}/*", "/a/{id}/*"},
		{"<route>", "GET /a/{$}", "/a/"},
	} {
		if got, err := Fill(c.template, strings.Split(c.values, ",")...); got != c.want || err != nil {
			t.Errorf("Fill(%q, %q) = %q, %v; want %q", c.template, c.values, got, err, c.want)
		}
	}
}

// Each former key here is what the first release gave.
func TestFormerSpellings(t *testing.T) {
	const upper, lower = "65F0AABBCCDDEEFF00112233", "65f0aabbccddeeff00112233"
	for _, c := range []struct{ template, value, key, former string }{
		{"o:<param.a>", lower, "o:" + lower, ""},
		{"o:<param.a>", "07", "o:7", ""},
		{"o:<param.a|lower>", upper, "o:" + lower, ""},
		{"o:<param.a>", upper, "o:" + lower, "o:" + upper},
		{upper + ":<param.a>", "07", lower + ":7", upper + ":7"},
		{"o:<param.a|exact>", upper, "o:%36" + upper[1:], "o:" + upper},
		{"o:<param.a|hash>", upper, "o:" + digest(lower), "o:" + digest(upper)},
		{"o:<param.a|lower>", " A@x.test", "o:a@x.test", "o: a@x.test"},
		{"o:<param.a|lower|exact>", " A", "o: a", ""},
		{"o:<param.a>", "2001:DB8:0::1", "o:2001%3Adb8%3A%3A1", "o:2001%3ADB8%3A0%3A%3A1"},
		{"o:<param.a|uuid>", id + " ", "o:" + id, ""}, // it was refused
	} {
		template, err := Parse(c.template)
		if err != nil {
			t.Fatal(err)
		}
		value, err := template.Fields[0].Encode(c.value)
		if key, former, _ := template.Join([]Value{value}); key != c.key || former != c.former || err != nil {
			t.Errorf("%s with %q gives %q, formerly %q, %v", c.template, c.value, key, former, err)
		}
		filled, _ := Fill(c.template, c.value)
		if folded, _ := Fold(filled); folded != c.key {
			t.Errorf("Fill(%q, %q) = %q", c.template, c.value, filled)
		}
	}
}

func TestBadValues(t *testing.T) {
	for _, c := range [][3]string{
		{"<param.a>", " ", "param.a is empty"},
		{"<param.a|optional>", " ", "param.a is empty"},
		{"<param.a>", strings.Repeat("0", 31) + "7", "both an integer and a UUID"},
		{"<param.a|int>", "7.0", "must be an integer"},
		{"<param.a|int>", strings.Repeat("9", 21), "must be an integer"},
		{"<param.a|uuid>", id[1:], "must be a UUID"},
		{"<param.a>:<param.b>", "7", "takes 2 values, got 1"},
	} {
		if _, err := Fill(c[0], c[1]); !errors.Is(err, spec.ErrBadKey) || !strings.Contains(err.Error(), c[2]) {
			t.Errorf("Fill(%q, %q): %v; want %q", c[0], c[1], err, c[2])
		}
	}
}

var badTemplates = map[string]string{
	" ":                       "it is empty",
	"a:<param.id":             "not closed",
	"<a<param.id>":            "not closed",
	"a:param.id>":             "has no <",
	"a%rl:<param.id>":         "kept for escapes",
	"<>":                      "unknown source",
	"<params.id>":             "unknown source",
	"<param>":                 "needs a name",
	"<route.x>":               "takes no name",
	"<param.id | int>":        "remove the space",
	"<param.id|upper>":        "unknown filter",
	"<param.id|int|exact>":    "conflict",
	"<param.a><param.b>":      "put a ':' between",
	"<param.a>x<param.b>":     "put a ':' between",
	"<json.a..b>":             "bad JSON path",
	"<json.a[0]>":             "bad JSON path",
	`<json.a"b>`:              "bad JSON path",
	"<json.a[].x>:<json.b[]>": "one array",
	"<query.a[]>:<form.a[]>":  "one array",
	"<query.[]>":              "needs a name",
	`<json.a\>`:               "not closed",
	"order:{id}":              "write <param.id>",
	"/orders/:id":             "write <param.id>",
}

func TestBadTemplatesNameTheFix(t *testing.T) {
	for template, want := range badTemplates {
		_, err := Parse(template)
		if !errors.Is(err, spec.ErrBadKey) || !strings.Contains(err.Error(), want) || !strings.Contains(err.Error(), strconv.Quote(template)) {
			t.Errorf("Parse(%q): %v; want %q", template, err, want)
		}
	}
}

func checkFolded(t *testing.T, key string) {
	t.Helper()
	if again, err := Fold(key); again != key || err != nil || len(key) > MaxLen {
		t.Fatalf("%q folds again, to %q, %v", key, again, err)
	}
}

func FuzzFold(f *testing.F) {
	for in := range folds {
		f.Add(in)
	}
	for _, in := range unchanged {
		f.Add(in)
	}
	f.Add(strings.Repeat("07:", 400))
	f.Fuzz(func(t *testing.T, in string) {
		key, err := Fold(in)
		if err != nil {
			if in != "" && !strings.Contains(in, spec.Reserved) {
				t.Fatalf("Fold(%q): %v", in, err)
			}
			return
		}
		checkFolded(t, key)
		if n, err := strconv.ParseInt(in, 10, 64); err == nil && key != strconv.FormatInt(n, 10) {
			t.Fatalf("%q is %d, but folds to %q", in, n, key)
		}
	})
}

func FuzzParse(f *testing.F) {
	for template := range badTemplates {
		f.Add(template, "7")
	}
	f.Add("a:<json.b[].c|lower|hash>/<route>", "X")
	f.Add("0<param.a|exact>:<method>", "07")
	f.Fuzz(func(t *testing.T, template, value string) {
		parsed, err := Parse(template)
		if err == nil {
			values := make([]string, len(parsed.Fields))
			for i := range values {
				values[i] = value
			}
			var key string
			if key, err = Fill(template, values...); err == nil {
				key, err = Fold(key) // it may be the former spelling
				checkFolded(t, key)
			}
		}
		if err != nil && !errors.Is(err, spec.ErrBadKey) {
			t.Fatalf("%q, %q: %v", template, value, err)
		}
	})
}

func FuzzValues(f *testing.F) {
	f.Add("a:b", "c", "a", "b:c")
	f.Add("07", "x", "%307", "x")
	f.Add("\u00a07", "\xff\n", " 7", "%rl:")
	f.Add("{"+id+"}", "urn", "urn:uuid:"+id, bare)
	f.Add("a-", "b", "a", "-b")
	f.Add("00F067AA0BA902B7", "00-00-5e-00-53-af", "00f067aa0ba902b7", "00:00:5e:00:53:af")
	f.Fuzz(func(t *testing.T, a, b, c, d string) {
		for _, template := range []string{"k:<param.a|exact>:<param.b|exact>", "k:<param.a|exact>/<param.b|exact>"} {
			one, err1 := Fill(template, a, b)
			two, err2 := Fill(template, c, d)
			if err1 != nil || err2 != nil {
				return
			}
			if one == two && (a != c || b != d) {
				t.Fatalf("(%q, %q) and (%q, %q) share the key %q", a, b, c, d, one)
			}
			if checkFolded(t, one); !utf8.ValidString(one) || strings.ContainsFunc(one, unicode.IsControl) {
				t.Fatalf("%q is not text", one)
			}
		}
		key, err := Fill("<param.a>", a)
		key, _ = Fold(key)
		if parsed, notUUID := googleuuid.Parse(a); err == nil && notUUID == nil && key != parsed.String() {
			t.Fatalf("%q is the UUID %s, but gives %q", a, parsed, key)
		}
		if parsed, notUUID := stduuid.Parse(a); err == nil && notUUID == nil && key != parsed.String() {
			t.Fatalf("%q is the standard library's UUID %s, but gives %q", a, parsed, key)
		}
	})
}
