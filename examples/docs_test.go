package examples

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"
)

var goBlock = regexp.MustCompile("(?ms)^```go\n(.*?)^```")

// lines drops indentation, alignment and blank lines.
func lines(code string) string {
	out := "\n"
	for line := range strings.Lines(code) {
		if words := strings.Fields(line); len(words) > 0 {
			out += strings.Join(words, " ") + "\n"
		}
	}
	return out
}

// Each paragraph of a Go block must be whole, consecutive lines of a file
// under examples/ or of an example_test.go.
func TestDocsQuoteCompiledCode(t *testing.T) {
	root := os.DirFS("..")
	var compiled strings.Builder
	err := fs.WalkDir(root, ".", func(name string, _ fs.DirEntry, err error) error {
		if err != nil || path.Ext(name) != ".go" || !strings.HasPrefix(name, "examples/") && path.Base(name) != "example_test.go" {
			return err
		}
		code, err := fs.ReadFile(root, name)
		compiled.WriteString(lines(string(code)))
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	checked := 0
	pages, _ := fs.Glob(root, "docs/*.md")
	for _, page := range append(pages, "README.md") {
		text, err := fs.ReadFile(root, page)
		if err != nil {
			t.Fatal(err)
		}
		for _, block := range goBlock.FindAllStringSubmatch(strings.ReplaceAll(string(text), "\r\n", "\n"), -1) {
			for paragraph := range strings.SplitSeq(block[1], "\n\n") {
				if checked++; !strings.Contains(compiled.String(), lines(paragraph)) {
					t.Errorf("%s has code that is in no example:\n%s", page, paragraph)
				}
			}
		}
	}
	if checked == 0 {
		t.Error("found no Go blocks")
	}
}
