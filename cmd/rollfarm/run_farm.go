//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
)

const (
	// maxStalls is how often a step of the orchestrator may fail before the run
	// does. A fleet would wait for an operator; here the user is waiting for us.
	maxStalls = 3
	// shownFaults keeps a host that fails everything from flooding the terminal.
	shownFaults = 10
	// spareRoom is the free space without which the servers are not started.
	spareRoom = 4 << 20
)

// errSealed ends a run without waiting for its workflow, whose history is about to be dropped.
var errSealed = errors.New("the job is sealed")

// localFarm is a whole farm in this process, for one job.
type localFarm struct {
	job     orchestrator.Job
	results store.Store
	dir     string // for the servers' files
	runner  worker.RolloutRunner
	plans   worker.PlanReader
	slots   int
	metrics prometheus.Registerer
	display *progress
	// mend is called between a rollout's fault and its next attempt. Its error ends the run.
	mend func(context.Context) error

	temporal lazyTemporal

	faults atomic.Int64
}

// run returns nil once the job is sealed.
func (f *localFarm) run(ctx context.Context) error {
	if !f.temporal.early {
		if err := checkRoom(filepath.Dir(f.dir)); err != nil {
			return err
		}
		if err := f.salvage(ctx); err != nil {
			return err
		}
	}
	published, err := orchestrator.Survey(ctx, f.results, f.job)
	if err != nil {
		return err
	}
	if published.Rows > 0 && published.Rows < f.job.Rollouts {
		f.display.notice(fmt.Sprintf("Resuming: %d of %d rollouts are done.", published.Rows, f.job.Rollouts))
	}
	nats, b, err := f.openBus(ctx)
	if err != nil {
		return err
	}
	defer func() {
		go f.temporal.close() // meanwhile; the caller waits for it
		nats.Close()
	}()
	temporal, err := f.temporal.get()
	if err != nil {
		return err
	}

	ctx, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	server, err := orchestrator.Start(orchestrator.Config{
		Temporal: temporal.Client, Bus: b, Plans: f.plans, Metrics: f.metrics,
		Results:    func(string) store.Store { return f.results },
		OnProgress: func(_ string, first int64, counts tasks.Counts) { f.display.update(first, counts) },
		OnStall: func(err error, tries int) {
			if tries >= maxStalls {
				fail(err)
			}
		},
		OnSeal: func(string) { fail(errSealed) },
	})
	if err != nil {
		return err
	}
	scheduler, err := server.Schedule(ctx)
	if err != nil {
		server.Stop()
		return err
	}
	defer f.display.show(f.job.Rollouts, published.Ranges)()

	name, _ := os.Hostname()
	w := &worker.Worker{
		Offer: bus.Offer{Name: name, Slots: f.slots}, Link: b.Link("local"),
		Plans: f.plans, Runner: f.runner, Metrics: f.metrics,
		OnFault: func(fault error) {
			f.showFault(fault)
			if err := f.mend(ctx); err != nil {
				fail(err)
			}
		},
	}
	var running sync.WaitGroup
	running.Go(scheduler.Wait)
	running.Go(func() { fail(w.Run(ctx)) })
	running.Go(func() {
		select {
		case err := <-nats.Failed():
			fail(err)
		case err := <-temporal.Failed():
			fail(err)
		case <-ctx.Done():
		}
	})
	if err = server.Run(ctx, f.job); err != nil && ctx.Err() != nil {
		err = context.Cause(ctx)
	}
	if errors.Is(context.Cause(ctx), errSealed) {
		err = nil
	}
	fail(nil)
	server.Stop()
	running.Wait()
	if err != nil {
		// What this cannot publish stays in the log, for the next run to salvage.
		flushing, cancel := context.WithTimeout(context.WithoutCancel(ctx), 20*time.Second)
		defer cancel()
		if flushErr := orchestrator.Flush(flushing, b, f.results, f.job); flushErr != nil {
			f.display.notice("warning: some results will be published when the job resumes: " + flushErr.Error())
		}
	}
	return err
}

func (f *localFarm) openBus(ctx context.Context) (*embedded.NATS, *bus.Bus, error) {
	nats, err := embedded.StartNATS(filepath.Join(f.dir, "nats"))
	if err != nil {
		return nil, nil, err
	}
	b, err := bus.Open(ctx, nats.Conn, bus.Config{})
	if err != nil {
		nats.Close()
		return nil, nil, err
	}
	return nats, b, nil
}

// salvage publishes the results that an earlier run left in its log, and then
// drops the rest of its servers' state. That holds nothing that the parts do not,
// except the leases and heartbeats of a dead process, which we would have to wait out.
func (f *localFarm) salvage(ctx context.Context) error {
	if _, err := os.Lstat(f.dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	nats, b, err := f.openBus(ctx)
	if err == nil {
		err = orchestrator.Flush(ctx, b, f.results, f.job)
		nats.Close()
	}
	if err != nil {
		// The log is given up only if the fault lies in the log itself.
		if ctx.Err() != nil || errors.Is(err, orchestrator.ErrPublish) || checkRoom(filepath.Dir(f.dir)) != nil {
			return err
		}
		f.display.notice("warning: the last run's results log is damaged, so its newest rollouts will run again: " + err.Error())
	}
	return os.RemoveAll(f.dir)
}

func (f *localFarm) showFault(err error) {
	if n := f.faults.Add(1); n <= shownFaults {
		f.display.notice("warning: " + oneLine(err.Error()))
	} else if n == shownFaults+1 {
		f.display.notice("warning: further faults are not shown")
	}
}

// checkRoom takes room on the disk, since free space says nothing of quotas.
func checkRoom(dir string) error {
	f, err := os.OpenFile(filepath.Join(dir, "room"), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
	if err == nil {
		// Writing is slower, but every file system can, and says why if there is no room.
		if unix.Fallocate(int(f.Fd()), 0, 0, spareRoom) != nil {
			_, err = f.Write(make([]byte, spareRoom))
		}
		err = errors.Join(err, f.Close())
		_ = os.Remove(f.Name())
	}
	if err != nil {
		return fmt.Errorf("check for room for results: %w", err)
	}
	return nil
}
