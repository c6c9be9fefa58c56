// Package vm is what the microVM runtimes share: the disks, the initramfs, and
// the steps from a boot to a cached snapshot and from there to a fork.
package vm

import (
	"context"
	"errors"
	"fmt"
	"math"
	"path/filepath"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/live"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/ready"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

// The files of a snapshot's folder.
const (
	MemoryFile  = "memory"
	StateFile   = "state"
	ScratchFile = "scratch"
	infoFile    = "info.json"
)

// Config is a machine to boot or restore.
type Config struct {
	// Dir is the snapshot's folder, and Image the read-only root disk.
	Dir, Image string
	// Kernel and Initrd are set only for a boot.
	Kernel, Initrd string
	CPUs           int
	Memory         int64
	DiskRate       int64
	// Live says that the restored machine may be saved, and Captured that such a one left Dir.
	Live, Captured bool
}

// VMM is the part that differs between the microVM runtimes.
type VMM interface {
	// Describe is called only on a VMM that works.
	Describe(ctx context.Context) Traits
	// Boot starts a machine on the scratch disk in config.Dir.
	Boot(ctx context.Context, config Config) (Instance, error)
	// Restore starts the machine that was saved in config.Dir, on a copy of its scratch disk.
	Restore(ctx context.Context, config Config) (Instance, error)
}

// Traits describe a VMM on this host.
type Traits struct {
	Name, Version string
	Emulated      bool
	// MaxCPUs is the most that it gives one machine.
	MaxCPUs int
	// Hardware is whatever else a snapshot is bound to.
	Hardware []string
	// Modules are the guest's drivers for its stream to the host.
	Modules []string
}

// Instance is a running machine.
type Instance interface {
	live.Machine
	// Save stops it for good, and leaves its memory, state and scratch disk in
	// dir. For a booted machine that is its config.Dir. For a restored one, dir
	// starts with a copy of the memory that it was restored from.
	Save(ctx context.Context, dir string) error
}

// Runtime is the sandbox.Runtime of a VMM.
type Runtime struct {
	Host   *host.Host
	Kernel kernel.Source
	VMM    VMM
	// Examine finds what Probe reports, and runs once. It may call Trial, but no other method.
	Examine func(ctx context.Context) sandbox.Health

	probed sync.Once
	health sandbox.Health
}

// Probe implements sandbox.Runtime.
func (r *Runtime) Probe(ctx context.Context) sandbox.Health {
	r.probed.Do(func() { r.health = r.Examine(ctx) })
	return r.health
}

// Snapshot implements sandbox.Runtime.
func (r *Runtime) Snapshot(ctx context.Context, spec sandbox.Spec) (sandbox.Snapshot, error) {
	if err := r.Probe(ctx).Err(); err != nil {
		return nil, err
	}
	traits := r.VMM.Describe(ctx)
	guest, err := r.Host.Guest()
	if err != nil {
		return nil, err
	}
	linux, err := r.Kernel.Open(ctx, r.Host)
	if err != nil {
		return nil, err
	}
	defer func() { _ = linux.Close() }()
	image, err := rootDisk(ctx, r.Host, spec.Root)
	if err != nil {
		return nil, err
	}
	s := &snapshot{host: r.Host, vmm: r.VMM, image: image}
	s.config = configFor(spec, traits, filepath.Join(image.Path, diskFile))
	if spec.Limits.CPUs > float64(traits.MaxCPUs) {
		r.Host.Notice(fmt.Sprintf("limits.cpus is %g, but a %s microVM has at most %d CPUs, so sandboxes get that many",
			spec.Limits.CPUs, traits.Name, traits.MaxCPUs))
	}
	digest := remote.Digest(traits.Name, spec, traits, KernelArguments, guest.Digest, linux.Digest, host.Class())
	s.entry, err = r.Host.Cache.Get(ctx, "snapshot-"+digest, func(dir string) error {
		r.Host.Notice("booting a " + traits.Name + " microVM to take its snapshot")
		return r.build(ctx, dir, s.config, linux, spec)
	})
	if err == nil {
		err = s.entry.ReadJSON(infoFile, &s.info)
	}
	if err != nil {
		return nil, errors.Join(err, image.Close())
	}
	s.config.Dir = s.entry.Path
	s.info.Digest, s.info.Runtime, s.info.Emulated = "sha256:"+digest, traits.Name, traits.Emulated
	s.info.CapturesMemory = true
	return ready.KeepKinds(s, func(options sandbox.ForkOptions) (sandbox.ForkOptions, bool) {
		return sandbox.ForkOptions{Bare: options.Bare}, !options.Live
	}), nil
}

// memoryPerCPU covers the stacks, threads and tables that the guest's kernel and agent keep for each.
const memoryPerCPU = 2 << 20

func configFor(spec sandbox.Spec, traits Traits, image string) Config {
	// The kernel, the agent and the warm interpreter stand outside the limit.
	// Memory that a guest never touches costs the host nothing.
	headroom := 160<<20 + spec.Limits.Memory/32
	if len(spec.Preload) > 0 {
		headroom += 1 << 30
	}
	// Like a host with few cores, a VMM may offer less than the limit allows.
	cpus := min(int(math.Ceil(spec.Limits.CPUs)), traits.MaxCPUs)
	headroom += int64(cpus-1) * memoryPerCPU
	const hugePage = 2 << 20
	return Config{
		Image: image, CPUs: cpus, DiskRate: spec.Limits.DiskRate,
		Memory: (spec.Limits.Memory + headroom + hugePage - 1) &^ (hugePage - 1),
	}
}

func (r *Runtime) build(ctx context.Context, dir string, config Config, linux *kernel.Kernel, spec sandbox.Spec) error {
	config.Dir = dir
	machine, info, err := r.boot(ctx, config, linux, spec)
	if err != nil {
		return err
	}
	if r.VMM.Describe(ctx).Emulated {
		info.CPUScale, err = measureScale(ctx, machine)
	}
	if err == nil {
		_, err = remote.Greet(ctx, machine.Stream(), wire.Hello{Rehearse: true})
	}
	if err != nil {
		return machine.Explain(fmt.Errorf("warm the microVM: %w", errors.Join(err, machine.Destroy())))
	}
	if err := saveAndDestroy(ctx, machine, dir); err != nil {
		return err
	}
	return errors.Join(host.PunchZeros(filepath.Join(dir, MemoryFile)), cache.WriteJSON(dir, infoFile, info))
}

func saveAndDestroy(ctx context.Context, machine Instance, dir string) error {
	if err := errors.Join(machine.Save(ctx, dir), machine.Destroy()); err != nil {
		return machine.Explain(fmt.Errorf("take the snapshot: %w", err))
	}
	return nil
}

// boot starts a machine in config.Dir and warms it.
func (r *Runtime) boot(ctx context.Context, config Config, linux *kernel.Kernel, spec sandbox.Spec) (Instance, sandbox.Info, error) {
	initrd, err := initramfs(ctx, r.Host, linux, r.VMM.Describe(ctx).Modules)
	if err != nil {
		return nil, sandbox.Info{}, err
	}
	defer func() { _ = initrd.Close() }()
	config.Kernel, config.Initrd = linux.Path, filepath.Join(initrd.Path, initrdFile)
	if err := r.Host.FormatDisk(ctx, filepath.Join(config.Dir, ScratchFile), spec.Limits.Disk); err != nil {
		return nil, sandbox.Info{}, err
	}
	machine, err := r.VMM.Boot(ctx, config)
	if err != nil {
		return nil, sandbox.Info{}, fmt.Errorf("boot a microVM: %w", err)
	}
	info, err := remote.Prepare(ctx, machine.Stream(), spec)
	if err != nil {
		_ = machine.Destroy()
		if !errors.As(err, new(*sandbox.BuildError)) {
			err = machine.Explain(fmt.Errorf("boot a microVM: %w", err))
		}
		return nil, info, err
	}
	return machine, info, nil
}

// Boot starts a sandbox without a snapshot, keeping its files in dir. It is what a fork is measured against.
func (r *Runtime) Boot(ctx context.Context, dir string, spec sandbox.Spec, scale float64) (sandbox.Sandbox, error) {
	if err := r.Probe(ctx).Err(); err != nil {
		return nil, err
	}
	linux, err := r.Kernel.Open(ctx, r.Host)
	if err != nil {
		return nil, err
	}
	defer func() { _ = linux.Close() }()
	image, err := rootDisk(ctx, r.Host, spec.Root)
	if err != nil {
		return nil, err
	}
	defer func() { _ = image.Close() }()
	config := configFor(spec, r.VMM.Describe(ctx), filepath.Join(image.Path, diskFile))
	config.Dir = dir
	machine, info, err := r.boot(ctx, config, linux, spec)
	if err != nil {
		return nil, err
	}
	info.CPUScale = scale
	return remote.Connect(ctx, machine.Stream(), machine, info)
}
