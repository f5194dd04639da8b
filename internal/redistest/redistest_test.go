package redistest

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"
)

func wantValue(t *testing.T, client redis.Cmdable, key, want string) {
	t.Helper()
	if got, err := client.Get(ctx, key).Result(); got != want || err != nil && !errors.Is(err, redis.Nil) {
		t.Fatalf("GET %s = %q, %v; want %q", key, got, err, want)
	}
}

// setReplicated writes key on master and returns the number of replicas that acknowledge it.
func setReplicated(t *testing.T, master *Server, key string, wait time.Duration) int64 {
	t.Helper()
	conn := master.Client().Conn()
	must(t, conn.Set(ctx, key, "v", 0).Err())
	return conn.Wait(ctx, 1, wait).Val()
}

func TestMiniExpiresKeys(t *testing.T) {
	m := Mini(t)
	client := closing(t, redis.NewClient(&redis.Options{Addr: m.Addr()}))
	must(t, client.Set(ctx, "k", "v", 20*time.Millisecond).Err())
	Await(t, func() error {
		if m.Exists("k") {
			return errors.New("the key is still there")
		}
		return nil
	})
}

func TestRestartKeepsThePortAndOnlySavedData(t *testing.T) {
	t.Parallel()
	for want, s := range map[string]*Server{"": Real(t), "v": Real(t, "--appendonly", "yes", "--appendfsync", "always")} {
		client := s.Client()
		must(t, client.Set(ctx, "k", "v", 0).Err())
		s.Restart()
		wantValue(t, client, "k", want)
	}
}

func TestFrozenServerAnswersOnlyAfterThaw(t *testing.T) {
	t.Parallel()
	s := Real(t)
	client := s.Client()
	s.Freeze()
	if client.WithTimeout(20*time.Millisecond).Ping(ctx).Err() == nil {
		t.Fatal("a frozen server answered")
	}
	s.Thaw()
	must(t, client.Ping(ctx).Err())
}

func TestTLS(t *testing.T) {
	t.Parallel()
	s := RealTLS(t)
	must(t, s.Client().Ping(ctx).Err())
	if closing(t, redis.NewClient(&redis.Options{Addr: s.Addr})).Ping(ctx).Err() == nil {
		t.Fatal("the server answered in plain text")
	}
}

func TestSentinelFailsOverAndBack(t *testing.T) {
	t.Parallel()
	s := Sentinel(t)
	first := s.Master()
	if setReplicated(t, first, "before", patience) != 1 {
		t.Fatal("the replica does not acknowledge")
	}
	first.Isolate()
	second := s.AwaitFailover(first)
	if setReplicated(t, first, "split", time.Millisecond) != 0 {
		t.Fatal("an isolated master has a replica")
	}
	first.Rejoin()
	s.Settle()
	second.Kill()
	s.AwaitFailover(second)
	wantValue(t, s.Client(), "before", "v")
	wantValue(t, s.Client(), "split", "")
}

func TestClusterFailsOverAndBack(t *testing.T) {
	t.Parallel()
	c := Cluster(t, 3, 1)
	first := c.MasterFor("k")
	if setReplicated(t, first, "k", patience) != 1 {
		t.Fatal("the replica does not acknowledge")
	}
	c.Isolate(first)
	second := c.AwaitFailover("k", first)
	if !first.isMaster() {
		t.Fatal("an isolated master heard of its successor")
	}
	c.Rejoin()
	c.Settle()
	second.Kill()
	c.AwaitFailover("k", second)
	second.Start()
	c.Settle()
	wantValue(t, c.Client(), "k", "v")
}

func TestSlotMigratesInSteps(t *testing.T) {
	t.Parallel()
	c := Cluster(t, 3, 0)
	client := c.Client()
	must(t, client.MSet(ctx, "{k}a", "a", "{k}b", "b").Err())
	m := c.BeginMigration("k")
	m.MoveKeys("{k}a")
	wantValue(t, m.From.Client(), "{k}b", "b")
	if err := m.From.do("get", "{k}a").Err(); fmt.Sprint(err) != fmt.Sprintf("ASK %d %s", c.Slot("k"), m.To.Addr) {
		t.Fatalf("GET of a moved key: %v, want ASK", err)
	}
	m.Finish()
	wantValue(t, m.To.Client(), "{k}b", "b")
	wantValue(t, c.Migrate("k").To.Client(), "{k}a", "a")
}
