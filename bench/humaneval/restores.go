package main

import (
	"context"
	"errors"
	"runtime"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const restoresInRun = 82

var restoresAtOnce = 2 * runtime.NumCPU()

// restoreRate is gVisor's floor: the forks a second that answer and are destroyed, with nothing graded.
func restoreRate(ctx context.Context) (rate float64, err error) {
	h, err := rig.OpenHost(ctx, "gvisor")
	if err != nil {
		return 0, err
	}
	defer func() { err = errors.Join(err, h.Close()) }()
	snapshot, release, err := h.Snapshots.Acquire(ctx, rig.DefaultEnvironment())
	if err != nil {
		return 0, err
	}
	defer release()
	var group errgroup.Group
	group.SetLimit(restoresAtOnce)
	start := time.Now()
	for range restoresInRun {
		group.Go(func() error {
			fork, err := snapshot.Fork(ctx, sandbox.ForkOptions{OnDemand: true})
			if err != nil {
				return err
			}
			return fork.Destroy()
		})
	}
	err = group.Wait()
	return restoresInRun / time.Since(start).Seconds(), err
}
