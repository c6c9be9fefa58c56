package vm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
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
	name := "trial-" + cache.Digest(r.VMM.Describe(ctx), linux.Digest, host.Class(), os.Geteuid())
	entry, err := r.Host.Cache.Get(ctx, name, func(dir string) error {
		ctx, cancel := context.WithTimeout(ctx, trialTimeout())
		defer cancel()
		limits := tasks.Limits{CPUs: 1, Memory: 32 << 20, Disk: 16 << 20, Processes: 16}
		machine, err := r.Boot(ctx, dir, sandbox.Spec{Root: sandbox.EmptyRoot{}, Workdir: "/", Limits: limits}, 1)
		if err != nil {
			return err
		}
		return errors.Join(machine.Destroy(), os.RemoveAll(filepath.Join(dir, MemoryFile)), os.Remove(filepath.Join(dir, ScratchFile)))
	})
	if err != nil {
		return err
	}
	return entry.Close()
}
