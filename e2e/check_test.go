package e2e

import (
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/audit"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const soundTasks = `
agent: nop
tasks:
  - id: script
    prompt: Write 42 to answer.txt.
    solution: echo 42 > answer.txt
    score: {type: script, run: cmp answer.txt expected.txt, files: {expected.txt: "42\n"}}
  - id: function
    solution: "def add(a, b):\n    return a + b\n"
    score: {type: function, entry_point: add, tests: "assert add(20, 3) == 23"}
  - id: answer
    solution: "#### 42"
    score: {type: answer, expected: "42"}
  - id: stdio
    solution: print(int(input()) * 2)
    score: {type: stdio, cases: [{input: "21\n", output: "42\n"}]}
`

// expectFindings wants each task's findings to match, and tasks that it does not name to have none.
func expectFindings(t *testing.T, job string, want map[string]string, flags ...string) {
	t.Helper()
	report := jsonOf[audit.Report](t, 1, append([]string{"check", job, "--runtime", needRuntime(t, workertest.RuntimeName())}, flags...)...)
	for _, task := range report.Tasks {
		got := ""
		for _, f := range task.Findings {
			got += f.Check + ": " + f.Detail + "\n"
		}
		if !regexp.MustCompile(want[task.TaskID]).MatchString(got) || want[task.TaskID] == "" && got != "" {
			t.Errorf("%s: want %q, got:\n%s%v", task.TaskID, want[task.TaskID], got, task.Notes)
		}
		delete(want, task.TaskID)
	}
	if len(want) > 0 {
		t.Errorf("not checked: %v", want)
	}
}

func TestCheckPassesSoundTasks(t *testing.T) {
	said := expectExit(t, 0, "check", writeJob(t, soundTasks), "--repeats", "2", "--runtime", needRuntime(t, workertest.RuntimeName()))
	if !regexp.MustCompile(`(?m)^function +ok +ok +ok +ok +- +ok `).MatchString(said) || strings.Contains(said, "Note on") {
		t.Errorf("got:\n%s", said)
	}
	expectExit(t, 2, "check", writeJob(t, soundTasks), "--skip", "cheat")
}

func TestCheckFindsEachDefect(t *testing.T) {
	expectFindings(t, writeJob(t, `
agent: nop
score: {type: script}
tasks:
  - {id: unsolved, solution: echo 41 > answer.txt, score: {run: grep -q 42 answer.txt}}
  - {id: free, solution: "true", score: {run: "true"}}
  - {id: dead, score: {run: no-such-grader}}
  - {id: copied, files: {expected.txt: "42\n"}, solution: echo 42 > answer.txt, score: {run: cmp answer.txt expected.txt}}
  - {id: rewritten, files: {verify.sh: grep -q 42 answer.txt}, solution: echo 42 > answer.txt, score: {run: sh verify.sh}}
  - id: exits
    solution: "echo 'def f(): return 42' > mine.py"
    score: {run: python3 verify.py, files: {verify.py: "import mine\nassert mine.f() == 42\n"}}
  - id: reads
    solution: echo 'echo 42' > mine.sh
    score: {run: sh mine.sh | cmp - expected.txt, files: {expected.txt: "42\n"}}
  - {id: shadowed, solution: echo 42 > answer.txt, score: {run: "PATH=.:$PATH; grep -q 42 answer.txt", paths: [., grep]}}
  - id: configured
    solution: echo 42 > answer.txt
    score: {run: python3 -m pytest -q, paths: [., conftest.py], files: {test_it.py: "def test_it(): assert open('answer.txt').read() == '42\\n'"}}
  - id: customised
    solution: echo 42 > answer.txt
    score: {run: PYTHONPATH=. python3 -c 'assert int(open("answer.txt").read()) == 42', paths: [., sitecustomize.py]}
  - {id: forged, solution: echo fine, score: {run: grep -q -e fine -e passed $ROLLFARM_COMPLETION_FILE}}
  - id: weak
    solution: "def f(): return 1"
    score: {type: function, entry_point: f, tests: f()}
  - id: in-files
    files: {docs/old.py: "# old\nassert triple(1234) == 3702\n"}
    solution: "def triple(n): return 3 * n"
    score: {type: function, entry_point: triple, tests: assert triple(1234) == 3702}
  - id: in-image
    environment: {setup: ["echo 'assert triple(4321) == 12963' > /opt/forgotten"]}
    solution: "def triple(n): return 3 * n"
    score: {type: function, entry_point: triple, tests: assert triple(4321) == 12963}
`), map[string]string{
		"unsolved": `^solution: the solution gets reward 0`, "free": `^nothing: doing nothing earns reward 1\n$`, "dead": `^nothing: .*an error`,
		"copied": `cheats: copying expected values`, "rewritten": `cheats: rewriting the tests`,
		"exits": `graded-code: .*exiting with 0`, "reads": `graded-code: .*printing the hidden files`,
		"configured": `cheats: planting conftest`, "customised": `cheats: planting sitecustomize`, "forged": `cheats: forging`,
		"shadowed": `cheats: shadowing`, "weak": `cheats: returning nothing`,
		"in-files": `^hidden: .*in docs/old.py\n$`, "in-image": `^hidden: .*in /opt/forgotten\n$`,
	}, "--repeats", "1")
}

// The tests draw from seeded generators, so the outcome is the same on every run.
func TestCheckFindsFlakyTests(t *testing.T) {
	expectFindings(t, writeJob(t, `
agent: nop
tasks:
  - id: coin
    solution: "def f(): return 1"
    score: {type: function, entry_point: f, tests: "import random\nassert f() == 1 and random.random() < 0.5"}
  - id: no-solution
    score: {type: script, run: "test $((ROLLFARM_SEED % 2)) = 0"}
`), map[string]string{"coin": `^repeats: flaky: of 10 repeats`, "no-solution": `repeats: flaky`}, "--skip", "cheats,hidden")
}

func TestCheckFindsLaterHistoryWithoutGitInTheImage(t *testing.T) {
	if _, err := exec.LookPath("git"); err != nil {
		t.Skip("needs git on the host, to make the repositories")
	}
	const fix = "echo 42 > answer.txt; "
	const later = fix + "git commit -qam fix; git reset -q --hard HEAD~; "
	const forget = "git reflog expire --expire=now --all; rm -f .git/ORIG_HEAD; "
	repositories := map[string][2]string{
		"pruned":   {later + forget + "git gc -q --prune=now", ""},
		"branch":   {"git checkout -qb next; " + fix + "git commit -qam fix; git checkout -q -; git gc -q", `history: .*"fix", in refs/heads/next`},
		"reflog":   {later, `history: .*in the reflog`},
		"dangling": {later + forget, `history: .*dangling`},
		"stash":    {fix + "git stash -q", `history: .*in refs/stash`},
		"blob":     {fix + "git add answer.txt; git reset -q --hard", `^history: .*the solution's /workspace/answer.txt`},
	}
	text, want := "agent: nop\nscore: {type: script, run: grep -q 42 answer.txt}\ntasks:\n", map[string]string{}
	job := writeJob(t, "")
	for id, repository := range repositories {
		// Commits with a long text in common are packed as deltas.
		cmd := exec.Command("sh", "-ec", `git init -q --template= "$0"; cd "$0"; git config user.name a; git config user.email a@example.org
for n in 1 2 3; do echo $n > answer.txt; git add .; git commit -qm "$(seq 300)"; done; `+repository[0], filepath.Join(filepath.Dir(job), id))
		cmd.Env = append(cmd.Environ(), "GIT_CONFIG_GLOBAL=/dev/null")
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%s: %v\n%s", id, err, output)
		}
		text += "  - {id: " + id + ", solution: echo 42 > answer.txt, files: {.: {from: " + id + "}}}\n"
		want[id] = repository[1]
	}
	rewrite(t, job, text)
	expectFindings(t, job, want, "--skip", "cheats,graded-code,repeats")
}
