package plan

import (
	"context"
	"slices"
	"sync"
)

// cache keeps the values used last. Callers that want the same one share its loading.
type cache[T any] struct {
	size    int
	mu      sync.Mutex
	entries []*entry[T] // least recently used first
}

type entry[T any] struct {
	key   string
	ready chan struct{}
	value T
	err   error
}

func (c *cache[T]) get(ctx context.Context, key string, load func() (T, error)) (T, error) {
	for {
		e, isNew := c.use(key)
		if isNew {
			if e.value, e.err = load(); e.err != nil {
				c.forget(e)
			}
			close(e.ready)
			return e.value, e.err
		}
		select {
		case <-e.ready: // nearly always, and then ctx need not make its channel
		default:
			select {
			case <-e.ready:
			case <-ctx.Done():
				var none T
				return none, ctx.Err()
			}
		}
		// A failure may be the other caller's own, such as its context ending.
		if e.err == nil {
			return e.value, nil
		} else if ctx.Err() != nil {
			return e.value, ctx.Err()
		}
	}
}

func (c *cache[T]) use(key string) (e *entry[T], isNew bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if i := slices.IndexFunc(c.entries, func(e *entry[T]) bool { return e.key == key }); i >= 0 {
		e = c.entries[i]
		c.entries = append(slices.Delete(c.entries, i, i+1), e)
		return e, false
	}
	if len(c.entries) >= c.size {
		c.entries = slices.Delete(c.entries, 0, 1)
	}
	e = &entry[T]{key: key, ready: make(chan struct{})}
	c.entries = append(c.entries, e)
	return e, true
}

func (c *cache[T]) forget(failed *entry[T]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries = slices.DeleteFunc(c.entries, func(e *entry[T]) bool { return e == failed })
}

func (c *cache[T]) drop(key string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.entries = slices.DeleteFunc(c.entries, func(e *entry[T]) bool { return e.key == key })
}
