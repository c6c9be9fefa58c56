package api

import (
	"context"
	"encoding/json"
	"errors"
	"net/http"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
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
	Results []json.RawMessage    `json:"results" nullable:"false" doc:"Rows, with the columns' names and supersedes"`
	Groups  []orchestrator.Group `json:"groups" nullable:"false"`
	Cursor  string               `json:"cursor"`
	Done    bool                 `json:"done" doc:"The job has ended, and no row is left"`
}

func (s *server) addStream() {
	operation(s, "GET /v1/jobs/{id}/results", "readResults", "Read a job's results by cursor, as they come", rule{role: access.Viewer, target: "id"}, s.readResults)
}

func (s *server) readResults(ctx context.Context, in *streamInput) (*reply[ResultPage], error) {
	encoder, err := datasets.NewRowEncoder(in.Columns)
	if err != nil {
		return nil, problem(http.StatusUnprocessableEntity, "%v", err)
	}
	job, err := s.job(ctx, in.ID)
	if err != nil {
		return nil, err
	}
	page, err := s.Stream.Read(ctx, job.ID, orchestrator.Query{
		Cursor: in.Cursor, Groups: in.Groups, Limit: in.Limit, Wait: time.Duration(in.Wait * float64(time.Second)),
		Encode: func(row tasks.Result, supersedes bool) (json.RawMessage, error) {
			return encoder.Encode(row, "supersedes", supersedes)
		},
	})
	if errors.Is(err, orchestrator.ErrCursor) || errors.Is(err, orchestrator.ErrGroupTooLarge) {
		return nil, problem(http.StatusUnprocessableEntity, "%v", err)
	} else if err != nil {
		return nil, err
	}
	answer := ResultPage{Results: []json.RawMessage{}, Groups: []orchestrator.Group{}, Cursor: page.Cursor, Done: page.Done}
	for _, group := range page.Groups {
		if in.Groups {
			answer.Groups = append(answer.Groups, group)
		} else {
			answer.Results = append(answer.Results, group.Results...)
		}
	}
	return &reply[ResultPage]{answer}, nil
}
