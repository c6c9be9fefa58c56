package api

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"time"

	"github.com/danielgtaylor/huma/v2"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/tasks"
)

type streamInput struct {
	ID      string   `path:"id"`
	Cursor  string   `query:"cursor" doc:"The last page's; none at first"`
	Groups  bool     `query:"groups" doc:"Give each task's rows together, once it has them all"`
	Limit   int      `query:"limit" minimum:"1" maximum:"10000" default:"1000" doc:"The most rows, though never less than one group"`
	Wait    float64  `query:"wait" minimum:"0" maximum:"300" doc:"Seconds to wait if there is nothing new"`
	Columns []string `query:"columns" doc:"The columns to give; all by default"`
}

// ResultPage has results or groups, as was asked.
type ResultPage struct {
	Results []json.RawMessage `json:"results" nullable:"false" doc:"Rows, with the columns' names and supersedes"`
	Groups  []Group           `json:"groups" nullable:"false"`
	Cursor  string            `json:"cursor"`
	Done    bool              `json:"done" doc:"The job has ended, and no row is left"`
}

// Group is rows of one task, by sample.
type Group struct {
	TaskID     string            `json:"task_id"`
	Results    []json.RawMessage `json:"results" nullable:"false"`
	Supersedes bool              `json:"supersedes" doc:"A retry has replaced some of its rows"`
}

// keptPage and keptGroup have their rows on disk.
type keptPage struct {
	ResultPage
	Results []jsonio.Raw `json:"results"`
	Groups  []keptGroup  `json:"groups"`
}

type keptGroup struct {
	Group
	Results []jsonio.Raw `json:"results"`
}

func (s *server) addStream() {
	operation(s, "GET /v1/jobs/{id}/results", "readResults", "Read a job's results by cursor, as they come",
		rule{role: access.Viewer, target: "id"}, s.readResults,
		func(op *huma.Operation) {
			op.Responses = map[string]*huma.Response{"200": {Description: "OK", Content: jsonOf[ResultPage](s)},
				"default": problemResponse(s)}
		})
}

func (s *server) readResults(ctx context.Context, in *streamInput) (*huma.StreamResponse, error) {
	encoder, err := datasets.NewRowEncoder(in.Columns)
	if err != nil {
		return nil, problem(http.StatusUnprocessableEntity, "%v", err)
	}
	job, err := s.job(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	kept := &scratch.Spool{Dir: s.SpoolDir}
	page, err := s.Stream.Read(ctx, job.ID, orchestrator.Query{
		Cursor: in.Cursor, Groups: in.Groups, Limit: in.Limit, Wait: time.Duration(in.Wait * float64(time.Second)),
		Hold: func() (func(), error) { return s.Budget.Hold(ctx, access.From(ctx).User, readingCost) },
		Encode: func(row tasks.Result, supersedes bool) (*io.SectionReader, error) {
			object := append(encoder.Object(row), jsonio.Member{Key: "supersedes", Value: supersedes})
			return kept.Add(func(w io.Writer) error { return jsonio.Encode(w, object) })
		},
	})
	if errors.Is(err, orchestrator.ErrCursor) || errors.Is(err, orchestrator.ErrGroupTooLarge) {
		err = problem(http.StatusUnprocessableEntity, "%v", err)
	} else if errors.Is(err, orchestrator.ErrRowsLost) {
		err = problem(http.StatusGone, "%v", err)
	}
	if err != nil {
		kept.Close()
		return nil, err
	}
	return &huma.StreamResponse{Body: func(c huma.Context) {
		defer kept.Close()
		c.SetHeader("Content-Type", "application/json")
		if writeJSON(c.BodyWriter(), pageOf(page, in.Groups)) != nil {
			panic(http.ErrAbortHandler) // or the client would take a part for the whole
		}
	}}, nil
}

func pageOf(page orchestrator.Page, grouped bool) keptPage {
	answer := keptPage{ResultPage{Cursor: page.Cursor, Done: page.Done}, []jsonio.Raw{}, []keptGroup{}}
	for _, group := range page.Groups {
		rows := make([]jsonio.Raw, len(group.Results))
		for i, row := range group.Results {
			rows[i].From = row
		}
		if grouped {
			answer.Groups = append(answer.Groups,
				keptGroup{Group{TaskID: group.TaskID, Supersedes: group.Supersedes}, rows})
		} else {
			answer.Results = append(answer.Results, rows...)
		}
	}
	return answer
}
