package e2e

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// daemon is a process that a test starts, and may kill and start again.
type daemon struct {
	t    *testing.T
	argv []string
	env  []string

	cmd   *exec.Cmd
	ended chan struct{}
	mu    sync.Mutex
	// log has the output of all its starts, the last from offset.
	log    bytes.Buffer
	offset int
}

// startDaemon runs argv until the test ends, and shows the end of its log if the test fails.
func startDaemon(t *testing.T, env []string, argv ...string) *daemon {
	d := &daemon{t: t, argv: argv, env: env}
	d.start()
	t.Cleanup(func() {
		d.stop()
		if log := d.output(); t.Failed() {
			t.Logf("the log of %v ends:\n%s", argv, log[max(0, len(log)-6000):])
		}
	})
	return d
}

func (d *daemon) Write(p []byte) (int, error) {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.Write(p)
}

func (d *daemon) output() string {
	d.mu.Lock()
	defer d.mu.Unlock()
	return d.log.String()
}

func (d *daemon) start() {
	d.t.Helper()
	cmd, ended := exec.Command(d.argv[0], d.argv[1:]...), make(chan struct{})
	cmd.Env, cmd.Stdout, cmd.Stderr, cmd.WaitDelay = d.env, d, d, time.Second
	d.offset = len(d.output())
	if err := cmd.Start(); err != nil {
		d.t.Fatal(err)
	}
	go func() { _ = cmd.Wait(); close(ended) }()
	d.cmd, d.ended = cmd, ended
}

func (d *daemon) signal(signal syscall.Signal) { _ = d.cmd.Process.Signal(signal) }

func (d *daemon) kill() {
	d.signal(syscall.SIGKILL)
	<-d.ended
}

// stop asks it to end, and returns its exit status.
func (d *daemon) stop() int {
	d.signal(syscall.SIGCONT)
	d.signal(syscall.SIGTERM)
	select {
	case <-d.ended:
	case <-time.After(time.Minute):
		d.t.Errorf("%v did not stop", d.argv)
		d.kill()
	}
	return d.cmd.ProcessState.ExitCode()
}

// awaitLog waits for a match in what it has printed since its last start, and returns the last group.
func (d *daemon) awaitLog(pattern string) string {
	d.t.Helper()
	var match []string
	await(d.t, "a log line like "+pattern, func() bool {
		select {
		case <-d.ended:
			d.t.Fatalf("%v ended", d.argv)
		default:
		}
		match = regexp.MustCompile(pattern).FindStringSubmatch(d.output()[d.offset:])
		return match != nil
	})
	return match[len(match)-1]
}

// freeAddress returns an address on loopback that a process can come back to after a kill.
// An IP of its own keeps other programs' connections from taking the port meanwhile.
func freeAddress(t *testing.T) string {
	t.Helper()
	n := time.Now().UnixNano() / 1000
	listener, err := net.Listen("tcp", fmt.Sprintf("127.%d.%d.%d:0", 1+n>>16%250, n>>8%256, 1+n%250))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = listener.Close() }()
	return listener.Addr().String()
}

// farm is a `rollfarm serve`, and the way to it.
type farm struct {
	*daemon
	url, state string
	// token goes with every command, if it is set.
	token string
}

// startFarm starts a server with no worker, unless args has --runtime. Later args beat its defaults.
func startFarm(t *testing.T, args ...string) *farm { return startFarmWith(t, nil, args...) }

// startFarmWith adds variables, of which ROLLFARM_ADMIN_TOKEN becomes the farm's token.
func startFarmWith(t *testing.T, env []string, args ...string) *farm {
	t.Helper()
	f := &farm{state: t.TempDir()}
	if !slices.Contains(args, "--runtime") {
		args = append(args, "--no-worker")
	}
	cmd, _ := rollfarm(t, append([]string{"serve", "--listen", freeAddress(t), "--state", f.state, "--lease", "6s", "--drain", "0"}, args...)...)
	for _, variable := range env {
		if token, ok := strings.CutPrefix(variable, "ROLLFARM_ADMIN_TOKEN="); ok {
			f.token = token
		}
	}
	f.daemon = startDaemon(t, append(cmd.Env, env...), cmd.Args...)
	f.url = f.awaitLog(`listening url=(\S+)`)
	return f
}

// command is rollfarm, aimed at the farm.
func (f *farm) command(args ...string) (*exec.Cmd, *bytes.Buffer) {
	cmd, output := rollfarm(f.t, args...)
	cmd.Env = append(cmd.Env, "ROLLFARM_URL="+f.url, "ROLLFARM_TOKEN="+f.token)
	return cmd, output
}

// expect runs a command, and returns its standard output.
func (f *farm) expect(want int, args ...string) string {
	f.t.Helper()
	cmd, stderr := f.command(args...)
	cmd.Stdout = nil
	stdout, err := cmd.Output()
	if cmd.ProcessState == nil || cmd.ProcessState.ExitCode() != want {
		f.t.Fatalf("rollfarm %v: %v, want status %d:\n%s%s", args, err, want, stdout, stderr)
	}
	return strings.TrimSpace(string(stdout))
}

// startWorker adds a worker, with the tests' home unless env names another.
func (f *farm) startWorker(env []string, args ...string) *daemon {
	f.t.Helper()
	cmd, _ := f.command(append([]string{"worker", "--runtime", needRuntime(f.t, workertest.RuntimeName()), "--drain", "0"}, args...)...)
	return startDaemon(f.t, append(cmd.Env, env...), cmd.Args...)
}

func (f *farm) submit(job string, args ...string) (id string) {
	f.t.Helper()
	return f.expect(0, append([]string{"submit", job}, args...)...)
}

type jobStatus struct {
	State, Reason          string
	Rows, Scored, Rollouts int64
	Running                int
}

func (f *farm) status(id string) (status jobStatus) {
	f.t.Helper()
	if err := json.Unmarshal([]byte(f.expect(0, "jobs", id, "--json")), &status); err != nil {
		f.t.Fatal(err)
	}
	return status
}

// rows fetches what the job has so far.
func (f *farm) rows(id string) []tasks.Result {
	f.t.Helper()
	out := filepath.Join(f.t.TempDir(), "out")
	f.expect(0, "results", id, "--out", out)
	return readRows(f.t, out)
}

// answersJob writes a job of n samples that need no sandbox. The odd ones are right.
func answersJob(t *testing.T, n int) string {
	var samples strings.Builder
	for i := range n {
		fmt.Fprintf(&samples, `{"task_id": "sum", "completion": "#### %d", "expected": %d}`+"\n", 3+i%2, i%2)
	}
	return writeJob(t, "tasks: [{id: sum, prompt: 2+2, score: {type: answer, expected: '4'}}]\nagent: {samples: samples.jsonl}\n", "samples.jsonl", samples.String())
}

// wantEachOnce checks that there is one scored row for each rollout, with its expected reward.
func wantEachOnce(t *testing.T, rows []tasks.Result, rollouts int) {
	t.Helper()
	seen := map[string]bool{}
	var doubled, unscored, wrong int
	for _, row := range rows {
		switch {
		case seen[row.RolloutID]:
			doubled++
		case row.Status != tasks.StatusScored:
			if unscored++; unscored <= 3 {
				t.Logf("%s is %s: %s", row.RolloutID, row.Status, row.Error)
			}
		case *row.Reward != expected(t, row):
			if wrong++; wrong <= 3 {
				t.Logf("%s got %v (%s) on %s: %s%s", row.RolloutID, *row.Reward, row.Verdict, row.Worker, row.Completion, row.GraderOutput)
			}
		}
		seen[row.RolloutID] = true
	}
	report := t.Logf
	if len(seen) != rollouts || doubled+unscored+wrong > 0 {
		report = t.Errorf
	}
	report("of %d rollouts: %d lost, %d doubled, %d not scored, %d with a wrong reward", rollouts, rollouts-len(seen), doubled, unscored, wrong)
}

// serverProgram finds one of the servers that `make dev` installs.
func serverProgram(t *testing.T, name string) string {
	t.Helper()
	path, _ := filepath.Abs(filepath.Join("../.tools/servers/bin", name))
	if _, err := os.Stat(path); err == nil {
		return path
	}
	path, err := exec.LookPath(name)
	if err != nil {
		t.Skipf("needs %s, which `make dev` installs where there is micromamba", name)
	}
	return path
}
