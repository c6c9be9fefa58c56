package scoring

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// host runs the function harness on this machine's Python, to test its handling
// of the language at speed. It is no sandbox: give it harmless code only.
type host struct{ python, dir string }

func (h host) Exec(ctx context.Context, c process.Command) (process.Exit, error) {
	ctx, cancel := context.WithTimeout(ctx, c.WallTime)
	defer cancel()
	cmd := exec.CommandContext(ctx, "sh", append([]string{"-c", `ulimit -t 3; exec "$@"`, "sh", h.python}, c.Argv[1:]...)...)
	cmd.Dir, cmd.Stdin, cmd.Stdout, cmd.Stderr = h.dir, c.Stdin, c.Stdout, c.Stderr
	cmd.WaitDelay = time.Second
	if err := cmd.Run(); cmd.ProcessState == nil || ctx.Err() != nil {
		return process.Exit{}, err
	}
	return process.Exit{Status: process.Exited, Code: cmd.ProcessState.ExitCode()}, nil
}

func (host) Put(context.Context, io.Reader) error                  { return errors.ErrUnsupported }
func (host) Get(context.Context, []string, int64, io.Writer) error { return errors.ErrUnsupported }

// hostPython is the interpreter under test; ROLLFARM_TEST_PYTHON names another version.
func hostPython(t *testing.T) string {
	t.Helper()
	for _, name := range []string{os.Getenv("ROLLFARM_TEST_PYTHON"), "/usr/bin/python3", "python3"} {
		if python, err := exec.LookPath(name); err == nil {
			return python
		}
	}
	t.Skip("this machine has no python3")
	return ""
}

// gradeOnHost returns "passed", "failed" or "error", and the explanation.
func gradeOnHost(t *testing.T, score tasks.Score, completion string) (verdict, output string) {
	t.Helper()
	score.Type, score.WallTime = tasks.ScoreFunction, 2*time.Minute
	box := host{hostPython(t), t.TempDir()}
	// The completion's user has to reach its workdir.
	if err := os.Chmod(filepath.Dir(box.dir), 0o755); err != nil {
		t.Fatal(err)
	}
	grade, err := function{score}.Grade(t.Context(), Request{
		Task: &tasks.Task{Score: score}, Work: Work{Completion: completion}, Seed: 1, GraderSeed: 2,
		Fork: func(context.Context, bool) (Sandbox, error) { return box, nil },
	})
	if task := (*TaskError)(nil); errors.As(err, &task) {
		return "error", task.Reason + "\n" + task.Output
	} else if err != nil {
		t.Fatal(err)
	}
	if (grade.Reward == 1) != (grade.Verdict == tasks.VerdictPassed) || strings.Contains(grade.Output, "gave no verdict") {
		t.Fatalf("the harness died or contradicts itself: %+v", grade)
	}
	return grade.Verdict, grade.Output
}
