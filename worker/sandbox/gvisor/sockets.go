package gvisor

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

// checkSockets refuses a capture that the gVisor in Debian 12 would die of.
// The program has the fault exactly if it has the fault's message.
func (r *Runtime) checkSockets(ctx context.Context, link *remote.Link) error {
	r.searched.Do(func() {
		program, _ := os.ReadFile(r.runsc)
		r.losesPolledSockets = bytes.Contains(program, []byte("endpoint still has waiters upon save"))
	})
	if !r.losesPolledSockets {
		return nil
	}
	err := link.CheckSockets(ctx)
	if errors.Is(err, process.ErrRefused) {
		return fmt.Errorf("%w, which this gVisor cannot save; end that process, install a newer runsc, or use a microVM", err)
	}
	return err
}
