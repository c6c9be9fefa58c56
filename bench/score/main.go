// Command score times single calls of POST /v1/score against a real `rollfarm serve`,
// in turns on an idle host and on one that a batch job saturates.
package main

import (
	"cmp"
	"flag"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

var (
	program = flag.String("rollfarm", "bin/rollfarm", "the program to measure")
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
	whole, own, added []float64
	rows              int
	busy, ticks       float64
	measured          time.Duration
}

func main() {
	flag.Parse()
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

func run() error {
	f, err := startFarm()
	if err != nil {
		return err
	}
	defer f.stop()
	if err := f.ask("PUT", "/v1/tasksets/bench", "["+task+"]", nil); err != nil {
		return err
	}
	for range 20 { // the first builds the snapshot
		if err := new(condition).time(f); err != nil {
			return err
		}
	}
	conditions := []*condition{
		{name: "idle"},
		{name: "a job of quick rollouts", solution: `def add(a, b): return a + b`},
		{name: "a job that computes", solution: `def add(a, b): return sum(i % 1 for i in range(5_000_000)) + a + b`},
	}
	for range *rounds {
		for _, c := range conditions {
			if err := c.measure(f); err != nil {
				return err
			}
		}
	}
	fmt.Println("| Host | Calls | Median call | Median own time | Median added | 99th percentile | Against idle | CPU busy | Batch rows a second |\n" + strings.Repeat("|---", 9) + "|")
	for _, c := range conditions {
		fmt.Printf("| %s | %d | %.1f ms | %.1f ms | %.2f ms | %.1f ms | %.1f× | %.0f%% | %.0f |\n",
			c.name, len(c.whole), quantile(c.whole, 0.5), quantile(c.own, 0.5), quantile(c.added, 0.5), quantile(c.whole, 0.99),
			quantile(c.whole, 0.99)/quantile(conditions[0].whole, 0.99), 100*c.busy/c.ticks, float64(c.rows)/c.measured.Seconds())
	}
	return nil
}

func quantile(values []float64, q float64) float64 {
	return slices.Sorted(slices.Values(values))[int(q*float64(len(values)))]
}

type job struct {
	ID, State    string
	Rows, Scored int
	Running      int
}

func (c *condition) measure(f *farm) (err error) {
	var j job
	await := func(done func() bool) (err error) {
		for began := time.Now(); err == nil && !done(); time.Sleep(50 * time.Millisecond) {
			if err = f.ask("GET", "/v1/jobs/"+j.ID, "", &j); time.Since(began) > time.Minute {
				return fmt.Errorf("the batch job is stuck: %+v", j)
			}
		}
		return err
	}
	if c.solution != "" {
		text := fmt.Sprintf("{agent: oracle, rollouts: 4000, tasks: [%s, \"solution\": %q}]}", strings.TrimSuffix(task, "}"), c.solution)
		if err := cmp.Or(f.ask("POST", "/v1/jobs", text, &j), await(func() bool { return j.Scored > 0 })); err != nil {
			return err
		}
	}
	busy, ticks := cpuTicks()
	began, rows := time.Now(), j.Scored
	for ; err == nil && time.Since(began) < *turn; time.Sleep(*pause) {
		err = c.time(f)
	}
	busyNow, ticksNow := cpuTicks()
	c.busy, c.ticks, c.measured = c.busy+busyNow-busy, c.ticks+ticksNow-ticks, c.measured+time.Since(began)
	if err != nil || c.solution == "" {
		return err
	}
	if err := f.ask("GET", "/v1/jobs/"+j.ID, "", &j); err != nil || j.State != "running" {
		return cmp.Or(err, fmt.Errorf("the batch job is %s before the turn's end; shorten -turn", j.State))
	}
	c.rows += j.Scored - rows
	return cmp.Or(f.ask("POST", "/v1/jobs/"+j.ID+"/cancel", "", nil), await(func() bool { return j.State == "cancelled" }))
}

// time makes one call. The sandbox's own time is the row's fork_ms, agent_ms and score_ms.
func (c *condition) time(f *farm) error {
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
	err := f.ask("POST", "/v1/score", call, &answer)
	whole := time.Since(began).Seconds() * 1000
	if err != nil || len(answer.Results) != 1 || !answer.Results[0].Passed {
		return cmp.Or(err, fmt.Errorf("a right answer got %+v", answer.Results))
	}
	row := answer.Results[0]
	own := row.Fork + row.Agent + row.Score
	c.whole, c.own, c.added = append(c.whole, whole), append(c.own, own), append(c.added, whole-own)
	return nil
}

func cpuTicks() (busy, all float64) {
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, waiting float64
	_, _ = fmt.Sscanf(string(stat), "cpu %f %f %f %f %f", &user, &nice, &system, &idle, &waiting)
	return user + nice + system, user + nice + system + idle + waiting
}
