package main

import (
	"fmt"
	"io"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/scoring/stats"
)

// shownItems is how much of a list is printed. JSON has all of it.
const shownItems = 10

// fields are lines of a name and a value, which may come from a guest.
type fields struct{ strings.Builder }

func (f *fields) add(name, format string, args ...any) {
	if value := oneLine(fmt.Sprintf(format, args...)); value != "" {
		fmt.Fprintf(&f.Builder, "%-14s %s\n", name, value)
	}
}

// list gives the first few of n items a line each.
func (f *fields) list(name string, n int, item func(int) string) {
	for i := range min(n, shownItems) {
		f.add(name, "%s", item(i))
		name = ""
	}
	if n > shownItems {
		f.add("", "and %d more; --json lists them", n-shownItems)
	}
}

func (f *fields) print(w io.Writer) error {
	_, err := io.WriteString(w, f.String())
	return err
}

func showEstimate(e stats.Estimate, verb string) string {
	if e.Low == nil {
		return fmt.Sprintf(verb+"  (too few tasks differ for an interval)", e.Value)
	}
	return fmt.Sprintf(verb+"  (95%%: "+verb+" to "+verb+")", e.Value, *e.Low, *e.High)
}

func someOf(ids []string) string {
	if len(ids) > shownItems {
		return fmt.Sprintf("%s and %d more", strings.Join(ids[:shownItems], ", "), len(ids)-shownItems)
	}
	return strings.Join(ids, ", ")
}

func counted[N int | int64](n N, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprintf("%d %ss", n, noun)
}

func printReport(w io.Writer, r stats.Report, missing int64) error {
	var f fields
	f.add("Tasks", "%d", r.Tasks)
	f.add("Rollouts", "%s", strings.TrimSuffix(fmt.Sprintf("%d: %s", r.Rollouts, listCounts(r.Statuses)), ": "))
	if missing > 0 {
		f.add("Missing", "%s of a part that has gone, in no figure here", counted(missing, "rollout"))
	}
	f.add("Verdicts", "%s", listCounts(r.Verdicts))
	if r.AgentStatuses["exited"] < r.Scored {
		f.add("Agent endings", "%s", listCounts(r.AgentStatuses))
	}
	if n := len(r.Workers); n > shownItems {
		f.add("By worker", "%d workers; --json lists them", n)
	} else if n > 1 {
		f.add("By worker", "%s", listCounts(r.Workers))
	}
	if r.MeanReward == nil {
		f.add("Mean reward", "none: no rollout was scored")
	} else {
		f.add("Mean reward", "%s", showEstimate(*r.MeanReward, "%.4f"))
		if math.Abs(r.MeanReward.Value-r.TaskMeanReward.Value) > 1e-9 {
			f.add("Mean by task", "%s", showEstimate(*r.TaskMeanReward, "%.4f"))
		}
	}
	if r.Unscored > 0 {
		f.add("Mean of all", "%s, with unscored rows as 0", showEstimate(*r.MeanRewardUnscoredAsZero, "%.4f"))
	}
	for _, p := range r.PassAt {
		f.add(fmt.Sprintf("pass@%d", p.K), "%s", showEstimate(p.Estimate, "%.4f"))
	}
	names := slices.Sorted(maps.Keys(r.Metrics))
	f.list("Sub-rewards", len(names), func(i int) string {
		m := r.Metrics[names[i]]
		return fmt.Sprintf("%.100s: %.4f over %s", names[i], m.Mean, counted(m.Rollouts, "rollout"))
	})
	if r.Groups > 0 {
		f.add("Equal groups", "%d of %s with the same reward in every rollout", len(r.EqualGroups), counted(r.Groups, "task"))
		byReward := map[float64][]string{}
		for _, g := range r.EqualGroups {
			byReward[g.Reward] = append(byReward[g.Reward], g.TaskID)
		}
		rewards := slices.Sorted(maps.Keys(byReward))
		f.list("", len(rewards), func(i int) string { return fmt.Sprintf("all %.4g: %s", rewards[i], someOf(byReward[rewards[i]])) })
	}
	if r.Unscored > 0 {
		f.add("Errors", "%s without a reward, left out of all figures but the mean of all", counted(r.Unscored,
			"rollout"))
		f.list("", len(r.Errors), func(i int) string {
			return fmt.Sprintf("%d, as in %s: %.300s", r.Errors[i].Count, r.Errors[i].TaskID, r.Errors[i].Error)
		})
		f.add("Never scored", "%s", someOf(r.UnscoredTasks))
	}
	return f.print(w)
}

func printComparison(w io.Writer, c stats.Comparison, a, b string) error {
	var f fields
	f.add("Tasks", "%d scored in both", c.Tasks)
	f.add("A", "%.4f  %s", c.A.Value, a)
	f.add("B", "%.4f  %s", c.B.Value, b)
	reading := ""
	switch d := c.Difference; {
	case d.Low == nil:
	case *d.Low > 0:
		reading = "B is better"
	case *d.High < 0:
		reading = "B is worse"
	default:
		reading = "could be chance"
	}
	f.add("B - A", "%s  %s", showEstimate(*c.Difference, "%+.4f"), reading)
	for i, changes := range [][]stats.Change{c.Better, c.Worse} {
		flipped := 0
		for _, change := range changes {
			if change.Flipped {
				flipped++
			}
		}
		f.add([]string{"Better in B", "Worse in B"}[i], "%s, %d flipped", counted(len(changes), "task"), flipped)
		f.list("", len(changes), func(i int) string {
			line := fmt.Sprintf("%s: %.4g to %.4g", changes[i].TaskID, changes[i].A, changes[i].B)
			if changes[i].Flipped {
				line += " (flipped)"
			}
			return line
		})
	}
	for i, ids := range [][]string{c.OnlyInA, c.OnlyInB, c.UnscoredTasks} {
		if len(ids) > 0 {
			f.add("Left out", "%s %s: %s", counted(len(ids), "task"), []string{"only in A", "only in B", "that one side never scored"}[i], someOf(ids))
		}
	}
	if c.UnscoredInA+c.UnscoredInB > 0 {
		f.add("Left out", "rollouts without a reward: %d in A, %d in B", c.UnscoredInA, c.UnscoredInB)
	}
	return f.print(w)
}
