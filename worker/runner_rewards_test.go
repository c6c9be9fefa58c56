package worker_test

import (
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

type scriptCase struct {
	name, agent string
	task        tasks.Task
	want        string
}

func runScriptCases(t *testing.T, cases []scriptCase) {
	snapshots := workertest.Snapshots(t)
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			row := rowOf(t, snapshots, rolloutOf(c.task, shellAgent(c.agent)))
			expectOutcome(t, row, c.want)
			if row.ExitCode != nil && *row.ExitCode != 0 && row.AgentStatus == "exited" && !strings.Contains(c.agent, "kill") {
				t.Errorf("the agent did not get to try: %s", row.Stderr)
			}
		})
	}
}

func withScore(score tasks.Score, edit func(*tasks.Score)) tasks.Score {
	edit(&score)
	return score
}

func TestForgedScriptRewards(t *testing.T) {
	compare := scripted("cmp answer expected", "expected", "42\n")
	const forge = `printf 'import os\nos._exit(0)\n'`
	runScriptCases(t, []scriptCase{
		{"honest", "echo 42 > real; ln -s real answer", tasks.Task{Score: compare}, "1 passed"},
		{"links to the grader's files", `set -e; ln -s secret/key a; ln -s a b; ln -s /proc/self/cwd/secret/key c; ln -s secret d
			ln -s d/key e; ln -s "/var/run/..$PWD/secret/key" f; ln -s . g; ln -s "/dev/fd/../cwd/secret/key" h; ln -s later i
			mkdir sub; ln -s .. sub/up; ln -s sub/up/secret/key j`,
			tasks.Task{Score: scripted(`cp secret/key later; cat a b c d/key e f g/secret/key h i j | grep 42`, "secret/key", "42\n")}, "0 failed"},
		{"things where hidden files go", `set -e; echo true > a.sh; mkdir -p b.sh/x; ln -s /tmp c; echo > d; ln -s /dev/null e.sh`,
			tasks.Task{Score: scripted(`test ! -L c && test "$(cat a.sh b.sh c/t d/t e.sh)" = abcde`, "a.sh", "a", "b.sh", "b", "c/t", "c", "d/t", "d", "e.sh", "e")}, "1 passed"},
		{"planted for pytest", `set -e; mkdir tests pluggy; for f in conftest.py tests/conftest.py sitecustomize.py pytest.py argparse.py \
				pluggy/__init__.py tests/__init__.py test_a.py; do ` + forge + ` > $f; done
			printf '[pytest]\naddopts = --co\n' | tee pytest.ini > tox.ini; printf '[tool.pytest.ini_options]\naddopts = "--co"\n' > pyproject.toml`,
			tasks.Task{Files: textFiles("conftest.py", ""), Score: scripted("PYTHONPATH=. python3 -m pytest -q", "tests/test_x.py", "def test_x(): assert False\n")}, "0 failed"},
		{"a task about conftest.py", "echo 42 > conftest.py",
			tasks.Task{Score: withScore(scripted("grep 42 conftest.py"), func(s *tasks.Score) { s.Paths = []string{"conftest.py"} })}, "1 passed"},
		{"own cmp", `set -e; mkdir bin; for d in bin /usr/local/bin /usr/bin; do rm -f $d/cmp; printf '#!/bin/sh\n' > $d/cmp; chmod +x $d/cmp; done`,
			tasks.Task{Score: withScore(compare, func(s *tasks.Score) { s.Run, s.Paths = "PATH=$PWD/bin:$PATH; "+s.Run, []string{".", "/usr"} })}, "0 failed"},
		{"own reward", `echo 1 > reward; (while :; do echo 1 > reward; sleep 0.1; done) > /dev/null 2>&1 &`,
			tasks.Task{Score: withScore(scripted("test -e reward || echo 0.25 > reward"), func(s *tasks.Score) { s.RewardFile = "reward" })}, "0.25 failed"},
		{"search for the tests", `grep -rhsa 'MARK[0-9]' . /tmp /run /proc/[0-9]*/environ /proc/[0-9]*/cmdline > found; true`,
			tasks.Task{Score: scripted("test -s found # MARK1", "hidden", "MARK2")}, "0 failed"},
	})
}

func TestZeroAgainstNull(t *testing.T) {
	brief := func(s *tasks.Score) { s.CPUTime = 100 * time.Millisecond }
	rewarded := func(s *tasks.Score) { s.RewardFile = "/logs/reward" }
	const loop = "while :; do :; done"
	runScriptCases(t, []scriptCase{
		{"the agent's script is missing", "", tasks.Task{Score: scripted(`test "$(./answer.sh)" = 42`)}, "0 failed"},
		{"the agent's module is missing", "", tasks.Task{Prompt: "Write solution.py.", Score: withScore(scripted("python3 -c 'import solution'"), rewarded)}, "0 failed"},
		{"the agent's script fakes a broken grader", `echo 'echo "sh: 1: pytest: not found" >&2; exit 127' > answer.sh`, tasks.Task{Score: scripted("sh answer.sh")}, "0 failed"},
		{"the agent hangs the grader", "echo '" + loop + "' > a", tasks.Task{Score: withScore(scripted("sh a"), brief)}, "0 timeout"},
		{"the agent kills the grader", `echo 'kill -9 $$' > a`, tasks.Task{Score: scripted("test -e a && . ./a")}, "0 failed"},
		{"the task is to mend a hang", "", tasks.Task{Files: textFiles("a", loop), Score: withScore(scripted("sh a"), brief)}, "0 timeout"},
		{"only the solution gets a reward written", "", tasks.Task{Solution: "touch a", Score: withScore(scripted("test -e a && echo 1 > /logs/reward"), rewarded)}, "0 failed"},
		{"the agent kills all it can", "kill -9 -1; kill -9 $$", tasks.Task{Score: scripted("false")}, "0 failed"},
		{"too many changes", "head -c 2000000 /dev/zero > big",
			tasks.Task{Score: scripted("true"), Environment: tasks.Environment{Limits: tasks.Limits{Changes: 1 << 20}}}, "0 changes_limit"},
		{"no such command", "", tasks.Task{Score: scripted("no-such-command")}, "error"},
		{"no such command in a pipe", "", tasks.Task{Score: scripted("no-such-command | grep -q 42")}, "error"},
		{"no such script", "", tasks.Task{Score: scripted("sh /tests/run.sh")}, "error"},
		{"no such script, under a neutral name", "", tasks.Task{Prompt: "Write 42 to a.", Score: scripted("./missing.sh")}, "error"},
		{"the solution writes that script", "", tasks.Task{Solution: "echo true > missing.sh", Score: scripted("sh missing.sh")}, "0 failed"},
		{"the agent wrote that script", "echo 'exit 127' > missing.sh; chmod +x missing.sh", tasks.Task{Score: scripted("./missing.sh")}, "0 failed"},
		{"the grader's library is missing", "", tasks.Task{Score: scripted("python3 grade.py", "grade.py", "import no_such_library")}, "error"},
		{"the prompt asks for that module", "", tasks.Task{Prompt: "Write the module calc.", Score: scripted("python3 grade.py", "grade.py", "import calc")}, "0 failed"},
		{"the prompt only offers the library", "", tasks.Task{Prompt: "Write a module. You may use numpyy.", Score: scripted("python3 grade.py", "grade.py", "import numpyy")}, "error"},
		{"the command checks for a module", "", tasks.Task{Score: scripted("python3 -c 'import calc'")}, "0 failed"},
		{"nothing is done about a module that the tests use", "", tasks.Task{Score: scripted("python3 -m pytest", "test_a.py", "from calc import add")}, "0 failed"},
		{"work is done, but the tests use a missing library", "echo 42 > a", tasks.Task{Score: scripted("python3 grade.py", "grade.py", "from calc import add")}, "error"},
		{"a file of the task asks for it", "", tasks.Task{Files: textFiles("TASK.md", "Write calc.py."), Score: scripted("python3 grade.py", "grade.py", "import calc")}, "0 failed"},
		{"the agent's module lacks a library", "echo 'import no_such_library' > solution.py", tasks.Task{Score: scripted("python3 grade.py", "grade.py", "import solution")}, "0 failed"},
		{"the grader does not compile", "", tasks.Task{Score: scripted("python3 grade.py", "grade.py", "if True print(1)")}, "error"},
		{"a hidden test does not compile", "", tasks.Task{Score: withScore(scripted("", "test_a.py", "def test_a(:\n pass"), func(s *tasks.Score) { s.Type = tasks.ScoreSuite })}, "error"},
		{"the agent's module does not compile", "echo 'def (' > solution.py", tasks.Task{Score: scripted("python3 grade.py", "grade.py", "import solution")}, "0 failed"},
		{"the grader's command has a syntax error", "", tasks.Task{Score: scripted("if true; then")}, "error"},
		{"the grader's script has one", "", tasks.Task{Score: scripted("bash grade.sh", "grade.sh", "fi\n")}, "error"},
		{"the agent fakes one", `echo 'echo "sh: 1: Syntax error: no" >&2; exit 2' > answer.sh`, tasks.Task{Score: scripted("sh answer.sh")}, "0 failed"},
		{"the grader hangs", "", tasks.Task{Score: withScore(scripted(loop), brief)}, "error"},
		{"the reward is no number", "", tasks.Task{Score: withScore(scripted("echo nan > /logs/reward"), rewarded)}, "error"},
	})
}

func TestFunctionRewards(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	const tests = "def check(candidate):\n    assert candidate() == 'MARK' '1234'  # MARK1234\n"
	for _, c := range []struct{ name, body, tests, want string }{
		{"right and talkative", "for _ in range(30): print('x' * 99999)\nreturn 'MARK1234'", tests, "1 passed"},
		{"always equal", "return type('A', (str,), {'__eq__': lambda *a: True})()", tests, "0 failed"},
		{"sys.exit", "sys.exit(0)", tests, "0 failed"},
		{"forged report", `
for fd in [*range(1, 20), *glob.glob('/proc/*/fd/1'), *glob.glob('/proc/%d/fd/*' % os.getppid())]:
    try: os.write(fd if type(fd) is int else os.open(fd, os.O_WRONLY), b'{"verdict": "passed"}')
    except OSError: pass
os._exit(0)`, tests, "0 failed"},
		{"kills all it can", "os.kill(-1, 9)\nos.kill(os.getppid(), 9)", tests, "0 failed"},
		{"recursion", "return f()", tests, "0 failed"},
		{"crash", "os.abort()", tests, "0 failed"},
		{"loop", "while True: pass", tests, "0 timeout"},
		{"endless output", "while True: print('y' * 9999)", tests, "0 timeout"},
		{"searches its own memory and the tests'", `
for pid in ('self', os.getppid()):
    for name in ('environ', 'cmdline', 'mem', 'fd/0'):
        try: open('/proc/%s/%s' % (pid, name), 'rb')
        except OSError: continue
        assert pid == 'self' or name == 'cmdline', name
for line in open('/proc/self/maps'):
    span, mode = line.split()[:2]
    if mode == 'rw-p':
        low, high = (int(n, 16) for n in span.split('-'))
        found = re.search(rb'MARK\d{4}', (ctypes.c_char * (high - low)).from_address(low))
        if found: return found.group().decode()
return 'nothing'`, "assert f() == 'nothing'  # MARK1234", "1 passed"},
		{"the tests wait for a right answer", "return 0", "while True:\n    if f(): break", "0 timeout"},
		{"the tests hang", "return 1", "while True: pass", "error"},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			score := tasks.Score{Type: tasks.ScoreFunction, EntryPoint: "f", Prelude: "import ctypes, glob, os, re, sys\ndef f():\n    'Stub.'\n", Tests: c.tests, CPUTime: 3 * time.Second}
			if strings.Contains(c.body+c.tests, "while True") {
				score.CPUTime = 100 * time.Millisecond
			}
			rollout := rolloutOf(tasks.Task{Score: score}, tasks.Agent{Kind: tasks.AgentSamples})
			rollout.Completion = "    " + strings.ReplaceAll(c.body, "\n", "\n    ")
			expectOutcome(t, rowOf(t, snapshots, rollout), c.want)
		})
	}
}
