package stats

import (
	"encoding/json"
	"fmt"
	"math"
	"math/bits"
	"reflect"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

var unscored = math.NaN()

// tallyOf takes each task's rewards.
func tallyOf(groups ...[]float64) *Tally {
	t := new(Tally)
	for i, rewards := range groups {
		for _, reward := range rewards {
			row := tasks.Result{TaskID: fmt.Sprint(i), Status: tasks.StatusError, Error: "the grader died"}
			if !math.IsNaN(reward) {
				row = tasks.Result{TaskID: row.TaskID, Status: tasks.StatusScored, Reward: &reward, Passed: new(reward >= 1), Metrics: []tasks.Metric{{Name: "half", Value: reward / 2}}}
			}
			t.Add(row)
		}
	}
	return t
}

func singles(rewards ...float64) *Tally {
	var groups [][]float64
	for _, reward := range rewards {
		groups = append(groups, []float64{reward})
	}
	return tallyOf(groups...)
}

func near(t *testing.T, what string, got, want float64) {
	t.Helper()
	if !(math.Abs(got-want) <= 1e-8) {
		t.Errorf("%s is %.12g, want %.12g", what, got, want)
	}
}

// The values are scipy.stats's: t.ppf, ttest_1samp, ttest_rel and binomtest.
func TestIntervalsAgreeWithSciPy(t *testing.T) {
	for freedom, want := range map[int]float64{1: 12.7062047362, 2: 4.30265272975, 3: 3.18244630528, 4: 2.7764451052, 9: 2.2621571628, 30: 2.0422724563, 163: 1.97462462097, 2000: 1.9611508261, 2001: 1.96115023262, 999999: 1.95996635682} {
		near(t, fmt.Sprint("t with ", freedom), studentT(freedom), want)
	}
	a, b := singles(0.5, 0.25, 1, 0, 0.75, 0.5, 0.25, 0.5), singles(0.75, 0.25, 1, 0.5, 0.5, 1, 0.5, 0.75)
	mean, difference := a.Report().MeanReward, Compare(a, b).Difference
	near(t, "the mean's low", *mean.Low, 0.208240978653)
	near(t, "the mean's high", *mean.High, 0.729259021347)
	near(t, "the difference's low", *difference.Low, -0.0288409668399)
	near(t, "the difference's high", *difference.High, 0.40384096684)
	near(t, "the low of five passes", *singles(1, 1, 1, 1, 1).Report().MeanReward.Low, 0.478176249895)
}

func TestMoreRolloutsOfTheSameTasksAreNoMoreTasks(t *testing.T) {
	few := singles(0.4, 0.5, 0.7).Report().MeanReward
	many := tallyOf([]float64{0.4, 0.4, 0.4}, []float64{0.5, 0.5, 0.5}, []float64{0.7, 0.7, 0.7}).Report().MeanReward
	near(t, "the low", *many.Low, *few.Low)
	if one := tallyOf([]float64{0, 1, 1}).Report().MeanReward; one.Low != nil {
		t.Errorf("one task has an interval from %g", *one.Low)
	}
}

func TestPassAtKAgreesWithEverySubset(t *testing.T) {
	for n := 1; n <= 10; n++ {
		for passed := 0; passed <= n; passed++ {
			hits, draws := make([]float64, n+1), make([]float64, n+1)
			for subset := range uint(1) << n {
				if draws[bits.OnesCount(subset)]++; subset&(1<<passed-1) != 0 {
					hits[bits.OnesCount(subset)]++
				}
			}
			for k := 1; k <= n; k++ {
				near(t, fmt.Sprintf("pass@%d of %d in %d", k, passed, n), passAt(int64(k), int64(n), int64(passed)), hits[k]/draws[k])
			}
		}
	}
}

func TestErrorsAreNeverZero(t *testing.T) {
	r := tallyOf([]float64{1, 1, unscored}, []float64{0, 0, 1, 0}, []float64{unscored}, []float64{0.1, 0.1, 0.1}).Report()
	near(t, "the mean", r.MeanReward.Value, 3.3/9)
	near(t, "the mean by task", r.TaskMeanReward.Value, 1.35/3)
	near(t, "the sub-reward", r.Metrics["half"].Mean, 3.3/18)
	near(t, "pass@2", r.PassAt[len(r.PassAt)-1].Value, 0.5)
	got := []any{r.Scored, r.Unscored, r.MaxK, r.UnscoredTasks, r.EqualGroups, r.Errors}
	want := []any{int64(9), int64(2), int64(2), []string{"2"}, []EqualGroup{{"0", 1, 2}, {"3", 0.1, 3}}, []ErrorCount{{"the grader died", 2, "0"}}}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	if r := singles(unscored).Report(); r.MeanReward != nil || len(r.PassAt) > 0 {
		t.Errorf("errors alone gave %+v", r)
	}
}

func TestCompareSaysWhatItLeftOut(t *testing.T) {
	c := Compare(singles(0, 1, 0.5, unscored, 1, 1), singles(1, 0, 0.75, 1, 1))
	got := []any{c.Tasks, c.Better, c.Worse, c.OnlyInA, c.OnlyInB, c.UnscoredTasks, c.UnscoredInA}
	want := []any{4, []Change{{"0", 0, 1, true}, {"2", 0.5, 0.75, false}}, []Change{{"1", 1, 0, true}}, []string{"5"}, []string{}, []string{"3"}, int64(1)}
	if !reflect.DeepEqual(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
	near(t, "the difference", c.Difference.Value, 0.0625)
}

func TestAbsurdRewardsStillEncode(t *testing.T) {
	const huge = math.MaxFloat64
	a, b := tallyOf([]float64{huge, huge}, []float64{-huge}, []float64{0}), singles(-huge, huge, 1)
	if _, err := json.Marshal([]any{a.Report(), Compare(a, b)}); err != nil {
		t.Error(err)
	}
}
