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

// claimTime is how long a claim stands although its worker has not heard of it.
const claimTime = time.Minute

// Claims are the sandboxes that count against one user's quota, each with the time of its claim.
// Those that have ended are weeded out only when the quota seems used up, so no worker need report them.
type Claims map[string]time.Time

// NewClaims returns the table that all servers of a farm share.
func NewClaims(b *bus.Bus) bus.Table[Claims] { return bus.NewTable[Claims](b, "sandbox-claims-v1") }

// withinQuota calls start if the caller may have these sandboxes too.
func (s *sandboxes) withinQuota(ctx context.Context, ids []string, start func() error) error {
	quota := access.From(ctx).Quota
	if quota == 0 {
		return start()
	}
	err := s.changeClaims(ctx, func(claims Claims) error {
		if len(claims)+len(ids) > quota {
			s.weed(ctx, claims)
		}
		if len(claims)+len(ids) > quota {
			return livewire.Quota.Errorf("you have %d sandboxes, and %d more would pass your quota of %d; destroy some, or ask an admin for more", len(claims), len(ids), quota)
		}
		for _, id := range ids {
			claims[id] = time.Now()
		}
		return nil
	})
	if err != nil {
		return err
	}
	if err = start(); errors.As(err, new(*livewire.Failure)) { // so it is certain that none was made
		_ = s.changeClaims(ctx, func(claims Claims) error {
			maps.DeleteFunc(claims, func(id string, _ time.Time) bool { return slices.Contains(ids, id) })
			return nil
		})
	}
	return err
}

func (s *sandboxes) changeClaims(ctx context.Context, change func(Claims) error) error {
	user := []byte(access.From(ctx).User)
	mu, key := &s.claiming[crc32.ChecksumIEEE(user)%uint32(len(s.claiming))], markOf(blob.Digest(user))
	mu.Lock()
	defer mu.Unlock()
	for {
		claims, revision, err := s.Claims.Get(ctx, key)
		if errors.Is(err, fs.ErrNotExist) {
			claims, err = Claims{}, nil
		}
		if err == nil {
			err = change(claims)
		}
		if err == nil {
			_, err = s.Claims.Swap(ctx, key, claims, revision)
		}
		if !errors.Is(err, bus.ErrConflict) {
			return err
		}
	}
}

// weed drops the claims of sandboxes that have ended, or never began.
func (s *sandboxes) weed(ctx context.Context, claims Claims) {
	byWorker := map[string][]string{}
	for id := range claims {
		worker := livewire.WorkerOf(id)
		byWorker[worker] = append(byWorker[worker], id)
	}
	var mu sync.Mutex
	var asking sync.WaitGroup
	for worker, ids := range byWorker {
		asking.Go(func() {
			probe, cancel := context.WithTimeout(ctx, probeTime)
			defer cancel()
			var census map[string]bool
			err := s.ask(probe, worker, "POST "+livewire.CensusPath, ids, &census)
			gone := err != nil && s.gone(ctx, worker)
			mu.Lock()
			defer mu.Unlock()
			for _, id := range ids {
				alive, known := census[id]
				if gone || err == nil && !alive && (known || time.Since(claims[id]) > claimTime) {
					delete(claims, id)
				}
			}
		})
	}
	asking.Wait()
}
