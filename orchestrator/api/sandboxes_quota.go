package api

import (
	"context"
	"errors"
	"hash/crc32"
	"io/fs"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

const (
	// claimTime is how long a claim stands although its worker has not heard of it.
	claimTime = time.Minute
	// maxClaims is how many may gather before they are turned into counts. A tally must fit one NATS message.
	maxClaims = 512
)

// tally is what counts against one user's quota. It may be too high, and is put
// right when the quota seems used up, so no worker need report the sandboxes that end.
type tally struct {
	// Claims has the sandboxes that no count covers yet, each with the time of its claim.
	Claims map[string]time.Time `json:"claims"`
	// Counts has the user's other sandboxes, by worker.
	Counts map[string]int `json:"counts"`
}

func (t *tally) total() int {
	total := len(t.Claims)
	for _, count := range t.Counts {
		total += count
	}
	return total
}

// Claims holds each user's tally, for all servers of a farm.
type Claims struct {
	tallies bus.Table[tally]
	// first has what 0.1.0 stored: claims alone. A user's tally starts from them.
	first bus.Table[map[string]time.Time]
}

// NewClaims returns those on b.
func NewClaims(b *bus.Bus) Claims {
	return Claims{bus.NewTable[tally](b, "sandbox-claims-v2"),
		bus.NewTable[map[string]time.Time](b, "sandbox-claims-v1")}
}

func (c Claims) get(ctx context.Context, key string) (tally, bus.Revision, error) {
	t, revision, err := c.tallies.Get(ctx, key)
	if errors.Is(err, fs.ErrNotExist) {
		t.Counts = map[string]int{}
		t.Claims, _, err = c.first.Get(ctx, key)
	}
	if errors.Is(err, fs.ErrNotExist) {
		t.Claims, err = map[string]time.Time{}, nil
	}
	return t, revision, err
}

// withinQuota calls start if the caller may have these sandboxes too.
func (s *sandboxes) withinQuota(ctx context.Context, ids []string, start func() error) error {
	quota := access.From(ctx).Quota
	if quota == 0 {
		return start()
	}
	err := s.changeTally(ctx, func(t *tally) error {
		if full := t.total()+len(ids) > quota; full || len(t.Claims) > maxClaims {
			s.recount(ctx, t, full)
		}
		if t.total()+len(ids) > quota {
			return livewire.Quota.Errorf("you have %d sandboxes, and %d more would pass your quota of %d; destroy some, or ask an admin for more", t.total(), len(ids), quota)
		}
		for _, id := range ids {
			t.Claims[id] = time.Now()
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err = start(); errors.As(err, new(*livewire.Failure)) { // so it is certain that none was made
		_ = s.changeTally(ctx, func(t *tally) error {
			maps.DeleteFunc(t.Claims, func(id string, _ time.Time) bool { return slices.Contains(ids, id) })
			return nil
		})
	}
	return err
}

func (s *sandboxes) changeTally(ctx context.Context, change func(*tally) error) error {
	user := []byte(access.From(ctx).User)
	mu, key := &s.claiming[crc32.ChecksumIEEE(user)%uint32(len(s.claiming))], markOf(blob.Digest(user))
	mu.Lock()
	defer mu.Unlock()
	for {
		t, revision, err := s.Claims.get(ctx, key)
		if err == nil {
			err = change(&t)
		}
		if err == nil {
			_, err = s.Claims.tallies.Swap(ctx, key, t, revision)
		}
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}

// recount asks the workers that have claims, or else all that the tally names.
func (s *sandboxes) recount(ctx context.Context, t *tally, all bool) {
	byWorker := map[string][]string{}
	for worker := range t.Counts {
		if all {
			byWorker[worker] = nil
		}
	}
	for id := range t.Claims {
		worker := livewire.WorkerOf(id)
		byWorker[worker] = append(byWorker[worker], id)
	}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for worker, ids := range byWorker {
		asking.Go(func() {
			running, census, err := s.survey(ctx, worker, ids)
			gone := err != nil && s.gone(ctx, worker)
			mu.Lock()
			defer mu.Unlock()
			count := len(running)
			if err != nil {
				count = t.Counts[worker]
			}
			for _, id := range ids {
				alive, known := census[id]
				old := time.Since(t.Claims[id]) > claimTime
				if err != nil && old { // it may be alive, until the worker says otherwise
					count++
				}
				if gone || running[id] || !alive && (known || old) {
					delete(t.Claims, id)
				}
			}
			if t.Counts[worker] = count; gone || count == 0 {
				delete(t.Counts, worker)
			}
		})
	}
	asking.Wait()
}

// survey returns the caller's running sandboxes on a worker, and a census of ids,
// which covers those that are starting.
func (s *sandboxes) survey(
	ctx context.Context, worker string, ids []string,
) (running, census map[string]bool, err error) {
	ctx, cancel := context.WithTimeout(ctx, 2*probeTime)
	defer cancel()
	var list struct{ Sandboxes []struct{ ID, Owner string } }
	if err := s.ask(ctx, worker, "GET /v1/sandboxes", nil, &list); err != nil {
		return nil, nil, err
	} else if err := s.ask(ctx, worker, "POST "+livewire.CensusPath, ids, &census); err != nil {
		return nil, nil, err
	}
	running = map[string]bool{}
	for _, box := range list.Sandboxes {
		if box.Owner == access.From(ctx).User {
			running[box.ID] = true
		}
	}
	return running, census, nil
}
