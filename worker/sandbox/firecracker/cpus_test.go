package firecracker_test

import (
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestALimitOfMoreCPUsThanFirecrackerTakes(t *testing.T) {
	env := workertest.Environment()
	env.Limits.CPUs, env.Limits.Memory = 64, 128<<20
	snapshot, release, err := workertest.SnapshotsOn(t, workertest.Host(t), "firecracker").Acquire(t.Context(), env)
	if err != nil {
		t.Fatal(err)
	}
	defer release()
	box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = box.Destroy() }()
	var cpus strings.Builder
	_, err = box.Exec(t.Context(), process.Command{Argv: []string{"nproc"}, Stdout: &cpus})
	if err != nil || cpus.String() != "32\n" {
		t.Errorf("the guest has %q CPUs: %v", cpus.String(), err)
	}
}
