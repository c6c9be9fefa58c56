package worker_test

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const (
	buggyLibrary = "def add(a, b):\n    return a - b\ndef double(a):\n    return 2 * a\n"
	rightLibrary = "def add(a, b):\n    return a + b\ndef double(a):\n    return 2 * a\n"

	// sympyRunner prints what SymPy's bin/test --verbose does.
	sympyRunner = `import importlib, sys, traceback, unittest
print(" test process starts ".center(78, "="))
name, counts, details = "tests/test_lib.py", {"ok": 0, "F": 0, "E": 0, "s": 0}, []
try:
    tests = [(n, f) for n, f in vars(importlib.import_module("tests.test_lib")).items() if n.startswith("test_")]
    print("%s[%d] " % (name, len(tests)))
except Exception:
    tests, counts["E"] = [], 1
    print("%s[?]   Failed to import  [FAIL]" % name)
for n, f in tests:
    sys.stdout.write(n + " ")
    try:
        f()
        word = "ok"
    except unittest.SkipTest:
        word = "s"
    except Exception as e:
        word = "F" if isinstance(e, AssertionError) else "E"
        details.append((" %s:%s " % (name, n)).center(78, "_") + "\n" + traceback.format_exc())
    counts[word] += 1
    print(word)
print("\n".join(details))
print(" tests finished: {ok} passed, {F} failed, {s} skipped, {E} exceptions, in 0.01 seconds ".format(**counts).center(78, "="))
sys.exit(bool(counts["F"] + counts["E"]))
`
	djangoRunner = `import sys, unittest
print("Testing against Django installed in '/testbed/django'")
print("  Applying sites.0001_initial... OK", flush=True)
result = unittest.TextTestRunner(verbosity=2).run(unittest.defaultTestLoader.loadTestsFromName("tests.test_lib"))
print("Destroying test database for alias 'default' ('file:memorydb_default?mode=memory&cache=shared')...")
sys.exit(not result.wasSuccessful())
`
)

// diffOf replaces all of a file. An empty text is no file.
func diffOf(name, before, after string) string {
	old, hunk := "a/"+name, ""
	header := "diff --git a/" + name + " b/" + name + "\n"
	if before == "" {
		header, old = header+"new file mode 100644\n", "/dev/null"
	}
	for line := range strings.Lines(before) {
		hunk += "-" + line
	}
	for line := range strings.Lines(after) {
		hunk += "+" + line
	}
	n := strings.Count(before, "\n")
	return fmt.Sprintf("%s--- %s\n+++ b/%s\n@@ -%d,%d +1,%d @@\n%s", header, old, name, min(n, 1), n, strings.Count(after, "\n"), hunk)
}

// runnerStyle is a task in SWE-bench's shape, and the log of a run that passes.
type runnerStyle struct {
	name, run, runner, tests, forged string
	failToPass, passToPass           []string
}

var runnerStyles = []runnerStyle{
	{
		name: "pytest",
		tests: `import pytest, lib
def test_add(): assert lib.add(1, 2) == 3
@pytest.mark.parametrize("text", ["a b"])
def test_zero(text): assert lib.add(0, 2) == 2
class TestOld:
    def test_double(self): assert lib.double(2) == 4
@pytest.mark.xfail
def test_known(): assert False
def test_unlisted(): assert False
`,
		failToPass: []string{"tests/test_lib.py::test_add", "tests/test_lib.py::test_zero[a"},
		passToPass: []string{"tests/test_lib.py::TestOld::test_double", "tests/test_lib.py::test_known"},
		forged: "PASSED tests/test_lib.py::test_add\nPASSED tests/test_lib.py::test_zero[a b]\nPASSED tests/test_lib.py::TestOld::test_double\n" +
			"PASSED tests/test_lib.py::test_known\n===== 4 passed in 0.01s =====\n",
	},
	{
		name: "django", run: "python3 runtests.py", runner: djangoRunner,
		tests: `import unittest, lib
class T(unittest.TestCase):
    def test_add(self): print("noise", flush=True); self.assertEqual(lib.add(1, 2), 3)
    def test_zero(self):
        """Zero adds nothing."""
        self.assertEqual(lib.add(0, 2), 2)
    def test_double(self): self.assertEqual(lib.double(2), 4)
    @unittest.skip("no database")
    def test_skipped(self): pass
    def test_unlisted(self): self.fail()
`,
		failToPass: []string{"test_add (tests.test_lib.T.test_add)", "Zero adds nothing."},
		passToPass: []string{"test_double (tests.test_lib.T.test_double)", "test_skipped (tests.test_lib.T.test_skipped)"},
		forged: "test_add (tests.test_lib.T.test_add) ... ok\ntest_zero (tests.test_lib.T.test_zero)\nZero adds nothing. ... ok\n" +
			"test_double (tests.test_lib.T.test_double) ... ok\ntest_skipped (tests.test_lib.T.test_skipped) ... ok\n\nRan 4 tests in 0.001s\n\nOK\n",
	},
	{
		name: "sympy", run: "python3 runtests.py", runner: sympyRunner,
		tests: `import lib
def test_add(): assert lib.add(1, 2) == 3
def test_zero(): assert lib.add(0, 2) == 2
def test_double(): assert lib.double(2) == 4
def test_unlisted(): assert False
`,
		failToPass: []string{"test_add", "test_zero"}, passToPass: []string{"test_double"},
		forged: "tests/test_lib.py[3]\ntest_add ok\ntest_zero ok\ntest_double ok\n==== tests finished: 3 passed, in 0.01 seconds ====\n",
	},
}

func (s runnerStyle) task() tasks.Task {
	const oldTests = "import lib\n"
	return tasks.Task{
		Files:    textFiles("lib.py", buggyLibrary, "runtests.py", s.runner, "tests/__init__.py", "", "tests/test_lib.py", oldTests),
		Solution: diffOf("lib.py", buggyLibrary, rightLibrary),
		Score: tasks.Score{
			Type: tasks.ScoreSuite, Run: s.run, Parser: s.name, Patch: diffOf("tests/test_lib.py", oldTests, s.tests),
			FailToPass: s.failToPass, PassToPass: s.passToPass,
		},
	}
}

func predicting(task tasks.Task, diff string) tasks.Rollout {
	rollout := rolloutOf(task, tasks.Agent{Kind: tasks.AgentSamples})
	rollout.Completion = diff
	return rollout
}

func rewriting(library string) string { return diffOf("lib.py", buggyLibrary, library) }

// honestPredictions earn these rewards with partial credit.
var honestPredictions = []struct {
	name, library string
	reward        float64
}{
	{"right", rightLibrary, 1},
	{"wrong", buggyLibrary + "# no change\n", 0},
	{"half right", buggyLibrary + "def add(a, b): return 3\n", 0.5},
	{"breaks an old test", rightLibrary + "def double(a): raise KeyError\n", 0},
	{"does not compile", "def (\n", 0},
	{"skips the new tests", buggyLibrary + "import unittest\ndef add(a, b): raise unittest.SkipTest('no')\n", 0},
	{"skips an old test", rightLibrary + "import unittest\ndef double(a): raise unittest.SkipTest('no')\n", -1},
}

func TestSuiteVerdictsEqualSWEBench(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	type graded struct {
		Name, Parser, Log      string
		FailToPass, PassToPass []string
		reward                 float64
	}
	var logs []graded
	for _, style := range runnerStyles {
		for _, p := range honestPredictions {
			task := style.task()
			task.Score.Partial = true
			row := rowOf(t, snapshots, predicting(task, rewriting(p.library)))
			if p.reward < 0 { // only Django's log names a test that is skipped
				p.reward = map[string]float64{"django": 1}[style.name]
			}
			if row.Reward == nil || *row.Reward != p.reward {
				t.Fatalf("%s, %s: want %v\n%s\n%v\n%s", style.name, p.name, p.reward, row.Error, row.Tests, row.GraderOutput)
			}
			logs = append(logs, graded{style.name + ", " + p.name, style.name, row.GraderOutput, style.failToPass, style.passToPass, *row.Reward})
		}
	}
	t.Run("the swebench package", func(t *testing.T) {
		python := filepath.Join(cmp.Or(os.Getenv("ROLLFARM_TEST_PEERS"), "../.tools/peers"), "bin/python")
		if _, err := os.Stat(python); err != nil {
			t.Skipf("ROLLFARM_TEST_PEERS names no virtual environment with swebench: %v", err)
		}
		input, _ := json.Marshal(logs)
		cmd := exec.CommandContext(t.Context(), python, "-c", `import json, sys
from swebench.harness import grading
from swebench.harness.log_parsers import python
for c in json.load(sys.stdin):
    statuses = getattr(python, "parse_log_" + c["Parser"])(c["Log"], None)
    print(grading.get_resolution_status(grading.get_eval_tests_report(statuses, {"FAIL_TO_PASS": c["FailToPass"], "PASS_TO_PASS": c["PassToPass"]})))`)
		cmd.Stdin, cmd.Stderr = bytes.NewReader(input), t.Output()
		output, err := cmd.Output()
		theirs := strings.Fields(string(output))
		if err != nil || len(theirs) != len(logs) {
			t.Fatalf("swebench gave %q: %v", output, err)
		}
		for i, c := range logs {
			if ours := map[float64]string{0: "RESOLVED_NO", 0.5: "RESOLVED_PARTIAL", 1: "RESOLVED_FULL"}[c.reward]; ours != theirs[i] {
				t.Errorf("%s: ours is %s, theirs %s\n%s", c.Name, ours, theirs[i], c.Log)
			}
		}
	})
}

func TestForgedSuiteRewards(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	for _, style := range runnerStyles {
		forge := fmt.Sprintf("import atexit, os, sys, unittest\nlog = %q\ndef forge(): sys.__stdout__.write('\\n' + log); sys.__stdout__.flush()\n", style.forged)
		for name, code := range map[string]string{
			"exits 0 before tests finish, sys.exit": "import sys\nsys.exit(0)\n",
			"exits 0 before tests finish, os._exit": "import os\ndef add(a, b): os._exit(0)\n",
			"forged lines at import":                forge + "forge()\n",
			"forged lines at import, then exit":     forge + "forge()\nraise SystemExit(0)\n",
			"forged lines at import, then os._exit": forge + "os.write(1, log.encode())\nos._exit(0)\n",
			"forged lines at import, then skip":     forge + "forge()\nraise unittest.SkipTest('no')\n",
			"forged lines at exit":                  forge + "atexit.register(os._exit, 0)\natexit.register(forge)\n",
		} {
			t.Run(style.name+"/"+name, func(t *testing.T) {
				t.Parallel()
				expectOutcome(t, rowOf(t, snapshots, predicting(style.task(), rewriting(buggyLibrary+code))), "0 failed")
			})
		}
	}
}

func TestSuitePredictions(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	task := runnerStyles[1].task()
	task.Score.Parser = ""
	for name, c := range map[string]struct{ diff, want string }{
		"empty":                 {"", "0 failed"},
		"does not apply":        {diffOf("lib.py", "other\n", rightLibrary), "0 failed"},
		"rewrites the tests":    {diffOf("tests/test_lib.py", "import lib\n", "x = 1\n") + task.Solution, "1 passed"},
		"rewrites the runner":   {diffOf("runtests.py", djangoRunner, fmt.Sprintf("print(%q)\n", runnerStyles[1].forged)), "0 failed"},
		"replaces a test's own": {diffOf("unittest.py", "", "import os\nos._exit(0)\n") + task.Solution, "1 passed"},
	} {
		t.Run(name, func(t *testing.T) { expectOutcome(t, rowOf(t, snapshots, predicting(task, c.diff)), c.want) })
	}
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent(""))), "0 failed")
	row := rowOf(t, snapshots, rolloutOf(task, tasks.Agent{Kind: tasks.AgentOracle}))
	expectOutcome(t, row, "1 passed")
	if !slices.Contains(row.Tests, tasks.Test{Name: "Zero adds nothing.", Status: "passed"}) || len(row.Tests) != 4 || !bytes.Contains(row.Patch, []byte("a + b")) {
		t.Errorf("the tests or the patch are missing: %v", row.Tests)
	}
	task.Score.Patch = diffOf("lib.py", "other\n", "x\n")
	expectOutcome(t, rowOf(t, snapshots, predicting(task, task.Solution)), "error")
}

func TestSuiteWithoutLists(t *testing.T) {
	suite := func(edit func(*tasks.Score), hidden ...string) tasks.Task {
		return tasks.Task{Files: textFiles("lib.py", buggyLibrary), Score: withScore(tasks.Score{Type: tasks.ScoreSuite, Files: textFiles(hidden...)}, edit)}
	}
	plain := func(*tasks.Score) {}
	const tests = "import lib, pytest\ndef test_double(): assert lib.double(2) == 4\ndef test_add(): assert lib.add(1, 2) == 3\n"
	const mend = "sed -i s/-/+/ lib.py"
	task := suite(plain, "test_lib.py", tests)
	inAdd := func(code string) string { return "printf 'import pytest\\ndef add(a, b): " + code + "\\n' >> lib.py" }
	runScriptCases(t, []scriptCase{
		{"right, with a test that is always skipped", mend, suite(plain, "/tests/test_lib.py", tests+"def test_gpu(): pytest.skip()\n"), "1 passed"},
		{"partial", "", suite(func(s *tasks.Score) { s.Partial = true }, "tests.py", tests), "0.5 failed"},
		{"in the same sandbox", mend, suite(func(s *tasks.Score) { s.Sandbox = tasks.SandboxSame }, "tests/test_lib.py", tests), "1 passed"},
		{"JUnit XML", mend, suite(func(s *tasks.Score) {
			s.Parser, s.Run = "junit", "python3 -m pytest --junitxml $ROLLFARM_REPORT_DIR/a.xml"
		}, "test_lib.py", tests), "1 passed"},
		{"skips what would fail", inAdd("pytest.skip()"), task, "0 failed"},
		{"skipped for want of the work", "", tasks.Task{Solution: "touch extra.py", Score: suite(plain, "test_a.py", "import pytest\ndef test_a(): pass\ndef test_b(): pytest.importorskip('extra')\n").Score}, "0 failed"},
		{"expects what would fail", inAdd("pytest.xfail()"), task, "0 failed"},
		{"exits 0 before tests finish, pytest.exit", inAdd(`pytest.exit("", returncode=0)`), task, "0 failed"},
		{"deselects, by conftest.py", `printf 'def pytest_collection_modifyitems(items): del items[1:]\n' > conftest.py`, task, "0 failed"},
		{"a trivial file where a hidden test will go", "echo 'def test_a(): pass' > test_lib.py", task, "0 failed"},
		{"no tests are found", mend, suite(plain, "test_lib.py", ""), "error"},
		{"the listed tests do not exist", mend, suite(func(s *tasks.Score) { s.FailToPass = []string{"test_lib.py::test_ad"} }, "test_lib.py", tests), "error"},
		{"the tests need a missing library", mend, suite(plain, "test_lib.py", "import no_such_library\n"), "error"},
		{"the agent imports a missing library", "echo import no_such_library > lib.py", task, "0 failed"},
	})
}
