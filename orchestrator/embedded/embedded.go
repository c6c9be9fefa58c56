// Package embedded runs the real Temporal and NATS servers inside this process,
// closed to every other process on the host.
package embedded

import (
	"slices"
	"strings"
)

// failure keeps the first error that a server cannot get over by itself.
type failure chan error

func newFailure() failure { return make(failure, 1) }

func (f failure) report(err error) {
	select {
	case f <- err:
	default:
	}
}

// diskIsFull reads a line of a server's log, the only place where either says so.
func diskIsFull(line string) bool {
	return mentions(line, "no space left", "disk is full", "quota exceeded", "out of resources", "file too large")
}

// databaseIsDamaged knows SQLite's errors in Temporal's log. Temporal itself would try again without end.
func databaseIsDamaged(line string) bool {
	return mentions(line, "disk image is malformed", "not a database", "disk i/o error", "no such table")
}

func mentions(line string, signs ...string) bool {
	line = strings.ToLower(line)
	return slices.ContainsFunc(signs, func(sign string) bool { return strings.Contains(line, sign) })
}
