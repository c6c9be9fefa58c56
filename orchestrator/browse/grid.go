package browse

import (
	"cmp"
	"math"
	"slices"
	"strings"
)

// anyFlag as a Query's Flag matches every row that has one.
const anyFlag = "any"

// Query picks a page of tasks, and of each one's samples.
type Query struct {
	Verdict string `query:"verdict" doc:"Only rollouts with this verdict, or with the status error or cancelled."`
	Flag    string `query:"flag" doc:"Only rollouts with this flag, or with any."`
	Task    string `query:"task" doc:"Only tasks whose id contains this."`
	Order   string `query:"order" enum:"job,lowest,highest" default:"job" doc:"As in the job, or by mean reward."`
	Offset  int    `query:"offset" minimum:"0" doc:"How many matching tasks to skip."`
	Limit   int    `query:"limit" default:"50" minimum:"1" maximum:"200" doc:"The most tasks."`
	Sample  int64  `query:"sample" minimum:"0" doc:"The first sample."`
	Samples int    `query:"samples" default:"100" minimum:"1" maximum:"1000" doc:"The most rollouts of each task."`
}

// Grid is a page of tasks.
type Grid struct {
	Coverage
	MatchingTasks    int       `json:"matching_tasks"`
	MatchingRollouts int       `json:"matching_rollouts"`
	Tasks            []GridRow `json:"tasks" nullable:"false"`
}

// GridRow is a task. Its figures cover all its rows, and Cells those that match.
type GridRow struct {
	TaskID     string     `json:"task_id"`
	Rows       int        `json:"rows"`
	Passed     int        `json:"passed"`
	MeanReward *float64   `json:"mean_reward"`
	Cells      []GridCell `json:"rollouts" nullable:"false"`
	NextSample int64      `json:"next_sample,omitempty" doc:"Give this as sample, for the task's further rollouts."`
}

// GridCell is a rollout.
type GridCell struct {
	RolloutID string   `json:"rollout_id"`
	Sample    int64    `json:"sample"`
	Verdict   string   `json:"verdict" doc:"The status, if it was not scored."`
	Reward    *float64 `json:"reward"`
	Passed    bool     `json:"passed"`
	Flags     []string `json:"flags,omitempty"`
}

// total sums up a task.
type total struct {
	sum                         float64
	first, rows, scored, passed uint32
}

func (t total) mean() float64 {
	return max(-math.MaxFloat64, min(math.MaxFloat64, t.sum)) / float64(t.scored)
}

// arrange sums up each task, and puts them in the job's order.
func (x *Index) arrange() {
	if x.totals != nil {
		return
	}
	x.totals, x.order = make([]total, len(x.tasks.values)), make([]uint32, len(x.tasks.values))
	for c := range x.cells {
		t := &x.totals[c.task]
		if t.rows++; t.rows == 1 || c.number < t.first {
			t.first = c.number
		}
		if c.scored() {
			t.sum, t.scored = t.sum+c.reward, t.scored+1
		}
		if x.kinds.values[c.kind].passed {
			t.passed++
		}
	}
	for i := range x.order {
		x.order[i] = uint32(i)
	}
	slices.SortFunc(x.order, func(a, b uint32) int {
		return cmp.Or(cmp.Compare(x.totals[a].first, x.totals[b].first), cmp.Compare(a, b))
	})
}

// Grid returns a page of the tasks that have a matching rollout.
func (x *Index) Grid(q Query) Grid {
	x.arrange()
	wanted := make([]bool, len(x.kinds.values))
	for i, k := range x.kinds.values {
		wanted[i] = (q.Verdict == "" || q.Verdict == k.verdict) && (q.Flag == "" || q.Flag == anyFlag && k.flags != "" || slices.Contains(k.flagList(), q.Flag))
	}
	matches := make([]int32, len(x.totals))
	for c := range x.cells {
		if wanted[c.kind] {
			matches[c.task]++
		}
	}
	g := Grid{Coverage: x.coverage(), Tasks: []GridRow{}}
	var page []uint32
	for _, task := range x.order {
		if matches[task] > 0 && strings.Contains(x.tasks.values[task], q.Task) {
			page, g.MatchingRollouts = append(page, task), g.MatchingRollouts+int(matches[task])
		}
	}
	if sign := map[string]float64{"lowest": 1, "highest": -1}[q.Order]; sign != 0 {
		x.sortByReward(page, sign)
	}
	g.MatchingTasks, page = len(page), page[min(q.Offset, len(page)):]
	page = page[:min(q.Limit, len(page))]

	// One more than is shown says where the next page starts.
	picks := make([]*least, len(x.totals))
	for _, task := range page {
		picks[task] = &least{room: q.Samples + 1, before: bySample}
	}
	for c := range x.cells {
		if pick := picks[c.task]; pick != nil && wanted[c.kind] && int64(c.sample) >= q.Sample {
			pick.offer(c)
		}
	}
	for _, task := range page {
		cells := picks[task].sorted()
		row := x.row(task, cells[:min(len(cells), q.Samples)])
		if len(cells) > q.Samples {
			row.NextSample = int64(cells[q.Samples].sample)
		}
		g.Tasks = append(g.Tasks, row)
	}
	return g
}

// sortByReward puts tasks without one last, and equals in the job's order.
func (x *Index) sortByReward(order []uint32, sign float64) {
	keys := make([]float64, len(x.totals))
	for _, task := range order {
		if keys[task] = math.Inf(1); x.totals[task].scored > 0 {
			keys[task] = sign * x.totals[task].mean()
		}
	}
	slices.SortFunc(order, func(a, b uint32) int {
		return cmp.Or(cmp.Compare(keys[a], keys[b]), cmp.Compare(x.totals[a].first, x.totals[b].first), cmp.Compare(a, b))
	})
}

func (x *Index) row(task uint32, cells []*cell) GridRow {
	t := x.totals[task]
	row := GridRow{TaskID: x.tasks.values[task], Rows: int(t.rows), Passed: int(t.passed), Cells: []GridCell{}}
	if t.scored > 0 {
		row.MeanReward = new(t.mean())
	}
	for _, c := range cells {
		k := x.kinds.values[c.kind]
		shown := GridCell{RolloutID: x.id(c), Sample: int64(c.sample), Verdict: k.verdict, Passed: k.passed, Flags: k.flagList()}
		if c.scored() {
			shown.Reward = new(c.reward)
		}
		row.Cells = append(row.Cells, shown)
	}
	return row
}

func bySample(a, b *cell) int {
	return cmp.Or(cmp.Compare(a.sample, b.sample), cmp.Compare(a.number, b.number))
}

// least keeps the first few of very many cells, without sorting them all.
type least struct {
	room   int
	before func(a, b *cell) int
	kept   []*cell
	// bound, once set, comes before every cell that was dropped.
	bound *cell
}

func (l *least) offer(c *cell) {
	if l.bound != nil && l.before(c, l.bound) > 0 {
		return
	}
	if l.kept = append(l.kept, c); len(l.kept) > 2*l.room {
		l.bound = l.sorted()[l.room-1]
	}
}

func (l *least) sorted() []*cell {
	slices.SortFunc(l.kept, l.before)
	l.kept = l.kept[:min(len(l.kept), l.room)]
	return l.kept
}
