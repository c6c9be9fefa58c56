// Package rescore grades the rows of an earlier job again, without its agent.
package rescore

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"slices"
	"sort"
	"sync"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

// openParts are kept in memory. Work comes nearly in order, so few are needed.
const openParts = 4

// Job has one rollout for each old row, in the order of the parts. It is a
// worker.PlanReader, and is safe for concurrent use.
type Job struct {
	// Digest changes with the job's plan and with the old rows.
	Digest   string
	Rollouts int64
	// Ungradable counts the rows that the job's tasks rule out, and Reason is why for the first.
	Ungradable int64
	Reason     string

	plans  *plan.Reader
	plan   string
	tasks  map[string]int64
	parts  []string
	starts []int64 // the index of each part's first row

	mu   sync.Mutex
	open []openPart // the least recently used first
}

type openPart struct {
	number int
	rows   func() ([]tasks.Result, error)
}

// Open matches the rows of results with the tasks of the plan that digest names.
func Open(ctx context.Context, results datasets.Results, plans *plan.Reader, digest string) (*Job, error) {
	j := &Job{plans: plans, plan: digest, parts: results.Parts}
	var err error
	if j.tasks, err = plans.FirstRollouts(ctx, digest); err != nil {
		return nil, err
	}
	for _, err := range results.Rewards() { // which refuses a copied part
		if err != nil {
			return nil, err
		}
	}
	hash := sha256.New()
	hash.Write([]byte("rescore\x00" + digest))
	for _, part := range j.parts {
		j.starts = append(j.starts, j.Rollouts)
		for row, err := range datasets.ReadPartRewards(part) {
			var rollout tasks.Rollout
			if err = errors.Join(err, ctx.Err()); err == nil {
				rollout, err = j.taskOf(ctx, row)
			}
			if err != nil {
				return nil, err
			}
			if reason := j.ruledOut(rollout.Task); reason != "" {
				if j.Ungradable++; j.Ungradable == 1 {
					j.Reason = reason
				}
			}
			hash.Write([]byte("\x00" + row.JobID + "\x00" + row.RolloutID + "\x00" + row.Status))
			j.Rollouts++
		}
	}
	j.Digest = fmt.Sprintf("sha256:%x", hash.Sum(nil))
	return j, nil
}

func (j *Job) taskOf(ctx context.Context, row tasks.Result) (tasks.Rollout, error) {
	index, ok := j.tasks[row.TaskID]
	if !ok {
		return tasks.Rollout{Task: &tasks.Task{ID: row.TaskID}}, nil
	}
	return j.plans.Rollout(ctx, j.plan, "", index)
}

func (j *Job) ruledOut(task *tasks.Task) string {
	if _, ok := j.tasks[task.ID]; !ok {
		return fmt.Sprintf("the job no longer has task %q", task.ID)
	}
	if len(task.Steps) > 0 {
		return fmt.Sprintf("task %q has steps, and a row does not keep the work of each", task.ID)
	}
	for _, score := range append([]tasks.Score{task.Score}, task.Score.Parts...) {
		if score.InPlace() {
			return fmt.Sprintf("task %q is graded in the agent's own sandbox (`sandbox: same`), which is gone", task.ID)
		}
	}
	return ""
}

// row reads the old row at index.
func (j *Job) row(index int64) (tasks.Result, error) {
	number := sort.Search(len(j.starts), func(i int) bool { return j.starts[i] > index }) - 1
	if number < 0 || index >= j.Rollouts {
		return tasks.Result{}, fmt.Errorf("there is no old row %d", index)
	}
	part := openPart{number, sync.OnceValues(func() ([]tasks.Result, error) { return datasets.ReadWholePart(j.parts[number]) })}
	j.mu.Lock()
	if i := slices.IndexFunc(j.open, func(p openPart) bool { return p.number == number }); i >= 0 {
		part = j.open[i]
		j.open = slices.Delete(j.open, i, i+1)
	} else if len(j.open) == openParts {
		j.open = slices.Delete(j.open, 0, 1)
	}
	j.open = append(j.open, part)
	j.mu.Unlock()

	rows, err := part.rows()
	if err != nil {
		return tasks.Result{}, err
	}
	if offset := index - j.starts[number]; offset < int64(len(rows)) {
		return rows[offset], nil
	}
	return tasks.Result{}, fmt.Errorf("%s changed while it was read", j.parts[number])
}

// Rollout returns the stored work at index, with its task as the job has it now.
func (j *Job) Rollout(ctx context.Context, _, jobID string, index int64) (tasks.Rollout, error) {
	old, err := j.row(index)
	if err != nil {
		return tasks.Rollout{}, err
	}
	r, err := j.taskOf(ctx, old)
	if err != nil {
		return r, err
	}
	task := *r.Task
	task.Metadata = old.Metadata
	r.JobID, r.Index, r.ID, r.Sample, r.Seed = jobID, index, old.RolloutID, old.Sample, old.Seed
	r.Task, r.Stored = &task, &tasks.StoredWork{Completion: old.Completion, Patch: old.Patch}
	// The time is for the task's solution, should it run as a control.
	idle := tasks.Agent{Kind: tasks.AgentNop}
	if r.Agent != nil {
		idle.WallTime = r.Agent.WallTime
	}
	r.Agent = &idle
	return r, nil
}
