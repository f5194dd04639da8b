package main

import (
	"context"
	"crypto/rand"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/redis/go-redis/v9"

	"github.com/routelock/routelock/internal/redistest"
)

// The programs here do the least that a row needs, in routelock's Redis layout, so
// they show how far tuning could go. They check what every grant must: the grace
// key, that the clock has not gone back, and that no key has a line. They renew
// nothing, cannot be cancelled, and panic at anything unusual.

const minimalName = "minimal"

// minimalPrograms put those programs in routelock's place.
func minimalPrograms() []experiment {
	versusPeers := func(name string, work workload, callers int, program library) experiment {
		return experiment{name: name, lines: []line{{rate, nil}}, entrants: onOneServer(work, callers, 0, program, redislockPeer, pipelinedPeer)}
	}
	all := []experiment{
		versusPeers("1 caller", uncontended, 1, library{minimalName, openMinimalAlone}),
		versusPeers("48 callers", uncontended, 48, library{minimalName, openMinimalBatched}),
		{name: "hand-offs, 48 waiters on 3 lockers", lines: []line{{rate, nil}}, entrants: func(s *scope) []entrant {
			return handOffEntrants(site{addrs: []string{redistest.Real(s).Addr}, callers: 48}, library{minimalName, openMinimalQueue})
		}},
	}
	for _, r := range routers {
		if r.byHand != nil {
			all = append(all, versusPeers(r.name+" over sockets", overSockets(r), 256, library{minimalName, openMinimalBatched}))
		}
	}
	return all
}

// nextFence is the start of each script that grants. It leaves the clock and the
// grace key in v, the time in micros and the new fence in stamp.
const nextFence = `
local t = redis.call('TIME')
local micros, last = t[1] * 1000000 + t[2], string.sub(v[1], 1, 16) + 0
if v[2] * 1000 > micros or last < ARGV[1] + 0 then error('paused') end
local stamp = string.format('%016d', math.max(last + 1, micros))
redis.call('SET', KEYS[1], stamp .. string.sub(v[1], 17))
`

var (
	takeOne = redis.NewScript(`local v = redis.call('MGET', KEYS[1], KEYS[2])` + nextFence + `
if #v[1] ~= 64 or not redis.call('SET', KEYS[3], 'rl1:' .. stamp .. ':' .. ARGV[2], 'NX', 'PX', ARGV[3]) then error('busy') end
return stamp`)

	freeOne = redis.NewScript(`local v = redis.call('MGET', KEYS[1], KEYS[2])
if #v[1] ~= 64 or string.sub(v[2], 22) ~= ARGV[1] then error('lost') end
return redis.call('DEL', KEYS[2])`)

	freeAndTake = redis.NewScript(`local frees = ARGV[2] + 2
local v = redis.call('MGET', unpack(KEYS, 1, frees))
if #v[1] ~= 64 then error('lined') end
for i = 3, frees do if string.sub(v[i], 22) ~= ARGV[i] then error('lost') end end
if frees > 2 then redis.call('DEL', unpack(KEYS, 3, frees)) end
if frees == #KEYS then return 0 end` + nextFence + `
local head = 'rl1:' .. stamp .. ':'
for i = frees + 1, #KEYS do
  if not redis.call('SET', KEYS[i], head .. ARGV[i], 'NX', 'PX', '10000') then error('busy') end
end
return stamp`)

	takeOrQueue = redis.NewScript(`local v = redis.call('MGET', KEYS[1], KEYS[2], KEYS[3])` + nextFence + `
if not v[3] then return redis.call('SET', KEYS[3], 'rl1:' .. stamp .. ':' .. ARGV[2], 'PX', '10000') and 1 end
redis.call('ZADD', KEYS[4], 'NX', string.format('%d', -2e15 + micros / 1000 + 10000), 'e' .. ARGV[2], string.format('%d', -9e15 + stamp), 'p' .. ARGV[2])
redis.call('PEXPIRE', KEYS[4], '10000')
return 0`)

	handOn = redis.NewScript(`local v = redis.call('MGET', KEYS[1], KEYS[2], KEYS[3])
if string.sub(v[3], 22) ~= ARGV[2] then error('lost') end
local head = redis.call('ZRANGE', KEYS[4], '0', '0')[1]
if not head then return redis.call('DEL', KEYS[3]) end` + nextFence + `
local id, inbox = string.match(head, '^p((%w+).*)')
local left = redis.call('ZSCORE', KEYS[4], 'e' .. id) + 2e15 - micros / 1000
redis.call('ZREM', KEYS[4], head, 'e' .. id)
redis.call('SET', KEYS[3], 'rl1:' .. stamp .. ':' .. id, 'PX', string.format('%d', left))
return redis.call('PUBLISH', inbox, id)`)
)

// minimal is what the programs share: a client on a prepared server, and their ids.
type minimal struct {
	redis.UniversalClient
	name   string
	serial atomic.Int64
}

func newMinimal(s *scope, at site, scripts ...*redis.Script) *minimal {
	m := &minimal{UniversalClient: at.clients(s)[0], name: rand.Text()[:16]}
	check(m.MSet(background, "clock", strings.Repeat("1", 64), "grace", 0).Err())
	for _, script := range scripts {
		check(script.Load(background, m).Err())
	}
	return m
}

func (m *minimal) newID() string { return m.name + "." + strconv.FormatInt(m.serial.Add(1), 10) }

// seenFence stands for the highest fence that a locker has seen.
const seenFence = "1111111111111111"

func openMinimalAlone(s *scope, at site) lockFunc {
	m := newMinimal(s, at, takeOne, freeOne)
	return func(ctx context.Context, key string, _ bool, work func()) bool {
		id := m.newID()
		check(m.Do(ctx, "evalsha", takeOne.Hash(), 3, "clock", "grace", key, seenFence, id, "10000").Err())
		work()
		check(m.Do(background, "evalsha", freeOne.Hash(), 2, "clock", key, id).Err())
		return true
	}
}

// A minimalBatch has the keys and the ids of its frees, and then of its takes.
type minimalBatch struct {
	keys, ids [2][]any
	done      chan struct{}
}

func openMinimalBatched(s *scope, at site) lockFunc {
	m := newMinimal(s, at, freeAndTake)
	var mu sync.Mutex
	var open *minimalBatch
	batches := make(chan *minimalBatch, at.callers)
	s.Cleanup(func() { close(batches) })
	for range 4 {
		go func() {
			for b := range batches {
				runtime.Gosched()
				mu.Lock()
				open = nil
				mu.Unlock()
				head := []any{"evalsha", freeAndTake.Hash(), 2 + len(b.keys[0]) + len(b.keys[1]), "clock", "grace"}
				check(m.Do(background, slices.Concat(head, b.keys[0], b.keys[1], []any{seenFence, len(b.keys[0])}, b.ids[0], b.ids[1])...).Err())
				close(b.done)
			}
		}()
	}
	do := func(run int, key, id *string) {
		mu.Lock()
		if open == nil {
			open = &minimalBatch{done: make(chan struct{})}
			batches <- open
		}
		b := open
		b.keys[run], b.ids[run] = append(b.keys[run], key), append(b.ids[run], id)
		mu.Unlock()
		<-b.done
	}
	return func(_ context.Context, key string, _ bool, work func()) bool {
		id := m.newID()
		do(1, &key, &id)
		work()
		do(0, &key, &id)
		return true
	}
}

func openMinimalQueue(s *scope, at site) lockFunc {
	m := newMinimal(s, at, takeOrQueue, handOn)
	inbox := m.Subscribe(background, m.name)
	s.Cleanup(func() { _ = inbox.Close() })
	must(inbox.Receive(background))
	var waiting sync.Map
	go func() {
		for {
			message, err := inbox.ReceiveMessage(background)
			if err != nil {
				return
			}
			turn, _ := waiting.Load(message.Payload)
			close(turn.(chan struct{}))
		}
	}()
	return func(ctx context.Context, key string, _ bool, work func()) bool {
		id, turn, keys := m.newID(), make(chan struct{}), []string{"clock", "grace", key, "line:" + key}
		waiting.Store(id, turn)
		defer waiting.Delete(id)
		if must(takeOrQueue.EvalSha(ctx, m, keys, seenFence, id).Int()) == 0 {
			<-turn
		}
		work()
		check(handOn.EvalSha(background, m, keys, seenFence, id).Err())
		return true
	}
}
