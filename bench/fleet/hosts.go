package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

var quiet = slog.New(slog.DiscardHandler)

// fleet is a number of simulated hosts, and what its runs have shown besides their rate.
type fleet struct {
	hosts, slots                int
	cpu, hostsCPU, memory, used figure.Series
}

// measure returns the rollouts a second of one job, on a new server.
func (f *fleet) measure(ctx context.Context, scratch string, n int) (float64, error) {
	dir, err := os.MkdirTemp(scratch, "fleet")
	if err != nil {
		return 0, err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	server, err := rig.Serve(ctx, dir, "--no-worker")
	if err != nil {
		return 0, err
	}
	working, stop := context.WithCancelCause(ctx)
	var hosts sync.WaitGroup
	plans := plan.NewReader(uplink.NewSupply(server.Client, blob.Dir(filepath.Join(dir, "fetched")), 1<<30, quiet))
	for i := range f.hosts {
		hosts.Go(func() { stop(f.simulate(working, server.Client, plans, fmt.Sprint("host-", i))) })
	}
	took, results, err := f.runJob(working, server.Client, n)
	if working.Err() != nil {
		err = context.Cause(working)
	}
	stop(nil)
	hosts.Wait()
	peak, unread := server.PeakMemory()
	usage, stopped := server.Stop()
	if err := errors.Join(err, unread, stopped); err != nil {
		return 0, err
	}
	used, err := check(results, n)
	f.cpu.Samples = append(f.cpu.Samples, float64(usage.CPU.Microseconds())/float64(n))
	f.memory.Samples = append(f.memory.Samples, float64(peak>>20))
	f.used.Samples = append(f.used.Samples, float64(used))
	return float64(n) / took.Seconds(), err
}

type passAtOnce struct{}

func (passAtOnce) Run(_ context.Context, r tasks.Rollout, commit func(tasks.Result) error) error {
	row := tasks.NewResult(r)
	row.Status, row.Reward, row.Passed, row.Verdict = tasks.StatusScored, new(1.0), new(true), tasks.VerdictPassed
	row.Runtime, row.StartedAt = "simulated", time.Now().UTC()
	return commit(row)
}

// simulate is one host, until ctx ends.
func (f *fleet) simulate(ctx context.Context, farm *client.Client, plans *plan.Reader, name string) error {
	link, err := uplink.Join(ctx, farm, quiet)
	if err != nil {
		return err
	}
	defer link.Close()
	offer := bus.Offer{Name: name, Slots: f.slots, Runtimes: []bus.Runtime{{Name: "simulated", Isolation: tasks.IsolationNamespace}}}
	return (&worker.Worker{Offer: offer, Link: link.Link, Plans: plans, Runner: passAtOnce{}}).Run(ctx)
}

// runJob waits for all the hosts, and then times a job from its submission to its seal.
func (f *fleet) runJob(ctx context.Context, farm *client.Client, n int) (took time.Duration, results string, err error) {
	for list := (struct{ Workers []any }{}); len(list.Workers) < f.hosts; time.Sleep(200 * time.Millisecond) {
		if err := farm.Call(ctx, http.MethodGet, "/v1/workers", nil, &list); err != nil && (ctx.Err() != nil || !client.Passing(err)) {
			return 0, "", err
		}
	}
	var status struct{ ID, State, Results string }
	job := fmt.Sprintf("tasks: [{id: one, score: {type: script, run: 'true'}}]\nagent: nop\nrollouts: %d\n", n)
	defer noteCPU(&f.hostsCPU, n)()
	began := time.Now()
	for err = farm.Call(ctx, http.MethodPost, "/v1/jobs", map[string]string{"job": job}, &status); err == nil && status.State != "finished"; {
		time.Sleep(100 * time.Millisecond)
		err = farm.Call(ctx, http.MethodGet, "/v1/jobs/"+status.ID, nil, &status)
	}
	return time.Since(began), status.Results, err
}

// check reads every row, which refuses a rollout that has two, and counts the hosts.
func check(dir string, n int) (int, error) {
	results, err := datasets.OpenResults(dir)
	if err != nil {
		return 0, err
	}
	hosts, passed := map[string]bool{}, 0
	for row, err := range results.Rows() {
		if err != nil {
			return 0, err
		}
		if hosts[row.Worker] = true; row.Passed != nil && *row.Passed {
			passed++
		}
	}
	if passed != n {
		return 0, fmt.Errorf("%d of %d rollouts have a passing row", passed, n)
	}
	return len(hosts), nil
}
