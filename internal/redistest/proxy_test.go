package redistest

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

// proxied returns a proxy, a client behind it that never retries, and a direct client.
func proxied(t *testing.T) (p *FaultProxy, client, direct *redis.Client) {
	t.Helper()
	addr := Mini(t).Addr()
	p = Proxy(t, addr)
	client = closing(t, redis.NewClient(&redis.Options{Addr: p.Addr, MaxRetries: -1}))
	must(t, client.Ping(ctx).Err())
	return p, client, closing(t, redis.NewClient(&redis.Options{Addr: addr}))
}

func awaitCount(t *testing.T, count func() int, want int) {
	t.Helper()
	Await(t, func() error {
		if got := count(); got != want {
			return fmt.Errorf("count = %d, want %d", got, want)
		}
		return nil
	})
}

func TestCutHoldsTrafficUntilHeal(t *testing.T) {
	p, client, direct := proxied(t)
	seen := p.Count("late")
	p.Cut()
	done := make(chan error)
	go func() { done <- client.Set(ctx, "k", "late", 0).Err() }()
	awaitCount(t, seen, 1)
	wantValue(t, direct, "k", "")
	p.Heal()
	must(t, <-done)
	wantValue(t, direct, "k", "late")
}

func TestDelayIsAddedAndKeepsOrder(t *testing.T) {
	p, client, _ := proxied(t)
	const delay = 5 * time.Millisecond
	p.SetDelay(delay)
	pipe := client.Pipeline()
	var replies []*redis.IntCmd
	for range 200 {
		replies = append(replies, pipe.Incr(ctx, "n"))
	}
	start := time.Now()
	_, err := pipe.Exec(ctx)
	must(t, err)
	if took := time.Since(start); took < delay {
		t.Errorf("the round trip took %v", took)
	}
	for i, reply := range replies {
		if reply.Val() != int64(i+1) {
			t.Fatalf("reply %d is %d", i+1, reply.Val())
		}
	}
}

func TestDroppedReplyIsOfARequestThatRan(t *testing.T) {
	p, client, direct := proxied(t)
	dropped := p.DropReply("counter")
	// The first attempt is answered NOSCRIPT, which must pass.
	if redis.NewScript(`return redis.call('incr', KEYS[1])`).Run(ctx, client, []string{"counter"}).Err() == nil {
		t.Fatal("the reply arrived")
	}
	<-dropped
	wantValue(t, direct, "counter", "1")
	wantValue(t, client, "counter", "1")
}

func TestSilencedReplyLeavesTheConnectionOpen(t *testing.T) {
	p, client, direct := proxied(t)
	silenced := p.SilenceReply("counter")
	done := make(chan error)
	go func() { done <- client.Incr(ctx, "counter").Err() }()
	<-silenced
	wantValue(t, direct, "counter", "1")
	awaitCount(t, p.Conns, 1)
	p.CloseConns()
	if <-done == nil {
		t.Fatal("the reply arrived")
	}
}

func TestHeldRequestOutlivesItsClient(t *testing.T) {
	p, client, direct := proxied(t)
	caught, deliver := p.Hold("late")
	done := make(chan error)
	go func() { done <- client.Set(ctx, "k", "late", 0).Err() }()
	<-caught
	must(t, client.Close())
	if <-done == nil {
		t.Fatal("a held request was answered")
	}
	wantValue(t, direct, "k", "")
	deliver()
	wantValue(t, direct, "k", "late")
	awaitCount(t, p.Conns, 0)
}

func TestSubscribersFailAlone(t *testing.T) {
	p, client, _ := proxied(t)
	sub := closing(t, client.Subscribe(ctx, "news"))
	_, err := sub.Receive(ctx)
	must(t, err)
	p.SilenceSubscribers()
	if heard, err := client.Publish(ctx, "news", "x").Result(); heard != 1 {
		t.Fatalf("PUBLISH = %d, %v", heard, err)
	}
	if msg, err := sub.ReceiveTimeout(ctx, 50*time.Millisecond); err == nil {
		t.Fatalf("a silenced subscriber got %v", msg)
	}
	awaitCount(t, p.Subscribers, 1)
	p.CloseSubscribers()
	awaitCount(t, p.Subscribers, 0)
	awaitCount(t, p.Conns, 1)
}

func TestCountSeesEachRequestOnce(t *testing.T) {
	p, client, _ := proxied(t)
	count := p.Count("needle")
	pipe := client.Pipeline()
	pipe.Set(ctx, "needle", strings.Repeat("needle", readSize), 0)
	pipe.Get(ctx, "hay")
	pipe.Exists(ctx, "needle")
	_, _ = pipe.Exec(ctx)
	if count() != 2 {
		t.Fatalf("count = %d, want 2", count())
	}
}
