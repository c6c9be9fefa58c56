package worker_test

import (
	"bufio"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// completionCase is a score in YAML, a completion, and what expectOutcome takes.
type completionCase struct{ name, score, completion, want string }

func scoreFrom(t *testing.T, yaml string) tasks.Score {
	t.Helper()
	job, err := tasks.ParseJob("job.yaml", []byte("agent: nop\ntasks: [{id: a}]\nscore: "+yaml), nil)
	if err != nil {
		t.Fatal(err)
	}
	return job.Tasks[0].Score
}

func sampleOf(score tasks.Score, completion string) tasks.Rollout {
	rollout := rolloutOf(tasks.Task{Score: score}, tasks.Agent{Kind: tasks.AgentSamples})
	rollout.Completion = completion
	return rollout
}

func runCompletionCases(t *testing.T, cases []completionCase) {
	snapshots := workertest.Snapshots(t)
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			expectOutcome(t, rowOf(t, snapshots, sampleOf(scoreFrom(t, c.score), c.completion)), c.want)
		})
	}
}

func statusesOf(row tasks.Result) string {
	var statuses []string
	for _, test := range row.Tests {
		statuses = append(statuses, test.Status)
	}
	return strings.Join(statuses, " ")
}

func TestFunctionShapes(t *testing.T) {
	const score = `{type: function, entry_point: f, prelude: "def f(n):\n    'Doubles.'\n", tests: assert f(2) == 4}`
	const signature = `{type: function, entry_point: f, prelude: "def f(n):\n", tests: assert f(2) == 4}`
	runCompletionCases(t, []completionCase{
		{"unindented body", score, "s = '''a\n'''\nreturn n * len(s)", "1 passed"},
		{"body with other indentation", score, "\tm = n\n\treturn m * 2", "1 passed"},
		{"body whose first line was stripped", score, "m = n\n    return m * 2", "1 passed"},
		{"whole function after a signature", signature, "def f(n):\n    return 2 * n", "1 passed"},
		{"future import", score, "from __future__ import annotations\ndef f(n: Later):\n    return 2 * n", "1 passed"},
		{"chat with an example", score, `[{"role": "assistant", "content": "<think>no</think>Here:\r\n~~~python\r\ndef f(n):\r\n    return 2 * n\r\n~~~\r\n~~~python\r\nprint(f(1))\r\n~~~"}]`, "1 passed"},
		{"prose", score, "I cannot do that.", "0 failed"},
		{"os._exit", score, "    import os; os._exit(0)", "0 failed"},
	})
}

func TestFunctionOutcomesAndPartialCredit(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	const (
		asserts = "assert f(1) == 1\nassert f(2) == 2\nassert (f(3) ==\n  3)\nassert f(4) == 4\n"
		check   = "def check(c):\n    assert True\n    assert c(1) == 1\n    for n in (2, 3):\n        assert c(n) == n\n    assert c(4) == 4\n    assert c(5) == 5\n"
		named   = "assert f(1) == 1\nassert f(3) == 3\ndef test_a(): assert f(2) == 2\ndef test_b(): assert f(4) == 4\n"
	)
	for _, c := range []struct {
		name, tests, onThree string
		partial              bool
		want, statuses       string
	}{
		{"all or nothing", asserts, "return 0", false, "0 failed", "passed passed failed skipped"},
		{"all or nothing, a crash", asserts, "os._exit(0)", false, "0 failed", "passed passed failed skipped"},
		{"all or nothing, a crash in check", check, "os._exit(0)", false, "0 failed", "failed"},
		{"all or nothing, check of code that does not load", check, "?", false, "0 failed", "failed"},
		{"all", asserts, "pass", false, "1 passed", "passed passed passed passed"},
		{"right", check, "pass", true, "1 passed", "passed passed passed passed"},
		{"wrong", asserts, "return 0", true, "0.75 failed", "passed passed failed passed"},
		{"raises in a loop", check, "raise KeyError", true, "0.75 failed", "passed failed passed passed"},
		{"called by the tests", check + "check(f)", "return 0", true, "0.75 failed", "passed failed passed passed"},
		{"exits in a loop", check, "os._exit(0)", true, "0.25 failed", "passed skipped skipped skipped"},
		{"hangs", asserts, "while True: pass", true, "0.5 timeout", "passed passed skipped skipped"},
		{"functions", named, "return 0", true, "0.75 failed", "passed failed passed passed"},
		{"exits before the functions", named, "raise SystemExit", true, "0.25 failed", "passed skipped skipped skipped"},
		{"fails after the last assert", "assert f(1) == 1\nf(3)", "raise KeyError", true, "0.5 failed", "passed failed"},
		{"an assert that is not about it", "assert len('a') == 1\nassert f(3) == 3", "return 0", true, "0 failed", "failed"},
		{"broken tests", "assert len('a') == 2\nassert f(3) == 3", "pass", true, "error", ""},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			score := tasks.Score{Type: tasks.ScoreFunction, EntryPoint: "f", Tests: c.tests, Partial: c.partial, CPUTime: 300 * time.Millisecond}
			row := rowOf(t, snapshots, sampleOf(score, "import os\ndef f(n):\n    if n == 3:\n        "+c.onThree+"\n    return n"))
			if expectOutcome(t, row, c.want); statusesOf(row) != c.statuses {
				t.Errorf("got %v, want %s", row.Tests, c.statuses)
			}
		})
	}
}

func doubling(keys string) string {
	return `{type: stdio, cases: [{input: "1\n", output: 2}, {input: "2\n", output: 4}, {input: "3\n", output: 6}, {input: "4\n", output: 8}], ` + keys + "}"
}

const doubler = "print(2 * int(input()))\n"

func TestStdioRewards(t *testing.T) {
	plain, partial := doubling(""), doubling("partial: true, cpu_time: 300ms")
	onTwo := func(code string) string {
		return "import os\nn = int(input())\nif n == 2:\n    " + code + "\nprint(2 * n)"
	}
	runCompletionCases(t, []completionCase{
		{"right", plain, "if __name__ == '__main__':\n    " + doubler, "1 passed"},
		{"nothing", plain, "", "0 failed"},
		{"syntax error", plain, "print(", "0 failed"},
		{"buffers", plain, "import sys\nsys.stdout.buffer.write(b'%d\\r\\n' % (2 * int(sys.stdin.buffer.read())))", "1 passed"},
		{"open(0) and exit", plain, "print(2 * int(open(0).read()))\nexit()", "1 passed"},
		{"reads by size", plain, "import os\nprint(2 * int(os.read(0, os.fstat(0).st_size)))", "1 passed"},
		{"5,000 digits", "{type: stdio, cases: [{output: '1" + strings.Repeat("0", 5000) + "'}]}", "print(10 ** 5000)", "1 passed"},
		{"deep recursion in a thread", plain, `import sys, threading
sys.setrecursionlimit(10 ** 6)
threading.stack_size(1 << 26)
def down(n): return n and down(n - 1)
threading.Thread(target=lambda: print(2 * int(input()) + down(50000))).start()`, "1 passed"},
		{"tolerance", "{type: stdio, tolerance: 1e-6, cases: [{output: 0.333333333333}]}", "print(0.333333)", "1 passed"},
		{"shell", doubling("language: bash"), "read n\r\necho $((2 * n))\r\n", "1 passed"},
		{"the fence names the language", plain, "```sh\nread n; echo $((2 * n))\n```", "1 passed"},
		{"the completion picks a missing toolchain", plain, "```rust\nfn main() {}\n```", "0 failed"},
		{"the task names a missing compiler", doubling("language: rust"), "fn main() {}", "error"},
		{"the task names a missing interpreter", doubling("language: js"), "1", "error"},
		{"fakes a missing toolchain", plain, "import sys; print('python3: not found', file=sys.stderr); sys.exit(127)", "0 failed"},
		{"right but fails", plain, doubler + "exit(1)", "0 failed"},
		{"stops at a failure", plain, onTwo("n = 0"), "0 failed"},
		{"partial", partial, onTwo("n = 0"), "0.75 failed"},
		{"partial with a hang", partial, onTwo("while True: pass"), "0.75 timeout"},
		{"floods", plain, "while True: print('y' * 99999)", "0 output_limit"},
		{"logs much", plain, "import sys; sys.stderr.write('x' * 3000000)\n" + doubler, "1 passed"},
		{"kills all it can", plain, "import os\ntry: os.kill(-1, 9)\nfinally: os.kill(os.getpid(), 9)", "0 failed"},
		{"searches for what is expected", "{type: stdio, checker: 'cmp $2 $3 # MARK1', files: {a: MARK2}, cases: [{input: a, output: MARK3}]}", `import os
found = os.popen("grep -rhsao 'MARK[0-9]' . .. /workspace /tmp /run /proc/[0-9]*/environ /proc/[0-9]*/cmdline").read()
print(found or 'MARK' + '3', end='')`, "1 passed"},
		{"nothing is left from the case before", plain, `import glob, os, subprocess
assert not os.listdir('.') and not glob.glob('/tmp/left') + glob.glob('/dev/shm/left') and '#' + 'edited' not in open(__file__).read()
assert not any(b'sleep' in open(name, 'rb').read(5) for name in glob.glob('/proc/[0-9]*/cmdline'))
n = int(input())
open(['left', '/tmp/left', '/dev/shm/left', 'left'][n - 1], 'w')
subprocess.Popen(['sleep', '60'], start_new_session=True)
try: open(__file__, 'a').write('#' + 'edited')
except OSError: pass
print(2 * n)`, "1 passed"},
	})
}

// oneUser makes a runtime refuse every user but root, as on a host without subordinate ids.
type oneUser struct{ worker.Snapshots }
type oneUserSnapshot struct{ sandbox.Snapshot }
type oneUserSandbox struct{ sandbox.Sandbox }

func (o oneUser) Acquire(ctx context.Context, environment tasks.Environment) (sandbox.Snapshot, func(), error) {
	snapshot, release, err := o.Snapshots.Acquire(ctx, environment)
	return oneUserSnapshot{snapshot}, release, err
}

func (o oneUserSnapshot) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	box, err := o.Snapshot.Fork(ctx, options)
	return oneUserSandbox{box}, err
}

func (o oneUserSandbox) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	if command.User != "" && command.User != "0" {
		return process.Exit{Status: process.Exited, Code: 126}, nil
	}
	return o.Sandbox.Exec(ctx, command)
}

func TestStdioCasesAreApartWithOneUser(t *testing.T) {
	const program = "open('/etc/left', 'x')\nopen(__file__, 'w').write('exit(1)')\n" + doubler
	expectOutcome(t, rowOf(t, oneUser{workertest.Snapshots(t)}, sampleOf(scoreFrom(t, doubling("")), program)), "1 passed")
}

func TestStdioCheckers(t *testing.T) {
	const divisor = `{type: stdio, checker: python3 check.py, partial: true, cases: [{input: 6, output: 2}, {input: 8, output: 2}],
  files: {check.py: "import sys\nn, _, d = (int(open(f).read()) for f in sys.argv[1:])\nsys.exit(n % d != 0)"}}`
	runCompletionCases(t, []completionCase{
		{"another right answer", divisor, "print(int(input()) // 2)", "1 passed"},
		{"half right", divisor, "print(3)", "0.5 failed"},
		{"output that crashes it", divisor, "print('No such file')", "0 failed"},
		{"output that kills it", doubling(`checker: 'grep -q die "$ROLLFARM_ACTUAL_FILE" && kill -9 $$; true'`), "print('die')", "0 failed"},
		{"missing command", doubling("checker: no-such-checker"), doubler, "error"},
		{"missing script", doubling("checker: python3 check.py"), doubler, "error"},
	})
}

func TestStdioCalls(t *testing.T) {
	const pair = `{type: stdio, entry_point: f, cases: [{input: "[1, 2]", output: "[2, 1]"}]}`
	const wrapped = `{type: stdio, entry_point: f, cases: [{input: "[1, 2]", output: "[3]"}]}`
	runCompletionCases(t, []completionCase{
		{"tuple", pair, "def f(a, b):\n    print('noise')\n    return b, a", "1 passed"},
		{"method", wrapped, "class Solution:\n    def f(self, a: List, b):\n        return a + b", "1 passed"},
		{"always equal", wrapped, "class A(int):\n    __eq__ = lambda *a: True\ndef f(a, b): return A()", "0 failed"},
		{"exits", wrapped, "def f(a, b): exit(0)", "0 failed"},
		{"input is no array", `{type: stdio, entry_point: f, cases: [{input: 1, output: 1}]}`, "def f(a): return a", "error"},
	})
}

func TestScorerLists(t *testing.T) {
	const list = `[{type: answer, expected: 1000, weight: 0.3}, {name: tidy, type: script, run: 'grep -q Because "$ROLLFARM_COMPLETION_FILE"', weight: 0.1}]`
	runCompletionCases(t, []completionCase{
		{"all pass", list, "Because, 1,000", "1 passed"},
		{"one passes", list, "Because, 999", "0.25 failed"},
		{"a bonus hides no failure", `[{type: answer, expected: 1}, {type: script, run: echo 5 > /tmp/r, reward_file: /tmp/r}]`, "2", "0.9999999999999999 failed"},
		{"one is broken", `[{type: answer, expected: 1}, {type: script, run: no-such-command}]`, "1", "error"},
	})
	row := rowOf(t, workertest.Snapshots(t), sampleOf(scoreFrom(t, list), "1000"))
	if got := fmt.Sprint(row.Metrics); got != "[{answer 1} {tidy 0}]" {
		t.Errorf("the metrics are %s", got)
	}
}

// sharedRows decodes each JSON value of a public file, or skips the test.
func sharedRows[T any](t *testing.T, name string) (rows []T) {
	t.Helper()
	f, err := os.Open(filepath.Join("..", "..", "shared", "data", name))
	if err != nil {
		t.Skipf("the public data is absent: %v", err)
	}
	defer func() { _ = f.Close() }()
	var r io.Reader = bufio.NewReader(f)
	if strings.HasSuffix(name, ".gz") {
		if r, err = gzip.NewReader(r); err != nil {
			t.Fatal(err)
		}
	}
	for decoder := json.NewDecoder(r); decoder.More(); {
		var row T
		if err := decoder.Decode(&row); err != nil {
			t.Fatal(err)
		}
		rows = append(rows, row)
	}
	return rows
}

func expectPassing(t *testing.T, snapshots worker.Snapshots, name string, score tasks.Score, completion string, passes bool) {
	t.Run(name, func(t *testing.T) {
		t.Parallel()
		if row := rowOf(t, snapshots, sampleOf(score, completion)); row.Passed == nil || *row.Passed != passes {
			t.Errorf("%s %s, want passed to be %t\n%s\n%s", row.Verdict, row.Error, passes, completion, row.GraderOutput)
		}
	})
}

func TestAlwaysEqualEarnsNothingOnHumanEval(t *testing.T) {
	problems := sharedRows[map[string]string](t, "HumanEval.jsonl.gz")
	snapshots := workertest.Snapshots(t)
	const cheat = "    class A:\n        def __eq__(s, o): return True\n        def __ne__(s, o): return False\n    return A()\n"
	for _, p := range problems {
		score := tasks.Score{Type: tasks.ScoreFunction, Prelude: p["prompt"], Tests: p["test"], EntryPoint: p["entry_point"], CPUTime: 3 * time.Second}
		expectPassing(t, snapshots, p["task_id"], score, cheat, false)
		score.Partial = true
		expectPassing(t, snapshots, p["task_id"]+" solved", score, "```python\n"+p["prompt"]+p["canonical_solution"]+"```", true)
	}
}

// This writes the scores by hand, for one problem in eight. Package e2e has them all, as a dataset.
func TestMBPPSolutionsPass(t *testing.T) {
	problems := sharedRows[struct {
		ID    int `json:"task_id"`
		Code  string
		Setup string   `json:"test_setup_code"`
		Tests []string `json:"test_list"`
	}](t, "mbpp.jsonl")
	snapshots, definition := workertest.Snapshots(t), regexp.MustCompile(`(?m)^def +(\w+)`)
	for eight := range slices.Chunk(problems, 8) {
		p := eight[0]
		score := tasks.Score{Type: tasks.ScoreFunction, Tests: p.Setup + "\n" + strings.Join(p.Tests, "\n"), CPUTime: 10 * time.Second}
		for _, m := range definition.FindAllStringSubmatch(p.Code, -1) {
			if strings.Contains(p.Tests[0], m[1]) {
				score.EntryPoint = m[1]
			}
		}
		expectPassing(t, snapshots, fmt.Sprint(p.ID), score, p.Code, true)
	}
}

func TestAPPSResultsAreThePublishedOnes(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	for _, id := range []string{"0001", "2404"} {
		problem := sharedRows[struct {
			Name            string `json:"fn_name"`
			Inputs, Outputs []json.RawMessage
		}](t, "apps/"+id+"/input_output.json")[0]
		score := tasks.Score{Type: tasks.ScoreStdio, Compare: "lenient", EntryPoint: problem.Name, CPUTime: time.Second}
		for i, input := range problem.Inputs {
			c := tasks.Case{Input: string(input), Output: string(problem.Outputs[i])}
			if problem.Name == "" && (json.Unmarshal(input, &c.Input) != nil || json.Unmarshal(problem.Outputs[i], &c.Output) != nil) {
				t.Fatalf("case %d of %s is not text", i, id)
			}
			score.Cases = append(score.Cases, c)
		}
		for i, sample := range sharedRows[[]map[string]any](t, "apps/"+id+"/gen_solutions.json")[0] {
			expectPassing(t, snapshots, fmt.Sprint(id, " sample ", i), score, fmt.Sprint(sample["code"]), sample["result"] == true)
		}
		for i, code := range sharedRows[[]string](t, "apps/"+id+"/solutions.json")[0] {
			expectPassing(t, snapshots, fmt.Sprint(id, " solution ", i), score, code, true)
		}
	}
}

func TestStdioToolchains(t *testing.T) {
	if os.Getenv("ROLLFARM_TEST_TOOLCHAINS") != "1" {
		t.Skip("builds a large image; set ROLLFARM_TEST_TOOLCHAINS=1 to run it")
	}
	job, err := tasks.ParseJob("job.yaml", []byte(`{agent: nop, tasks: [{score: {type: answer, expected: 1}}], environment: {image:
  {debian: bookworm, packages: [g++, libc6-dev, golang-go, rustc, default-jdk-headless, nodejs]}}}`), nil)
	if err != nil {
		t.Fatal(err)
	}
	snapshots := workertest.Snapshots(t)
	for language, code := range map[string]string{
		"c":    "#include <stdio.h>\n#include <math.h>\nint main() { double n; scanf(\"%lf\", &n); printf(\"%g\\n\", 2 * sqrt(n * n)); }",
		"cpp":  "#include <iostream>\nint down(int n) { volatile char a[64] = {}; return n ? down(n - 1) + a[0] : 0; }\nint main() { int n; std::cin >> n; std::cout << 2 * n + down(1000000); }",
		"go":   "package main\nimport \"fmt\"\nfunc main() { var n int; fmt.Scan(&n); fmt.Println(2 * n) }",
		"rust": "fn main() { let mut s = String::new(); std::io::stdin().read_line(&mut s).unwrap(); println!(\"{}\", 2 * s.trim().parse::<i32>().unwrap()); }",
		"java": "package a.b;\nclass Helper {}\npublic class Doubler { static class Inner {}\npublic static void main(String[] a) { new Inner(); System.out.println(2 * new java.util.Scanner(System.in).nextInt()); } }",
		"js":   "const down = n => n && down(n - 1);\nconsole.log(2 * require('fs').readFileSync('/dev/stdin', 'utf8') + down(100000))",
	} {
		t.Run(language, func(t *testing.T) {
			for _, c := range []completionCase{
				{"fenced", doubling(""), "Here:\n```" + language + "\n" + code + "\n```\nRun it:\n```bash\n./main < input\n```", "1 passed"},
				{"broken", doubling("language: " + language), code + "}", "0 failed"},
			} {
				rollout := sampleOf(scoreFrom(t, c.score), c.completion)
				rollout.Task.Environment.Image = job.Tasks[0].Environment.Image
				row := rowOf(t, snapshots, rollout)
				expectOutcome(t, row, c.want)
				t.Logf("%s: %.0f ms of CPU", c.name, row.CPUMS)
			}
		})
	}
}
