// Package audit finds out whether a job's rewards can be trusted, by trying
// its tasks in real sandboxes.
package audit

import (
	"cmp"
	"context"
	"iter"
	"slices"
	"sync"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
)

// The checks.
const (
	Solution = "solution"
	Nothing  = "nothing"
	Repeats  = "repeats"
	Cheats   = "cheats"
	// GradedCode is what no script or suite can rule out: the code that it runs may cheat.
	GradedCode = "graded-code"
	Hidden     = "hidden"
	History    = "history"
)

// Checks lists every check, in the order of a report.
var Checks = []string{Solution, Nothing, Repeats, Cheats, GradedCode, Hidden, History}

// The outcomes of a check.
const (
	Passed  = "passed"
	Failed  = "failed"
	Skipped = "skipped"
)

// DefaultRepeats all pass once in 1,024 times, for a test that passes half the time.
const DefaultRepeats = 10

const (
	reportVersion = 1
	// batchSize tasks are held at once. Those of one environment share a search of its image.
	batchSize = 512
)

// Auditor checks one job, once.
type Auditor struct {
	Runner worker.RolloutRunner
	// Snapshots may be nil if no task needs a sandbox.
	Snapshots worker.Snapshots
	Blobs     blob.Source
	// TempDir holds copies of repositories; empty means the system's.
	TempDir string
	// Slots is how many sandboxes run at once.
	Slots   int
	Repeats int
	// Skip names checks to leave out.
	Skip []string
	// OnTask, if set, hears of each task that is done, on any goroutine.
	OnTask func()

	slots chan struct{}
}

// Report is the outcome of every task, in the job's order.
type Report struct {
	Version int  `json:"version"`
	OK      bool `json:"ok"`
	// Findings counts those of all tasks.
	Findings int          `json:"findings"`
	Tasks    []TaskReport `json:"tasks"`
}

// TaskReport is the outcome of one task.
type TaskReport struct {
	TaskID string `json:"task_id"`
	// Checks maps each check to its outcome.
	Checks map[string]string `json:"checks"`
	// Findings fail their checks. Notes are worth knowing, and fail nothing.
	Findings []Finding `json:"findings"`
	Notes    []Finding `json:"notes"`
}

// Finding is what a check saw, and what to do about it. Detail may come from a guest.
type Finding struct {
	Check  string `json:"check"`
	Detail string `json:"detail"`
	Advice string `json:"advice"`
}

// Run checks the tasks of rollouts, which has one for each. It fails only if that does, or ctx ends.
func (a *Auditor) Run(ctx context.Context, rollouts iter.Seq2[tasks.Rollout, error]) (Report, error) {
	a.slots = make(chan struct{}, max(1, a.Slots))
	report := Report{Version: reportVersion}
	var batch []*subject
	flush := func() {
		a.planSearches(ctx, batch)
		var running sync.WaitGroup
		open := make(chan struct{}, cap(a.slots))
		for _, s := range batch {
			open <- struct{}{}
			running.Go(func() {
				defer func() { <-open }()
				if s.check(ctx); a.OnTask != nil {
					a.OnTask()
				}
			})
		}
		running.Wait()
		for _, s := range batch {
			report.Tasks, report.Findings = append(report.Tasks, s.report), report.Findings+len(s.report.Findings)
		}
		batch = nil
	}
	for rollout, err := range rollouts {
		if err = cmp.Or(err, ctx.Err()); err != nil {
			return report, err
		}
		if batch = append(batch, newSubject(a, rollout)); len(batch) == batchSize {
			flush()
		}
	}
	flush()
	report.OK = report.Findings == 0
	return report, ctx.Err()
}

func (a *Auditor) wants(check string) bool { return !slices.Contains(a.Skip, check) }

// hold waits for a slot.
func (a *Auditor) hold() (release func()) {
	a.slots <- struct{}{}
	return func() { <-a.slots }
}

// run gives an error row, as a worker would, once the farm has failed three times.
func (a *Auditor) run(ctx context.Context, rollout tasks.Rollout) (row tasks.Result) {
	defer a.hold()()
	var err error
	for rollout.Attempt = 1; rollout.Attempt <= 3 && ctx.Err() == nil; rollout.Attempt++ {
		committed := false
		err = a.Runner.Run(ctx, rollout, func(result tasks.Result) error { row, committed = result, true; return nil })
		if committed {
			return row
		}
	}
	row.Status, row.Error = tasks.StatusError, "the runner gave no result"
	if err != nil {
		row.Error = err.Error()
	}
	return row
}

// runAll runs the rollouts side by side.
func (a *Auditor) runAll(ctx context.Context, rollouts []tasks.Rollout) []tasks.Result {
	rows := make([]tasks.Result, len(rollouts))
	var running sync.WaitGroup
	for i, rollout := range rollouts {
		running.Go(func() { rows[i] = a.run(ctx, rollout) })
	}
	running.Wait()
	return rows
}
