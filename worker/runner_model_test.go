package worker_test

import (
	"context"
	"fmt"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/egress"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func modelRollout(t *testing.T, task tasks.Task, script func(mt.Request) http.HandlerFunc) tasks.Rollout {
	return rolloutOf(task, tasks.Agent{Kind: tasks.AgentModel, WallTime: time.Minute, EndpointTime: time.Minute, Model: &tasks.Model{
		Endpoint: tasks.Endpoint{URL: mt.Start(t, script).URL}, Name: "m", API: tasks.APIChat, MaxTurns: 20, ToolTime: time.Minute, ToolOutput: 256,
	}})
}

func modelRow(t *testing.T, snapshots worker.Snapshots, rollout tasks.Rollout) (row tasks.Result) {
	t.Helper()
	var policy egress.Policy
	policy.TrustJob(nil)
	runner := worker.Runner{Snapshots: snapshots, Blobs: blob.Dir(t.TempDir()), TempDir: t.TempDir(), Egress: egress.New(policy, nil)}
	if err := runner.Run(t.Context(), rollout, func(r tasks.Result) error { row = r; return nil }); err != nil {
		t.Fatalf("the model earned a second try: %v", err)
	}
	return row
}

func toolOutputs(row tasks.Result) (outputs []string) {
	for _, m := range row.Transcript.Messages {
		if m.Role == "tool" {
			outputs = append(outputs, m.Content)
		}
	}
	return outputs
}

func TestModelTools(t *testing.T) {
	calls := [][3]string{
		{"write", `{"path": "new/-a b", "content": "one\n$two\nthree"}`, "Written.\n"},
		{"write", `{"path": "empty", "content": ""}`, "Written.\n"},
		{"read", `{"path": "new/-a b"}`, "one\n$two\nthree"},
		{"read", `{"path": "new/-a b", "offset": 2, "limit": "1"}`, "$two\n"},
		{"read", `{"path": "absent"}`, "No such file\n[exit status 2]"},
		{"shell", `{"command": "[[ $A$ROLLFARM_SEED == a11 ]] && cat given; exit 3"}`, "text\n[exit status 3]"},
		{"shell", `{"command": "sleep 600 & echo $! > /tmp/pid"}`, "[no output]"},
		{"shell", `{"command": "kill -0 $(cat /tmp/pid) && printf 'alive\\377'"}`, "alive\uFFFD"},
		{"shell", `{"command": "seq 1000"}`, "\n[3637 bytes left out]\n"},
		{"shell", `{"command": "yes"}`, "[stopped: more than 1048576 bytes of output]"},
		{"shell", `{"command": "echo begun; sleep 600"}`, "begun\n[stopped: out of time]"},
		{"shell", `{"command": "a\u0000"}`, `Error: the argument "command" has a NUL`},
		{"shell", `{"command": "` + strings.Repeat("x", 200_000) + `"}`, "is longer than 100000 bytes"},
		{"shell", `{"command": ["ls"]}`, "Error: the arguments must be one JSON object"},
		{"write", `{"path": "a"}`, `Error: the argument "content" is missing`},
		{"browse", `{}`, `Error: there is no tool "browse". The tools are: shell, read, write.`},
	}
	var pairs []string
	for _, c := range calls {
		pairs = append(pairs, c[0], c[1])
	}
	task := tasks.Task{Files: textFiles("given", "text\n"), Score: scripted(`grep -q three 'new/-a b' && test -e empty && grep -q done "$ROLLFARM_COMPLETION_FILE"`)}
	rollout := modelRollout(t, task, mt.Turns(mt.Call(pairs...), mt.Say("done")))
	rollout.Agent.Model.ToolTime, rollout.Agent.Env, rollout.Agent.Artifacts = 2*time.Second, map[string]string{"A": "a"}, []string{"new"}
	row := modelRow(t, workertest.Snapshots(t), rollout)
	expectOutcome(t, row, "1 passed")
	outputs := toolOutputs(row)
	if len(outputs) != len(calls) {
		t.Fatalf("%d calls gave %q", len(calls), outputs)
	}
	for i, c := range calls {
		if !strings.Contains(outputs[i], c[2]) || len(outputs[i]) > 400 {
			t.Errorf("%s %.100s gave %.500q, want %q", c[0], c[1], outputs[i], c[2])
		}
	}
	if got := fmt.Sprint(row.AgentStatus, *row.ExitCode, *row.Turns, *row.PromptTokens, *row.CompletionTokens, len(row.Artifacts)); got != "exited0 2 20 10 1" || len(row.Patch) == 0 {
		t.Errorf("got %s, and a patch of %d bytes", got, len(row.Patch))
	}
}

func TestModelTime(t *testing.T) {
	snapshots, task := workertest.Snapshots(t), tasks.Task{Score: scripted("test -e a")}
	slowly := func(w http.ResponseWriter, r *http.Request) {
		time.Sleep(3 * time.Second)
		mt.Shell("touch a")(w, r)
	}
	for name, c := range map[string]struct {
		script    func(mt.Request) http.HandlerFunc
		wall, cpu time.Duration
		want      string
	}{
		"waiting spends none": {mt.Turns(slowly, mt.Say("")), 2 * time.Second, 0, "exited"},
		"calls share wall":    {mt.Turns(mt.Shell("touch a; sleep 0.3")), 2 * time.Second, 0, "timeout"},
		"calls share CPU": {mt.Turns(mt.Shell("touch a; python3 -S -c 'import time\nwhile time.process_time() < 0.1: pass'")),
			time.Minute, 500 * time.Millisecond, "timeout"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			if c.cpu > 0 && workertest.RuntimeName() == "qemu" {
				t.Skip("emulation stretches the limit, and not the command")
			}
			rollout := modelRollout(t, task, c.script)
			rollout.Agent.WallTime, rollout.Agent.CPUTime = c.wall, c.cpu
			row := modelRow(t, snapshots, rollout)
			if expectOutcome(t, row, "1 passed"); row.AgentStatus != c.want {
				t.Errorf("it ended as %s after %d turns", row.AgentStatus, *row.Turns)
			}
		})
	}
}

// Invariant 2.
func TestAModelEarnsNoNullByWreckingItsSandbox(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	for name, command := range map[string]string{
		"kills every process": "kill -9 -1; kill -9 $$",
		"memory":              `python3 -c 'x = b"x" * (300 << 20)'`,
		"disk":                "head -c 100000000 /dev/zero > /big",
		"process table":       "python3 -c 'import os, time\nfor _ in range(100):\n  os.fork() or time.sleep(60) or os._exit(0)'",
		"the shell":           "rm /bin/sh /bin/bash",
		"the workdir":         `rm -r "$PWD"`,
	} {
		for _, place := range []string{tasks.SandboxClean, tasks.SandboxSame} {
			t.Run(name+", "+place, func(t *testing.T) {
				t.Parallel()
				rollout := modelRollout(t, tasks.Task{Score: scripted("test -e a")}, mt.Turns(mt.Shell(command), mt.Shell("true"), mt.Say("")))
				limits := &rollout.Task.Environment.Limits
				rollout.Task.Score.Sandbox, limits.Memory, limits.Disk, limits.Processes = place, 192<<20, 64<<20, 64
				expectOutcome(t, modelRow(t, snapshots, rollout), "0")
			})
		}
	}
}

func TestAModelsOutageIsAnErrorAndItsLimitsAreGraded(t *testing.T) {
	snapshots, task := workertest.Snapshots(t), tasks.Task{Score: scripted("test -e a")}
	row := modelRow(t, snapshots, modelRollout(t, task, mt.Turns(mt.Shell("touch a"), mt.Status(401, ""))))
	if expectOutcome(t, row, "error"); len(row.Transcript.Messages) != 3 || !strings.Contains(row.Error, "401") {
		t.Errorf("%s, with %+v", row.Error, row.Transcript)
	}
	row = modelRow(t, snapshots, modelRollout(t, task, mt.Turns(mt.Shell("touch a"), mt.Status(400, "context_length_exceeded"))))
	if expectOutcome(t, row, "1 passed"); row.AgentStatus != tasks.AgentContextLimit {
		t.Errorf("it ended as %s", row.AgentStatus)
	}
}

// watched tells whether any snapshot has been asked for.
type watched struct {
	worker.Snapshots
	used atomic.Bool
}

func (w *watched) Acquire(ctx context.Context, env tasks.Environment) (sandbox.Snapshot, func(), error) {
	w.used.Store(true)
	return w.Snapshots.Acquire(ctx, env)
}

func TestASingleTurnHoldsNoSandbox(t *testing.T) {
	row := modelRow(t, nil, modelRollout(t, tasks.Task{Score: tasks.Score{Type: tasks.ScoreAnswer, Expected: "4"}}, mt.Turns(mt.Say("#### 4"))))
	if expectOutcome(t, row, "1 passed"); row.Runtime != "none" || row.ExitCode != nil || row.AgentMS == 0 {
		t.Errorf("%+v", row)
	}
	snapshots := &watched{Snapshots: workertest.Snapshots(t)}
	row = modelRow(t, snapshots, modelRollout(t, tasks.Task{Score: tasks.Score{Type: tasks.ScoreFunction, Tests: "assert x == 1"}}, func(r mt.Request) http.HandlerFunc {
		if snapshots.used.Load() || r.Fields["tools"] != nil {
			t.Error("it has a snapshot or tools")
		}
		return mt.Say("```python\nx = 1\n```")
	}))
	if expectOutcome(t, row, "1 passed"); *row.Turns != 1 {
		t.Errorf("it was asked %d times", *row.Turns)
	}
}

func TestModelOnASuite(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	task := tasks.Task{Files: textFiles("m.py", "x = 0\n"), Score: tasks.Score{
		Type: tasks.ScoreSuite, Files: textFiles("test_m.py", "from m import x\ndef test_x(): assert x == 1\n"),
	}}
	expectOutcome(t, modelRow(t, snapshots, modelRollout(t, task, mt.Turns(mt.Shell("echo 'x = 1' > m.py"), mt.Say("")))), "1 passed")
	rollout := modelRollout(t, task, mt.Turns(mt.Say("--- a/m.py\n+++ b/m.py\n@@ -1 +1 @@\n-x = 0\n+x = 1\n")))
	rollout.Agent.Model.Tools = []string{}
	expectOutcome(t, modelRow(t, snapshots, rollout), "1 passed")
}

func TestEachStepIsAConversationInOneSandbox(t *testing.T) {
	task := tasks.Task{}
	for _, step := range [][3]string{{"first", "sleep 600 & echo $! > pid", "kill -0 $(cat pid)"}, {"second", "cp pid copy", "cmp pid copy"}} {
		score := scripted(step[2])
		score.Sandbox, score.WallTime = tasks.SandboxSame, time.Minute
		task.Steps = append(task.Steps, tasks.Step{Name: step[0], Prompt: step[1], Score: score})
	}
	row := modelRow(t, workertest.Snapshots(t), modelRollout(t, task, func(r mt.Request) http.HandlerFunc {
		return mt.Turns(mt.Shell(r.Messages[0].Content), mt.Say(""))(r)
	}))
	expectOutcome(t, row, "1 passed")
	if m := row.Transcript.Messages; len(m) != 8 || m[3].Step != "first" || m[4].Step != "second" || *row.Turns != 4 {
		t.Errorf("%+v", m)
	}
}
