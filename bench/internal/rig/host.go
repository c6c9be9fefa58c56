package rig

import (
	"context"
	"errors"
	"fmt"

	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

// Host runs rollouts in this process, as a worker does.
type Host struct {
	*host.Host
	Runtime   runtimes.Named
	Snapshots *worker.SnapshotPool
	Runner    *worker.Runner
}

// OpenHost opens this machine with the named runtime.
func OpenHost(ctx context.Context, runtime string) (*Host, error) {
	machine, err := OpenMachine()
	if err != nil {
		return nil, err
	}
	chosen, err := runtimes.Choose(ctx, runtimes.All(machine, kernel.Source{}), runtimes.Wish{Name: runtime})
	if err != nil {
		return nil, errors.Join(err, machine.Close())
	}
	pool := worker.NewSnapshotPool(chosen, &image.Store{Host: machine})
	return &Host{machine, chosen, pool, &worker.Runner{Snapshots: pool, TempDir: machine.RunDir}}, nil
}

// OpenMachine opens this machine with no runtime.
func OpenMachine() (*host.Host, error) {
	dir, err := home.Open()
	if err != nil {
		return nil, err
	}
	return host.Open(dir, Notice)
}

// Close closes the snapshots and the machine.
func (h *Host) Close() error { return errors.Join(h.Snapshots.Close(), h.Host.Close()) }

// DefaultEnvironment is that of a job which names none.
func DefaultEnvironment() tasks.Environment { return tasks.Environment{Limits: tasks.DefaultLimits()} }

// MustPass commits the row of a right answer, by failing unless it passed.
func MustPass(row tasks.Result) error {
	if row.Verdict != tasks.VerdictPassed {
		return fmt.Errorf("a right answer got %q: %s%s%s", row.Verdict, row.Error, row.Stderr, row.GraderOutput)
	}
	return nil
}
