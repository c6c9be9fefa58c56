package worker_test

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rollfarm/rollfarm/scoring"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// counted counts the forks of its snapshots.
type counted struct {
	worker.Snapshots
	sandbox.Snapshot
	forks *atomic.Int64
}

func (c counted) Acquire(ctx context.Context, env tasks.Environment) (_ sandbox.Snapshot, release func(), err error) {
	c.Snapshot, release, err = c.Snapshots.Acquire(ctx, env)
	return c, release, err
}

func (c counted) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	c.forks.Add(1)
	return c.Snapshot.Fork(ctx, options)
}

func TestAControlRunsOnceForATask(t *testing.T) {
	snapshots := counted{Snapshots: workertest.Snapshots(t), forks: new(atomic.Int64)}
	runner := &worker.Runner{Snapshots: snapshots, TempDir: t.TempDir(), Controls: new(scoring.Controls)}
	// A skipped test is a doubt about every pass.
	tests := addTest + "import pytest\ndef test_gpu(): pytest.skip()\n"
	task := tasks.Task{
		Files: textFiles("lib.py", buggyLibrary), Solution: mendLibrary,
		Score: tasks.Score{Type: tasks.ScoreSuite, Files: textFiles("test_lib.py", tests)},
	}
	var all sync.WaitGroup
	for range 3 {
		for command, want := range map[string]string{mendLibrary: "1 passed", "true": "0 failed"} {
			all.Go(func() { expectOutcome(t, rowFrom(t, runner, rolloutOf(task, shellAgent(command))), want) })
		}
	}
	all.Wait()
	if got, want := snapshots.forks.Load(), int64(2*(6+1)); got != want {
		t.Errorf("six rollouts and one solution took %d forks, want %d", got, want)
	}

	task.Solution = "true"
	expectOutcome(t, rowFrom(t, runner, rolloutOf(task, shellAgent("true"))), "error")
}

func TestLiveSandboxesShareAControl(t *testing.T) {
	snapshots := counted{Snapshots: workertest.Snapshots(t), forks: new(atomic.Int64)}
	runner := &worker.Runner{Snapshots: snapshots, TempDir: t.TempDir(), Controls: new(scoring.Controls)}
	task := tasks.Task{Solution: "touch a", Score: scripted("test -e a")}
	for range 3 {
		live, err := runner.Open(t.Context(), rolloutOf(task, tasks.Agent{}))
		if err != nil {
			t.Fatal(err)
		}
		row, _, err := live.Score(t.Context(), "")
		if live.Close(); err != nil {
			t.Fatal(err)
		}
		expectOutcome(t, row, "0 failed")
	}
	if got, want := snapshots.forks.Load(), int64(2*(3+1)); got != want {
		t.Errorf("three sandboxes and one solution took %d forks, want %d", got, want)
	}
}
