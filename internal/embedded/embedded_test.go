package embedded

import (
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

func start(t *testing.T) *redis.Client {
	t.Helper()
	s, err := Start()
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(s.Close)
	client := redis.NewClient(&redis.Options{Addr: s.Addr(), ReadTimeout: time.Minute})
	t.Cleanup(func() { _ = client.Close() })
	return client
}

func TestKeyNeverExpiresDuringAScript(t *testing.T) {
	client := start(t)
	const script = `
		redis.call('set', 'k', 'v', 'px', 1)
		for i = 1, 5000 do
			if redis.call('exists', 'k') == 0 then return i end
		end
		return 0`
	if step, err := client.Eval(t.Context(), script, nil).Int(); step != 0 || err != nil {
		t.Fatalf("the key expired at step %d: %v", step, err)
	}
}

func TestKeyNeverExpiresEarly(t *testing.T) {
	client := start(t)
	const ttl = 7 * time.Millisecond
	for range 20 {
		sent := time.Now()
		client.Set(t.Context(), "k", "v", ttl)
		for client.Exists(t.Context(), "k").Val() == 1 {
			continue
		}
		if lived := time.Since(sent); lived < ttl {
			t.Fatalf("the key lived %v of %v", lived, ttl)
		}
	}
}
