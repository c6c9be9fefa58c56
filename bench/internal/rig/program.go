package rig

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"time"
)

// Program is the rollfarm to measure.
var Program = flag.String("rollfarm", "bin/rollfarm", "the `program` to measure")

// Usage is what a process cost, from its start to its exit.
type Usage struct {
	Wall time.Duration
	// CPU includes the descendants that were waited for, which leaves out most sandboxes.
	CPU time.Duration
	// PeakMemory is the largest resident set among them, in bytes. A child's starts at its parent's.
	PeakMemory int64
}

func usageOf(state *os.ProcessState, start time.Time) Usage {
	return Usage{time.Since(start), state.UserTime() + state.SystemTime(), state.SysUsage().(*syscall.Rusage).Maxrss << 10}
}

// Command is like exec.CommandContext, but lets the process clear up when the context ends.
func Command(ctx context.Context, name string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(ctx, name, args...)
	cmd.Cancel, cmd.WaitDelay = func() error { return cmd.Process.Signal(syscall.SIGTERM) }, 30*time.Second
	return cmd
}

// Output runs a command, and returns its standard output. An error holds the end of its standard error.
func Output(cmd *exec.Cmd) ([]byte, Usage, error) {
	start := time.Now()
	printed, err := cmd.Output()
	if exit, ok := errors.AsType[*exec.ExitError](err); ok {
		err = fmt.Errorf("%s: %w: %s", filepath.Base(cmd.Path), err, bytes.TrimSpace(exit.Stderr[max(0, len(exit.Stderr)-2000):]))
	}
	if err != nil {
		return printed, Usage{}, err
	}
	return printed, usageOf(cmd.ProcessState, start), nil
}

// Verdicts counts a job's rows by verdict.
type Verdicts map[string]int

// AllPass is the verdicts of n right answers.
func AllPass(n int) Verdicts { return Verdicts{"passed": n} }

// RunJob runs the text of a job file with `rollfarm run` and these flags, and fails unless its verdicts are
// those wanted. The results stay in scratch/out until the next call.
func RunJob(ctx context.Context, scratch, job string, want Verdicts, flags ...string) (Usage, error) {
	path, out := filepath.Join(scratch, "job.yaml"), filepath.Join(scratch, "out")
	if err := errors.Join(os.RemoveAll(out), os.WriteFile(path, []byte(job), 0o644)); err != nil {
		return Usage{}, err
	}
	printed, usage, err := Output(Command(ctx, *Program, append([]string{"run", path, "--out", out, "--json"}, flags...)...))
	if err != nil {
		return usage, fmt.Errorf("%w\n%s", err, printed)
	}
	var summary struct{ Verdicts Verdicts }
	if err := json.Unmarshal(printed, &summary); err != nil || !maps.Equal(summary.Verdicts, want) {
		return usage, fmt.Errorf("the verdicts should be %v, but the summary is %s", want, printed)
	}
	return usage, nil
}

// HostCPU is how long all of this machine's cores have been busy, and how long they have been up.
func HostCPU() (busy, all time.Duration) {
	const tick = 10 * time.Millisecond
	stat, _ := os.ReadFile("/proc/stat")
	var user, nice, system, idle, waiting, hard, soft int64
	_, _ = fmt.Sscanf(string(stat), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &hard, &soft)
	busy = time.Duration(user+nice+system+hard+soft) * tick
	return busy, busy + time.Duration(idle+waiting)*tick
}
