package qemu_test

import (
	"context"
	"errors"
	"testing"

	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
	"github.com/rollfarm/rollfarm/worker/sandbox/qemu"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

var errNoRestore = errors.New("this host cannot restore")

// bootsOnly is a VMM on a host where snapshots do not load.
type bootsOnly struct{ vm.VMM }

func (v bootsOnly) Describe(ctx context.Context) vm.Traits {
	traits := v.VMM.Describe(ctx)
	traits.Version += " that boots only" // so that the real one's success is not recalled
	return traits
}

func (bootsOnly) Restore(context.Context, vm.Config) (vm.Instance, error) { return nil, errNoRestore }

func TestTrialFailsWhereOnlyABootWorks(t *testing.T) {
	runtime := qemu.New(workertest.Host(t), kernel.Source{})
	if err := runtime.Probe(t.Context()).Err(); err != nil {
		t.Skip(err)
	}
	if err := runtime.Trial(t.Context()); err != nil {
		t.Errorf("a working VMM gave %v", err)
	}
	runtime.VMM = bootsOnly{runtime.VMM}
	if err := runtime.Trial(t.Context()); !errors.Is(err, errNoRestore) {
		t.Errorf("a VMM that cannot restore gave %v", err)
	}
}
