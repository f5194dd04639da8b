package main

import (
	"bytes"
	"encoding/xml"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/routelock/routelock/internal/redistest"
)

func TestMain(m *testing.M) {
	if !runChild() {
		m.Run()
	}
}

// Each workload checks its own operations, so a short run shows that they work.
func TestShortRunFillsItsRows(t *testing.T) {
	redistest.Real(t) // skips without a server
	var out strings.Builder
	match := regexp.MustCompile(`16 callers, \+1ms|hot key$|refusals|path/(48|hand)|Idempotent.* 1 KB|gin over|minimal/(1|hand)|cost/Open|wide/(2 keys|re-entered|ctx|multipart, 1 KB)`)
	bars := plan{match: match, rounds: 1, length: 50 * time.Millisecond}.execute(&out)
	if rows := strings.Count(out.String(), "\n| "); rows != 37 || len(bars) != 7 {
		t.Fatalf("%d rows and %d bars in\n%s", rows, len(bars), out.String())
	}
	if err := xml.NewDecoder(bytes.NewReader(drawChart(bars))).Decode(new(struct{})); err != nil {
		t.Fatal(err)
	}
}

func TestRatioIsToTheBestOtherEntrant(t *testing.T) {
	entrant := func(name string, values ...float64) (r result) {
		for _, v := range values {
			r.samples = append(r.samples, sample{rate: v, p99: v})
		}
		return result{name, r.samples}
	}
	var out strings.Builder
	report := table{out: &out}
	report.add(experiment{name: "x", lines: []line{{rate, nil}, {p99, nil}}},
		[]result{entrant("a", 1, 8, 100), entrant("b", 2, 2, 2), entrant("c", 4, 4, 4)})
	if text := out.String(); !strings.Contains(text, "| 2.00 |") || !strings.Contains(text, "| 0.25 |") {
		t.Fatal(text)
	}
}
