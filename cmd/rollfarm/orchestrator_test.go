//go:build linux

package main

import (
	"bytes"
	"compress/gzip"
	"context"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/api/history/v1"
	"go.temporal.io/api/temporalproto"
	"go.temporal.io/sdk/client"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
	"github.com/rollfarm/rollfarm/tasks"
)

var historiesDir = flag.String("histories", "", "save the workflows' histories in this folder")

// TestOrchestrator plays the workers itself, to do what only broken ones would.
func TestOrchestrator(t *testing.T) {
	t.Parallel()
	must := (&project{t: t}).must
	dir := t.TempDir()
	nats, err := embedded.StartNATS(filepath.Join(dir, "nats"))
	must(err)
	defer nats.Close()
	b, err := bus.Open(t.Context(), nats.Conn, bus.Config{})
	must(err)
	temporal, err := embedded.StartTemporal(t.Context(), filepath.Join(dir, "temporal"))
	must(err)
	defer temporal.Close()
	server, err := orchestrator.Start(orchestrator.Config{
		Temporal: temporal.Client, Bus: b, Results: store.Dir(dir).Sub, Lease: time.Hour,
	})
	must(err)
	defer server.Stop()
	_, err = server.Schedule(t.Context())
	must(err)

	type commitFunc func(tag string)
	run := func(t *testing.T, id string, rollouts, rangeSize int64, work func(p *project, index int64, commit commitFunc)) map[int64]tasks.Result {
		p := &project{t: t, out: filepath.Join(dir, id)}
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
		defer cancel()
		var working sync.Mutex
		link := b.Link(id)
		p.must(link.Obey(ctx, func(orders bus.Orders) {
			working.Lock()
			defer working.Unlock()
			for _, w := range orders.Start {
				work(p, w.Index, func(tag string) {
					row := tasks.Result{JobID: id, RolloutID: fmt.Sprint(w.Index), Sample: w.Index, Stdout: tag}
					if err := link.Commit(ctx, w.Range(), w.Index, row); err != nil && ctx.Err() == nil {
						t.Error(err)
					}
				})
				_ = link.Report(bus.Report{Room: 1, Done: []bus.Ref{w.Ref}})
			}
		}))
		p.must(link.Report(bus.Report{Room: 1, Beat: &bus.Beat{}}))
		err := server.Run(ctx, orchestrator.Job{Identity: orchestrator.Identity{ID: id, Plan: "plan", RangeSize: rangeSize}, Rollouts: rollouts})
		working.Lock()
		defer working.Unlock()
		p.must(err)
		p.must(link.Report(bus.Report{Beat: &bus.Beat{Leaving: true}}))
		if ranges, err := b.Demanded(t.Context()); err != nil || len(ranges) > 0 {
			t.Errorf("the work queue of a sealed job holds %v (%v)", ranges, err)
		}
		if *historiesDir != "" {
			saveHistories(p, temporal.Client, id)
		}
		return p.rows(int(rollouts))
	}

	t.Run("the first result wins, and lost work is queued again", func(t *testing.T) {
		dropped := false
		rows := run(t, "doubles", 10, 10, func(_ *project, index int64, commit commitFunc) {
			if index == 3 && !dropped {
				dropped = true
				return
			}
			commit("first")
			commit("second")
		})
		for _, row := range rows {
			if row.Stdout != "first" {
				t.Errorf("sample %d kept its %s result", row.Sample, row.Stdout)
			}
		}
	})

	t.Run("the seal reopens a range that lost its part", func(t *testing.T) {
		tag, runs := "before", 0
		rows := run(t, "reopen", 2, 1, func(p *project, index int64, commit commitFunc) {
			if runs++; runs == 2 {
				other := filepath.Join(p.out, fmt.Sprintf("part-%010d-0000.parquet", 1-index))
				eventually(t, "the first part", func() bool { return os.Remove(other) == nil })
				tag = "after"
			}
			commit(tag)
		})
		if rows[0].Stdout != "after" || rows[1].Stdout != "after" {
			t.Error("the lost row was not run again")
		}
		if ranges, err := b.Logged(t.Context(), "reopen"); err != nil || len(ranges) > 0 {
			t.Errorf("the log of a sealed job holds %v (%v)", ranges, err)
		}
	})

	t.Run("a long job keeps to its window and continues as new", func(t *testing.T) {
		var once sync.Once
		run(t, "long", 258, 1, func(_ *project, _ int64, commit commitFunc) {
			once.Do(func() {
				eventually(t, "eight open ranges", func() bool {
					ranges, _ := b.Demanded(t.Context())
					return len(ranges) == 8 && pendingActivities(t, temporal.Client, "job-long-0") == strings.Repeat("rollfarm.collect.v1", 8)
				})
			})
			commit("")
		})
		if runs := histories(&project{t: t}, temporal.Client, "long"); len(runs) != 2 || len(runs[1].Events) > 2000 {
			t.Errorf("%d runs, the first of %d events", len(runs), len(runs[len(runs)-1].Events))
		}
	})
}

// histories returns those of a job's runs, the last first.
func histories(p *project, c client.Client, job string) (runs []*history.History) {
	for run := ""; run != "" || runs == nil; {
		h := &history.History{}
		for events := c.GetWorkflowHistory(p.t.Context(), "job-"+job+"-0", run, false, enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT); events.HasNext(); {
			event, err := events.Next()
			p.must(err)
			h.Events = append(h.Events, event)
		}
		runs, run = append(runs, h), h.Events[0].GetWorkflowExecutionStartedEventAttributes().GetContinuedExecutionRunId()
	}
	return runs
}

func saveHistories(p *project, c client.Client, job string) {
	host, _ := os.Hostname()
	for i, h := range histories(p, c, job) {
		data, err := temporalproto.CustomJSONMarshalOptions{}.Marshal(h)
		p.must(err)
		var packed bytes.Buffer
		w := gzip.NewWriter(&packed)
		_, _ = w.Write(bytes.ReplaceAll(bytes.ReplaceAll(data, []byte("@"+host), []byte("@host")), []byte(`"`+host+":"), []byte(`"host:`)))
		p.must(w.Close())
		p.must(os.WriteFile(filepath.Join(*historiesDir, fmt.Sprintf("v1-%s-%d.json.gz", job, i)), packed.Bytes(), 0o644))
	}
}

// pendingActivities joins the names of a workflow's unfinished activities.
func pendingActivities(t *testing.T, c client.Client, workflow string) (names string) {
	description, err := c.DescribeWorkflowExecution(t.Context(), workflow, "")
	if err != nil {
		t.Error(err)
	}
	for _, activity := range description.GetPendingActivities() {
		names += activity.GetActivityType().GetName()
	}
	return names
}
