// Package direct lets any server make HTTP requests of any worker, over NATS
// and past the scheduler, for callers who are waiting.
package direct

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
)

const (
	// fresh is how long a list of workers is used before it is renewed, in the background.
	fresh = time.Second
	// stale is how long it is used at all, unless no scheduler answers.
	stale = 5 * time.Second
	// justNow is how old a list may be that lacks a worker, since one may have joined meanwhile.
	justNow = 20 * time.Millisecond
)

// Hosts is an http.RoundTripper for URLs like http://WORKER_ID/path. It is safe for concurrent use.
type Hosts struct {
	http.RoundTripper
	ctx context.Context
	bus *bus.Bus

	mu      sync.Mutex
	workers []schedule.WorkerStatus
	asked   time.Time
	// renewed is nil unless the scheduler is being asked.
	renewed chan struct{}
}

// Open returns Hosts that work until ctx ends.
func Open(ctx context.Context, b *bus.Bus) (*Hosts, error) {
	dialer, err := b.NewDialer(ctx)
	if err != nil {
		return nil, err
	}
	return &Hosts{ctx: ctx, bus: b, RoundTripper: &http.Transport{
		DialContext: func(_ context.Context, _, address string) (net.Conn, error) {
			return dialer.Dial(strings.TrimSuffix(address, ":80"))
		},
		MaxIdleConnsPerHost: 64, IdleConnTimeout: 30 * time.Second, DisableCompression: true,
	}}, nil
}

// Has reports whether a worker has joined.
func (h *Hosts) Has(ctx context.Context, id string) bool {
	isIt := func(w schedule.WorkerStatus) bool { return w.ID == id }
	return slices.ContainsFunc(h.list(ctx, stale), isIt) || slices.ContainsFunc(h.list(ctx, justNow), isIt)
}

// Suited returns the workers that are ready and meet the terms' isolation and secrets.
// The error says why there are none. The caller may reorder the list.
func (h *Hosts) Suited(ctx context.Context, terms bus.Terms) ([]schedule.WorkerStatus, error) {
	var all []schedule.WorkerStatus
	for _, maxAge := range []time.Duration{stale, justNow} {
		all = h.list(ctx, maxAge)
		suited := slices.DeleteFunc(slices.Clone(all), func(w schedule.WorkerStatus) bool { return w.State != schedule.WorkerReady || !w.Suits(terms) })
		if len(suited) > 0 {
			return suited, nil
		}
	}
	switch {
	case len(all) == 0:
		return nil, errors.New("no worker has joined; start one with `rollfarm worker`")
	case slices.ContainsFunc(all, func(w schedule.WorkerStatus) bool { return w.Suits(terms) }):
		return nil, errors.New("the workers that could do it are draining or set aside")
	case len(terms.Secrets) > 0:
		return nil, fmt.Errorf("no worker offers %s isolation and holds the secrets %s", terms.Isolation, strings.Join(terms.Secrets, ", "))
	}
	return nil, fmt.Errorf("no worker offers %s isolation", terms.Isolation)
}

func (h *Hosts) list(ctx context.Context, maxAge time.Duration) []schedule.WorkerStatus {
	h.mu.Lock()
	defer h.mu.Unlock()
	age := time.Since(h.asked)
	if h.renewed == nil && age > min(fresh, maxAge) {
		h.renewed = make(chan struct{})
		go h.renew()
	}
	if renewed := h.renewed; age > maxAge {
		h.mu.Unlock()
		select {
		case <-renewed:
		case <-ctx.Done():
		}
		h.mu.Lock()
	}
	return h.workers
}

// renew keeps the old list while no scheduler answers.
func (h *Hosts) renew() {
	workers, err := schedule.Workers(h.ctx, h.bus)
	h.mu.Lock()
	defer h.mu.Unlock()
	if err == nil {
		h.workers = workers
	}
	close(h.renewed)
	h.asked, h.renewed = time.Now(), nil
}
