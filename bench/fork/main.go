// Command fork measures fork-to-verdict on QEMU against booting a VM for each
// rollout. Both sides grade the same completion through the same runner, turn by turn.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/qemu"
)

const forksPerBoot = 5

var rollout = tasks.Rollout{
	Agent:      &tasks.Agent{Kind: tasks.AgentSamples},
	Completion: "def largest_gap(values):\n    ordered = sorted(values)\n    return max(b - a for a, b in zip(ordered, ordered[1:]))\n",
	Task: &tasks.Task{
		Environment: tasks.Environment{Limits: tasks.DefaultLimits()},
		Score: tasks.Score{
			Type: tasks.ScoreFunction, EntryPoint: "largest_gap", CPUTime: 3 * time.Second, WallTime: time.Minute,
			Tests: "assert largest_gap([1, 2]) == 1\nassert largest_gap([9, 1, 4]) == 5\nassert largest_gap([3, 3, 3]) == 0\n" +
				"assert largest_gap([-5, 5, 0]) == 5\nassert largest_gap([0.5, 2.0, 2.25]) == 1.5\n",
		},
	},
}

func main() {
	rounds := flag.Int("rounds", 7, "how many boots to time")
	flag.Parse()
	if err := run(context.Background(), max(1, *rounds)); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context, rounds int) (err error) {
	dir, err := home.Open()
	if err != nil {
		return err
	}
	h, err := host.Open(dir, func(line string) { fmt.Fprintln(os.Stderr, line) })
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.Close()) }()
	root, err := (&image.Store{Host: h}).Open(ctx, tasks.Image{})
	if err != nil {
		return err
	}
	runtime, spec := qemu.New(h, kernel.Source{}), worker.Spec(root, rollout.Task.Environment)
	warm, err := runtime.Snapshot(ctx, spec)
	if err != nil {
		return err
	}
	cold := booter{Snapshot: warm, runtime: runtime, spec: spec, dir: h.RunDir}

	var boots, demanded, ahead []time.Duration
	for range rounds {
		err := timeVerdict(ctx, cold, &boots)
		for range forksPerBoot {
			err = errors.Join(err, timeVerdict(ctx, onDemand{warm}, &demanded))
		}
		for range forksPerBoot { // back to back, so that each shares the host with the start of the next
			err = errors.Join(err, timeVerdict(ctx, warm, &ahead))
		}
		if err != nil {
			return err
		}
	}
	fmt.Printf("QEMU, emulated: %v\n", warm.Info().Emulated)
	boot := report("boot", boots, 0)
	report("fork, restored on demand", demanded, boot)
	report("fork, restored during the rollout before (as a worker does)", ahead, boot)
	return nil
}

func timeVerdict(ctx context.Context, snapshot sandbox.Snapshot, times *[]time.Duration) error {
	start := time.Now()
	return (&worker.Runner{Snapshots: fixed{snapshot}}).Run(ctx, rollout, func(row tasks.Result) error {
		*times = append(*times, time.Since(start))
		if row.Verdict != tasks.VerdictPassed {
			return fmt.Errorf("a right completion got %q: %s%s", row.Verdict, row.Error, row.GraderOutput)
		}
		return nil
	})
}

func report(name string, times []time.Duration, boot time.Duration) (median time.Duration) {
	slices.Sort(times)
	median = times[len(times)/2]
	fmt.Printf("%s: median %d ms to the verdict, from %d to %d, of %d", name, median.Milliseconds(), times[0].Milliseconds(), times[len(times)-1].Milliseconds(), len(times))
	if boot > 0 {
		fmt.Printf("; %.1f times faster", float64(boot)/float64(median))
	}
	fmt.Println()
	return median
}

type onDemand struct{ sandbox.Snapshot }

func (o onDemand) Fork(ctx context.Context, _ sandbox.ForkOptions) (sandbox.Sandbox, error) {
	return o.Snapshot.Fork(ctx, sandbox.ForkOptions{OnDemand: true})
}

type fixed struct{ snapshot sandbox.Snapshot }

func (f fixed) Acquire(context.Context, tasks.Environment) (sandbox.Snapshot, func(), error) {
	return f.snapshot, func() {}, nil
}

// booter is a snapshot whose every "fork" is a boot.
type booter struct {
	sandbox.Snapshot
	runtime *qemu.Runtime
	spec    sandbox.Spec
	dir     string
}

func (b booter) Fork(ctx context.Context, _ sandbox.ForkOptions) (sandbox.Sandbox, error) {
	dir, err := os.MkdirTemp(b.dir, "")
	if err != nil {
		return nil, err
	}
	defer func() { _ = os.RemoveAll(dir) }() // or its memory would be written out while forks are timed
	return b.runtime.Boot(ctx, dir, b.spec, b.Info().CPUScale)
}
