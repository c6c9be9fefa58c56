package api

import (
	"context"
	"errors"
	"io/fs"
	"net/http"

	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/browse"
	"github.com/rollfarm/rollfarm/orchestrator/web"
)

// indexBytes bounds the memory that the indexes of all jobs take.
const indexBytes = 1 << 30

// Visitor is who asks. Without a token that is nobody, unless the farm needs none.
type Visitor struct {
	User string      `json:"user"`
	Role access.Role `json:"role"`
}

type gridInput struct {
	ID string `path:"id"`
	browse.Query
}

type rolloutInput struct {
	ID      string `path:"id"`
	Rollout string `path:"rollout"`
}

type pairInput struct {
	ID    string `path:"id"`
	Other string `path:"other"`
}

// browser serves the dashboard's data.
type browser struct {
	*server
	library *browse.Library
}

func (s *server) addDashboard() {
	b, read := browser{s, browse.NewLibrary(indexBytes)}, rule{role: access.Viewer, cost: readingCost, target: "id"}
	s.handle("GET /{$}", rule{anyone: true}, web.Handler())
	operation(s, "GET /v1/whoami", "getVisitor", "Say whose token this is", rule{anyone: true}, func(ctx context.Context, _ *struct{}) (*reply[Visitor], error) {
		who := access.From(ctx)
		return &reply[Visitor]{Visitor{who.User, who.Role}}, nil
	})
	operation(s, "GET /v1/jobs/{id}/overview", "getOverview", "Get a job's estimates and histograms", read, b.overview)
	operation(s, "GET /v1/jobs/{id}/grid", "getGrid", "Get a page of a job's tasks, with their rollouts", read, b.grid)
	operation(s, "GET /v1/jobs/{id}/rollouts/{rollout}", "getRollout", "Get a rollout's row, transcript and trace", read, b.rollout)
	operation(s, "GET /v1/jobs/{id}/compare/{other}", "compareJobs", "Pair two jobs by task", read, b.compare)
}

// find returns a job that the principal may see.
func (b browser) find(ctx context.Context, id string) (browse.Job, error) {
	job, err := b.job(ctx, id)
	if err != nil {
		return browse.Job{}, err
	}
	return browse.Job{ID: job.ID, Results: b.Farm.Results(job.ID), Generation: job.Generation, Sealed: job.Summary != nil}, nil
}

func (b browser) overview(ctx context.Context, in *jobInput) (*reply[browse.Overview], error) {
	job, err := b.find(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	overview, err := b.library.Overview(ctx, job)
	return &reply[browse.Overview]{overview}, err
}

func (b browser) grid(ctx context.Context, in *gridInput) (*reply[browse.Grid], error) {
	job, err := b.find(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	grid, err := b.library.Grid(ctx, job, in.Query)
	return &reply[browse.Grid]{grid}, err
}

func (b browser) rollout(ctx context.Context, in *rolloutInput) (*reply[browse.Detail], error) {
	job, err := b.find(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	detail, err := b.library.Rollout(ctx, job, in.Rollout)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, problem(http.StatusNotFound, "job %s has no row for rollout %q; one that has just ended gets its row within seconds", job.ID, access.Redact(in.Rollout))
	}
	return &reply[browse.Detail]{detail}, err
}

func (b browser) compare(ctx context.Context, in *pairInput) (*reply[browse.Pairing], error) {
	first, err := b.find(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	second, err := b.find(ctx, in.Other)
	if err != nil {
		return nil, err
	}
	pairing, err := b.library.Compare(ctx, first, second)
	return &reply[browse.Pairing]{pairing}, err
}
