// Command fork measures a microVM's fork against a boot for each rollout, and a whole
// `rollfarm run` against a bare VMM. It does so on QEMU, and on Firecracker where that works.
package main

import (
	"context"
	"errors"
	"flag"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/firecracker"
	"github.com/rollfarm/rollfarm/worker/sandbox/qemu"
)

var (
	boots    = flag.Int("boots", 5, "how many boots to time; 0 leaves that table out")
	rounds   = flag.Int("rounds", 3, "how often to time a run and the bare VMM; 0 leaves that table out")
	rollouts = flag.Int("rollouts", 48, "how many rollouts each of those times")
)

const (
	completion = "def largest_gap(values):\n    ordered = sorted(values)\n    return max(b - a for a, b in zip(ordered, ordered[1:]))\n"
	tests      = "assert largest_gap([1, 2]) == 1\nassert largest_gap([9, 1, 4]) == 5\nassert largest_gap([3, 3, 3]) == 0\n" +
		"assert largest_gap([-5, 5, 0]) == 5\nassert largest_gap([0.5, 2.0, 2.25]) == 1.5\n"
)

var rollout = tasks.Rollout{
	Agent: &tasks.Agent{Kind: tasks.AgentSamples}, Completion: completion,
	Task: &tasks.Task{
		Environment: rig.DefaultEnvironment(),
		Score:       tasks.Score{Type: tasks.ScoreFunction, EntryPoint: "largest_gap", Tests: tests, CPUTime: 10 * time.Second, WallTime: time.Minute},
	},
}

// vmRuntime is a runtime that can also start a sandbox from cold.
type vmRuntime interface {
	sandbox.Runtime
	Boot(ctx context.Context, dir string, spec sandbox.Spec, cpuScale float64) (sandbox.Sandbox, error)
}

// subject is a runtime with its snapshot.
type subject struct {
	runtime vmRuntime
	spec    sandbox.Spec
	warm    sandbox.Snapshot
}

func (s subject) name() string {
	if s.warm.Info().Emulated {
		return s.warm.Info().Runtime + ", emulated"
	}
	return s.warm.Info().Runtime
}

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) (err error) {
	h, err := rig.OpenMachine()
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.Close()) }()
	root, err := (&image.Store{Host: h}).Open(ctx, tasks.Image{})
	if err != nil {
		return err
	}
	runtimes := []vmRuntime{qemu.New(h, kernel.Source{})}
	if native := firecracker.New(h, kernel.Source{}); native.Probe(ctx).Err() == nil {
		runtimes = append(runtimes, native)
	} else {
		rig.Notice("not measured: " + native.Probe(ctx).Err().Error())
	}
	latency := figure.Table{Name: "fork", Header: []string{"VMM", "Sandbox", "Median, ms", "Range", "Against a boot"}}
	overhead := figure.Table{Name: "bare-vmm", Header: []string{"VMM", "Driven by", "Time for each rollout, ms", "Range", "CPU time for each, ms"}}
	for _, runtime := range runtimes {
		s := subject{runtime: runtime, spec: worker.Spec(root, rollout.Task.Environment)}
		if s.warm, err = runtime.Snapshot(ctx, s.spec); err != nil {
			return err
		}
		if *boots > 0 {
			err = s.againstBoots(ctx, h.RunDir, &latency)
		}
		if *rounds > 0 && err == nil {
			err = s.againstBareVMM(ctx, scratch, &overhead)
		}
		if err = errors.Join(err, s.warm.Close()); err != nil {
			return err
		}
	}
	return figure.Publish(slices.DeleteFunc([]figure.Table{latency, overhead}, func(t figure.Table) bool { return t.Rows == nil })...)
}

func milliseconds(d time.Duration) float64 { return float64(d) / float64(time.Millisecond) }
