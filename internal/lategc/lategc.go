// Package lategc, once imported, puts off the program's first garbage collection.
// Go's default would collect five times in a short run, four of them before main.
//
// It must import little, since a package is initialised only after its imports.
package lategc

import (
	"os"
	"runtime"
	"runtime/debug"
)

const (
	// Go first collects at 4 MiB times the percentage, so here at 80 MiB, about where a server's heap settles.
	startPercent   = 2000
	defaultPercent = 100
)

var over = make(chan struct{})

func init() {
	if os.Getenv("GOGC") != "" {
		close(over)
		return
	}
	debug.SetGCPercent(startPercent)
	runtime.AddCleanup(new([32]byte), func(percent int) {
		debug.SetGCPercent(percent)
		close(over)
	}, defaultPercent)
}

// Wait returns once the collector's pace is the caller's to set.
func Wait() { <-over }
