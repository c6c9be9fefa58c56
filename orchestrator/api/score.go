package api

import (
	"bufio"
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"github.com/danielgtaylor/huma/v2"
	"github.com/danielgtaylor/huma/v2/adapters/humago"

	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/lane"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
)

// ScoreResults is the answer to a ScoreRequest, in the order of its items.
type ScoreResults struct {
	Results []map[string]any `json:"results" nullable:"false" doc:"Each has the columns of a job's results, its item's index, and step."`
}

type scoreInput struct {
	Key    string `header:"Idempotency-Key"`
	Accept string `header:"Accept" hidden:"true"`
	StreamedBody
}

func (s *server) addLane() {
	if s.Tasksets != nil {
		s.addTasksets()
	}
	if s.Lane == nil {
		return
	}
	s.addRunCode()
	// The lane bounds what each user has waiting, in place of a rate.
	r := rule{role: access.User, maxBody: lane.MaxBody, streamed: true, unmetered: true, quiet: true}
	operation(s, "POST /v1/score", "score", "Score completions, ahead of jobs", r, s.score,
		func(op *huma.Operation) {
			op.Responses = map[string]*huma.Response{"default": problemResponse(s), "200": {
				Description: "A result for each item",
				Content:     map[string]*huma.MediaType{"application/json": {Schema: schemaOf[ScoreResults](s)}, "application/x-ndjson": {}},
			}}
		})
	describeBody(s.huma.OpenAPI().Paths["/v1/score"].Post, schemaOf[lane.ScoreRequest](s), "application/json")
}

// laneProblem leaves the farm's own faults as they are.
func laneProblem(err error) error {
	for kind, status := range map[error]int{
		lane.ErrInvalid: http.StatusUnprocessableEntity, lane.ErrKeyReused: http.StatusConflict,
		lane.ErrBusy: http.StatusTooManyRequests, tasksets.ErrNoSet: http.StatusNotFound,
		lane.ErrTooLarge: http.StatusRequestEntityTooLarge,
	} {
		if errors.Is(err, kind) {
			return problem(status, "%v", err)
		}
	}
	return err
}

func (s *server) score(ctx context.Context, in *scoreInput) (*huma.StreamResponse, error) {
	call, err := s.Lane.Accept(ctx, access.From(ctx), in.body, in.Key)
	if err != nil {
		return nil, laneProblem(err)
	}
	return &huma.StreamResponse{Body: func(c huma.Context) {
		defer call.Close()
		_, w := humago.Unwrap(c)
		if call.Streams() || strings.Contains(in.Accept, "application/x-ndjson") {
			streamScores(ctx, w, call)
		} else if err := writeScores(ctx, w, call); err != nil {
			writeProblem(w, s.asProblem(ctx, err))
		}
	}}, nil
}

func writeScores(ctx context.Context, w http.ResponseWriter, call *lane.Call) error {
	results := make([]lane.Result, call.Len())
	if err := call.Score(ctx, func(r lane.Result) { results[r.Index] = r }); err != nil {
		return err
	}
	const start, end = `{"results":[`, "]}\n"
	size := int64(len(start) + len(end) + max(0, len(results)-1))
	for _, r := range results {
		size += r.Size
	}
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Content-Length", strconv.FormatInt(size, 10)) // so that an answer cut short shows
	out := bufio.NewWriterSize(w, int(min(size, 64<<10)))
	_, _ = out.WriteString(start)
	for i, r := range results {
		_, _ = out.WriteString(","[:min(i, 1)])
		_, _ = out.ReadFrom(r)
	}
	_, _ = out.WriteString(end)
	_ = out.Flush()
	return nil
}

// streamScores lets a slow reader hold up no worker.
func streamScores(ctx context.Context, w http.ResponseWriter, call *lane.Call) {
	ended := make(chan lane.Result, call.Len())
	var err error
	go func() {
		defer close(ended)
		err = call.Score(ctx, func(r lane.Result) { ended <- r })
	}()
	w.Header().Set("Content-Type", "application/x-ndjson")
	_ = http.NewResponseController(w).Flush()
	for r := range ended {
		_, _ = io.Copy(w, io.MultiReader(r, strings.NewReader("\n")))
		if len(ended) == 0 {
			_ = http.NewResponseController(w).Flush()
		}
	}
	if err != nil {
		panic(http.ErrAbortHandler) // so that the stream does not look whole
	}
}
