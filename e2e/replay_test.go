package e2e

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/replay"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// replayed returns the reports of `replay --json`, and checks its summary and its exit status against them.
func replayed(t *testing.T, args ...string) []replay.Report {
	t.Helper()
	cmd, stderr := rollfarm(t, append([]string{"replay", "--json"}, args...)...)
	var stdout bytes.Buffer
	cmd.Stdout = &stdout
	_ = cmd.Run()
	var report struct {
		Rollouts []replay.Report
		Summary  struct{ Rollouts, Matched, Differed, Unreplayable int }
	}
	if err := json.Unmarshal(stdout.Bytes(), &report); err != nil {
		t.Fatalf("%v in:\n%s%s", err, &stdout, stderr)
	}
	counts := map[string]int{}
	for _, r := range report.Rollouts {
		counts[r.Outcome]++
	}
	s, code := report.Summary, cmd.ProcessState.ExitCode()
	if s.Rollouts != len(report.Rollouts) || s.Matched != counts[replay.Match] || s.Differed != counts[replay.Differs] ||
		s.Unreplayable != counts[replay.Unreplayable] || code != min(1, s.Rollouts-s.Matched) {
		t.Fatalf("it exited with %d and summed up %v as %+v:\n%s", code, counts, s, stderr)
	}
	return report.Rollouts
}

func asJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

// wantReports takes, for each task, some text of its rollouts' reports as JSON.
func wantReports(t *testing.T, reports []replay.Report, count int, want map[string]string) {
	t.Helper()
	if len(reports) != count {
		t.Errorf("%d reports, want %d", len(reports), count)
	}
	for _, r := range reports {
		if text := cmp.Or(want[r.TaskID], `"outcome":"match","reward":true,"output":true`); !strings.Contains(asJSON(r), text) {
			t.Errorf("no %s in %s", text, asJSON(r))
		}
	}
}

// folderState describes every entry by its time and content.
func folderState(t *testing.T, dir string) map[string]string {
	state := map[string]string{}
	err := filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		info, err := entry.Info()
		if err == nil {
			data, _ := os.ReadFile(path)
			state[path] = fmt.Sprint(info.ModTime(), sha256.Sum256(data))
		}
		return err
	})
	if err != nil {
		t.Fatal(err)
	}
	return state
}

func TestReplayTellsWhatIsTheSameFromWhatIsNot(t *testing.T) {
	_, out := runJob(t, workertest.RuntimeName(), writeJob(t, `
agent: {command: sh $ROLLFARM_PROMPT_FILE}
score: {type: script, run: "true"}
tasks:
  - id: files
    files: {old: a, gone: b, helper.py: "x = 1"}
    prompt: echo $ROLLFARM_SEED | tee old; rm gone; mkdir d; ln -s old d/link; ln old d/hard; python3 -c 'import helper'; ls -U . d; exit 3
  - {id: clock, prompt: "printf 'same\\n\\033[2J'; date +%s%N"}
  - {id: stamp, prompt: date +%s%N > stamp}
  - {id: outside, prompt: date +%s%N > /opt/stamp}
  - {id: luck, prompt: "true", score: {reward_file: /tmp/r, run: "date +0.%N > /tmp/r"}}
`))
	before := folderState(t, out)
	wantReports(t, replayed(t, out), 5, map[string]string{
		"outside": `"files":false,"first_difference":{"where":"diff of file /opt/stamp`,
		"files":   `"match","reward":true,"output":true,"files":true`,
		"clock":   `"differs","reward":true,"output":false,"files":true,"first_difference":{"where":"stdout, line 2"`,
		"stamp":   `"differs","reward":true,"output":true,"files":false,"first_difference":{"where":"file /workspace/stamp, line 1"`,
		"luck":    `"differs","reward":false,"output":true,"files":true,"first_difference":{"where":"reward"`,
	})
	text := expectExit(t, 1, "replay", out, "clock", "0", readRows(t, out)[0].JobID+"-0")
	if strings.Contains(text, "\x1b") || !strings.Contains(text, `recorded: "\x1b[2J`) || !strings.Contains(text, "Matched: 1 of 2. Differed: 1.") {
		t.Errorf("the report is %q", text)
	}
	for advice, args := range map[string][]string{
		`did you mean the task "clock"?`: {out, "clokc"},
		`no rollout or task "5"`:         {out, "5"},
		"give its id or its index":       {out, "--shell"},
		"holds no results":               {t.TempDir()},
		"is not the job that made":       {out, "--job", writeJob(t, "agent: nop\ntasks: [{score: {type: answer, expected: '1'}}]")},
	} {
		if text := expectExit(t, 2, append([]string{"replay"}, args...)...); !strings.Contains(text, advice) {
			t.Errorf("no %q in: %s", advice, text)
		}
	}
	if !maps.Equal(before, folderState(t, out)) {
		t.Error("replay changed the folder")
	}
}

func TestReplayFindsTheInputsOnAnotherMachine(t *testing.T) {
	job := writeJob(t, "agent: {samples: s.jsonl}\ntasks: [{id: a, score: {type: answer, expected: '4'}}]",
		"s.jsonl", `{"task_id": "a", "completion": "4"}`+"\n"+`{"task_id": "a", "completion": "5"}`)
	f, out := startFarm(t, "--runtime", needRuntime(t, workertest.RuntimeName())), filepath.Join(t.TempDir(), "out")
	id := f.submit(job)
	await(t, "the job to end", func() bool { return f.status(id).State == "finished" })
	f.expect(0, "results", id, "--out", out)
	elsewhere := func(want int, text string, args ...string) {
		t.Helper()
		cmd, output := rollfarm(t, append([]string{"replay", out}, args...)...)
		cmd.Env = append(cmd.Env, "ROLLFARM_HOME="+t.TempDir())
		if _ = cmd.Run(); cmd.ProcessState.ExitCode() != want || !strings.Contains(output.String(), text) {
			t.Errorf("replay %v exited with %d, want %d and %q:\n%s", args, cmd.ProcessState.ExitCode(), want, text, output)
		}
	}
	elsewhere(2, "--job JOB")
	elsewhere(0, "Matched: 2 of 2.", "--job", job)
	if err := os.Link(filepath.Join(filepath.Dir(job), "s.jsonl"), filepath.Join(out, "s.jsonl")); err != nil {
		t.Fatal(err)
	}
	elsewhere(0, "Matched: 2 of 2.")
}

func TestReplayReportsAChangedImage(t *testing.T) {
	needRuntime(t, workertest.RuntimeName())
	tag := publishDefaultImage(t)
	_, out := runJob(t, workertest.RuntimeName(), writeJob(t,
		fmt.Sprintf("environment: {image: %q}\nagent: {command: cat /added}\ntasks: [{id: a, score: {type: script, run: 'true'}}]", tag)))
	addToImage(t, tag, "added", "new")
	wantReports(t, replayed(t, out), 1, nil) // the folder knows what the tag meant
	if err := os.RemoveAll(filepath.Join(out, "_rollfarm")); err != nil {
		t.Fatal(err)
	}
	wantReports(t, replayed(t, out), 1, map[string]string{"a": `"unreplayable","reason":"its snapshot sha256:`})
	text := expectExit(t, 1, "replay", out, "--any-snapshot")
	if !strings.Contains(text, "which is not the recorded snapshot") || !strings.Contains(text, `replayed: "new"`) {
		t.Errorf("the report is %s", text)
	}
}

func TestReplayOpensAShellInTheEndState(t *testing.T) {
	_, out := runJob(t, workertest.RuntimeName(), writeJob(t, `
agent: {command: "echo inside-$ROLLFARM_TASK_ID > made; echo outside > /opt/made"}
score: {type: script, run: "true"}
tasks: [{id: clean}, {id: same, score: {sandbox: same}}]
`))
	for _, task := range []string{"clean", "same"} {
		cmd, output := rollfarm(t, "replay", out, task, "--shell")
		cmd.Stdin = strings.NewReader("cat made /opt/made; exit 7")
		if _ = cmd.Run(); cmd.ProcessState.ExitCode() != 7 || !strings.HasSuffix(output.String(), "inside-"+task+"\noutside\n") {
			t.Errorf("it exited with %d after:\n%s", cmd.ProcessState.ExitCode(), output)
		}
	}
}

// ROLLFARM_TEST_REPLAYS sets the size. Jobs of up to 1,000 rollouts in all are replayed as often as that takes.
func TestReplaysOfDeterministicRolloutsMatch(t *testing.T) {
	size, err := strconv.Atoi(cmp.Or(os.Getenv("ROLLFARM_TEST_REPLAYS"), "24"))
	if err != nil || size < 1 {
		t.Fatalf("ROLLFARM_TEST_REPLAYS must be a number from 1: %v", err)
	}
	each := (min(size, 1000) + 3) / 4
	var folders []string
	for _, job := range []string{`
agent: {command: python3 draw.py}
score: {type: script, run: 'read n < drawn; test $n -lt 500'}
tasks:
  - id: python
    files:
      draw.py: |
        import random
        print(random.random(), set("abcdefgh"), hash("a"))
        print(random.randrange(1000), file=open("drawn", "w"))
`, `
agent: {command: sh $ROLLFARM_PROMPT_FILE}
score: {type: script, run: 'read n < drawn; test $n -lt 500'}
tasks:
  - {id: bash, prompt: "bash -c 'RANDOM=$ROLLFARM_SEED; echo $((RANDOM % 1000))' | tee drawn"}
  - {id: fixed, files: {old: a}, prompt: "rm old; mkdir d; : >d/a >d/b >d/c; chmod 700 d/a; find . >&2; echo 1 > drawn"}
`, `
agent: {samples: s.jsonl}
tasks: [{id: f, score: {type: function, entry_point: f, tests: "assert f() < 0.5"}}]
`} {
		rows, out := runJob(t, workertest.RuntimeName(), writeJob(t, fmt.Sprintf("%srollouts: %d\n", job, each),
			"s.jsonl", `{"task_id": "f", "completion": "import random\ndef f(): return random.random()"}`))
		rewards := map[string]float64{}
		for _, row := range rows {
			rewards[row.TaskID] += *row.Reward
		}
		for task, sum := range rewards {
			if task != "fixed" && each >= 30 && (sum == 0 || sum == float64(each)) {
				t.Errorf("chance had no part in the rewards of %s", task)
			}
		}
		folders = append(folders, out)
	}
	matched, all := 0, 0
	for all < size {
		for _, out := range folders {
			for _, r := range replayed(t, out) {
				if all++; r.Outcome == replay.Match {
					matched++
				} else if all-matched <= 10 {
					t.Log(asJSON(r))
				}
			}
		}
	}
	if t.Logf("%d of %d replays matched", matched, all); (all-matched)*10_000 > all {
		t.Error("that is less than 99.99%")
	}
}
