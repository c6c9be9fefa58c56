// Package lru keeps the values that were used last, up to a total weight.
package lru

import (
	"container/list"
	"sync"
)

// Cache is safe for concurrent use.
type Cache[V any] struct {
	mu    sync.Mutex
	room  int
	order list.List // the newest first
	byKey map[string]*list.Element
}

type entry[V any] struct {
	key    string
	value  V
	weight int
}

// New returns a cache whose values weigh room at most, though it always keeps the newest.
func New[V any](room int) *Cache[V] { return &Cache[V]{room: room, byKey: map[string]*list.Element{}} }

// Get returns a value, which then counts as the newest.
func (c *Cache[V]) Get(key string) (value V, found bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	e, found := c.byKey[key]
	if !found {
		return value, false
	}
	c.order.MoveToFront(e)
	return e.Value.(entry[V]).value, true
}

// Add keeps a value, unless its key has one.
func (c *Cache[V]) Add(key string, value V, weight int) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byKey[key] != nil {
		return
	}
	c.byKey[key] = c.order.PushFront(entry[V]{key, value, weight})
	for c.room -= weight; c.room < 0 && c.order.Len() > 1; {
		oldest := c.order.Remove(c.order.Back()).(entry[V])
		delete(c.byKey, oldest.key)
		c.room += oldest.weight
	}
}
