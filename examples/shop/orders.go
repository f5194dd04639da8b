package main

import (
	"context"
	"net/http"
	"strconv"
	"sync"
	"time"
)

// The answers to a payment.
const (
	charged     = "charged\n"
	alreadyPaid = "already paid\n"
)

// orders stands for the database that the replicas share. Each read and each
// write is atomic, but nothing joins the two.
type orders struct {
	chargeTime time.Duration

	mu      sync.Mutex
	charges map[int]int
}

func (db *orders) timesCharged(id int) int {
	db.mu.Lock()
	defer db.mu.Unlock()
	return db.charges[id]
}

// pay checks the order's state even under a lock: the lock stops requests that
// overlap, and the check stops one that comes later.
func (db *orders) pay(ctx context.Context, param string) (status int, text string) {
	id, err := strconv.Atoi(param)
	if err != nil {
		return http.StatusBadRequest, "an order's id is a number\n"
	}
	if db.timesCharged(id) > 0 {
		return http.StatusOK, alreadyPaid
	}
	select {
	case <-time.After(db.chargeTime): // the call to the card processor
	case <-ctx.Done(): // the client left, or the lock was lost
		return http.StatusServiceUnavailable, "not charged\n"
	}
	db.mu.Lock()
	defer db.mu.Unlock()
	db.charges[id]++
	return http.StatusCreated, charged
}
