package worker_test

import (
	"context"
	"fmt"
	"os"
	"runtime"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// cued calls a function whenever a command in one of its forks prints.
type cued struct {
	worker.Snapshots
	sandbox.Snapshot
	sandbox.Sandbox
	cue func()
}

func (c cued) Acquire(ctx context.Context, env tasks.Environment) (_ sandbox.Snapshot, release func(), err error) {
	c.Snapshot, release, err = c.Snapshots.Acquire(ctx, env)
	return c, release, err
}

func (c cued) Fork(ctx context.Context, options sandbox.ForkOptions) (_ sandbox.Sandbox, err error) {
	c.Sandbox, err = c.Snapshot.Fork(ctx, options)
	return c, err
}

func (c cued) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	command.Stdout = c
	return c.Sandbox.Exec(ctx, command)
}

func (c cued) Write(p []byte) (int, error) {
	c.cue()
	return len(p), nil
}

func TestWrongRewardsInAMicroVM(t *testing.T) {
	snapshots := workertest.SnapshotsOn(t, workertest.Host(t), "qemu")
	const panics = "echo c > /proc/sysrq-trigger"
	task := tasks.Task{Score: scripted("test -e a && sh a")}
	t.Run("the agent panics the guest", func(t *testing.T) {
		expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent(panics))), "0 sandbox_broken")
	})
	t.Run("the agent's code panics the grader's guest", func(t *testing.T) {
		expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent("echo '"+panics+"' > a"))), "0 sandbox_broken")
	})
	t.Run("the VMM is killed from outside", func(t *testing.T) {
		killed := 0
		runner := worker.Runner{TempDir: t.TempDir(), Snapshots: cued{Snapshots: snapshots, cue: func() {
			for _, pid := range workertest.Descendants(os.Getpid()) {
				if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); strings.HasPrefix(string(name), "qemu") && syscall.Kill(pid, syscall.SIGKILL) == nil {
					killed++
				}
			}
		}}}
		err := runner.Run(t.Context(), rolloutOf(task, shellAgent("echo running; sleep 600")), func(row tasks.Result) error {
			t.Errorf("a row was committed: %s %s", row.Status, row.Verdict)
			return nil
		})
		if err == nil || killed == 0 {
			t.Errorf("%d were killed, and the error that asks for a retry is %v", killed, err)
		}
	})
	t.Run("the reward file is rewritten in the same sandbox", func(t *testing.T) {
		task := tasks.Task{Score: verifier("sleep 0.2; false")}
		expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent(looping("echo 1 > /logs/verifier/reward.txt")))), "0 failed")
	})
}

func TestTheAgentKillsOrFillsItsSandbox(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	// Each asks for a bounded amount that is past the limit.
	for name, command := range map[string]string{
		"kills every process": "kill -9 -1; kill -9 $$",
		"memory":              `python3 -c 'x = b"x" * (300 << 20)'; true`,
		"disk":                "head -c 100000000 /dev/zero > /big",
		"process table":       "for i in $(seq 100); do sleep 60 & done",
	} {
		for _, place := range []string{tasks.SandboxClean, tasks.SandboxSame} {
			t.Run(name+", "+place, func(t *testing.T) {
				t.Parallel()
				rollout := rolloutOf(tasks.Task{Score: scripted("cmp a /tests/a", "/tests/a", "42\n")}, shellAgent("echo 41 > a; "+command))
				limits := &rollout.Task.Environment.Limits
				rollout.Task.Score.Sandbox, limits.Memory, limits.Disk, limits.Processes = place, 192<<20, 64<<20, 64
				var neighbour sync.WaitGroup
				neighbour.Go(func() {
					honest := rollout
					honest.Agent = new(tasks.Agent)
					*honest.Agent = shellAgent("echo 42 > a")
					expectOutcome(t, rowOf(t, snapshots, honest), "1 passed")
				})
				expectOutcome(t, rowOf(t, snapshots, rollout), "0")
				neighbour.Wait()
			})
		}
	}
}

func TestHalfTheCPULimitPassesOnAHostOversubscribed20Times(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	const limit = 200 * time.Millisecond
	score := scripted(`exec python3 -S -c 'import time
while time.process_time() < 0.1: pass'`)
	score.CPUTime, score.WallTime = limit, 5*limit
	var all sync.WaitGroup
	for range 20 * min(runtime.NumCPU(), 4) {
		all.Go(func() {
			expectOutcome(t, rowOf(t, snapshots, rolloutOf(tasks.Task{Score: score}, shellAgent(""))), "1 passed")
		})
	}
	all.Wait()
}
