package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// batch runs n rollouts, and fails unless all pass.
type batch func(ctx context.Context, n int) (rig.Usage, error)

// againstBareVMM takes each side's start and end out, as the difference between a long batch and a short one.
func (s subject) againstBareVMM(ctx context.Context, scratch string, table *figure.Table) error {
	slots := worker.DefaultSlots(*rollout.Agent)
	var cpu [2]figure.Series
	perRollout := func(run batch, cpu *figure.Series) func(context.Context) (float64, error) {
		return func(ctx context.Context) (float64, error) {
			short, errShort := run(ctx, slots)
			long, errLong := run(ctx, slots+*rollouts)
			cpu.Add(milliseconds(long.CPU-short.CPU) / float64(*rollouts))
			return milliseconds(long.Wall-short.Wall) / float64(*rollouts), errors.Join(errShort, errLong)
		}
	}
	ours := func(ctx context.Context, n int) (rig.Usage, error) { return s.runJob(ctx, scratch, n) }
	bare := func(ctx context.Context, n int) (rig.Usage, error) { return s.runBare(ctx, slots, n) }
	if _, err := ours(ctx, 1); err != nil { // whatever is cached for good
		return err
	}
	all, err := figure.Interleave(ctx, *rounds,
		figure.Contender{Name: "A bare loop", Measure: perRollout(bare, &cpu[0])},
		figure.Contender{Name: "`rollfarm run`", Measure: perRollout(ours, &cpu[1])},
	)
	if err != nil {
		return err
	}
	for i, series := range all {
		table.Rows = append(table.Rows, []string{s.name(), series.Name, figure.Number(series.Median()), series.Spread(), figure.Number(cpu[i].Median())})
	}
	info := s.warm.Info()
	table.Targets = append(table.Targets, figure.Target{
		Measure: "Time on top of a bare " + info.Runtime + " that restores the same snapshot and runs the same code",
		Got:     100 * (all[1].Median()/all[0].Median() - 1), Must: 15, Aim: 5, LowerIsBetter: true, Unit: "%", Emulated: info.Emulated,
	})
	return nil
}

func (s subject) runJob(ctx context.Context, scratch string, n int) (rig.Usage, error) {
	type object = map[string]any
	job, _ := json.Marshal(object{"agent": "oracle", "rollouts": n, "tasks": []object{{
		"id": "gap", "solution": completion, "score": object{"type": "function", "entry_point": "largest_gap", "tests": tests},
	}}})
	return rig.RunJob(ctx, scratch, string(job), rig.AllPass(n), "--runtime", s.warm.Info().Runtime)
}

func (s subject) runBare(ctx context.Context, slots, n int) (rig.Usage, error) {
	start, before := time.Now(), cpuWithChildren()
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(slots)
	for range n {
		group.Go(func() error { return s.bareRollout(ctx) })
	}
	err := group.Wait()
	return rig.Usage{Wall: time.Since(start), CPU: cpuWithChildren() - before}, err
}

// bareRollout restores the snapshot, has its warm Python run the completion and the tests as one
// program, and kills the VMM. The guest agent stays, since nothing else in the snapshot takes input.
func (s subject) bareRollout(ctx context.Context) error {
	box, err := s.warm.Fork(ctx, sandbox.ForkOptions{OnDemand: true})
	if err != nil {
		return err
	}
	var output strings.Builder
	program := completion + tests + "import os\nos.write(1, b'passed')\nos._exit(0)\n"
	_, err = box.Exec(ctx, process.Command{Python: &process.Python{Args: []string{"-c", program}}, Stdout: &output, Stderr: &output})
	if err == nil && output.String() != "passed" {
		err = fmt.Errorf("the tests printed %q", output.String())
	}
	return errors.Join(err, box.Destroy())
}

func cpuWithChildren() (used time.Duration) {
	for _, who := range []int{syscall.RUSAGE_SELF, syscall.RUSAGE_CHILDREN} {
		var usage syscall.Rusage
		_ = syscall.Getrusage(who, &usage)
		used += time.Duration(usage.Utime.Nano() + usage.Stime.Nano())
	}
	return used
}
