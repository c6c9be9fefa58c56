package sandbox

import (
	"context"
	"errors"
)

// Capturer is a Sandbox that can be captured while it runs. The Live forks of
// every runtime are; a view is not.
type Capturer interface {
	// Capture freezes the present state as a snapshot, and the sandbox runs on.
	// Forks of the capture start in that state, may outlive the sandbox and
	// earlier captures, and report Changes against the base snapshot, which must
	// stay open as long as the capture. No other call may be under way.
	// Listeners and views end; Listen again, here and in each fork. Until then,
	// connections to those ports wait. Ending the context does the sandbox no harm.
	// Another failure may lose it, and every later call then fails the same way.
	// After an error that wraps process.ErrBroken, destroy the sandbox.
	Capture(ctx context.Context) (Snapshot, error)
}

// ErrNotLive is the error of capturing what was not forked for it.
var ErrNotLive = errors.New("only a live fork can be captured")

// Capture captures a sandbox that is a Capturer.
func Capture(ctx context.Context, box Sandbox) (Snapshot, error) {
	capturer, ok := box.(Capturer)
	if !ok {
		return nil, ErrNotLive
	}
	return capturer.Capture(ctx)
}
