package api

import (
	"context"
	"errors"
	"io/fs"
	"net/http"
	"slices"

	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
)

// JobList is a page of jobs, the newest first.
type JobList struct {
	Jobs []orchestrator.Status `json:"jobs" nullable:"false"`
	Next string                `json:"next,omitempty" doc:"Give this as after, for the next page. The last page has none."`
}

// WorkerList is a farm's workers.
type WorkerList struct {
	Workers []schedule.WorkerStatus `json:"workers" nullable:"false"`
}

type jobInput struct {
	ID string `path:"id"`
}

type listInput struct {
	State []string `query:"state" enum:"waiting,running,cancelling,finished,cancelled" doc:"Only jobs in one of these states."`
	Owner string   `query:"owner" doc:"Only this user's jobs."`
	Name  string   `query:"name" doc:"Only jobs of this name."`
	Limit int      `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	After string   `query:"after" doc:"The next of the page before."`
}

func (s *server) addJobs() {
	read, change := rule{role: access.Viewer, target: "id"}, rule{role: access.User, target: "id"}
	operation(s, "GET /v1/jobs", "listJobs", "List jobs, the newest first", read, s.listJobs)
	operation(s, "GET /v1/jobs/{id}", "getJob", "Get a job's state and counts", read, s.onJob(nil))
	operation(s, "POST /v1/jobs/{id}/cancel", "cancelJob", "Cancel a job", change, s.onJob(Farm.Cancel))
	operation(s, "POST /v1/jobs/{id}/retry", "retryJob", "Run the unscored rollouts of a job that has ended", change, s.onJob(Farm.Retry))
	operation(s, "GET /v1/workers", "listWorkers", "List workers", rule{role: access.Viewer}, s.listWorkers)
}

func (s *server) listWorkers(ctx context.Context, _ *struct{}) (*reply[WorkerList], error) {
	workers, err := s.Farm.Workers(ctx)
	list := WorkerList{Workers: []schedule.WorkerStatus{}}
	for _, worker := range workers {
		if access.From(ctx).Role == access.User {
			worker.LastFault = "" // it may quote another's job
		}
		list.Workers = append(list.Workers, worker)
	}
	return &reply[WorkerList]{list}, err
}

// job returns a job that the principal may see. Another's looks just like one that does not exist.
func (s *server) job(ctx context.Context, id string) (orchestrator.Status, error) {
	status, err := s.Farm.Get(ctx, id)
	if err == nil && !access.From(ctx).Sees(status.Owner) {
		conceal(ctx)
		err = fs.ErrNotExist
	}
	if errors.Is(err, fs.ErrNotExist) {
		return orchestrator.Status{}, problem(http.StatusNotFound, "there is no job %q; `rollfarm jobs` lists them", access.Redact(id))
	}
	return status, err
}

// onJob answers with a job's status, after act if there is one.
func (s *server) onJob(act func(Farm, context.Context, string) (orchestrator.Status, error)) func(context.Context, *jobInput) (*reply[orchestrator.Status], error) {
	return func(ctx context.Context, in *jobInput) (*reply[orchestrator.Status], error) {
		status, err := s.job(ctx, in.ID)
		if err == nil && act != nil {
			status, err = act(s.Farm, ctx, status.ID)
		}
		return &reply[orchestrator.Status]{status}, err
	}
}

func (s *server) listJobs(ctx context.Context, in *listInput) (*reply[JobList], error) {
	all, err := s.Farm.List(ctx)
	if err != nil {
		return nil, err
	}
	who := access.From(ctx)
	if in.After != "" {
		last := slices.IndexFunc(all, func(job orchestrator.Status) bool { return job.ID == in.After && who.Sees(job.Owner) })
		if last < 0 {
			return nil, problem(http.StatusUnprocessableEntity, "after names no job; give the next of the page before")
		}
		all = all[last+1:]
	}
	page := JobList{Jobs: []orchestrator.Status{}}
	for _, job := range all {
		if !who.Sees(job.Owner) || in.Owner != "" && job.Owner != in.Owner || in.Name != "" && job.Name != in.Name ||
			len(in.State) > 0 && !slices.Contains(in.State, job.State) {
			continue
		}
		if len(page.Jobs) == in.Limit {
			page.Next = page.Jobs[in.Limit-1].ID
			break
		}
		page.Jobs = append(page.Jobs, job)
	}
	return &reply[JobList]{page}, nil
}
