package orchestrator

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/tasks"
)

// The values of Status.State.
const (
	StateWaiting    = "waiting"
	StateRunning    = "running"
	StateCancelling = "cancelling"
	StateFinished   = "finished"
	StateCancelled  = "cancelled"
)

// Status is how a job stands.
type Status struct {
	ID    string `json:"id"`
	Name  string `json:"name"`
	Owner string `json:"owner"`
	Plan  string `json:"plan"`
	State string `json:"state" enum:"waiting,running,cancelling,finished,cancelled"`
	// Reason says why it waits or is stalled.
	Reason      string `json:"reason,omitempty"`
	Priority    int    `json:"priority"`
	Concurrency int    `json:"concurrency"`
	Running     int    `json:"running"`
	Rollouts    int64  `json:"rollouts"`
	Generation  int64  `json:"generation"`
	tasks.Counts
	Submitted time.Time `json:"submitted"`
	// Results is the job's folder, as a path or URL.
	Results string `json:"results"`
	// Summary is set once the job is sealed.
	Summary *Summary `json:"summary,omitempty"`
}

// Get returns a job's status.
func (f *Farm) Get(ctx context.Context, id string) (Status, error) {
	r, err := f.records.get(ctx, id)
	if err != nil {
		return Status{}, err
	}
	return f.describe(ctx, id, r)[0], nil
}

// List returns every job, the newest first.
func (f *Farm) List(ctx context.Context) ([]Status, error) {
	all := f.describe(ctx, "", f.records.where(func(record) bool { return true })...)
	slices.SortFunc(all, func(x, y Status) int { return cmp.Or(y.Submitted.Compare(x.Submitted), cmp.Compare(x.ID, y.ID)) })
	return all, nil
}

// Workers returns the workers that have joined.
func (f *Farm) Workers(ctx context.Context) ([]schedule.WorkerStatus, error) {
	return schedule.Workers(ctx, f.config.Bus)
}

// describe asks the scheduler about the job of that id, or about all if it is empty.
func (f *Farm) describe(ctx context.Context, id string, records ...record) []Status {
	live := map[string]schedule.Progress{}
	unknown := "its workflow is starting; if that lasts, check that Temporal is up"
	if slices.ContainsFunc(records, func(r record) bool { return r.Summary == nil }) {
		all, err := schedule.Jobs(ctx, f.config.Bus, id)
		if err != nil {
			unknown = "no scheduler answers; a server takes over within a lease, once NATS is up"
		}
		for _, p := range all {
			if p.Generation >= live[p.Job].Generation {
				live[p.Job] = p
			}
		}
	}
	statuses := make([]Status, len(records))
	for i, r := range records {
		job, s := r.Job, &statuses[i]
		*s = Status{
			ID: job.ID, Name: job.Name, Owner: job.Terms.Owner, Plan: job.Plan, Priority: job.Terms.Priority, Concurrency: job.Terms.Concurrency,
			Rollouts: job.Rollouts, Generation: job.Generation, Submitted: job.Terms.Submitted, Results: f.Results(job.ID).String(), Summary: r.Summary,
		}
		if p, known := live[job.ID]; r.Summary != nil {
			s.Counts = r.Summary.Counts
		} else if known && p.Generation == job.Generation {
			s.Counts, s.Running, s.Reason = p.Counts, p.Running, p.Reason
		} else {
			s.Reason = unknown
		}
		switch {
		case r.Summary != nil && r.Summary.Statuses[tasks.StatusCancelled] > 0:
			s.State = StateCancelled
		case r.Summary != nil:
			s.State = StateFinished
		case r.Cancelled:
			s.State = StateCancelling
		case s.Reason != "" && s.Running == 0:
			s.State = StateWaiting
		default:
			s.State = StateRunning
		}
	}
	return statuses
}
