// Package stats summarises and compares results. A row without a reward is
// counted apart, and as 0 only in the one figure that says so.
package stats

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	reportVersion = 1
	// Errors and the names of sub-rewards come from guests, so their number is bounded.
	keptErrors     = 20
	keptErrorBytes = 1000
	keptMetrics    = 1000
)

// usualK are the k of pass@k that papers report.
var usualK = []int64{1, 2, 4, 5, 8, 10, 16, 20, 25, 32, 50, 64, 100, 128, 256, 512, 1000, 1024}

// Tally takes rows in any order, and needs memory only for each task. The zero value is empty.
type Tally struct {
	groups                                     map[string]*group
	statuses, verdicts, agents, fault, workers map[string]int64
	faultTask                                  map[string]string
	metrics                                    map[string]*average
	rows                                       int64
	outsideUnit                                bool
}

// group is a task's rows.
type group struct {
	average
	rows, passed int64
	least, most  float64
}

func (g *group) mean() float64 { return min(g.most, max(g.least, g.value())) }

// meanOfAll counts the unscored rows as 0.
func (g *group) meanOfAll() float64 {
	if g.count == 0 {
		return 0
	}
	return g.mean() * (float64(g.count) / float64(g.rows))
}

// average sums with compensation, so that the order of rows hardly shows.
type average struct {
	count     int64
	sum, lost float64
}

func (a *average) add(v float64) {
	sum := a.sum + v
	switch {
	case math.IsInf(sum, 0):
		sum = finite(sum)
	case math.Abs(a.sum) >= math.Abs(v):
		a.lost += a.sum - sum + v
	default:
		a.lost += v - sum + a.sum
	}
	a.sum = sum
	a.count++
}

func (a *average) value() float64 { return finite(a.sum+a.lost) / float64(a.count) }

func isFinite(v float64) bool { return !math.IsNaN(v) && !math.IsInf(v, 0) }

// Add counts a row.
func (t *Tally) Add(row tasks.Result) {
	if t.groups == nil {
		t.groups, t.metrics, t.faultTask = map[string]*group{}, map[string]*average{}, map[string]string{}
		t.statuses, t.verdicts, t.agents, t.fault = map[string]int64{}, map[string]int64{}, map[string]int64{}, map[string]int64{}
		t.workers = map[string]int64{}
	}
	if row.Worker != "" {
		t.workers[row.Worker]++
	}
	g := t.groups[row.TaskID]
	if g == nil {
		g = &group{least: math.Inf(1), most: math.Inf(-1)}
		t.groups[row.TaskID] = g
	}
	t.rows++
	g.rows++
	t.statuses[row.Status]++
	if row.Status != tasks.StatusScored || row.Reward == nil || !isFinite(*row.Reward) {
		t.addError(row)
		return
	}
	reward := *row.Reward
	g.add(reward)
	g.least, g.most = min(g.least, reward), max(g.most, reward)
	t.outsideUnit = t.outsideUnit || reward < 0 || reward > 1
	if row.Passed != nil && *row.Passed {
		g.passed++
	}
	t.verdicts[row.Verdict]++
	if row.AgentStatus != "" {
		t.agents[row.AgentStatus]++
	}
	for _, m := range row.Metrics {
		if !isFinite(m.Value) {
			continue
		}
		if t.metrics[m.Name] == nil && len(t.metrics) < keptMetrics {
			t.metrics[m.Name] = new(average)
		}
		if a := t.metrics[m.Name]; a != nil {
			a.add(m.Value)
		}
	}
}

func (t *Tally) addError(row tasks.Result) {
	message := cmp.Or(row.Error, row.Status)
	if len(message) > keptErrorBytes {
		message = strings.ToValidUTF8(message[:keptErrorBytes], "") + "..."
	}
	if t.fault[message] == 0 {
		if len(t.fault) == keptErrors {
			return
		}
		t.faultTask[message] = row.TaskID
	}
	t.fault[message]++
}

// Report describes one job's rows. An estimate is nil if no row was scored.
type Report struct {
	Version  int   `json:"version"`
	Rollouts int64 `json:"rollouts"`
	Scored   int64 `json:"scored"`
	Passed   int64 `json:"passed"`
	// Unscored counts the rows without a reward, which only MeanRewardUnscoredAsZero includes.
	Unscored int64 `json:"unscored"`
	Tasks    int   `json:"tasks"`
	// UnscoredTasks have no scored row.
	UnscoredTasks []string `json:"unscored_tasks"`

	// MeanReward weighs every scored row alike, and TaskMeanReward every task.
	MeanReward     *Estimate `json:"mean_reward"`
	TaskMeanReward *Estimate `json:"task_mean_reward"`
	// MeanRewardUnscoredAsZero is over all rows, as leaderboards count. It is nil only if there are none.
	MeanRewardUnscoredAsZero *Estimate `json:"mean_reward_unscored_as_zero"`
	// MaxK is the fewest scored rows of any task that has some.
	MaxK   int64    `json:"max_k"`
	PassAt []PassAt `json:"pass_at_k"`

	Statuses      map[string]int64  `json:"statuses"`
	Verdicts      map[string]int64  `json:"verdicts"`
	AgentStatuses map[string]int64  `json:"agent_statuses"`
	Workers       map[string]int64  `json:"workers"`
	Errors        []ErrorCount      `json:"errors"`
	Metrics       map[string]Metric `json:"metrics"`

	// Groups counts the tasks with two scored rows or more; EqualGroups are those whose rewards are all the same.
	Groups      int          `json:"groups"`
	EqualGroups []EqualGroup `json:"equal_groups"`
}

// PassAt is the unbiased estimate of pass@k.
type PassAt struct {
	K int64 `json:"k"`
	Estimate
}

// ErrorCount is one of the first distinct errors, and a task that had it.
type ErrorCount struct {
	Error  string `json:"error"`
	Count  int64  `json:"count"`
	TaskID string `json:"task_id"`
}

// Metric is a sub-reward's mean over the scored rows that have it.
type Metric struct {
	Mean     float64 `json:"mean"`
	Rollouts int64   `json:"rollouts"`
}

// EqualGroup is a task whose rollouts all earned the same.
type EqualGroup struct {
	TaskID   string  `json:"task_id"`
	Reward   float64 `json:"reward"`
	Rollouts int64   `json:"rollouts"`
}

// Report gives pass@k for each of ks up to MaxK or, with none, for the usual ones and MaxK.
func (t *Tally) Report(ks ...int64) Report {
	r := Report{
		Version: reportVersion, Rollouts: t.rows, Tasks: len(t.groups),
		Statuses: copied(t.statuses), Verdicts: copied(t.verdicts), AgentStatuses: copied(t.agents), Metrics: map[string]Metric{},
		Workers: copied(t.workers), UnscoredTasks: []string{}, PassAt: []PassAt{}, Errors: []ErrorCount{}, EqualGroups: []EqualGroup{},
	}
	var scored []*group
	var means, counts, meansOfAll, rows []float64
	for _, id := range slices.Sorted(maps.Keys(t.groups)) {
		g := t.groups[id]
		meansOfAll, rows = append(meansOfAll, g.meanOfAll()), append(rows, float64(g.rows))
		if g.count == 0 {
			r.UnscoredTasks = append(r.UnscoredTasks, id)
			continue
		}
		scored, means, counts = append(scored, g), append(means, g.mean()), append(counts, float64(g.count))
		r.Scored, r.Passed, r.MaxK = r.Scored+g.count, r.Passed+g.passed, min(cmp.Or(r.MaxK, g.count), g.count)
		if g.count > 1 {
			if r.Groups++; g.least == g.most {
				r.EqualGroups = append(r.EqualGroups, EqualGroup{id, g.least, g.count})
			}
		}
	}
	r.Unscored = r.Rollouts - r.Scored
	within := unit
	if t.outsideUnit {
		within = unbounded
	}
	r.MeanReward, r.TaskMeanReward = estimate(means, counts, within), estimate(means, nil, within)
	r.MeanRewardUnscoredAsZero = estimate(meansOfAll, rows, within)
	if len(ks) == 0 {
		ks = append(slices.Clone(usualK), r.MaxK)
	}
	for _, k := range slices.Compact(slices.Sorted(slices.Values(ks))) {
		if k >= 1 && k <= r.MaxK {
			for i, g := range scored {
				means[i] = passAt(k, g.count, g.passed)
			}
			r.PassAt = append(r.PassAt, PassAt{k, *estimate(means, nil, unit)})
		}
	}
	for message, count := range t.fault {
		r.Errors = append(r.Errors, ErrorCount{message, count, t.faultTask[message]})
	}
	slices.SortFunc(r.Errors, func(a, b ErrorCount) int { return cmp.Or(cmp.Compare(b.Count, a.Count), cmp.Compare(a.Error, b.Error)) })
	for name, a := range t.metrics {
		r.Metrics[name] = Metric{a.value(), a.count}
	}
	return r
}

func copied(counts map[string]int64) map[string]int64 {
	out := map[string]int64{}
	maps.Copy(out, counts)
	return out
}
