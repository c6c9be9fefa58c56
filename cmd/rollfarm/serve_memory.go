//go:build linux

package main

import "sync"

// A server's heap may hold half as much garbage as is live, within these bounds. The upper one gives way to a quarter.
const leastServerGarbage, mostServerGarbage = 48 << 20, 128 << 20

// boundGarbage keeps a large request or a burst of results from counting twice in
// the server's peak, as by Go's default.
var boundGarbage = sync.OnceFunc(func() {
	allowGarbage(func(live uint64) uint64 { return min(max(leastServerGarbage, live/2), mostServerGarbage) })
})
