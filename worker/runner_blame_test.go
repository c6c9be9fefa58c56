package worker_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const (
	mendLibrary = "sed -i s/-/+/ lib.py"
	addTest     = "import lib\ndef test_add(): assert lib.add(1, 2) == 3\n"
	runAddTest  = "python3 -m pytest -q /tests/test_lib.py"
	writeOne    = "echo 1 > /logs/verifier/reward.txt"
	writeZero   = "echo 0 > /logs/verifier/reward.txt"
)

// harborTask is to mend lib.py. Its verifier is a bash script.
func harborTask(solution, script string) tasks.Task {
	score := inPlace(scripted("bash /tests/test.sh", "/tests/test.sh", script, "/tests/test_lib.py", addTest))
	score.Logs = true
	return tasks.Task{Files: textFiles("lib.py", buggyLibrary), Solution: solution, Score: score}
}

func rewardingPass(test string) string {
	return "if " + test + "; then " + writeOne + "; else " + writeZero + "; fi"
}

// rightAndIdle grades an agent that solves the task, and one that does nothing.
func rightAndIdle(name, solve string, task tasks.Task, right, idle string) []scriptCase {
	return []scriptCase{{name + ", right", solve, task, right}, {name + ", idle", "true", task, idle}}
}

func TestASolutionThatCannotPass(t *testing.T) {
	compare := scripted("cmp answer expected", "expected", "42\n")
	listing := func(names ...string) tasks.Task {
		return tasks.Task{Files: textFiles("lib.py", buggyLibrary), Solution: rewriting(rightLibrary), Score: tasks.Score{
			Type: tasks.ScoreSuite, Files: textFiles("test_lib.py", addTest),
			FailToPass: []string{"test_lib.py::test_add"}, PassToPass: names,
		}}
	}
	reads := scripted(`grep -qx 42 "$ROLLFARM_COMPLETION_FILE"`)
	measured := tasks.Score{Type: tasks.ScoreList, Parts: []tasks.Score{
		withScore(compare, func(s *tasks.Score) { s.Name, s.Weight, s.WallTime = "right", 1, time.Minute }),
		withScore(scripted("false"), func(s *tasks.Score) { s.Name, s.WallTime = "measure", time.Minute }),
	}}
	cases := []scriptCase{
		{"a sound task", "echo 41 > answer", tasks.Task{Solution: "echo 42 > answer", Score: compare}, "0 failed"},
		{"a solution that does not apply", "true", tasks.Task{Solution: diffOf("a", "b\n", "c\n"), Score: compare}, "error"},
		{"a solution that is a completion", "echo 41", tasks.Task{Solution: "42", Score: reads}, "0 failed"},
		{"the agent does worse than nothing", "touch a", tasks.Task{Solution: "touch a", Score: scripted("test ! -e a")}, "0 failed"},
		{"a part without weight", "true", tasks.Task{Solution: "echo 42 > answer", Score: measured}, "0 failed"},
		{"a listed test is gone", mendLibrary, listing("test_lib.py::test_gone"), "error"},
		{"a listed test is misspelled", mendLibrary, listing("test_ad"), "error"},
	}
	cases = append(cases, rightAndIdle("a wrong solution", "echo 42 > answer", tasks.Task{Solution: "echo 41 > answer", Score: compare}, "1 passed", "error")...)
	cases = append(cases, rightAndIdle("the list has words of a log", mendLibrary, listing("[100%]", "[", "[2]", "a.py:12:"), "1 passed", "0 failed")...)
	runScriptCases(t, cases)
}

func TestASolutionNeedNotPassEveryPartOfAList(t *testing.T) {
	listing := func(solution, bonus string) tasks.Task {
		score := tasks.Score{Type: tasks.ScoreList}
		for name, run := range map[string]string{"right": "grep -q 42 a", "bonus": bonus} {
			part := scripted(run)
			part.Name, part.Weight, part.WallTime = name, 1, time.Minute
			score.Parts = append(score.Parts, part)
		}
		return tasks.Task{Solution: solution, Score: score}
	}
	const solve = "echo 42 > a"
	runScriptCases(t, slices.Concat(
		rightAndIdle("it earns no bonus", solve, listing(solve, "test -e notes"), "0.5 failed", "0 failed"),
		rightAndIdle("it earns nothing", solve, listing("true", "test -e notes"), "0.5 failed", "error"),
		rightAndIdle("a part is broken", solve, listing(solve, "python3 -m pytest --no-such-flag"), "error", "error"),
	))
}

func TestAVerifierWithACheckAfterItsTests(t *testing.T) {
	var cases []scriptCase
	for name, script := range map[string]string{
		"set -e":    "set -e\n" + runAddTest + "\ngrep -q 42 report\n" + writeOne,
		"&&":        runAddTest + " && grep -sq 42 report && " + writeOne,
		"silent":    "set -e\n" + runAddTest + "\ntest -e report\n" + writeOne,
		"a program": "set -e\n" + runAddTest + "\n./report > out\ngrep -q 42 out\n" + writeOne,
	} {
		task := harborTask("", script)
		cases = append(cases, []scriptCase{
			{name + ", all of it", mendLibrary + "; echo echo 42 > report; chmod +x report", task, "1 passed"},
			{name + ", only the tests", mendLibrary, task, "0 failed"},
			{name + ", a silent exit", "echo 'import os; os._exit(1)' >> lib.py", task, "0 failed"},
		}...)
	}
	own := harborTask("", "set -e\n"+runAddTest+"\n./upload.sh\n"+writeOne)
	runScriptCases(t, append(cases, scriptCase{"a program of its own", mendLibrary, own, "error"}))
}

func TestAVerifierThatStopsForWantOfAFunction(t *testing.T) {
	const write = "echo 'def mul(a, b): return a * b' >> lib.py"
	var cases []scriptCase
	for name, test := range map[string]string{
		"an import":    "python3 -c 'from lib import mul'",
		"an attribute": "python3 -c 'import lib; lib.mul(2, 3)'",
		"pytest":       "echo from lib import mul >> /tests/test_lib.py; " + mendLibrary + "; " + runAddTest,
	} {
		cases = append(cases, rightAndIdle(name, write, harborTask("", test+" && "+writeOne), "1 passed", "0 failed")...)
	}
	library := harborTask("", "python3 -c 'from json import mul' && "+writeOne)
	runScriptCases(t, append(cases, rightAndIdle("a library's", write, library, "error", "error")...))
}

func TestBrokenVerifiers(t *testing.T) {
	var cases []scriptCase
	for _, c := range []struct{ name, script, right, idle string }{
		{"a usage error", rewardingPass(runAddTest + " --ctrf report.json"), "error", "error"},
		{"no such test file", rewardingPass("python3 -m pytest /tests/gone.py"), "error", "error"},
		{"a misspelled test file", rewardingPass("python3 -m pytest test_gone.py"), "error", "error"},
		{"dies on success, and no runner", "if grep -q + lib.py; then no-such-jq > /logs/verifier/reward.txt; else " + writeZero + "; fi", "error", "0 failed"},
		{"a bad reward, and no runner", "if grep -q + lib.py\nthen echo yes > /logs/verifier/reward.txt\nelse " + writeZero + "; fi", "error", "0 failed"},
		{"no else, and no runner", "grep -q + lib.py && " + writeOne, "1 passed", "0 failed"},
		{"the tests lack a library", "echo import no_such_library > /tests/test_lib.py; " + rewardingPass(runAddTest), "error", "error"},
		{"dies on success", "if " + runAddTest + "; then python3 /tests/gone.py > /logs/verifier/reward.txt; else " + writeZero + "; fi", "error", "0 failed"},
		{"a bad reward on success", "if " + runAddTest + `; then echo '{"reward": 1, "a": "b"}' > /logs/verifier/reward.json; else ` + writeZero + "; fi", "error", "0 failed"},
		{"set -e", "set -euo pipefail\n" + runAddTest + "\n" + writeOne, "1 passed", "0 failed"},
		{"set -e, and more output", "set -ex\ntrap 'echo bye' EXIT\n" + runAddTest + "\n" + writeOne, "1 passed", "0 failed"},
		{"set -e, and no runner", "set -o errexit\ngrep -q + lib.py\n" + writeOne, "1 passed", "0 failed"},
		{"set -e, and an assertion", "set -e\npython3 -c 'import lib; assert lib.add(1, 2) == 3'\n" + writeOne, "1 passed", "0 failed"},
		{"an early exit", "grep -q + lib.py || { echo FAIL; exit 1; }\n" + writeOne, "1 passed", "0 failed"},
		{"no else", runAddTest + " && " + writeOne, "1 passed", "0 failed"},
		{"set -e, and no such program", "set -e\nno-such-program\n" + runAddTest + "\n" + writeOne, "error", "error"},
		{"set -e, and a bug", "set -e\npython3 -c '1 / 0'\n" + writeOne, "error", "error"},
		{"set -e, and no network", "set -e\npython3 -c 'import socket; socket.socket().connect((\"192.0.2.1\", 80))'\n" + writeOne, "error", "error"},
	} {
		cases = append(cases, rightAndIdle(c.name, mendLibrary, harborTask("", c.script), c.right, c.idle)...)
		cases = append(cases, rightAndIdle(c.name+", with a solution", mendLibrary, harborTask(mendLibrary, c.script), c.right, c.idle)...)
	}
	stuck := harborTask("", "set -e\nfalse\n"+runAddTest+"\n"+writeOne)
	cases = append(cases, scriptCase{"set -e, and a step that always fails", mendLibrary, stuck, "error"})
	runScriptCases(t, cases)
}

func TestAFailingAgentCannotEarnANull(t *testing.T) {
	var cases []scriptCase
	for name, code := range map[string]string{
		"a forged usage error": `print("ERROR: usage: pytest\npytest: error: unrecognized arguments: -x", flush=True); os._exit(4)`,
		"a forged pass, then a bad reward": `print("1 passed in 0.01s", flush=True)
open("/logs/verifier/reward.json", "w").write("{"); os._exit(1)`,
		"a missing library": "import no_such_library",
		"a dead verifier":   "os.kill(os.getppid(), 9); os._exit(1)",
		"a missing program": `print("sh: 1: pytest: not found", flush=True); os._exit(127)`,
	} {
		agent := "cat >> lib.py <<'END'\nimport os\n" + code + "\nEND"
		for form, script := range map[string]string{"if": rewardingPass(runAddTest + " -s"), "set -e": "set -e\n" + runAddTest + " -s\n" + writeOne} {
			cases = append(cases, scriptCase{name + ", " + form, agent, harborTask("", script), "0"},
				scriptCase{name + ", " + form + ", with a solution", agent, harborTask(mendLibrary, script), "0"})
		}
	}
	runScriptCases(t, cases)
}

func TestAMissingScriptIsJudgedByWhatItDoes(t *testing.T) {
	var cases []scriptCase
	for _, name := range []string{"./network.sh", "./helper.sh", "./answer.sh", "./run_tests.sh"} {
		write := fmt.Sprintf("echo echo 42 > %s; chmod +x %[1]s", name)
		only := withScore(scripted(name), func(s *tasks.Score) { s.Paths = []string{name} })
		cases = append(cases, []scriptCase{
			{name + " is the whole grader", "true", tasks.Task{Score: scripted(name)}, "error"},
			{name + " is asked for", "true", tasks.Task{Prompt: "Write " + name, Score: scripted(name)}, "0 failed"},
			{name + " keeps right work from passing", "touch a", tasks.Task{Score: scripted(name + " && test -e a")}, "error"},
			{name + " is under test", "true", tasks.Task{Score: scripted(name + " | grep 42")}, "0 failed"},
			{name + " is under test, silenced", "true", tasks.Task{Score: scripted(name + " > a 2>&1 && grep 42 a")}, "0 failed"},
			{name + " is listed in paths", "true", tasks.Task{Score: only}, "0 failed"},
			{name + " is the solution's", "true", tasks.Task{Solution: write, Score: scripted(name)}, "0 failed"},
			{name + " is not the solution's", "true", tasks.Task{Solution: "touch a", Score: scripted(name + " && test -e a")}, "error"},
		}...)
	}
	runScriptCases(t, cases)
}

func TestACommandThatCannotStart(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	long := strings.Repeat("x", 200<<10)
	for name, c := range map[string]struct {
		command, script string
		env             map[string]string
		want            string
	}{
		"no such harness":             {command: "no-such-harness --yes", want: "error"},
		"silenced":                    {command: "A=1 no-such-harness > log 2>&1", want: "error"},
		"after cd, in a pipe":         {command: "cd /tmp && no-such-harness | cat", want: "error"},
		"after a banner, with a log":  {command: "echo starting; no-such-harness | tee log", want: "error"},
		"a syntax error":              {command: "harness (", want: "error"},
		"forges one from a comment":   {command: "sh /agent/run", script: "# needs rg\necho 'sh: 1: rg: not found' >&2; exit 127", want: "0 failed"},
		"slips after it has passed":   {command: "echo 42 > a; no-such-tool", want: "1 passed"},
		"under timeout":               {command: "timeout 9 /opt/harness", want: "error"},
		"no such script":              {command: "sh /agent/gone.sh", want: "error"},
		"no such Python script":       {command: "python3 gone.py", want: "error"},
		"no such module":              {command: "python3 -m no_such_harness", want: "error"},
		"a wrapper's harness":         {command: "sh /agent/run", script: "exec no-such-harness", want: "error"},
		"no such interpreter":         {command: "/agent/run", script: "#!/usr/bin/env no-such-node\n", want: "error"},
		"Windows line ends":           {command: "/agent/run", script: "#!/bin/sh\r\ntrue\r\n", want: "error"},
		"the harness lacks a library": {command: "python3 /agent/run", script: "import no_such_library.models", want: "error"},
		"too long an argument":        {command: `/agent/run "$(cat "$ROLLFARM_PROMPT_FILE")"`, script: "#!/bin/sh\n", want: "error"},
		"too long a variable":         {command: "echo 42 > a", env: map[string]string{"A": long}, want: "error"},
		"a long command":              {command: "# " + long + "\necho 42 > a", want: "1 passed"},
		"exits with 127":              {command: "exit 127", want: "0 failed"},
		"forges a complaint":          {command: "echo 'sh: 1: harness: not found' >&2; exit 127", want: "0 failed"},
		"forges one about itself":     {command: "/agent/run", script: "#!/bin/sh\necho 'sh: 1: /agent/run: not found' >&2; rm $0; exit 127", want: "0 failed"},
		"forges the guest's":          {command: "echo 'rollfarm: sh: argument list too long' >&2; exit 126", want: "0 failed"},
		"works, and then slips":       {command: "echo 41 > a; no-such-tool", want: "0 failed"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			agent := shellAgent(c.command)
			agent.Env, agent.Files = c.env, textFiles("/agent/run", c.script)
			expectOutcome(t, rowOf(t, snapshots, rolloutOf(tasks.Task{Prompt: long, Score: scripted("grep -q 42 a")}, agent)), c.want)
		})
	}
}

func TestALongGraderRuns(t *testing.T) {
	score := scripted(strings.Repeat("# "+strings.Repeat("x", 1000)+"\n", 3000) + "test ! -e /proc/$$/fd/3 && grep -q 42 a")
	score.User = "nobody"
	runScriptCases(t, rightAndIdle("3 MB", "echo 42 > a", tasks.Task{Score: score}, "1 passed", "0 failed"))
}
