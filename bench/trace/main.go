// Command trace measures what tracing costs. Traced and untraced batches of the
// same rollouts take turns on one runner, so both meet the same host.
package main

import (
	"compress/gzip"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

var (
	problems    = flag.String("problems", "../shared/data/HumanEval.jsonl.gz", "the HumanEval `file`")
	runtimeName = flag.String("runtime", "namespace", "the runtime to measure")
	duration    = flag.Duration("time", 28*time.Second, "how long to measure each workload")
	concurrency = flag.Int("concurrency", runtime.NumCPU(), "rollouts at a time")
	batch       = flag.Int("batch", 41, "HumanEval problems in a batch")
)

// chores starts 200 short programs, as a build script does.
const chores = `for i in $(seq 33); do
	mkdir d$i; seq 2000 | sort -r > d$i/list; grep -c 7 d$i/list > d$i/count; gzip d$i/list; sha256sum d$i/* > d$i/sums
done; echo 1`

// spawns does nothing but start processes, which is the worst case.
const spawns = `i=0; while [ $i -lt 200 ]; do /bin/true; i=$((i+1)); done; echo 1`

func main() {
	flag.Parse()
	if err := run(context.Background()); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run(ctx context.Context) (err error) {
	humanEval, err := readHumanEval()
	if err != nil {
		return err
	}
	dir, err := home.Open()
	if err != nil {
		return err
	}
	h, err := host.Open(dir, func(line string) { fmt.Fprintln(os.Stderr, line) })
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.Close()) }()
	chosen, err := runtimes.Choose(ctx, runtimes.All(h, kernel.Source{}), runtimes.Wish{Name: *runtimeName})
	if err != nil {
		return err
	}
	pool := worker.NewSnapshotPool(chosen, &image.Store{Host: h})
	defer func() { err = errors.Join(err, pool.Close()) }()
	runner := &worker.Runner{Snapshots: pool}
	fmt.Printf("The cost of tracing on %s, %d rollouts at a time\n", chosen.Name, *concurrency)
	return errors.Join(
		measure(ctx, runner, "HumanEval", slices.Collect(slices.Chunk(humanEval, max(1, *batch)))),
		measure(ctx, runner, "a script of 200 programs", shellBatch(chores)),
		measure(ctx, runner, "200 times /bin/true", shellBatch(spawns)),
	)
}

func rolloutOf(who tasks.Agent, score tasks.Score, completion string) tasks.Rollout {
	environment := tasks.Environment{Limits: tasks.DefaultLimits()}
	return tasks.Rollout{Agent: &who, Completion: completion, Task: &tasks.Task{Environment: environment, Score: score}}
}

func shellBatch(script string) [][]tasks.Rollout {
	one := rolloutOf(tasks.Agent{Kind: tasks.AgentCommand, Command: script}, tasks.Score{Type: tasks.ScoreAnswer, Expected: "1"}, "")
	return [][]tasks.Rollout{slices.Repeat([]tasks.Rollout{one}, *concurrency)}
}

func readHumanEval() (rollouts []tasks.Rollout, err error) {
	packed, err := os.Open(*problems)
	if err != nil {
		return nil, err
	}
	defer func() { _ = packed.Close() }()
	text, err := gzip.NewReader(packed)
	if err != nil {
		return nil, err
	}
	for rows := json.NewDecoder(text); ; {
		var row map[string]string
		if err := rows.Decode(&row); err == io.EOF {
			return rollouts, nil
		} else if err != nil {
			return nil, err
		}
		rollouts = append(rollouts, rolloutOf(tasks.SamplesAgent(), tasks.Score{
			Type: tasks.ScoreFunction, EntryPoint: row["entry_point"], Prelude: row["prompt"], Tests: row["test"],
			CPUTime: 3 * time.Second, WallTime: time.Minute,
		}, row["canonical_solution"]))
	}
}

// cost is wall time, and the CPU time of the worker and its sandboxes.
type cost struct{ wall, cpu time.Duration }

func measure(ctx context.Context, runner *worker.Runner, name string, batches [][]tasks.Rollout) error {
	if err := runBatch(ctx, runner, batches[0][:1], true, new(cost)); err != nil { // builds the snapshot
		return err
	}
	var plain, traced cost
	var ratios []float64
	count := 0
	for round, start := 0, time.Now(); round == 0 || time.Since(start) < *duration; round++ {
		rollouts, costs := batches[round%len(batches)], map[bool]*cost{false: {}, true: {}}
		for _, on := range []bool{false, true, true, false} { // an order that cancels drift
			if err := runBatch(ctx, runner, rollouts, on, costs[on]); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
		plain = cost{plain.wall + costs[false].wall, plain.cpu + costs[false].cpu}
		traced = cost{traced.wall + costs[true].wall, traced.cpu + costs[true].cpu}
		ratios, count = append(ratios, extra(costs[true].wall, costs[false].wall)), count+2*len(rollouts)
	}
	slices.Sort(ratios)
	fmt.Printf("%-26s wall %+.1f%% (quartiles of rounds %+.1f%% and %+.1f%%), CPU %+.1f%%; untraced, %.1f ms of CPU each; %d rollouts each way\n",
		name, extra(traced.wall, plain.wall), ratios[len(ratios)/4], ratios[len(ratios)*3/4], extra(traced.cpu, plain.cpu),
		plain.cpu.Seconds()*1000/float64(count), count)
	return nil
}

func extra(traced, plain time.Duration) float64 { return 100 * (float64(traced)/float64(plain) - 1) }

func runBatch(ctx context.Context, runner *worker.Runner, rollouts []tasks.Rollout, traced bool, total *cost) error {
	var group errgroup.Group
	group.SetLimit(max(1, *concurrency))
	before, errBefore := familyCPU()
	start := time.Now()
	for _, rollout := range rollouts {
		rollout.Agent = new(*rollout.Agent)
		rollout.Agent.Untraced = !traced
		group.Go(func() error {
			return runner.Run(ctx, rollout, func(row tasks.Result) error {
				if row.Verdict != tasks.VerdictPassed {
					return fmt.Errorf("a right answer got %q: %s%s%s", row.Verdict, row.Error, row.Stderr, row.GraderOutput)
				} else if traced && (row.Trace == nil || row.Trace.Truncated || len(row.Trace.Processes) == 0) {
					return errors.New("a traced rollout has no whole trace")
				}
				return nil
			})
		})
	}
	err := group.Wait()
	after, errAfter := familyCPU()
	total.wall, total.cpu = total.wall+time.Since(start), total.cpu+after-before
	return errors.Join(err, errBefore, errAfter)
}
