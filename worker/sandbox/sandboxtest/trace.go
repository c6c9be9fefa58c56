package sandboxtest

import (
	"crypto/sha256"
	"fmt"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/egress"
)

// rollout runs an agent on a task, and returns its row, which must be scored.
func (s *suite) rollout(t *testing.T, task tasks.Task, who tasks.Agent, completion string) (row tasks.Result) {
	t.Helper()
	network := task.Environment.Network
	task.ID, task.Environment = "task", s.environment()
	task.Environment.Network, task.Environment.Limits.Output = network, 1<<20
	if task.Score.Type == "" {
		task.Score = tasks.Score{Type: tasks.ScoreAnswer, Expected: "1"}
	}
	task.Score.WallTime, who.WallTime = 2*time.Minute, 2*time.Minute
	var policy egress.Policy
	policy.TrustJob(nil)
	runner := worker.Runner{Snapshots: s.pool, Blobs: blob.Dir(t.TempDir()), TempDir: t.TempDir(), Egress: egress.New(policy, nil)}
	must(t, runner.Run(t.Context(), tasks.Rollout{ID: "job-0", Task: &task, Agent: &who, Completion: completion}, func(r tasks.Result) error {
		row = r
		return nil
	}))
	if row.Status != tasks.StatusScored {
		t.Fatalf("%s: %s", row.Status, row.Error)
	}
	return row
}

func commandAgent(command string) tasks.Agent {
	return tasks.Agent{Kind: tasks.AgentCommand, Command: command}
}

// traced spells a trace, a line for each entry.
func traced(row tasks.Result) string {
	var lines []string
	for _, p := range row.Trace.Processes {
		end := "?"
		if p.Denied {
			end = "denied"
		} else if p.Exit != nil {
			end = fmt.Sprint(*p.Exit)
		}
		lines = append(lines, fmt.Sprintf("%d<%d %.24s = %s", p.ID, p.Parent, strings.Join(p.Argv, " "), end))
	}
	for _, f := range row.Trace.Files {
		_, hunk, _ := strings.Cut(f.Diff, "@@\n")
		lines = append(lines, fmt.Sprintf("%s %s %d %.30q", f.Change, f.Path, f.Size, hunk))
	}
	for _, r := range row.Trace.Requests {
		lines = append(lines, fmt.Sprint(r.Method, " ", r.URL, " ", r.Allowed, " ", r.Status))
	}
	return strings.Join(append(lines, fmt.Sprint(row.Flags, " ", row.Trace.Truncated)), "\n")
}

func (s *suite) trace(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusTeapot) }))
	defer server.Close()
	const ask = `import os, socket
def ask(url, line):
    with socket.create_connection(("127.0.0.1", int(url.split(":")[2].split("/")[0]))) as s:
        s.sendall(line.encode() + b" HTTP/1.1\r\nHost: x\r\n\r\n")
        s.recv(1)
ask(os.environ["ROLLFARM_ENDPOINT_API"], "GET /v1/a?key=secret")
ask(os.environ["http_proxy"], "CONNECT refused.invalid:443")
`
	const script = `/bin/true; (exit 3); sh -c 'kill -9 $$'; echo new > made; echo two >> notes; : > conftest.py
rm gone /etc/issue.net; touch same; cat expected.txt; python3 ask.py; mkfifo f; sh -c 'echo > f; while :; do :; done' & read x < f; exit 5`
	who := commandAgent("exec sh run")
	who.Endpoints, who.EndpointTime = map[string]tasks.Endpoint{"api": {URL: server.URL + "/v1"}}, time.Minute
	row := s.rollout(t, tasks.Task{
		Files: []tasks.File{
			{Path: "run", Text: script},
			{Path: "ask.py", Text: ask}, {Path: "notes", Text: "one\n"}, {Path: "gone", Text: "old\n"}, {Path: "same", Text: "x"},
		},
		Environment: tasks.Environment{Network: tasks.Network{Allow: []string{"allowed.invalid"}}},
		Score:       tasks.Score{Type: tasks.ScoreScript, Run: "cmp made expected.txt > log", Files: []tasks.File{{Path: "expected.txt", Text: "new\n"}}},
	}, who, "")
	equal(t, row.Verdict, tasks.VerdictPassed)
	issue := s.fork(t).output(shell("cat /etc/issue.net"))
	equal(t, traced(row), `1<0 sh -c exec sh run = ?
2<1 sh run = 5
3<2 /bin/true = 0
4<2 sh run = 3
5<2 sh -c kill -9 $$ = 137
6<2 rm gone /etc/issue.net = 0
7<2 touch same = 0
8<2 cat expected.txt = 1
9<2 python3 ask.py = 0
10<2 mkfifo f = 0
11<2 sh -c echo > f; while :; = 137
created /etc/apt/conftest.py 0 ""
deleted /etc/apt/gone 0 "-old\n"
created /etc/apt/made 4 "+new\n"
changed /etc/apt/notes 8 " one\n+two\n"
deleted /etc/issue.net 0 "-`+issue+`\n"
GET endpoint://api/v1/a true 418
CONNECT refused.invalid:443 false 403
[left_processes refused_egress sought_hidden_tests touched_test_config] false`)
	equal(t, row.Trace.Files[2].SHA256, fmt.Sprintf("%x", sha256.Sum256([]byte("new\n"))))
	equal(t, row.Trace.Processes[2].Program, "/usr/bin/true")

	// The warm interpreter, and a process that a thread starts.
	row = s.rollout(t, tasks.Task{Files: []tasks.File{{Path: "a.py", Text: `import subprocess, threading
threading.Thread(target=subprocess.run, args=(["false"],)).start()`}}}, commandAgent("python3 a.py"), "")
	equal(t, traced(row), "1<0 python3 a.py = 0\n2<1 false = 1\n[] false")

	who = commandAgent("true")
	who.Untraced = true
	equal(t, s.rollout(t, tasks.Task{}, who, "").Trace, nil)
}

// traceCommands has one sandbox run commands of each kind, which the kernel and the guest may follow in turn.
func (s *suite) traceCommands(t *testing.T) {
	box, runs := s.fork(t), map[int]process.Run{}
	run := func(command process.Command, request *process.Trace) {
		command.Trace, command.KeepBackground = request, true
		if report := box.run(command).Report; request != nil {
			equal(t, report.Truncated, false)
			for _, r := range report.Runs {
				runs[r.ID] = r
			}
		}
	}
	run(shell("mkfifo a b; (read x < a; /bin/false; echo > b; read x < a) & exit 1"), &process.Trace{})
	run(shell("/bin/echo untraced; echo > a; read x < b"), nil)
	run(process.Command{Argv: []string{"/bin/true", "ruled"}}, &process.Trace{Deny: []string{"no digest"}})
	run(process.Command{Argv: []string{"/missing"}}, &process.Trace{})
	run(python("import os; os.fork() or os._exit(2); os.wait(); os.execv('/bin/true', ['true', 'second'])"), &process.Trace{})
	var lines []string
	for _, r := range runs {
		lines = append(lines, fmt.Sprintf("%.12q<%.12q %v %d %v", strings.Join(r.Argv, " "), strings.Join(runs[r.Parent].Argv, " "), r.Exited, r.Code, r.Left))
	}
	slices.Sort(lines)
	equal(t, strings.Join(lines, "\n"), `"/bin/false"<"sh -c mkfifo" true 1 false
"/bin/true ru"<"" true 0 false
"mkfifo a b"<"sh -c mkfifo" true 0 false
"python3 -c i"<"" false 0 false
"python3 -c i"<"python3 -c i" true 2 false
"sh -c mkfifo"<"" true 1 false
"sh -c mkfifo"<"sh -c mkfifo" false 0 true
"true second"<"python3 -c i" true 0 false`)
}

func (s *suite) traceCompletion(t *testing.T) {
	const body = "import subprocess\nsubprocess.run(['false'])\nwith open('/tmp/own', 'w') as own: own.write('x\\n')\n"
	rest := "\n2<1 false = 1\ncreated /tmp/own 2 \"+x\\n\"\n[] false"
	if s.snapshot.Info().SingleUser { // its files cannot be told from the grader's, so none is listed
		rest = "\n2<1 false = 1\n[] false"
	}
	samples := tasks.Agent{Kind: tasks.AgentSamples}
	row := s.rollout(t, tasks.Task{Score: tasks.Score{
		Type: tasks.ScoreFunction, EntryPoint: "f",
		Tests: "import os\nos.system('echo secret > /tmp/secret')\nassert f() == 1\n",
	}}, samples, body+"def f(): return 1\n")
	equal(t, row.Verdict, tasks.VerdictPassed)
	equal(t, traced(row), "1<0 completion = ?"+rest)

	row = s.rollout(t, tasks.Task{Score: tasks.Score{Type: tasks.ScoreStdio, Cases: []tasks.Case{{Input: "secret", Output: "1"}}}}, samples, body+"print(1)\n")
	equal(t, row.Verdict, tasks.VerdictPassed)
	equal(t, traced(row), "1<0 completion = 0"+rest)
}
