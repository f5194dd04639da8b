//go:build linux || darwin

package faultrun

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/gin-gonic/gin"
	echov4 "github.com/labstack/echo/v4"
	echov5 "github.com/labstack/echo/v5"

	"github.com/routelock/routelock/core"
	"github.com/routelock/routelock/echolock"
	"github.com/routelock/routelock/echolock/echo5"
	"github.com/routelock/routelock/ginlock"
	"github.com/routelock/routelock/internal/redistest"
	"github.com/routelock/routelock/nethttplock"
)

// This file sends retrying clients to Idempotent routes. Each payment that was
// answered with a success is sent again after the next fault.

const (
	payers      = 2
	maxPayments = 1 << 20
	chargeTime  = 30 * time.Millisecond
	keepCharges = 5 * time.Minute // longer than any fault
	adapterName = "X-Adapter"     // a header, so that a retry on another framework has the same path
)

// forgetful are the faults after which Redis may lack a mark: it comes back
// empty, or a replica that was left behind is promoted. A quorum that loses a
// minority is not among them.
var forgetful = []string{
	"restart the server", "kill the server", "start workers during a restart",
	"restart a master", "start workers during a master's restart", "split the brain", "promote a replica that is behind",
}

// charges is a worker's idempotent route, on every adapter.
func charges(locker *core.Locker, book *ledger) http.Handler {
	const path, template = "/charges", "charges:<query.user>"
	charge := http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		id, _ := strconv.Atoi(r.Header.Get("Idempotency-Key")) // the run's own callers wrote it
		began := now()                                         // the process may be frozen at any point after this
		if r.Context().Err() != nil {
			return
		}
		book.charged[id].Store(int64(began))
		time.Sleep(chargeTime)
		receipt := fmt.Sprint("payment ", id, " by ", os.Getpid(), " at ", int64(began))
		w.Header().Set("X-Receipt", receipt)
		w.WriteHeader(http.StatusCreated)
		fmt.Fprint(w, strings.Repeat(receipt, 20))
	})
	opts := []core.Option{core.TTL(ttl), core.KeepOnSuccess(keepCharges)}
	g, e4, e5 := gin.New(), echov4.New(), echov5.New()
	g.POST(path, ginlock.Idempotent(locker, template, opts...), gin.WrapH(charge))
	e4.POST(path, echov4.WrapHandler(charge), echolock.Idempotent(locker, template, opts...))
	e5.POST(path, echov5.WrapHandler(charge), echo5.Idempotent(locker, template, opts...))
	plain := nethttplock.Idempotent(locker, template, append(opts, waits)...)(charge)
	byName := map[string]http.Handler{"gin": g, "echo": e4, "echo5": e5, "nethttp": plain}
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { byName[r.Header.Get(adapterName)].ServeHTTP(w, r) })
}

// An answer ends a client's retries.
type answer struct {
	id       int
	response string // the receipt and the body, or "" for 409 done
	replayed bool
	era      int64 // in which it was asked for
	at       time.Duration
}

// payments are what a run's payers have been told.
type payments struct {
	next atomic.Int64
	era  atomic.Int64 // rises after each forgetful fault

	mu        sync.Mutex
	successes []answer // since the last fault

	recovered                   atomic.Int64 // clients that hung up, and then got a replay
	retried, replays, evictions int
}

func (r *run) startPayers(ctx context.Context) {
	for range payers {
		rng := rand.New(rand.NewPCG(r.rng.Uint64(), 0))
		r.callers.Go(func() {
			for ctx.Err() == nil && r.payments.next.Load() < maxPayments/2 {
				r.pay(ctx, rng)
				time.Sleep(time.Duration(rng.Int64N(int64(2 * *pause))))
			}
		})
	}
}

// pay makes a new payment. One client in three hangs up once its charge has begun.
func (r *run) pay(ctx context.Context, rng *rand.Rand) {
	id, hangsUp := int(r.payments.next.Add(1)), rng.IntN(3) == 0
	if hangsUp {
		connection, hangUp := context.WithCancel(ctx)
		go func() {
			for connection.Err() == nil && r.ledger.charged[id].Load() == 0 {
				time.Sleep(chargeTime / 6)
			}
			hangUp()
		}()
		got, err := r.charge(connection, rng, id)
		if hangUp(); err == nil {
			r.payments.note(got)
			return
		}
	}
	for ctx.Err() == nil {
		if got, err := r.charge(ctx, rng, id); err == nil {
			if r.payments.note(got); hangsUp && got.replayed {
				r.payments.recovered.Add(1)
			}
			return
		}
		time.Sleep(ttl / 8)
	}
}

func (p *payments) note(got answer) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if got.response != "" {
		p.successes = append(p.successes, got)
	}
}

// charge is one attempt, on any worker and adapter. An error means to try again.
func (r *run) charge(ctx context.Context, rng *rand.Rand, id int) (answer, error) {
	ctx, cancel := context.WithTimeout(ctx, anchorTTL) // the worker may be frozen
	defer cancel()
	got := answer{id: id, era: r.payments.era.Load()}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "http://"+pick(rng, r.workers).addr+"/charges?user=1", strings.NewReader("10 EUR"))
	if err != nil {
		return got, err
	}
	request.Header = http.Header{"Idempotency-Key": {strconv.Itoa(id)}, adapterName: {pick(rng, adapters)}}
	response, err := r.client.Do(request)
	if err != nil {
		return got, err
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	got.at, got.replayed = now(), response.Header.Get("Idempotent-Replayed") == "true"
	switch status := response.StatusCode; {
	case err != nil, strings.Contains(string(body), "urn:routelock:done"):
	case status == http.StatusCreated:
		got.response = response.Header.Get("X-Receipt") + "\n" + string(body)
	default:
		if err = fmt.Errorf("payment %d: %d %s", id, status, body); status != http.StatusConflict && status != http.StatusServiceUnavailable {
			r.t.Error(err)
		}
	}
	return got, err
}

// payBefore makes sure that a fault finds a payment to lose.
func (r *run) payBefore() {
	ctx, cancel := context.WithTimeout(r.t.Context(), time.Minute)
	defer cancel()
	r.pay(ctx, rand.New(rand.NewPCG(uint64(r.injected), 0)))
	r.must(ctx.Err())
}

// retryAfter sends again each payment that succeeded before a fault or during it.
func (r *run) retryAfter(f fault) {
	p, rng := &r.payments, rand.New(rand.NewPCG(uint64(r.injected), 1))
	if slices.Contains(forgetful, f.name) {
		p.era.Add(1)
	}
	p.mu.Lock()
	successes := p.successes
	p.successes = nil
	p.mu.Unlock()
	successes = slices.DeleteFunc(successes, func(first answer) bool { return first.era != p.era.Load() })

	// Several go at once, or on a busy machine the payers make new ones as fast as they are retried.
	const lanes = 16
	retries, errs := make([]answer, len(successes)), make([]error, len(successes))
	var running sync.WaitGroup
	for lane := range lanes {
		rng := rand.New(rand.NewPCG(rng.Uint64(), 1))
		running.Go(func() {
			for i := lane; i < len(successes); i += lanes {
				retries[i], errs[i] = r.charge(r.t.Context(), rng, successes[i].id)
			}
		})
	}
	running.Wait()

	for i, first := range successes {
		retry := retries[i]
		if errs[i] != nil {
			redistest.Await(r.t, func() (err error) {
				retry, err = r.charge(r.t.Context(), rng, first.id)
				return err
			})
		}
		switch p.retried++; {
		case time.Duration(r.ledger.charged[first.id].Load()) > first.at:
			r.violated("%s: payment %d ran again after its success was answered at %v", f.name, first.id, first.at)
		case retry.response == "" && r.evicts:
			p.evictions++
		case retry.response != first.response || !retry.replayed:
			r.violated("%s: payment %d was answered with %.60q, and then with %.60q", f.name, first.id, first.response, retry.response)
		default:
			p.replays++
		}
	}
}

func (r *run) violated(format string, args ...any) {
	r.totals.violations.Add(1)
	r.t.Errorf(format, args...)
}

func (p *payments) unproven() error {
	if p.recovered.Load() == 0 || p.retried == 0 {
		return fmt.Errorf("the payers have shown too little: %v", p)
	}
	return nil
}

func (p *payments) String() string {
	return fmt.Sprintf("%d payments, %d replayed after a hang-up; %d retried after a fault: %d replayed, %d evicted",
		p.next.Load(), p.recovered.Load(), p.retried, p.replays, p.evictions)
}
