package lane

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/tasks"
)

func (l *lane) score(w http.ResponseWriter, r *http.Request) {
	release, ok := l.hold(w, r, r.ContentLength)
	if !ok {
		return
	}
	defer release()
	rollout, err := l.readItem(bufio.NewReaderSize(r.Body, 512), r.ContentLength)
	if err != nil {
		http.Error(w, "read the item: "+err.Error(), http.StatusBadRequest)
		return
	} else if rollout.Task == nil {
		http.Error(w, "send the task", lanewire.StatusNeedsTask)
		return
	}
	l.serve(w, r, func(ctx context.Context, answer func(any)) error {
		return l.runner.Run(ctx, rollout, func(row tasks.Result) error {
			row.Worker = l.worker.Offer.Name
			answer(row)
			return nil
		})
	})
}

// readItem leaves the task nil if it was neither sent nor is remembered.
func (l *lane) readItem(body *bufio.Reader, size int64) (rollout tasks.Rollout, err error) {
	var item lanewire.Item
	var completion strings.Builder
	text, err := body.ReadBytes('\n')
	if err == nil {
		err = json.Unmarshal(text, &item)
	}
	if size -= int64(len(text)); err == nil && (item.Completion < 0 || item.Completion > size) {
		err = errors.New("its length is unknown, or less than its completion's")
	}
	if err == nil {
		completion.Grow(int(item.Completion))
		_, err = io.CopyN(&completion, body, item.Completion)
	}
	if err == nil {
		text, err = readRest(body, size-item.Completion)
	}
	if err != nil {
		return rollout, err
	}
	task, known := l.tasks.Get(item.Task)
	if !known && len(text) > 0 {
		if err := json.Unmarshal(text, &task); err != nil {
			return rollout, err
		}
		if len(text) > lanewire.SentAlways {
			l.tasks.Add(item.Task, task, len(text))
		}
	}
	rollout = rolloutFor(item.Scope, task)
	rollout.Sample, rollout.Seed, rollout.GraderSeed, rollout.Completion = item.Sample, item.Seed, item.GraderSeed, completion.String()
	return rollout, nil
}
