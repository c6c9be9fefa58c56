package worker_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestWhoIsToBlameForALiveSandbox(t *testing.T) {
	runner := worker.Runner{TempDir: t.TempDir(), Snapshots: workertest.SnapshotsOn(t, workertest.Host(t), "qemu")}
	open := func(t *testing.T, place string) *worker.Live {
		task := tasks.Task{Score: scripted("true")}
		task.Score.Sandbox = place
		live, err := runner.Open(t.Context(), rolloutOf(task, tasks.Agent{}))
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(live.Close)
		return live
	}
	expect := func(t *testing.T, live *worker.Live, want string) {
		row, _, err := live.Score(t.Context(), "")
		if err != nil {
			t.Fatal(err)
		}
		expectOutcome(t, row, want)
	}
	for _, place := range []string{tasks.SandboxClean, tasks.SandboxSame} {
		t.Run("the agent panics the guest, "+place, func(t *testing.T) {
			live := open(t, place)
			if _, err := live.Exec(t.Context(), process.Command{Argv: []string{"sh", "-c", "echo c > /proc/sysrq-trigger"}}); !errors.Is(err, process.ErrBroken) {
				t.Error(err)
			}
			expect(t, live, "0 sandbox_broken")
		})
		t.Run("the VMM is killed from outside, "+place, func(t *testing.T) {
			live := open(t, place)
			for _, pid := range workertest.Descendants(os.Getpid()) {
				if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid)); strings.HasPrefix(string(name), "qemu") {
					_ = syscall.Kill(pid, syscall.SIGKILL)
				}
			}
			expect(t, live, "error")
		})
	}
}
