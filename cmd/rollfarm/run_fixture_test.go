//go:build linux

package main

import (
	"bufio"
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
)

// scriptEnv makes the test binary act as `rollfarm run`, with a scripted runner.
const scriptEnv = "ROLLFARM_TEST_SCRIPT"

func init() {
	text := os.Getenv(scriptEnv)
	if text == "" {
		return
	}
	var s script
	if err := json.Unmarshal([]byte(text), &s); err != nil {
		panic(err)
	}
	// Doing this here leaves TestMain to the package as a whole.
	os.Exit(execute(newRunCommand(s.open)))
}

// script is a runner that injects faults. Rollouts are named by their sample.
type script struct {
	// Tag goes into each row's stdout, to show which run made it.
	Tag string
	// Faults is how many of a rollout's attempts fail.
	Faults map[int64]int64
	// Rollouts from HangFrom on never end, if it is above zero.
	HangFrom int64
	// Patches gives the size of rollouts' random patches.
	Patches map[int64]int
	Delay   time.Duration
	// Announce prints a line after each commit.
	Announce bool
	NoHost   bool
	// FileLimit makes writes fail, as on a full disk, past this size of file.
	FileLimit uint64
}

func (s script) open(_ context.Context, _ home.Dir, _ hostFlags, _ datasets.Compiled, stateDir string, notice func(string)) (executor, error) {
	notice("host opened")
	if err := os.WriteFile(filepath.Join(stateDir, "pin"), nil, 0o600); err != nil {
		return executor{}, err
	}
	if s.NoHost {
		return executor{}, errors.New("no runtime works")
	}
	if s.FileLimit > 0 {
		if err := syscall.Setrlimit(syscall.RLIMIT_FSIZE, &syscall.Rlimit{Cur: s.FileLimit, Max: s.FileLimit}); err != nil {
			return executor{}, err
		}
	}
	return executor{runner: s, concurrency: 4, close: func() error { notice("host closed"); return nil }}, nil
}

func (s script) Run(ctx context.Context, r tasks.Rollout, commit func(tasks.Result) error) error {
	if s.HangFrom > 0 && r.Sample >= s.HangFrom {
		fmt.Fprintln(os.Stderr, "hanging")
		<-ctx.Done()
		return errors.New("the sandbox went away")
	}
	if r.Attempt <= s.Faults[r.Sample] {
		return errors.New("fork failed\x1b[2J\nRollouts forged")
	}
	time.Sleep(s.Delay)
	row := tasks.NewResult(r)
	passed := r.Sample%2 == 1
	row.Status, row.Verdict, row.Reward, row.Passed = tasks.StatusScored, tasks.VerdictFailed, new(float64(r.Sample%2)), &passed
	if passed {
		row.Verdict = tasks.VerdictPassed
	}
	row.Runtime, row.Stdout, row.Patch = "scripted", s.Tag, randomBytes(s.Patches[r.Sample])
	err := commit(row)
	if err == nil && s.Announce {
		fmt.Fprintln(os.Stderr, "committed", r.Sample)
	}
	return err
}

func randomBytes(n int) []byte {
	if n == 0 {
		return nil
	}
	data := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// project is a job file of one task, and a place for its results.
type project struct {
	t              *testing.T
	home, job, out string
	rollouts       int
}

func newProject(t *testing.T, rollouts int) *project {
	dir := t.TempDir()
	p := &project{t: t, home: filepath.Join(dir, "home"), job: filepath.Join(dir, "job.yaml"), out: filepath.Join(dir, "new", "out 100%?#")}
	p.writeJob(rollouts)
	return p
}

func (p *project) writeJob(rollouts int) {
	p.rollouts = rollouts
	p.must(os.WriteFile(p.job, fmt.Appendf(nil,
		"name: trial\ntasks:\n  - id: one\n    prompt: Do nothing.\n    score: {type: script, run: 'true'}\nagent: nop\nrollouts: %d\n", rollouts), 0o644))
}

func (p *project) must(err error) {
	p.t.Helper()
	if err != nil {
		p.t.Fatal(err)
	}
}

// useRanges claims the folder with ranges so small that a short job has many.
func (p *project) useRanges(size int64) {
	compiled, err := datasets.Compile(p.t.Context(), p.job, blob.Dir(p.t.TempDir()))
	p.must(err)
	out, err := openOutDir(p.t.Context(), p.out, compiled)
	p.must(err)
	defer out.close()
	out.job.RangeSize = size
	p.must(errors.Join(out.prepare(), out.claim(compiled.Source)))
}

// child is a `rollfarm run` in a process of its own.
type child struct {
	t      *testing.T
	cmd    *exec.Cmd
	lines  *bufio.Scanner
	stdout bytes.Buffer
	stderr string
}

func (p *project) start(s script, args ...string) *child {
	text, err := json.Marshal(s)
	p.must(err)
	ctx, cancel := context.WithTimeout(p.t.Context(), 3*time.Minute)
	c := &child{t: p.t, cmd: exec.CommandContext(ctx, os.Args[0], append([]string{"run", p.job, "--out", p.out}, args...)...)}
	c.cmd.Env = append(os.Environ(), scriptEnv+"="+string(text), "ROLLFARM_HOME="+p.home)
	c.cmd.Stdout = &c.stdout
	stderr, err := c.cmd.StderrPipe()
	p.must(err)
	c.lines = bufio.NewScanner(stderr)
	p.must(c.cmd.Start())
	p.t.Cleanup(func() {
		cancel()
		_ = c.cmd.Wait()
	})
	return c
}

// await reads standard error up to the nth further line that starts with prefix.
func (c *child) await(prefix string, n int) string {
	c.t.Helper()
	for c.lines.Scan() {
		c.stderr += c.lines.Text() + "\n"
		if strings.HasPrefix(c.lines.Text(), prefix) {
			if n--; n == 0 {
				return c.lines.Text()
			}
		}
	}
	c.t.Fatalf("the run ended before %q:\n%s", prefix, c.stderr)
	return ""
}

// expect waits for the exit status (-1 for a kill), and for texts on standard error.
func (c *child) expect(status int, texts ...string) *child {
	c.t.Helper()
	for c.lines.Scan() {
		c.stderr += c.lines.Text() + "\n"
	}
	_ = c.cmd.Wait()
	if got := c.cmd.ProcessState.ExitCode(); got != status || strings.Contains(c.stderr, "goroutine ") {
		c.t.Fatalf("exit status %d, want %d and no stack trace:\n%s%s", got, status, c.stderr, &c.stdout)
	}
	wantText(c.t, c.stderr, texts...)
	return c
}

func (c *child) signal(signal os.Signal) *child {
	if err := c.cmd.Process.Signal(signal); err != nil {
		c.t.Fatal(err)
	}
	return c
}

func wantText(t *testing.T, got string, texts ...string) {
	t.Helper()
	for _, text := range texts {
		if !strings.Contains(got, text) {
			t.Errorf("no %q in:\n%s", text, got)
		}
	}
}

func (p *project) parts() []string {
	names, err := fs.Glob(os.DirFS(p.out), "*.parquet")
	p.must(err)
	for i, name := range names {
		names[i] = filepath.Join(p.out, name)
	}
	return names
}

// rows reads the parts by sample, and checks that there are n and none is doubled or wrong.
func (p *project) rows(n int) map[int64]tasks.Result {
	p.t.Helper()
	rows, ids, jobs := map[int64]tasks.Result{}, map[string]bool{}, map[string]bool{}
	for _, path := range p.parts() {
		for row, err := range datasets.ReadPart(path) {
			p.must(err)
			if _, twice := rows[row.Sample]; twice || ids[row.RolloutID] {
				p.t.Fatalf("sample %d has two rows", row.Sample)
			}
			if row.Status == tasks.StatusScored && (row.Reward == nil || *row.Reward != float64(row.Sample%2)) {
				p.t.Fatalf("wrong reward in %+v", row)
			}
			rows[row.Sample], ids[row.RolloutID], jobs[row.JobID] = row, true, true
		}
	}
	if len(rows) != n || len(jobs) > 1 {
		p.t.Fatalf("%d rows of jobs %v, want %d of one job", len(rows), jobs, n)
	}
	return rows
}

// listing describes everything under the folder, down to when it was written.
func (p *project) listing() string {
	var text strings.Builder
	p.must(filepath.Walk(p.out, func(path string, info fs.FileInfo, err error) error {
		if err == nil {
			fmt.Fprintln(&text, path, info.Size(), info.Mode(), info.ModTime())
		}
		return err
	}))
	return text.String()
}

// eventually waits for something that another process does without a word.
func eventually(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !happened(); time.Sleep(2 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("timed out waiting for", what)
		}
	}
}
