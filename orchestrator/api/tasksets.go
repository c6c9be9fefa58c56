package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	maxTasksetBytes = 256 << 20
	// maxCompiledBytes bounds a set with its defaults written out in each task.
	maxCompiledBytes = 4 * maxTasksetBytes
)

// TasksetPlan registers a plan that was compiled and uploaded.
type TasksetPlan struct {
	Plan string `json:"plan" pattern:"^sha256:[0-9a-f]{64}$"`
}

// Registered is a task set, with what its tasks were warned of.
type Registered struct {
	tasksets.Taskset
	Warnings []string `json:"warnings,omitempty"`
}

// TasksetList has the latest version of each of a user's sets.
type TasksetList struct {
	Tasksets []tasksets.Taskset `json:"tasksets" nullable:"false"`
}

type putTasksetInput struct {
	Name string `path:"name" pattern:"^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$"`
	StreamedBody
}

type putTasksetOutput struct {
	Status int
	Body   Registered
}

func (s *server) addTasksets() {
	put := rule{role: access.User, maxBody: maxTasksetBytes, anyText: true, cost: compilingCost, target: "name"}
	operation(s, "PUT /v1/tasksets/{name}", "putTaskset", "Register tasks under a name", put, s.putTaskset,
		succeedsWith(http.StatusCreated))
	describeBody(s.huma.OpenAPI().Paths["/v1/tasksets/{name}"].Put,
		&huma.Schema{Description: `A list of tasks or rows; {"tasks": [...]} with their defaults; or {"plan": DIGEST}.`}, "application/json", "application/yaml", "application/x-ndjson")
	operation(s, "GET /v1/tasksets/{name}", "getTaskset", "Describe a task set, by NAME or NAME@DIGEST", rule{role: access.User, target: "name"},
		func(ctx context.Context, in *struct {
			Name string `path:"name"`
		}) (*reply[tasksets.Taskset], error) {
			set, err := s.Tasksets.Get(ctx, access.From(ctx).User, in.Name)
			return &reply[tasksets.Taskset]{set}, laneProblem(err)
		})
	operation(s, "GET /v1/tasksets", "listTasksets", "List your task sets", rule{role: access.User},
		func(ctx context.Context, _ *struct{}) (*reply[TasksetList], error) {
			sets, err := s.Tasksets.List(ctx, access.From(ctx).User)
			return &reply[TasksetList]{TasksetList{sets}}, err
		})
}

func (s *server) putTaskset(ctx context.Context, in *putTasksetInput) (*putTasksetOutput, error) {
	compiled, err := s.compileSet(ctx, in.body.(receivedBody))
	if errors.As(err, new(*tasks.InputError)) || errors.Is(err, plan.ErrInvalid) {
		return nil, problem(http.StatusUnprocessableEntity, "%v", err)
	} else if err != nil {
		return nil, err
	}
	set, changed, err := s.Tasksets.Put(ctx, access.From(ctx).User, in.Name, compiled.Digest)
	describe(ctx, in.Name, "plan "+compiled.Digest)
	out := &putTasksetOutput{http.StatusOK, Registered{set, compiled.Warnings}}
	if changed {
		out.Status = http.StatusCreated
	}
	return out, err
}

func (s *server) compileSet(ctx context.Context, received receivedBody) (compiled datasets.Compiled, err error) {
	body, err := scratch.ReadAll(received.SectionReader)
	if err != nil {
		return compiled, err
	}
	own, uploaded := s.uploadsOf(ctx), TasksetPlan{}
	if len(body) < 1024 && json.Unmarshal(body, &uploaded) == nil && uploaded.Plan != "" {
		compiled.Digest = uploaded.Plan
	} else if compiled, err = datasets.CompileSet(ctx, body, &rationed{own, maxCompiledBytes}); err != nil {
		return compiled, err
	}
	_, err = plan.Check(ctx, own, compiled.Digest)
	return compiled, err
}

// rationed is a sink that takes only so many bytes.
type rationed struct {
	blob.Sink
	room int64
}

func (r *rationed) Put(ctx context.Context, content io.Reader) (string, int64, error) {
	if r.room < 0 {
		return "", 0, problem(http.StatusRequestEntityTooLarge, "with its defaults written out, the set passes %d MiB; send it with `rollfarm taskset`", maxCompiledBytes>>20)
	}
	digest, size, err := r.Sink.Put(ctx, content)
	r.room -= size
	return digest, size, err
}
