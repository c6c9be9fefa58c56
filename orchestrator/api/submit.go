package api

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"mime"
	"net/http"

	"github.com/danielgtaylor/huma/v2"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/tasks"
)

// JobRequest submits either a job file that names no other file, or a plan that was compiled and uploaded.
type JobRequest struct {
	Job         string `json:"job,omitempty" doc:"The text of a job file that names no path and no variable of the host."`
	Plan        string `json:"plan,omitempty" pattern:"^sha256:[0-9a-f]{64}$" doc:"The digest of a compiled plan, in place of job."`
	Source      string `json:"source,omitempty" doc:"With plan: the job file, to be kept as _job.yaml."`
	SourceBlob  string `json:"source_blob,omitempty" pattern:"^sha256:[0-9a-f]{64}$" doc:"In place of source: the digest under which it was uploaded."`
	Priority    int    `json:"priority,omitempty" minimum:"-100" maximum:"100"`
	Concurrency int    `json:"concurrency,omitempty" minimum:"0" maximum:"1000000" doc:"The most rollouts at once; 0 sets no bound."`
	Key         string `json:"idempotency_key,omitempty" maxLength:"256" doc:"The same job with the same key is submitted only once."`
}

// Submitted is a job, with what its file was warned of.
type Submitted struct {
	orchestrator.Status
	Warnings []string `json:"warnings,omitempty"`
}

type submitInput struct {
	Priority    int    `query:"priority" minimum:"-100" maximum:"100"`
	Concurrency int    `query:"concurrency" minimum:"0" maximum:"1000000"`
	QueryKey    string `query:"idempotency_key" maxLength:"256"`
	HeaderKey   string `header:"Idempotency-Key" maxLength:"256"`
	ContentType string `header:"Content-Type" hidden:"true"`
	RawBody     []byte `contentType:"application/yaml"`
}

type submitOutput struct {
	Status   int
	Location string `header:"Location"`
	Body     Submitted
}

func (s *server) addSubmit() {
	r := rule{role: access.User, maxBody: s.MaxJobBytes, anyText: true, cost: compilingCost}
	operation(s, "POST /v1/jobs", "submitJob", "Submit a job", r, s.submit,
		succeedsWith(http.StatusCreated), func(op *huma.Operation) {
			op.SkipValidateBody = true // it may be YAML
			op.RequestBody = &huma.RequestBody{Content: jsonOf[JobRequest](s)}
			op.Responses = map[string]*huma.Response{
				"200":     {Description: "The job that this key submitted before", Content: jsonOf[Submitted](s)},
				"default": problemResponse(s),
			}
		})
}

func (s *server) submit(ctx context.Context, in *submitInput) (*submitOutput, error) {
	request, err := s.readRequest(in)
	if err != nil {
		return nil, err
	}
	who := access.From(ctx)
	submission := orchestrator.Submission{Key: request.Key, Owner: who.User, Priority: request.Priority, Concurrency: request.Concurrency, Quota: who.Quota}
	warnings, err := s.prepare(ctx, request, &submission)
	if err != nil {
		return nil, err
	}
	letGo(ctx) // trainers must not wait for Temporal
	status, created, err := s.Farm.Submit(ctx, submission)
	if err != nil {
		return nil, err
	}
	out := &submitOutput{http.StatusOK, "/v1/jobs/" + status.ID, Submitted{status, warnings}}
	if created {
		out.Status = http.StatusCreated
	}
	describe(ctx, status.ID, "plan "+submission.Plan)
	return out, nil
}

// readRequest takes for YAML whatever is not called JSON, since curl calls a file a form.
func (s *server) readRequest(in *submitInput) (r JobRequest, err error) {
	invalid := func(text string) error { return problem(http.StatusUnprocessableEntity, "%s", text) }
	if kind, _, _ := mime.ParseMediaType(in.ContentType); kind != "application/json" {
		r.Job = string(in.RawBody)
	} else if err := s.decode(in.RawBody, &r); err != nil {
		return r, err
	}
	switch {
	case (r.Job == "") == (r.Plan == ""):
		return r, invalid("give either job, the text of a job file, or plan, the digest of a compiled one")
	case r.Job != "" && r.Source+r.SourceBlob != "":
		return r, invalid("source and source_blob go with plan; leave them out")
	case r.Source != "" && r.SourceBlob != "":
		return r, invalid("give source or source_blob, not both")
	case !merge(&r.Key, in.QueryKey) || !merge(&r.Key, in.HeaderKey):
		return r, invalid("the request has two different idempotency keys; give one")
	case !merge(&r.Priority, in.Priority) || !merge(&r.Concurrency, in.Concurrency):
		return r, invalid("the query and the body differ on priority or concurrency; give each once")
	}
	return r, nil
}

// merge fills in a value that may be given in two places, and reports whether they agree.
func merge[T comparable](value *T, other T) bool {
	*value = cmp.Or(*value, other)
	return *value == cmp.Or(other, *value)
}

func (s *server) decode(data []byte, request *JobRequest) error {
	var shape jsonio.Shape
	_, _ = shape.Write(data)
	if err := budget.Check(shape, int64(len(data))); err != nil {
		return tooCostly(err)
	}
	var parsed any
	if err := json.Unmarshal(data, &parsed); err != nil {
		return problem(http.StatusBadRequest, "the body is not JSON (%v); send a job file as application/yaml", err)
	}
	var result huma.ValidateResult
	huma.Validate(s.huma.OpenAPI().Components.Schemas, schemaOf[JobRequest](s), huma.NewPathBuffer([]byte("body"), len("body")), huma.ModeWriteToServer, parsed, &result)
	if len(result.Errors) == 0 {
		if err := json.Unmarshal(data, request); err != nil {
			result.Errors = append(result.Errors, err)
		}
	}
	if len(result.Errors) > 0 {
		return huma.Error422UnprocessableEntity(`a JSON body is {"job": "TEXT"} or {"plan": "DIGEST"}, with options`, result.Errors...)
	}
	return nil
}

// prepare fills in the plan and its source, once all that the plan needs is the user's own.
func (s *server) prepare(ctx context.Context, r JobRequest, submission *orchestrator.Submission) (warnings []string, err error) {
	own := s.uploadsOf(ctx)
	submission.Plan, submission.Source = r.Plan, []byte(cmp.Or(r.Job, r.Source))
	if r.Job != "" {
		compiled, err := datasets.CompileText(ctx, "job.yaml", submission.Source, own)
		if errors.As(err, new(*tasks.InputError)) {
			return nil, problem(http.StatusUnprocessableEntity, "%v", err)
		} else if err != nil {
			return nil, err
		}
		submission.Plan, warnings = compiled.Digest, compiled.Warnings
	}
	if _, err = plan.Check(ctx, own, submission.Plan); errors.Is(err, plan.ErrInvalid) {
		return nil, problem(http.StatusUnprocessableEntity, "%v", err)
	}
	if err == nil && r.SourceBlob != "" {
		submission.Source, err = s.readSource(ctx, own, r.SourceBlob)
	}
	return warnings, err
}

func (s *server) readSource(ctx context.Context, own uploads, digest string) ([]byte, error) {
	f, err := own.Open(ctx, digest)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, problem(http.StatusUnprocessableEntity, "source_blob has not been uploaded; PUT it to /v1/blobs/%s", digest)
	} else if err != nil {
		return nil, err
	}
	defer func() { _ = f.Close() }()
	var source bytes.Buffer
	n, err := source.ReadFrom(io.LimitReader(f, s.MaxJobBytes+1))
	if n > s.MaxJobBytes {
		return nil, problem(http.StatusRequestEntityTooLarge, "the job file is larger than the %d bytes that this farm takes; move its tasks to a dataset", s.MaxJobBytes)
	}
	return source.Bytes(), err
}
