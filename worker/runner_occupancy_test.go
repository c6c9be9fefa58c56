package worker_test

import (
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// What a rollout takes must all be counted as its own, or it could have itself stopped by taking it.
func TestTheHostCountsWhatASandboxTakes(t *testing.T) {
	const taken = 96 << 20 // of 128, since a new sandbox also frees some
	for _, name := range workertest.RuntimeNames() {
		t.Run(name, func(t *testing.T) {
			pool := workertest.SnapshotsOn(t, workertest.Host(t), name)
			snapshot, release, err := pool.Acquire(t.Context(), workertest.Environment())
			if err != nil {
				t.Fatal(err)
			}
			defer release()
			box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{})
			if err != nil {
				t.Fatal(err)
			}
			defer func() { _ = box.Destroy() }()
			meter := box.(sandbox.Meter)
			if _, known := meter.HostMemory(); !known {
				t.Skip("this host gives sandboxes no memory cgroup")
			}
			grownBy := func(script string) (memory, disk int64) {
				before, _ := meter.HostMemory()
				disk = meter.HostDisk()
				exit, err := box.Exec(t.Context(), process.Command{Argv: []string{"sh", "-c", script}})
				if err != nil || exit.Code != 0 {
					t.Fatalf("%s: %+v, %v", script, exit, err)
				}
				memory, _ = meter.HostMemory()
				return memory - before, meter.HostDisk() - disk
			}
			if memory, _ := grownBy("dd if=/dev/zero of=/dev/shm/f bs=1M count=128"); memory < taken {
				t.Errorf("128 MiB of memory counted as %d", memory>>20)
			}
			const write = "dd if=/dev/zero of=f bs=1M count=128"
			memory, disk := grownBy(write + " oflag=direct || " + write)
			if hasDisk := meter.HostDisk() > 0; hasDisk && disk < taken || !hasDisk && memory < taken {
				t.Errorf("a file of 128 MiB counted as %d of memory and %d of disk", memory>>20, disk>>20)
			}
		})
	}
}
