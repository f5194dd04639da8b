package main

import (
	"bufio"
	"context"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/routelock/routelock/internal/redistest"
)

func checkRace(t *testing.T, redisURL string) {
	var out strings.Builder
	if err := run(t.Context(), &out, redisURL, false); err != nil {
		t.Fatal(err)
	}
	for _, row := range []string{`no lock +\d+ +\d+ +0`, `lock +1 +\d+ +\d+`, `lock, with Wait +1 +11 +0`} {
		if !regexp.MustCompile(`(?m)^` + row + `$`).MatchString(out.String()) {
			t.Errorf("no row like %q in:\n%s", row, &out)
		}
	}
}

func TestLockedOrdersAreChargedOnce(t *testing.T) {
	t.Run("embedded", func(t *testing.T) { checkRace(t, "") })
	t.Run("real", func(t *testing.T) { checkRace(t, "redis://"+redistest.Real(t).Addr) })
}

func TestBadRedisURLNamesTheFix(t *testing.T) {
	if err := run(t.Context(), io.Discard, "localhost", false); err == nil || !strings.Contains(err.Error(), "redis://") {
		t.Errorf("got %v", err)
	}
}

func TestServePrintsCommandsThatWork(t *testing.T) {
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	printed, out := io.Pipe()
	go func() { out.CloseWithError(run(ctx, out, "", true)) }()
	lines := bufio.NewScanner(printed)
	var urls []string
	for lines.Scan() && !strings.Contains(lines.Text(), "Ctrl-C") {
		urls = append(urls, regexp.MustCompile(`http://\S+/pay`).FindAllString(lines.Text(), -1)...)
	}
	if len(urls) != len(modes)*len(frameworks) {
		t.Fatalf("printed %q: %v", urls, lines.Err())
	}
	if status, err := post(ctx, urls[len(urls)-1]); status != http.StatusCreated {
		t.Errorf("got %d, %v", status, err)
	}
	stop()
	if _, err := io.Copy(io.Discard, printed); err != nil {
		t.Error(err)
	}
}
