// Command trace measures what tracing costs. Traced and untraced batches of the
// same rollouts take turns on one runner, so both meet the same host.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"runtime"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/tasks"
)

var (
	runtimeName = flag.String("runtime", "namespace", "the runtime to measure")
	duration    = flag.Duration("time", 48*time.Second, "how long to measure, in all")
	concurrency = flag.Int("concurrency", runtime.NumCPU(), "rollouts at a time")
)

// chores starts six short programs in each turn, as a build script does.
const chores = `for i in $(seq %d); do
	mkdir d$i; seq 2000 | sort -r > d$i/list; grep -c 7 d$i/list > d$i/count; gzip d$i/list; sha256sum d$i/* > d$i/sums
done; echo 1`

// spawns does nothing but start processes, which is the worst case.
const spawns = `i=0; while [ $i -lt %d ]; do /bin/true; i=$((i+1)); done; echo 1`

// workload is a row of the table.
type workload struct {
	name     string
	rollouts []tasks.Rollout
	// processes is the fewest that each trace must hold.
	processes int
	// target is in percent of wall time, or zero. It holds on namespace.
	target float64
}

func main() { rig.Main(run) }

func run(ctx context.Context, _ string) (err error) {
	if *concurrency < 1 {
		return errors.New("-concurrency must be 1 or more")
	}
	problems, _, err := rig.HumanEval()
	if err != nil {
		return err
	}
	h, err := rig.OpenHost(ctx, *runtimeName)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.Close()) }()
	where := "On `" + h.Runtime.Name + "`"
	if h.Runtime.Probe(ctx).Emulated {
		where += ", emulated"
	}
	table := figure.Table{
		Name:   "trace-" + h.Runtime.Name,
		Header: []string{where, "Wall time", "Quartiles of rounds", "CPU time", "CPU ms, untraced", "Rollouts each way"},
	}
	all := workloads(problems, h.Runtime.Name)
	for _, w := range all {
		got, err := measure(ctx, h, w, *duration/time.Duration(len(all)))
		if err != nil {
			return fmt.Errorf("%s: %w", w.name, err)
		}
		table.Rows = append(table.Rows, []string{
			w.name, percent(got.wall.Median()), percent(got.wall.Quantile(0.25)) + " and " + percent(got.wall.Quantile(0.75)),
			percent(extra(got.traced.cpu.Seconds(), got.plain.cpu.Seconds())),
			figure.Number(got.plain.cpu.Seconds() * 1000 / float64(got.plain.done)), figure.Number(float64(got.plain.done)),
		})
		if w.target != 0 && h.Runtime.Name == "namespace" {
			table.Targets = append(table.Targets, figure.Target{
				Measure: "Wall time that tracing adds: " + w.name, Got: got.wall.Median(), Must: w.target, LowerIsBetter: true, Unit: "%",
			})
		}
	}
	return figure.Publish(table)
}

// workloads are fewer and shorter where programs are slow to start, so that there is time for many rounds.
func workloads(problems []rig.Problem, runtime string) []workload {
	humanEval := workload{name: "HumanEval", processes: 1, target: 5}
	for _, problem := range problems {
		humanEval.rollouts = append(humanEval.rollouts, problem.Rollout())
	}
	turns, slow := 33, runtime == "gvisor" || runtime == "qemu"
	if slow {
		turns = 2
	}
	programs := 6*turns + 2
	all := []workload{humanEval, {fmt.Sprintf("Script of %d programs", programs), script(fmt.Sprintf(chores, turns)), programs, 12}}
	if slow {
		return all
	}
	return append(all, workload{fmt.Sprintf("%d times `/bin/true`", programs), script(fmt.Sprintf(spawns, programs)), programs + 1, 0})
}

func script(text string) []tasks.Rollout {
	return []tasks.Rollout{{
		Agent: &tasks.Agent{Kind: tasks.AgentCommand, Command: text},
		Task:  &tasks.Task{Environment: rig.DefaultEnvironment(), Score: tasks.Score{Type: tasks.ScoreAnswer, Expected: "1"}},
	}}
}

func percent(value float64) string { return fmt.Sprintf("%+.1f%%", value) }
