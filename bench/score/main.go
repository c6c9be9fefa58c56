// Command score times single calls of POST /v1/score against a real `rollfarm serve`,
// in turns on an idle host and on one that a batch job saturates.
package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

var (
	runtime = flag.String("runtime", "namespace", "its runtime")
	rounds  = flag.Int("rounds", 3, "how often to measure each")
	turn    = flag.Duration("turn", 7*time.Second, "how long to measure each in a round")
	pause   = flag.Duration("pause", 5*time.Millisecond, "how long to wait between calls")
)

const (
	task = `{"id": "add", "score": {"type": "function", "entry_point": "add", "tests": "assert add(1, 2) == 3"}}`
	call = `{"taskset": "bench", "items": [{"task_id": "add", "completion": "def add(a, b): return a + b"}]}`
)

// condition is what else the host does.
type condition struct {
	name string
	// solution is what the batch job grades without end. With none there is no job.
	solution string

	// In milliseconds.
	whole, own, added  figure.Series
	rows               int
	busy, up, measured time.Duration
}

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) (err error) {
	f, err := rig.Serve(ctx, scratch, "--runtime", *runtime)
	if err != nil {
		return err
	}
	defer func() {
		_, stopped := f.Stop()
		err = errors.Join(err, stopped)
	}()
	if err := f.Call(ctx, "PUT", "/v1/tasksets/bench", json.RawMessage("["+task+"]"), nil); err != nil {
		return err
	}
	for range 20 { // the first builds the snapshot
		if err := new(condition).time(ctx, f); err != nil {
			return err
		}
	}
	conditions := []*condition{
		{name: "idle"},
		{name: "a job of quick rollouts", solution: `def add(a, b): return a + b`},
		{name: "a job that computes", solution: `def add(a, b): return sum(i % 1 for i in range(5_000_000)) + a + b`},
	}
	var contenders []figure.Contender
	for _, c := range conditions {
		contenders = append(contenders, figure.Contender{Name: c.name, Measure: func(ctx context.Context) (float64, error) {
			before, began := c.rows, c.measured
			err := c.measure(ctx, f)
			return float64(c.rows-before) / (c.measured - began).Seconds(), err
		}})
	}
	batchRates, err := figure.Interleave(ctx, *rounds, contenders...)
	if err != nil {
		return err
	}
	table := figure.Table{Name: "score", Header: []string{
		"Host", "Calls", "Median call", "Median own time", "Median added", "99th percentile", "Against idle", "CPU busy", "Batch rows a second",
	}}
	ms := func(value float64) string { return figure.Number(value) + " ms" }
	for i, c := range conditions {
		slowest := c.whole.Quantile(0.99)
		table.Rows = append(table.Rows, []string{
			c.name, fmt.Sprint(len(c.whole.Samples)), ms(c.whole.Median()), ms(c.own.Median()), ms(c.added.Median()), ms(slowest),
			fmt.Sprintf("%.1f×", slowest/conditions[0].whole.Quantile(0.99)), fmt.Sprintf("%d%%", 100*c.busy/c.up), fmt.Sprintf("%.0f", batchRates[i].Median()),
		})
	}
	return figure.Publish(table)
}

type job struct {
	ID, State    string
	Rows, Scored int
}

func (c *condition) measure(ctx context.Context, f *rig.Server) (err error) {
	var j job
	await := func(done func() bool) (err error) {
		for began := time.Now(); err == nil && !done(); time.Sleep(50 * time.Millisecond) {
			if err = f.Call(ctx, "GET", "/v1/jobs/"+j.ID, nil, &j); time.Since(began) > time.Minute {
				return fmt.Errorf("the batch job is stuck: %+v", j)
			}
		}
		return err
	}
	if c.solution != "" {
		text := fmt.Sprintf("{agent: oracle, rollouts: 20000, tasks: [%s, \"solution\": %q}]}", strings.TrimSuffix(task, "}"), c.solution)
		if err := cmp.Or(f.Call(ctx, "POST", "/v1/jobs", map[string]string{"job": text}, &j), await(func() bool { return j.Scored > 0 })); err != nil {
			return err
		}
	}
	busy, up := rig.HostCPU()
	began, rows := time.Now(), j.Scored
	for ; err == nil && time.Since(began) < max(*turn, time.Second); time.Sleep(*pause) {
		err = c.time(ctx, f)
	}
	busyNow, upNow := rig.HostCPU()
	c.busy, c.up, c.measured = c.busy+busyNow-busy, c.up+upNow-up, c.measured+time.Since(began)
	if err != nil || c.solution == "" {
		return err
	}
	if err := f.Call(ctx, "GET", "/v1/jobs/"+j.ID, nil, &j); err != nil || j.State != "running" {
		return cmp.Or(err, fmt.Errorf("the batch job is %s before the turn's end; shorten -turn", j.State))
	}
	c.rows += j.Scored - rows
	return cmp.Or(f.Call(ctx, "POST", "/v1/jobs/"+j.ID+"/cancel", nil, nil), await(func() bool { return j.State == "cancelled" }))
}

// time makes one call. The sandbox's own time is the row's fork_ms, agent_ms and score_ms.
func (c *condition) time(ctx context.Context, f *rig.Server) error {
	var answer struct {
		Results []struct {
			Passed bool
			Error  string
			Fork   float64 `json:"fork_ms"`
			Agent  float64 `json:"agent_ms"`
			Score  float64 `json:"score_ms"`
		}
	}
	began := time.Now()
	err := f.Call(ctx, "POST", "/v1/score", json.RawMessage(call), &answer)
	whole := time.Since(began).Seconds() * 1000
	if err != nil || len(answer.Results) != 1 || !answer.Results[0].Passed {
		return cmp.Or(err, fmt.Errorf("a right answer got %+v", answer.Results))
	}
	row := answer.Results[0]
	own := row.Fork + row.Agent + row.Score
	c.whole.Add(whole)
	c.own.Add(own)
	c.added.Add(whole - own)
	return nil
}
