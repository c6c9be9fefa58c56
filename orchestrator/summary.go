package orchestrator

import (
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// SummaryFile is the name of the file that seals a job's folder.
const SummaryFile = "_summary.json"

const (
	summaryVersion = 1
	keptErrors     = 5
	keptErrorBytes = 1000
)

// Tally describes some rows in bounded space.
type Tally struct {
	tasks.Counts
	Statuses map[string]int64 `json:"statuses"`
	Verdicts map[string]int64 `json:"verdicts"`
	Runtimes map[string]int64 `json:"runtimes"`
	// AgentFailures counts agents that met a limit or exited with other than 0, by how.
	AgentFailures map[string]int64 `json:"agent_failures"`
	// Emulated counts the rows that ran without hardware virtualisation.
	Emulated int64 `json:"emulated"`
	// Errors holds the first few distinct ones, shortened.
	Errors []string `json:"errors"`
}

func (t *Tally) add(row tasks.Result) {
	t.Add(row)
	increase(&t.Statuses, row.Status, 1)
	increase(&t.Verdicts, row.Verdict, 1)
	increase(&t.Runtimes, row.Runtime, 1)
	ending := row.AgentStatus
	if ending == "exited" {
		ending = ""
		if row.ExitCode != nil && *row.ExitCode != 0 {
			ending = fmt.Sprint("exited with ", *row.ExitCode)
		}
	}
	increase(&t.AgentFailures, ending, 1)
	if row.Emulated {
		t.Emulated++
	}
	t.note(row.Error)
}

func (t *Tally) merge(other Tally) {
	t.Merge(other.Counts)
	for to, from := range map[*map[string]int64]map[string]int64{
		&t.Statuses: other.Statuses, &t.Verdicts: other.Verdicts, &t.Runtimes: other.Runtimes, &t.AgentFailures: other.AgentFailures,
	} {
		for key, n := range from {
			increase(to, key, n)
		}
	}
	t.Emulated += other.Emulated
	for _, message := range other.Errors {
		t.note(message)
	}
}

func shorten(message string) string {
	if len(message) > keptErrorBytes {
		return strings.ToValidUTF8(message[:keptErrorBytes-len("...")], "") + "..."
	}
	return message
}

func (t *Tally) note(message string) {
	if message = shorten(message); message != "" && len(t.Errors) < keptErrors && !slices.Contains(t.Errors, message) {
		t.Errors = append(t.Errors, message)
	}
}

func increase(counts *map[string]int64, key string, n int64) {
	if *counts == nil {
		*counts = map[string]int64{}
	}
	if key != "" {
		(*counts)[key] += n
	}
}

// Summary describes a sealed job.
type Summary struct {
	Version  int    `json:"version"`
	JobID    string `json:"job_id"`
	Name     string `json:"name"`
	Plan     string `json:"plan"`
	Rollouts int64  `json:"rollouts"`
	// Generation counts the job's retries.
	Generation int64 `json:"generation"`
	Tally
	// MeanReward is over the scored rows, and nil if there are none.
	MeanReward *float64 `json:"mean_reward"`
	// MeanRewardUnscoredAsZero is over all rows, as leaderboards count.
	MeanRewardUnscoredAsZero *float64  `json:"mean_reward_unscored_as_zero,omitempty"`
	FinishedAt               time.Time `json:"finished_at"`
}

// WithMeans returns the summary with the means that follow from its counts, which a stored one may lack.
func (s Summary) WithMeans() Summary {
	if s.Scored > 0 {
		s.MeanReward = new(s.RewardSum / float64(s.Scored))
	}
	if s.Rollouts > 0 {
		s.MeanRewardUnscoredAsZero = new(s.RewardSum / float64(s.Rollouts))
	}
	return s
}

func (p *Published) writeSummary(ctx context.Context) (Summary, error) {
	s := Summary{
		Version: summaryVersion, JobID: p.job.ID, Name: p.job.Name, Plan: p.job.Plan, Rollouts: p.job.Rollouts, Generation: p.job.Generation,
		Tally: Tally{Verdicts: map[string]int64{}, Runtimes: map[string]int64{}, Errors: []string{}}, FinishedAt: time.Now().UTC(),
	}
	s.merge(p.Tally)
	s = s.WithMeans()
	data, err := json.MarshalIndent(s, "", "  ")
	if err == nil {
		err = p.results.Replace(ctx, SummaryFile, store.Bytes(append(data, '\n')))
	}
	if err != nil {
		return s, fmt.Errorf("write the summary: %w", err)
	}
	return s, nil
}

// ReadSummary reads the summary of the sealed job in results.
func ReadSummary(ctx context.Context, results store.Store) (Summary, error) {
	var s Summary
	path := pathOf(results, SummaryFile)
	data, err := store.ReadAll(ctx, results, SummaryFile)
	if err != nil {
		return s, err
	}
	if err := json.Unmarshal(data, &s); err != nil {
		return s, fmt.Errorf("read %s: %w", path, err)
	}
	if s.Version != summaryVersion {
		return s, fmt.Errorf("%s has format version %d and this rollfarm reads %d", path, s.Version, summaryVersion)
	}
	return s, nil
}
