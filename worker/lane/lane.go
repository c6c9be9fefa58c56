// Package lane serves the callers who wait for their answer, ahead of a worker's batch jobs.
package lane

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"runtime"
	"strconv"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/lru"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
)

type lane struct {
	worker *worker.Worker
	runner worker.Runner
	ranks  *host.Ranks
	pacer  *pacer
	// places holds to one bound however many servers send work.
	places chan struct{}
	memory *budget.Budget
	tasks  *lru.Cache[*tasks.Task]
}

// Mount adds the lane to a worker's Mux, and has the worker run its jobs on a paced copy of runner. Call it before the worker runs.
func Mount(w *worker.Worker, runner worker.Runner, machine *host.Host) {
	batch, pacer := runner, newPacer(runtime.GOMAXPROCS(0))
	batch.Pace, w.Runner = pacer.wait, &batch
	runner.Admission = worker.NewAdmission(machine.RunDir) // of the same memory, but with no batch rollout in line
	l := &lane{
		worker: w, runner: runner, pacer: pacer, ranks: machine.Cgroups().Rank(machine.RunDir, runtime.GOMAXPROCS(0)),
		places: make(chan struct{}, lanewire.Depth*w.Offer.Slots),
		tasks:  lru.New[*tasks.Task](rememberedTasks * w.Offer.Slots),
		memory: budget.New(requestMemory * int64(w.Offer.Slots)),
	}
	w.Mux.HandleFunc("POST "+lanewire.ScorePath, l.score)
	w.Mux.HandleFunc("POST "+lanewire.RunPath, l.run)
}

// serve answers with what work gives to answer. work goes on to destroy its sandboxes while the caller has the answer.
func (l *lane) serve(w http.ResponseWriter, r *http.Request, work func(ctx context.Context, answer func(any)) error) {
	select {
	case l.places <- struct{}{}:
	case <-r.Context().Done():
		http.Error(w, "the worker is stopping", lanewire.StatusDraining)
		return
	}
	release, ok := l.worker.Reserve()
	if !ok {
		<-l.places
		http.Error(w, "the worker is draining", lanewire.StatusDraining)
		return
	}
	endings := make(chan any, 2)
	go func() {
		defer func() {
			if p := recover(); p != nil {
				endings <- fmt.Errorf("internal error: %v", p)
			}
			release()
			<-l.places
		}()
		defer l.ranks.Favour()()
		defer l.pacer.hold()()
		err := work(host.Urgently(r.Context()), func(answer any) { endings <- answer })
		if err == nil {
			err = errors.New("the runner gave no result") // unless it has
		}
		endings <- err
	}()

	ending := <-endings
	body := &scratch.Spool{Dir: l.runner.TempDir}
	defer body.Close()
	err, failed := ending.(error)
	if !failed {
		err = jsonio.Encode(body, ending)
	}
	switch {
	case err == nil:
		w.Header().Set("Content-Length", strconv.FormatInt(body.Size(), 10))
		_, _ = io.Copy(w, body.Open())
	case r.Context().Err() != nil:
		http.Error(w, "the worker is stopping", lanewire.StatusDraining)
	default:
		if l.worker.OnFault != nil {
			l.worker.OnFault(fmt.Errorf("%s: %w", r.URL.Path, err))
		}
		http.Error(w, err.Error(), http.StatusInternalServerError)
	}
}

func rolloutFor(scope lanewire.Scope, task *tasks.Task) tasks.Rollout {
	who := tasks.SamplesAgent()
	who.Untraced = true // a trainer is waiting, and nothing would keep the trace
	return tasks.Rollout{JobID: scope.ID, Generation: scope.Generation, Owner: scope.Owner, Task: task, Agent: &who}
}
