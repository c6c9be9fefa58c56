package main

import (
	"os"
	"runtime"
	"runtime/debug"
)

// ballast is never touched, so it takes no memory, but the collector counts it as live.
const ballast = 80 << 20

// steadyHeap lets garbage grow to 40 MiB plus half of what is live, until restore is called. Go's
// default would collect a small heap many times a second, and double a large one at its peak.
func steadyHeap() (restore func()) {
	if os.Getenv("GOGC") != "" || os.Getenv("GOMEMLIMIT") != "" {
		return func() {}
	}
	weight, before := make([]byte, ballast), debug.SetGCPercent(50)
	return func() {
		debug.SetGCPercent(before)
		runtime.KeepAlive(weight)
	}
}
