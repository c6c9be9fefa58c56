package e2e

import (
	"bytes"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

// Invariants 1 and 6.
func TestKillAndResume(t *testing.T) {
	const rollouts = 24
	job := writeJob(t, fmt.Sprintf(`
tasks:
  - score: {type: function, entry_point: f, tests: "assert f() == 1"}
    solution: |
      import time
      def f():
          time.sleep(1)
          return 1
agent: oracle
rollouts: %d
`, rollouts))
	for _, runtime := range workertest.RuntimeNames() {
		t.Run(runtime, func(t *testing.T) {
			out := filepath.Join(t.TempDir(), "out")
			args := []string{"run", job, "--out", out, "--runtime", needRuntime(t, runtime), "--concurrency", "2"}
			cmd, output := rollfarm(t, args...)
			if err := cmd.Start(); err != nil {
				t.Fatal(err)
			}
			var helpers []int
			await(t, "a part, with sandboxes running", func() bool {
				helpers = workertest.Descendants(cmd.Process.Pid)
				return len(helpers) > 2 && len(readRows(t, out)) > 0
			})
			runDir := runDirOf(t, cmd.Process.Pid)
			_ = cmd.Process.Signal(syscall.SIGKILL)
			_ = cmd.Wait()
			if saved := len(readRows(t, out)); saved == rollouts {
				t.Fatalf("the job ended before the kill:\n%s", output)
			}
			for _, pid := range helpers {
				await(t, fmt.Sprint("the end of process ", pid), func() bool {
					stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/stat", pid))
					return err != nil || bytes.Contains(stat, []byte(") Z "))
				})
			}

			expectExit(t, 0, args...)
			rows, samples := readRows(t, out), map[int64]bool{}
			for _, row := range rows {
				samples[row.Sample] = true
				if !*row.Passed {
					t.Errorf("sample %d: %s", row.Sample, row.Verdict)
				}
			}
			if len(rows) != rollouts || len(samples) != rollouts {
				t.Errorf("got %d rows for %d rollouts, want %d of each", len(rows), len(samples), rollouts)
			}
			cgroups := "rollfarm-" + filepath.Base(runDir)
			for _, pattern := range []string{runDir, "/sys/fs/cgroup/" + cgroups, "/sys/fs/cgroup/*/" + cgroups} {
				if left, _ := filepath.Glob(pattern); len(left) > 0 {
					t.Errorf("the killed run left %v", left)
				}
			}
		})
	}
}

// runDirOf finds the folder that a run holds its lock on.
func runDirOf(t *testing.T, pid int) string {
	fds, _ := filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", pid))
	for _, fd := range fds {
		if path, _ := os.Readlink(fd); filepath.Dir(path) == workertest.Home(t).Path("run") && !strings.HasSuffix(path, "(deleted)") {
			return path
		}
	}
	t.Fatal("the run holds no folder")
	return ""
}

// await polls, since another process gives no event to wait on.
func await(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(10 * time.Minute); !happened(); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}
