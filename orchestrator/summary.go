package orchestrator

import (
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/tasks"
)

// SummaryFile is the name of the file that seals a job's folder.
const SummaryFile = "_summary.json"

const (
	summaryVersion = 1
	keptErrors     = 5
	keptErrorBytes = 1000
)

// Counts are the figures of some rows that a progress bar needs.
type Counts struct {
	Rows      int64   `json:"rows"`
	Scored    int64   `json:"scored"`
	Passed    int64   `json:"passed"`
	RewardSum float64 `json:"reward_sum"`
}

// Merge adds other to c.
func (c *Counts) Merge(other Counts) {
	c.Rows += other.Rows
	c.Scored += other.Scored
	c.Passed += other.Passed
	// JSON cannot hold the infinity that absurd rewards would add up to.
	c.RewardSum = max(-math.MaxFloat64, min(math.MaxFloat64, c.RewardSum+other.RewardSum))
}

func (c *Counts) add(row tasks.Result) {
	one := Counts{Rows: 1}
	if row.Status == tasks.StatusScored && row.Reward != nil {
		one.Scored, one.RewardSum = 1, *row.Reward
	}
	if row.Passed != nil && *row.Passed {
		one.Passed = 1
	}
	c.Merge(one)
}

// Tally describes some rows in bounded space.
type Tally struct {
	Counts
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
	t.Counts.add(row)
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

func (t *Tally) note(message string) {
	if len(message) > keptErrorBytes {
		message = strings.ToValidUTF8(message[:keptErrorBytes-len("...")], "") + "..."
	}
	if message != "" && len(t.Errors) < keptErrors && !slices.Contains(t.Errors, message) {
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
	Tally
	// MeanReward is over the scored rows, and nil if there are none.
	MeanReward *float64  `json:"mean_reward"`
	FinishedAt time.Time `json:"finished_at"`
}

func (p *Published) writeSummary() error {
	s := Summary{
		Version: summaryVersion, JobID: p.job.ID, Name: p.job.Name, Plan: p.job.Plan, Rollouts: p.job.Rollouts,
		Tally: Tally{Verdicts: map[string]int64{}, Runtimes: map[string]int64{}, Errors: []string{}}, FinishedAt: time.Now().UTC(),
	}
	s.merge(p.Tally)
	if s.Scored > 0 {
		s.MeanReward = new(s.RewardSum / float64(s.Scored))
	}
	data, err := json.MarshalIndent(s, "", "  ")
	if err == nil {
		err = atomicfile.WriteBytes(filepath.Join(p.job.Dir, SummaryFile), 0o644, append(data, '\n'))
	}
	if err != nil {
		return fmt.Errorf("write the summary: %w", err)
	}
	return nil
}

// ReadSummary reads the summary of the sealed job in dir.
func ReadSummary(dir string) (Summary, error) {
	var s Summary
	path := filepath.Join(dir, SummaryFile)
	data, err := os.ReadFile(path)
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
