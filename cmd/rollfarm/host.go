//go:build linux

package main

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	machine "github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

// hostFlags say how this machine runs sandboxes.
type hostFlags struct {
	runtime        string
	allowEmulation bool
	kernel         kernel.Source
	images         imageFlags
	network        networkFlags
}

// register is for a command that runs its user's own job. Call it once RunE is set.
func (f *hostFlags) register(cmd *cobra.Command) {
	f.registerForWorker(cmd)
	cmd.Flags().BoolVar(&f.network.distrustJob, "distrust-job", false,
		"give the job no private address and no docker login, except by --allow-private and --lend-login")
	holdBlobsDuring(cmd)
}

func (f *hostFlags) registerForWorker(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.runtime, "runtime", runtimes.Auto, "`NAME` of the sandbox runtime: auto, firecracker, qemu, gvisor or namespace")
	cmd.Flags().BoolVar(&f.allowEmulation, "allow-emulation", false, "let emulated QEMU count as a microVM where KVM does not work")
	registerKernelFlags(cmd, &f.kernel)
	f.images.register(cmd)
	f.network.register(cmd)
}

func registerKernelFlags(cmd *cobra.Command, source *kernel.Source) {
	cmd.Flags().StringVar(&source.Path, "kernel", "", "boot microVMs with this vmlinux or bzImage `FILE` (default: Debian's cloud kernel)")
	cmd.Flags().StringVar(&source.Modules, "kernel-modules", "", "find that kernel's modules in `DIR`")
}

// host is this machine, ready to run rollouts.
type host struct {
	runner      *worker.Runner
	concurrency int
	machine     *machine.Host
	snapshots   *worker.SnapshotPool
}

func openHost(ctx context.Context, dir home.Dir, flags hostFlags, compiled datasets.Compiled, stateDir string, notice func(string)) (*host, error) {
	gateway, err := flags.network.open(compiled, notice)
	if err != nil {
		return nil, err
	}
	m, err := machine.Open(dir, notice)
	if err != nil {
		return nil, err
	}
	chosen, err := flags.choose(ctx, m, compiled.Manifest.Isolation)
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	images := flags.images.store(m, dir.Blobs(), gateway)
	if !flags.network.distrustJob {
		images.Policy.TrustJob()
	}
	if stateDir != "" {
		images.PinDir = filepath.Join(stateDir, "pins")
	}
	h := &host{machine: m, snapshots: worker.NewSnapshotPool(chosen, images), concurrency: worker.DefaultSlots(compiled.Manifest.Agent)}
	h.runner = worker.NewRunner(h.snapshots, dir.Blobs(), gateway, m.RunDir)
	return h, nil
}

func (f *hostFlags) choose(ctx context.Context, m *machine.Host, floor tasks.Isolation) (runtimes.Named, error) {
	if err := f.kernel.Check(); err != nil {
		return runtimes.Named{}, usageError{err}
	}
	chosen, err := runtimes.Choose(ctx, runtimes.All(m, f.kernel), runtimes.Wish{Name: f.runtime, Floor: floor, AllowEmulation: f.allowEmulation})
	if errors.As(err, new(runtimes.WishError)) {
		err = usageError{err}
	}
	if err != nil {
		return chosen, err
	}
	for _, note := range chosen.Probe(ctx).Notes {
		m.Notice("note: " + chosen.Name + ": " + note)
	}
	return chosen, nil
}

// check refuses a runtime that no host has, for a job that opens none.
func (f *hostFlags) check() error {
	names := []string{runtimes.Auto}
	for _, runtime := range runtimes.All(nil, f.kernel) {
		names = append(names, runtime.Name)
	}
	if !slices.Contains(names, f.runtime) {
		return usagef("there is no runtime %q; %s", f.runtime, tasks.Advise(f.runtime, names))
	}
	return nil
}

func (h *host) Close() error { return errors.Join(h.snapshots.Close(), h.machine.Close()) }
