package vm

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/trial"
)

// trialTimeout is ample for a trial that takes about a second with working KVM.
// Where KVM is itself emulated it takes many, of a CPU that others may share.
func trialTimeout() time.Duration {
	if OuterCalibration() > 0 {
		return 15 * time.Minute
	}
	return 90 * time.Second
}

// Trial boots the guest on an empty image, saves it and forks it: some hosts boot a
// guest that they cannot restore. A success is remembered for this kind of host.
func (r *Runtime) Trial(ctx context.Context) error {
	linux, err := r.Kernel.Open(ctx, r.Host)
	if err != nil {
		return err
	}
	defer func() { _ = linux.Close() }()
	digest := cache.Digest("restore", r.VMM.Describe(ctx), linux.Digest, host.Class(), os.Geteuid())
	return trial.Once(ctx, r.Host.Cache, digest, func(string) error {
		ctx, cancel := context.WithTimeout(ctx, trialTimeout())
		defer cancel()
		// The snapshot stays out of the cache, where a bad one would outlast the mending of the host.
		dir, err := os.MkdirTemp(r.Host.RunDir, "trial-")
		if err != nil {
			return err
		}
		return errors.Join(r.trialIn(ctx, dir, linux), os.RemoveAll(dir))
	})
}

func (r *Runtime) trialIn(ctx context.Context, dir string, linux *kernel.Kernel) error {
	spec := trial.Spec()
	image, err := rootDisk(ctx, r.Host, spec.Root)
	if err != nil {
		return err
	}
	defer func() { _ = image.Close() }()
	traits := r.VMM.Describe(ctx)
	s := &snapshot{host: r.Host, vmm: r.VMM, config: configFor(spec, traits, filepath.Join(image.Path, diskFile))}
	s.config.Dir, s.info = dir, sandbox.Info{Runtime: traits.Name, CPUScale: 1}
	machine, _, err := r.boot(ctx, s.config, linux, spec)
	if err != nil {
		return err
	}
	if err := saveAndDestroy(ctx, machine, dir); err != nil {
		return err
	}
	fork, err := s.Fork(ctx, sandbox.ForkOptions{})
	if err != nil {
		return err
	}
	return fork.Destroy()
}
