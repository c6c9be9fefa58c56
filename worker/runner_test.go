package worker_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// textFiles makes executable files from pairs of path and text.
func textFiles(pairs ...string) (files []tasks.File) {
	for pair := range slices.Chunk(pairs, 2) {
		files = append(files, tasks.File{Path: pair[0], Text: pair[1], Mode: 0o755})
	}
	return files
}

func scripted(run string, hidden ...string) tasks.Score {
	return tasks.Score{Type: tasks.ScoreScript, Run: run, Files: textFiles(hidden...)}
}

func shellAgent(command string) tasks.Agent {
	if command == "" {
		return tasks.Agent{Kind: tasks.AgentNop}
	}
	return tasks.Agent{Kind: tasks.AgentCommand, Command: command, WallTime: time.Minute}
}

func rolloutOf(task tasks.Task, agent tasks.Agent) tasks.Rollout {
	task.ID = "task"
	changes := task.Environment.Limits.Changes
	task.Environment = workertest.Environment()
	if changes != 0 {
		task.Environment.Limits.Changes = changes
	}
	if task.Score.WallTime == 0 {
		task.Score.WallTime = time.Minute
	}
	return tasks.Rollout{JobID: "job", ID: "job-0", Attempt: 1, Sample: 3, Seed: 11, GraderSeed: 12, Task: &task, Agent: &agent}
}

func rowOf(t *testing.T, snapshots worker.Snapshots, rollout tasks.Rollout) tasks.Result {
	t.Helper()
	runner := worker.Runner{Snapshots: snapshots, Blobs: blob.Dir(t.TempDir()), TempDir: t.TempDir()}
	return rowFrom(t, &runner, rollout)
}

func rowFrom(t *testing.T, runner *worker.Runner, rollout tasks.Rollout) tasks.Result {
	t.Helper()
	var rows []tasks.Result
	err := runner.Run(t.Context(), rollout, func(row tasks.Result) error { rows = append(rows, row); return nil })
	if err != nil || len(rows) != 1 {
		t.Fatalf("committed %d rows, with error %v", len(rows), err)
	}
	return rows[0]
}

// expectOutcome takes "error", or a reward and a verdict such as "0 timeout".
func expectOutcome(t *testing.T, row tasks.Result, want string) {
	t.Helper()
	got := row.Status
	if row.Reward != nil {
		got = fmt.Sprint(*row.Reward, " ", row.Verdict)
	}
	if want == "0" { // with any verdict
		got, _, _ = strings.Cut(got, " ")
	}
	if got != want || (row.Status == tasks.StatusError) != (row.Error != "") || (row.Reward == nil) != (row.Passed == nil) {
		t.Errorf("got %s, want %s\nerror: %s\nagent: %s %.2000s\ngrader: %.3000s", got, want, row.Error, row.AgentStatus, row.Stderr, row.GraderOutput)
	}
}

func TestRunnerFillsTheRow(t *testing.T) {
	agent := shellAgent(`cat "$ROLLFARM_PROMPT_FILE" /agent/note; echo " $ROLLFARM_TASK_ID $ROLLFARM_SAMPLE $ROLLFARM_SEED $A"
		printf '\377' >&2; rm -r old; echo new > edited; mkdir out; echo kept > out/log; ln -s out/log link; exit 3`)
	agent.Files, agent.Env, agent.Artifacts = textFiles("/agent/note", "note"), map[string]string{"A": "a"}, []string{"out", "absent"}
	score := scripted(`test ! -e old -a -e same -a ! -e /agent && grep -q new edited && grep -q kept link &&
		grep -q '^prompt' "$ROLLFARM_COMPLETION_FILE" && echo '{"reward": 0.5, "style": 1}' > /logs/reward.json; echo graded`)
	score.RewardFile = "/logs/reward.json"
	task := tasks.Task{Prompt: "prompt ", Score: score, Files: textFiles("same", "untouched", "edited", "old", "old/a", "")}
	row := rowOf(t, workertest.Snapshots(t), rolloutOf(task, agent))

	expectOutcome(t, row, "0.5 failed")
	got := fmt.Sprintf("%q %q %s %d %s %v %q", row.Completion, row.Stderr, row.AgentStatus, *row.ExitCode, row.Artifacts, row.Metrics, row.GraderOutput)
	if want := "\"prompt note task 3 11 a\\n\" \"\uFFFD\" exited 3 [{out/log kept\n}] [{reward 0.5} {style 1}] \"graded\\n\""; got != want {
		t.Errorf("got  %s\nwant %s", got, want)
	}
	if patch := string(row.Patch); !strings.Contains(patch, ".wh.old") || !strings.Contains(patch, "new\n") || strings.Contains(patch, "untouched") {
		t.Error("the patch is not exactly the agent's changes")
	}
	if row.Runtime == "" || row.Snapshot == "" || row.StartedAt.IsZero() || row.PeakMemory <= 0 ||
		min(row.CPUScale, row.ForkMS, row.AgentMS, row.ScoreMS, row.CPUMS) <= 0 {
		row.Patch = nil
		t.Errorf("a cost or origin is missing: %+v", row)
	}
}

func TestRunnerAgents(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	oracle := tasks.Agent{Kind: tasks.AgentOracle}
	task := tasks.Task{Solution: "#!/bin/bash\n[[ 1 ]] && echo 42 > answer", Score: scripted("grep -q 42 answer")}
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, oracle)), "1 passed")
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent(""))), "0 failed")

	flood := rowOf(t, snapshots, rolloutOf(task, shellAgent("echo 42 > answer; yes")))
	expectOutcome(t, flood, "1 passed")
	if flood.AgentStatus != "output_limit" || !flood.Truncated {
		t.Errorf("a flood ended as %s, truncated %v", flood.AgentStatus, flood.Truncated)
	}

	// Python's random.Random(11).random() is 0.4523...
	task = tasks.Task{Score: tasks.Score{Type: tasks.ScoreFunction, Tests: "assert 0.4523 < x < 0.4524"}}
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent(`python3 -c "import random; print('x =', random.random())"`))), "1 passed")
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, oracle)), "error")
}

// faults is a snapshot whose sandboxes fail on cue, and that logs what happens to them.
type faults struct {
	sandbox.Snapshot
	sandbox.Sandbox
	fail map[string]error // by step, such as "exec 2" for any command of the second fork
	log  []string
	n    int
}

func (f *faults) step(name string) error {
	f.log = append(f.log, fmt.Sprint(name, " ", f.n))
	return f.fail[f.log[len(f.log)-1]]
}

func (f *faults) Acquire(context.Context, tasks.Environment) (sandbox.Snapshot, func(), error) {
	return f, func() { _ = f.step("release") }, f.step("acquire")
}
func (f *faults) Info() sandbox.Info { return sandbox.Info{Workdir: "/w"} }
func (f *faults) Fork(context.Context, sandbox.ForkOptions) (sandbox.Sandbox, error) {
	f.n++
	return f, f.step("fork")
}
func (f *faults) Exec(context.Context, process.Command) (process.Exit, error) {
	return process.Exit{Status: process.Exited}, f.step("exec")
}
func (f *faults) Put(context.Context, io.Reader) error { return f.step("put") }
func (f *faults) Changes(context.Context, []string, int64, io.Writer) error {
	return f.step("changes")
}
func (f *faults) Destroy() error { return f.step("destroy") }

func TestRunnerAssignsFaults(t *testing.T) {
	farm, broken := errors.New("the VMM was killed"), process.ErrBroken
	for _, c := range []struct {
		fail map[string]error
		want string
	}{
		{nil, "1 passed"},
		{map[string]error{"acquire 0": &sandbox.BuildError{Reason: "no such module"}}, "error"},
		{map[string]error{"acquire 0": farm}, "retry"},
		{map[string]error{"fork 1": broken}, "retry"},
		{map[string]error{"put 1": broken}, "retry"},
		{map[string]error{"put 1": process.ErrRefused}, "error"},
		{map[string]error{"exec 1": farm}, "retry"},
		{map[string]error{"exec 1": broken}, "0 sandbox_broken"},
		{map[string]error{"changes 1": process.ErrTooLarge}, "0 changes_limit"},
		{map[string]error{"fork 2": broken}, "retry"},
		{map[string]error{"put 2": process.ErrRefused}, "0 sandbox_broken"},
		{map[string]error{"exec 2": farm}, "retry"},
		{map[string]error{"exec 2": broken}, "0 sandbox_broken"},
		{map[string]error{"exec 2": broken, "exec 3": broken}, "error"},
		{map[string]error{"exec 2": broken, "exec 3": farm}, "retry"},
	} {
		t.Run(fmt.Sprint(c.fail), func(t *testing.T) {
			f := &faults{fail: c.fail}
			runner := worker.Runner{Snapshots: f, TempDir: t.TempDir()}
			err := runner.Run(t.Context(), rolloutOf(tasks.Task{Score: scripted("true")}, shellAgent("true")), func(row tasks.Result) error {
				expectOutcome(t, row, c.want)
				return f.step("commit")
			})
			log := strings.Join(f.log, ", ")
			if retry := c.want == "retry"; (err != nil) != retry || strings.Contains(log, "commit") == retry {
				t.Errorf("error %v after %s", err, log)
			}
			if c.fail == nil && !strings.HasSuffix(log, "destroy 1, fork 2, put 2, exec 2, commit 2, destroy 2, release 2") {
				t.Errorf("wrong order: %s", log)
			}
		})
	}
}
