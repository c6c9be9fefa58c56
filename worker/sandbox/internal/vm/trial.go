package vm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/trial"
)

// trialTimeout is ample for a boot that takes under a second with working KVM.
// Where KVM is itself emulated it takes several, of a CPU that others may share.
func trialTimeout() time.Duration {
	if OuterCalibration() > 0 {
		return 15 * time.Minute
	}
	return 90 * time.Second
}

// TrialBoot boots the guest on an empty image. A success is remembered for this kind of host.
func (r *Runtime) TrialBoot(ctx context.Context) error {
	linux, err := r.Kernel.Open(ctx, r.Host)
	if err != nil {
		return err
	}
	defer func() { _ = linux.Close() }()
	digest := cache.Digest(r.VMM.Describe(ctx), linux.Digest, host.Class(), os.Geteuid())
	return trial.Once(ctx, r.Host.Cache, digest, func(dir string) error {
		ctx, cancel := context.WithTimeout(ctx, trialTimeout())
		defer cancel()
		machine, err := r.coldStart(ctx, dir, trial.Spec(), 1)
		if err != nil {
			return err
		}
		return errors.Join(machine.Destroy(), os.RemoveAll(filepath.Join(dir, MemoryFile)), os.Remove(filepath.Join(dir, ScratchFile)))
	})
}
