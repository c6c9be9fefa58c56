package stats

import (
	"cmp"
	"maps"
	"math"
	"slices"
)

// Comparison sets two jobs side by side, on the tasks that both scored.
type Comparison struct {
	Version int `json:"version"`
	Tasks   int `json:"tasks"`
	// A, B and Difference (B minus A) are means over those tasks, and nil if there are none.
	A          *Estimate `json:"a"`
	B          *Estimate `json:"b"`
	Difference *Estimate `json:"difference"`
	// Better and Worse are the tasks whose mean reward changed, the greatest change first.
	Better []Change `json:"better"`
	Worse  []Change `json:"worse"`

	// What was left out: tasks that one side lacks, tasks that a side has
	// but never scored, and each side's rows without a reward.
	OnlyInA       []string `json:"only_in_a"`
	OnlyInB       []string `json:"only_in_b"`
	UnscoredTasks []string `json:"unscored_tasks"`
	UnscoredInA   int64    `json:"unscored_in_a"`
	UnscoredInB   int64    `json:"unscored_in_b"`
}

// Change is a task's mean reward on each side.
type Change struct {
	TaskID string  `json:"task_id"`
	A      float64 `json:"a"`
	B      float64 `json:"b"`
	// Flipped says that some rollout passed on one side, and none on the other.
	Flipped bool `json:"flipped"`
}

// Compare pairs a and b by task.
func Compare(a, b *Tally) Comparison {
	c := Comparison{
		Version: reportVersion, UnscoredInA: a.unscored(), UnscoredInB: b.unscored(),
		Better: []Change{}, Worse: []Change{}, OnlyInA: a.without(b), OnlyInB: b.without(a), UnscoredTasks: []string{},
	}
	var before, after, differences []float64
	for _, id := range slices.Sorted(maps.Keys(a.groups)) {
		x, y := a.groups[id], b.groups[id]
		if y == nil {
			continue
		}
		if x.count == 0 || y.count == 0 {
			c.UnscoredTasks = append(c.UnscoredTasks, id)
			continue
		}
		change := Change{id, x.mean(), y.mean(), x.passed > 0 != (y.passed > 0)}
		difference := finite(change.B - change.A)
		switch {
		case math.Abs(difference) <= 1e-12*math.Abs(change.A): // rounding
			difference = 0
		case difference > 0:
			c.Better = append(c.Better, change)
		default:
			c.Worse = append(c.Worse, change)
		}
		before, after, differences = append(before, change.A), append(after, change.B), append(differences, difference)
	}
	within, apart := unit, bounds{-1, 1}
	if a.outsideUnit || b.outsideUnit {
		within, apart = unbounded, unbounded
	}
	c.Tasks = len(differences)
	c.A, c.B, c.Difference = estimate(before, nil, within), estimate(after, nil, within), estimate(differences, nil, apart)
	for _, changes := range [][]Change{c.Better, c.Worse} {
		slices.SortStableFunc(changes, func(p, q Change) int { return cmp.Compare(math.Abs(q.B-q.A), math.Abs(p.B-p.A)) })
	}
	return c
}

func (t *Tally) unscored() int64 {
	n := t.rows
	for _, g := range t.groups {
		n -= g.count
	}
	return n
}

func (t *Tally) without(other *Tally) []string {
	ids := []string{}
	for id := range t.groups {
		if other.groups[id] == nil {
			ids = append(ids, id)
		}
	}
	slices.Sort(ids)
	return ids
}
