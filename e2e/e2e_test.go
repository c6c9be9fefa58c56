// Package e2e tests the built program as a user runs it, on real sandboxes.
// It needs `make build` first.
package e2e

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// rollfarm prepares a run of the program, with both of its outputs in one buffer.
func rollfarm(t *testing.T, args ...string) (*exec.Cmd, *bytes.Buffer) {
	t.Helper()
	program, err := filepath.Abs(filepath.Join(cmp.Or(os.Getenv("ROLLFARM_TEST_BIN"), "../bin"), "rollfarm"))
	if _, missing := os.Stat(program); err != nil || missing != nil {
		t.Skip("bin/rollfarm is not built; run `make test`, or `make build` first")
	}
	home := workertest.Home(t)
	cmd, output := exec.CommandContext(t.Context(), program, args...), &bytes.Buffer{}
	cmd.Env, cmd.Stdout, cmd.Stderr = append(os.Environ(), "ROLLFARM_HOME="+string(home)), output, output
	return cmd, output
}

func expectExit(t *testing.T, want int, args ...string) string {
	t.Helper()
	cmd, output := rollfarm(t, args...)
	if err := cmd.Run(); err != nil && !errors.As(err, new(*exec.ExitError)) {
		t.Fatal(err)
	}
	if got := cmd.ProcessState.ExitCode(); got != want {
		t.Fatalf("rollfarm %v exited with %d, want %d:\n%s", args, got, want, output)
	}
	return output.String()
}

// needRuntime skips the test where the runtime does not work.
func needRuntime(t *testing.T, name string) string {
	t.Helper()
	return workertest.Runtime(t, workertest.Host(t), name).Name
}

// runJob runs a job whose every rollout must be scored, and returns the rows and their folder.
func runJob(t *testing.T, runtime, job string, more ...string) ([]tasks.Result, string) {
	t.Helper()
	out := filepath.Join(t.TempDir(), "out")
	t.Log(expectExit(t, 0, append([]string{"run", job, "--out", out, "--runtime", needRuntime(t, runtime)}, more...)...))
	return readRows(t, out), out
}

// writeJob puts a job file, and other files given as name and text, in a new folder.
func writeJob(t *testing.T, job string, files ...string) string {
	t.Helper()
	dir := t.TempDir()
	for files = append(files, "job.yaml", job); len(files) > 0; files = files[2:] {
		path := filepath.Join(dir, files[0])
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(files[1]), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	return filepath.Join(dir, "job.yaml")
}

func readRows(t *testing.T, dir string) []tasks.Result {
	t.Helper()
	parts, _ := filepath.Glob(filepath.Join(dir, "part-*.parquet"))
	var rows []tasks.Result
	for _, part := range parts {
		for row, err := range datasets.ReadPart(part) {
			if err != nil {
				t.Fatal(err)
			}
			rows = append(rows, row)
		}
	}
	return rows
}

// expected is the column of that name, from the row's sample.
func expected(t *testing.T, row tasks.Result) any {
	t.Helper()
	var metadata map[string]any
	if err := json.Unmarshal([]byte(row.Metadata), &metadata); err != nil || metadata["expected"] == nil {
		t.Fatalf("%s has no expected value in %q", row.RolloutID, row.Metadata)
	}
	return metadata["expected"]
}

func sharedData(t *testing.T, name string) string {
	t.Helper()
	path, _ := filepath.Abs(filepath.Join("../../shared/data", name))
	if _, err := os.Stat(path); err != nil {
		t.Skipf("the public data is not beside the checkout: %v", err)
	}
	return path
}
