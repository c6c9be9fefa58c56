// Package embedded runs the real Temporal and NATS servers inside this process,
// closed to every other process on the host.
package embedded

import "strings"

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
	for _, sign := range []string{"no space left", "disk is full", "quota exceeded", "out of resources", "file too large"} {
		if strings.Contains(strings.ToLower(line), sign) {
			return true
		}
	}
	return false
}
