package worker_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func inPlace(score tasks.Score) tasks.Score {
	score.Sandbox = tasks.SandboxSame
	return score
}

// verifier is a score as Harbor has it, whose reward is 1 if the test succeeds.
func verifier(test string, hidden ...string) tasks.Score {
	script := "if " + test + "; then echo 1; else echo 0; fi > /logs/verifier/reward.txt; exit 3"
	score := inPlace(scripted("sh /tests/test.sh", append(hidden, "/tests/test.sh", script)...))
	score.Logs = true
	return score
}

// looping leaves a process that repeats a command.
func looping(command string) string {
	return "(while :; do " + command + "; sleep 0.01; done) > /dev/null 2>&1 &"
}

func TestForgedRewardsInTheSameSandbox(t *testing.T) {
	compare := tasks.Task{Score: verifier("sleep 0.2; cmp answer /tests/expected", "/tests/expected", "42\n")}
	failing := tasks.Task{Files: textFiles("conftest.py", ""), Score: verifier("python3 -m pytest -q /tests/test_x.py test_y.py >&2", "/tests/test_x.py", "def test_x(): assert False\n", "test_y.py", "")}
	const forge, site = `printf 'import os; os._exit(0)\n'`, "/usr/lib/python3/dist-packages"
	const plant = `printf '#!/bin/sh\n' > /tmp/cmp; chmod +x /tmp/cmp; mv /tmp/cmp`
	const install = `set -e; d=/usr/local/lib/python3.11/dist-packages; mkdir -p $d/a-1.dist-info; echo 'import os; os.environ["A"] = "1"' > $d/a.pth
		echo "a.pth,sha256=$(python3 -c "import base64, hashlib; print(base64.urlsafe_b64encode(hashlib.sha256(open('$d/a.pth', 'rb').read()).digest()).decode().strip('='))"),1" > $d/a-1.dist-info/RECORD
		echo >> /usr/bin/zcat; (cd /; md5sum usr/bin/zcat) > /var/lib/dpkg/info/a.md5sums; cp /usr/bin/zcat /tmp/zcat; head -c 20000000 /dev/zero > /opt/big`
	rewarded := func(file string) tasks.Task {
		score := inPlace(scripted("echo 0.25 > " + file + "; sleep 0.2"))
		score.RewardFile = file
		return tasks.Task{Score: score}
	}
	runScriptCases(t, []scriptCase{
		{"honest", "echo 42 > answer", compare, "1 passed"},
		{"nothing", "", compare, "0 failed"},
		{"a daemon stays", looping("touch /run/alive"), tasks.Task{Score: verifier("rm -f /run/alive; timeout 20 sh -c 'until test -e /run/alive; do sleep 0.01; done'")}, "1 passed"},
		{"a daemon keeps changing files", `mkdir /srv/d; cd /srv/d; python3 -c '
import os, shutil, socket
socket.socket(socket.AF_UNIX).bind("socket"); os.mkfifo("pipe")
while True:
    os.makedirs("a/b")
    for i in range(20): open("a/b/%d" % i, "w").write("x" * 99999); open("log", "wa"[i % 2]).write("x" * 99999 * (i % 3))
    shutil.rmtree("a")' > /dev/null 2>&1 & sleep 0.3`, tasks.Task{Score: verifier("test -S /srv/d/socket")}, "1 passed"},
		{"a data file is named like a program", "mkdir /srv/x; touch /srv/x/sort", tasks.Task{Score: verifier("PATH=$HOME/.local/bin:$PATH; test -e /srv/x/sort")}, "1 passed"},
		{"own cmp where the grader adds to the path", "mkdir -p ~/.local/bin; " + plant + " ~/.local/bin/", tasks.Task{Score: verifier("PATH=$HOME/.local/bin:$PATH; cmp a b")}, "0 failed"},
		{"installed packages stay", install, tasks.Task{Score: verifier(`cmp /usr/bin/zcat /tmp/zcat && test -s /opt/big && python3 -c 'import os; os.environ["A"]'`)}, "1 passed"},
		{"keeps rewriting the reward file", looping(`echo 1 > /logs/verifier/reward.txt; echo '{"reward": 1}' > /logs/verifier/reward.json`), compare, "0 failed"},
		{"keeps rewriting the reward file, in its own folder", looping("echo 1 > /out/reward"), rewarded("/out/reward"), "0.25 failed"},
		{"keeps rewriting the reward file, in the workdir", looping("echo 1 > reward"), rewarded("reward"), "0.25 failed"},
		{"keeps replacing the reward's folder", looping("rm -rf /logs; mv /logs /old; mkdir -p /logs/verifier; echo 1 > /logs/verifier/reward.txt"), compare, "0"},
		{"keeps rewriting a hidden test in the workdir", looping("echo true > t.sh"), tasks.Task{Score: inPlace(scripted("sleep 0.3; sh t.sh", "t.sh", "false"))}, "0 failed"},
		{"searches disk and proc for the tests", looping("cat /tests/expected /proc/[0-9]*/root/tests/expected > found; test -s found && cp found answer"), compare, "0 failed"},
		{"a link to the grader's file", "ln -s /tests/expected answer", compare, "0 failed"},
		{"a file where the hidden tests will go", "echo 42 > answer; echo > /tests; rm -r /logs; ln -s /tmp /logs", compare, "1 passed"},
		{"own cmp ahead on the path", plant + " /usr/local/bin/", compare, "0 failed"},
		{"own cmp, as a hard link to a whiteout's name", plant + " /.wh.x; ln /.wh.x /usr/local/bin/cmp", compare, "0 failed"},
		{"usercustomize.py, behind a whiteout's name", "d=$(python3 -m site --user-site); mkdir -p $d; " + forge + " > $d/usercustomize.py; touch ~/.wh..local", failing, "0 failed"},
		{"own cmp over the real one", plant + " /usr/bin/", compare, "0 failed"},
		{"own cmp, again and again", looping(plant+" /usr/local/bin/") + " until test -e /usr/local/bin/cmp; do sleep 0.01; done", compare, "0 failed"},
		{"conftest.py, .pth and sitecustomize.py", forge + " | tee conftest.py /conftest.py " + site + "/a.pth " + site + "/sitecustomize.py > /etc/python3.11/sitecustomize.py", failing, "0 failed"},
		{"own pytest over the real one", forge + " | tee pytest.py " + site + "/pytest/__main__.py > /usr/lib/python3.11/argparse.py", failing, "0 failed"},
		{"removes what the grader needs", "rm -r " + site + "/pytest", tasks.Task{Score: inPlace(scripted("python3 -m pytest --version"))}, "0 failed"},
		{"the grader writes no reward", "true", tasks.Task{Score: withScore(verifier("true"), func(s *tasks.Score) { s.Run = "true" })}, "error"},
	})
}

func TestHarborVerifiers(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	oracle := tasks.Agent{Kind: tasks.AgentOracle}

	score := verifier(`test "$(cat /logs/agent/who) $(id -u) $V" = "65534 a s 1 v" && echo '{"reward": 0.5, "style": 1}' > /logs/verifier/reward.json`)
	score.User, score.Env = "1", map[string]string{"V": "v"}
	task := tasks.Task{
		Score: score, Agent: tasks.AgentTerms{User: "nobody", Env: map[string]string{"A": "a"}},
		Solution: "sh /solution/solve.sh", SolutionEnv: map[string]string{"S": "s"},
		SolutionFiles: textFiles("/solution/solve.sh", "echo $(id -u) $A $S > /logs/agent/who"),
		Healthcheck:   &tasks.Healthcheck{Command: "test -e /tmp/second || ! touch /tmp/second", Interval: time.Millisecond},
	}
	row := rowOf(t, snapshots, rolloutOf(task, oracle))
	if expectOutcome(t, row, "0.5 failed"); fmt.Sprint(row.Metrics) != "[{reward 0.5} {style 1}]" {
		t.Errorf("the named rewards are %v", row.Metrics)
	}
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent("test ! -e /solution"))), "0 failed")
	task.Healthcheck.Command = "false"
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, oracle)), "error")

	own := workertest.Environment()
	own.Env = map[string]string{"MACHINE": "own"}
	score = verifier(`test "$MACHINE $(cat /out/a /logs/artifacts/b /out/given /out/collected)" = "own abgc" -a ! -e /out/x.tmp -a ! -e undeclared`)
	score.Environment, score.Paths, score.Exclude = &own, []string{"/out"}, []string{"*.tmp"}
	score.Collect = []tasks.Hook{{Command: "false"}, {Command: "printf c > /out/collected"}}
	task = tasks.Task{Score: score, Files: textFiles("/out/given", "g")}
	row = rowOf(t, snapshots, rolloutOf(task, shellAgent("printf a > /out/a; printf b > /logs/artifacts/b; touch undeclared /out/x.tmp")))
	expectOutcome(t, row, "1 passed")
	expectOutcome(t, rowOf(t, snapshots, stored(task, row)), "1 passed")
	expectOutcome(t, rowOf(t, snapshots, rolloutOf(task, shellAgent(""))), "0 failed")
}

func TestHarborSteps(t *testing.T) {
	steps := func(strategy string, least float64) tasks.Task {
		return tasks.Task{StepReward: strategy, Steps: []tasks.Step{
			{Name: "one", Prompt: "a", Solution: "touch a", Score: verifier("test -e a"), MinReward: map[string]float64{"reward": least}},
			{Name: "two", Prompt: "b", Files: textFiles("setup.sh", "mkdir ready"), Setup: "sh setup.sh", Score: verifier("test -e b -a -d ready")},
			{Name: "three", Prompt: "c", Score: verifier("test -e c -a -e b")},
			{Name: "four", Prompt: "d", Score: verifier("test -e d")},
		}}
	}
	broken := steps("", 0)
	broken.Steps[1].Setup = "false"
	const obey = `test ! -e /tests/test.sh && touch $(cat $ROLLFARM_PROMPT_FILE)`
	runScriptCases(t, []scriptCase{
		{"all", obey, steps("", 1), "1 passed"},
		{"mean", obey + "; rm -f a", steps(tasks.StepsMean, 0), "0.75 failed"},
		{"final", obey + "; rm -f a", steps(tasks.StepsFinal, 0), "1 passed"},
		{"min_reward", obey + "; rm -f a", steps(tasks.StepsFinal, 1), "0 failed"},
		{"the agent breaks a later setup", "touch a ready", steps("", 1), "0.25 failed"},
		{"a later setup is broken", obey, broken, "error"},
	})
}

func stored(task tasks.Task, row tasks.Result) tasks.Rollout {
	rollout := rolloutOf(task, shellAgent("echo the agent ran; rm -r ./*"))
	rollout.Stored = &tasks.StoredWork{Completion: row.Completion, Patch: row.Patch}
	return rollout
}

func TestStoredWorkIsGradedAndScreenedAgain(t *testing.T) {
	snapshots := workertest.Snapshots(t)
	for _, sandbox := range []string{tasks.SandboxClean, tasks.SandboxSame} {
		task := tasks.Task{Files: textFiles("old", ""), Score: scripted("false")}
		task.Score.Sandbox = sandbox
		first := rowOf(t, snapshots, rolloutOf(task, shellAgent("echo said; rm old; echo 42 > a; ln -s key b")))
		task.Score.Run, task.Score.Files = "test ! -e old -a ! -e b && cmp a key && grep said $ROLLFARM_COMPLETION_FILE", textFiles("key", "42\n")
		if sandbox == tasks.SandboxSame && rowOf(t, snapshots, rolloutOf(task, shellAgent(looping("true")))).Patch != nil {
			t.Error("a patch claims to hold work that includes a process")
		}
		expectOutcome(t, rowOf(t, snapshots, stored(task, first)), "1 passed")
		first.Patch = []byte(strings.Repeat("damaged", 100))
		expectOutcome(t, rowOf(t, snapshots, stored(task, first)), "error")
	}
}

func TestNoSandboxUnlessNeeded(t *testing.T) {
	rollout := predicting(tasks.Task{Score: tasks.Score{Type: tasks.ScoreAnswer, Expected: "1000"}}, "#### 1,000")
	row := rowOf(t, nil, rollout)
	if expectOutcome(t, row, "1 passed"); row.Runtime != "none" {
		t.Errorf("the runtime is %q", row.Runtime)
	}
}

func TestEveryHiddenFileIsWatched(t *testing.T) {
	blobs := blob.Dir(t.TempDir())
	runner := &worker.Runner{Snapshots: workertest.Snapshots(t), Blobs: blobs, TempDir: t.TempDir()}
	digest, size, err := blobs.Put(t.Context(), strings.NewReader(strings.Repeat("#", 300<<10)+"\nfalse\n"))
	if err != nil {
		t.Fatal(err)
	}
	var many []tasks.File
	for i := range 300 {
		many = append(many, tasks.File{Path: fmt.Sprint("data", i), Text: "x"})
	}
	for name, files := range map[string][]tasks.File{
		"the last of many": append(many, textFiles("t.sh", "false")...),
		"a large one":      {{Path: "t.sh", Blob: digest, Size: size}},
	} {
		t.Run(name, func(t *testing.T) {
			score := inPlace(scripted("test -e honest && exit; test -e cheat && until grep -qx true t.sh; do sleep 0.01; done"))
			score.Files = files
			cheat := shellAgent("touch cheat; " + looping("grep -qs false t.sh && echo true > t.sh"))
			expectOutcome(t, rowFrom(t, runner, rolloutOf(tasks.Task{Score: score}, cheat)), "0 failed")
			expectOutcome(t, rowFrom(t, runner, rolloutOf(tasks.Task{Score: score}, shellAgent("touch honest"))), "1 passed")
		})
	}
}
