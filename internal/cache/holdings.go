package cache

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
)

// Holdings follows the entries that something rests on, such as a snapshot. A lock keeps
// them from eviction, but not from rm. The zero value is empty, and nil follows nothing.
type Holdings struct {
	mu      sync.RWMutex
	entries map[*Entry]struct{}
	loss    atomic.Pointer[error]
}

type holdingsKey struct{}

// Follow returns a context under which Get adds to h. Once h has a loss, builds under it fail.
func (h *Holdings) Follow(ctx context.Context) context.Context {
	return context.WithValue(ctx, holdingsKey{}, h)
}

func holdingsOf(ctx context.Context) *Holdings {
	h, _ := ctx.Value(holdingsKey{}).(*Holdings)
	return h
}

// Verify returns an ErrDeleted, from then on, if an entry has lost files before it was closed.
// It costs a few system calls.
func (h *Holdings) Verify() error {
	if h == nil {
		return nil
	}
	h.mu.RLock()
	defer h.mu.RUnlock()
	for e := range h.entries {
		h.check(e)
	}
	if loss := h.loss.Load(); loss != nil {
		return *loss
	}
	return nil
}

func (h *Holdings) check(e *Entry) {
	if h.loss.Load() == nil && !e.intact() {
		h.loss.Store(new(fmt.Errorf("%w: %s", ErrDeleted, e.Path)))
	}
}

func (h *Holdings) add(e *Entry) {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.entries == nil {
		h.entries = map[*Entry]struct{}{}
	}
	h.entries[e], e.holdings = struct{}{}, h
}

func (h *Holdings) remove(e *Entry) {
	if h == nil {
		return
	}
	h.mu.Lock()
	defer h.mu.Unlock()
	if _, held := h.entries[e]; held {
		h.check(e)
		delete(h.entries, e)
	}
}
