package browse

import (
	"math"

	"github.com/rollfarm/rollfarm/scoring/stats"
)

const (
	rewardBins, timeBins = 10, 48
	// keptChanges bounds each list of a Pairing.
	keptChanges = 200
)

// Coverage says how much of a job an answer leaves out.
type Coverage struct {
	PendingParts int `json:"pending_parts" doc:"Parts that are yet to be read. Ask again to include more of them."`
	LeftOutParts int `json:"left_out_parts" doc:"Parts for which the server's index has no room."`
}

func (x *Index) coverage() Coverage { return Coverage{x.pending, x.leftOut} }

// Overview describes the rows that a job's parts hold.
type Overview struct {
	Coverage
	Rows       int64            `json:"rows"`
	Scored     int64            `json:"scored"`
	Passed     int64            `json:"passed"`
	Flagged    int64            `json:"flagged"`
	Tasks      int              `json:"tasks"`
	MeanReward *stats.Estimate  `json:"mean_reward,omitempty"`
	MeanOfAll  *stats.Estimate  `json:"mean_reward_unscored_as_zero,omitempty"`
	PassAt     []stats.PassAt   `json:"pass_at_k" nullable:"false"`
	Verdicts   map[string]int64 `json:"verdicts" doc:"A row that was not scored counts under its status."`
	Flags      map[string]int64 `json:"flags"`
	Rewards    Histogram        `json:"rewards"`
	Ended      Histogram        `json:"ended" doc:"When rollouts ended, in milliseconds since 1970."`
}

// Histogram counts values in bins of equal width. The last includes To.
type Histogram struct {
	From   float64 `json:"from"`
	To     float64 `json:"to"`
	Counts []int64 `json:"counts" nullable:"false"`
}

func (h *Histogram) add(value float64) {
	// Halves keep absurd rewards from overflowing, and the nudge keeps 0.3 out of the bin below.
	share := (value/2 - h.From/2) / (h.To/2 - h.From/2)
	h.Counts[max(0, min(len(h.Counts)-1, int(share*float64(len(h.Counts))+1e-9)))]++
}

// Overview describes the job as a whole. The caller must not change it.
func (x *Index) Overview() Overview {
	if x.overview == nil {
		x.overview = x.survey()
	}
	o := *x.overview
	o.Coverage = x.coverage()
	return o
}

func (x *Index) survey() *Overview {
	r := x.tally.Report()
	o := &Overview{
		Rows: r.Rollouts, Scored: r.Scored, Passed: r.Passed, Tasks: r.Tasks, MeanReward: r.MeanReward, PassAt: r.PassAt,
		MeanOfAll: r.MeanRewardUnscoredAsZero, Verdicts: map[string]int64{}, Flags: map[string]int64{},
		Rewards: Histogram{To: 1, Counts: make([]int64, rewardBins)}, Ended: Histogram{Counts: []int64{}},
	}
	byKind := make([]int64, len(x.kinds.values))
	first, last := int64(math.MaxInt64), int64(0)
	for c := range x.cells {
		byKind[c.kind]++
		if c.scored() {
			o.Rewards.From, o.Rewards.To = min(o.Rewards.From, c.reward), max(o.Rewards.To, c.reward)
		}
		if c.ended > 0 {
			first, last = min(first, c.ended), max(last, c.ended)
		}
	}
	if last > 0 {
		// Bins that hold only a row or two would show noise.
		bins := max(timeBins/4, min(timeBins, o.Rows/8))
		o.Ended = Histogram{From: float64(first), To: float64(max(last, first+1000)), Counts: make([]int64, bins)}
	}
	for c := range x.cells {
		if c.scored() {
			o.Rewards.add(c.reward)
		}
		if c.ended > 0 {
			o.Ended.add(float64(c.ended))
		}
	}
	for i, k := range x.kinds.values {
		o.Verdicts[k.verdict] += byKind[i]
		for _, flag := range k.flagList() {
			o.Flags[flag] += byKind[i]
		}
		if k.flags != "" {
			o.Flagged += byKind[i]
		}
	}
	return o
}

// Pairing sets two jobs side by side, on the tasks that both scored.
type Pairing struct {
	Coverage
	Tasks       int             `json:"tasks"`
	OtherTasks  int             `json:"other_tasks" doc:"Tasks that one of the jobs lacks, or never scored."`
	A           *stats.Estimate `json:"a,omitempty"`
	B           *stats.Estimate `json:"b,omitempty"`
	Difference  *stats.Estimate `json:"difference,omitempty" doc:"B minus A."`
	BetterTasks int             `json:"better_tasks"`
	WorseTasks  int             `json:"worse_tasks"`
	Better      []stats.Change  `json:"better" nullable:"false" doc:"The 200 greatest gains."`
	Worse       []stats.Change  `json:"worse" nullable:"false" doc:"The 200 greatest losses."`
}

func compare(a, b *Index) Pairing {
	c := stats.Compare(&a.tally, &b.tally)
	return Pairing{
		Coverage: Coverage{a.pending + b.pending, a.leftOut + b.leftOut},
		Tasks:    c.Tasks, OtherTasks: len(c.OnlyInA) + len(c.OnlyInB) + len(c.UnscoredTasks), A: c.A, B: c.B, Difference: c.Difference,
		BetterTasks: len(c.Better), WorseTasks: len(c.Worse),
		Better: c.Better[:min(len(c.Better), keptChanges)], Worse: c.Worse[:min(len(c.Worse), keptChanges)],
	}
}
