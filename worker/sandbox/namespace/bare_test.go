package namespace_test

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

type grader struct {
	host   *host.Host
	runner *worker.Runner
}

func newGrader(t *testing.T) grader {
	h := workertest.Host(t)
	cgroups := h.Cgroups()
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil || os.Geteuid() != 0 || cgroups.Unified == "" || !cgroups.Controls("memory") {
		t.Skip("bare sandboxes take root, cgroups and a kernel with BTF")
	}
	return grader{h, &worker.Runner{Snapshots: workertest.SnapshotsOn(t, h, "namespace"), Blobs: blob.Dir(t.TempDir())}}
}

// grade runs f's body in a bare sandbox. A task's file makes it a whole one.
func (g grader) grade(ctx context.Context, whole bool, tests, body string) (row tasks.Result, err error) {
	task := &tasks.Task{
		Environment: tasks.Environment{Limits: tasks.Limits{CPUs: 1, Memory: 128 << 20, Disk: 32 << 20, Processes: 32}},
		Score:       tasks.Score{Type: tasks.ScoreFunction, EntryPoint: "f", Tests: tests, CPUTime: time.Minute, WallTime: time.Minute},
	}
	if strings.Contains(tests, "# hurry") {
		task.Score.CPUTime, task.Score.WallTime = time.Second, 2*time.Second
	}
	task.Score.Prelude = "import random\nDRAWN = random.random()\n"
	if whole {
		task.Files = []tasks.File{{Path: "/opt/unused", Mode: 0o644}}
	}
	completion := "import ctypes, os, socket, subprocess, time\ndef f():\n    " + strings.ReplaceAll(body, "\n", "\n    ")
	err = g.runner.Run(ctx, tasks.Rollout{Task: task, Agent: &tasks.Agent{Kind: tasks.AgentSamples}, Completion: completion, Seed: 7}, func(r tasks.Result) error {
		row = r
		return nil
	})
	return row, err
}

const powerless = `
import ctypes, os
def allowed(act):
    try:
        return act() != -1
    except OSError:
        return False
libc = ctypes.CDLL(None)
assert f() == 1
assert not any(allowed(act) for act in (
    lambda: libc.mount(b"tmpfs", b"/mnt", b"tmpfs", 0, None),
    lambda: libc.unshare(0x10000000),
    lambda: libc.ptrace(16, 1, 0, 0),
    lambda: os.open("/proc/1/mem", os.O_RDONLY),
    lambda: os.listdir("/proc/1/root"),
    lambda: os.open("/proc/sys/net/ipv4/ip_forward", os.O_WRONLY),
    lambda: os.open("/../../image", os.O_RDONLY),
    lambda: os.mknod("/tmp/disk", 0o60600, os.makedev(254, 0)),
))
`

func TestBareSandboxesGradeAsWholeOnesDo(t *testing.T) {
	workertest.Home(t)
	defer syscall.Umask(syscall.Umask(0o077)) // which no sandbox may feel
	g := newGrader(t)
	const one = "assert f() == 1\n"
	for name, c := range map[string]struct{ tests, body, verdict string }{
		"right":            {one, "return 1", "passed"},
		"same prelude":     {"assert f() == DRAWN", "return DRAWN", "passed"},
		"wrong":            {one, "return 2", "failed"},
		"exits":            {one, "os._exit(0)", "failed"},
		"kills all":        {one, "for pid in (1, os.getppid()):\n  try: os.kill(pid, 9)\n  except PermissionError: pass\nreturn 1", "passed"},
		"spins":            {one + "# hurry", "while True: pass", "timeout"},
		"sleeps":           {one + "# hurry", "time.sleep(600)", "timeout"},
		"hoards":           {one, "return len(b'x' * (200 << 20))", "memory_limit"},
		"forks":            {one, "return [subprocess.Popen(['sleep', '600']) for _ in range(64)]", "process_limit"},
		"fills the disk":   {one, "open('big', 'wb').write(bytes(48 << 20))", "disk_limit"},
		"tests flood":      {"import os\nif f():\n  for _ in range(200): os.write(2, bytes(65536))", "return 1", "output_limit"},
		"tests' alarm":     {"import signal\nf\nsignal.setitimer(0, 0.05)\n" + one, "time.sleep(600)", "failed"},
		"tests' kill":      {"import os\nif f(): os.kill(os.getpid(), 9)", "return 1", "failed"},
		"leaves orphans":   {one, "for _ in range(48): subprocess.run('true &', shell=True, stdout=-1)\nreturn 1", "passed"},
		"tests write":      {"open('/etc/new', 'w').close()\n" + one, "return int(os.path.exists('/etc/new'))", "passed"},
		"root has no pull": {powerless, "return 1", "passed"},
		"loopback": {"assert f() == ['localhost', 'lo']", "s = socket.create_server(('localhost', 8080))\nsocket.create_connection(('localhost', 8080))\n" +
			"return [socket.gethostname()] + [name for _, name in socket.if_nameindex()]", "passed"},
		"devices": {one, "import multiprocessing\nmultiprocessing.Lock(), os.openpty(), open('/dev/urandom', 'rb').read(1), os.listdir('/sys/devices')\nreturn 1", "passed"},
		"alone": {"assert f() == (65534, 3, ['0', '1', '2', '3', '4', '5'], '/tmp', set())", "import signal\n" +
			"return (os.getuid(), sum(name.isdigit() for name in os.listdir('/proc')),\n" +
			"  os.listdir('/proc/self/fd') if not ctypes.CDLL(None).prctl(4, 1, 0, 0, 0) else 0, os.environ['HOME'], signal.pthread_sigmask(0, []))", "passed"},
	} {
		for _, whole := range []bool{false, true} {
			if row, err := g.grade(t.Context(), whole, c.tests, c.body); err != nil || row.Verdict != c.verdict {
				t.Errorf("%s, whole %v: got %q, want %q: %v %s %.500s", name, whole, row.Verdict, c.verdict, err, row.Error, row.GraderOutput)
			}
		}
	}
}

func TestBareAndWholeSandboxesRecurseAlike(t *testing.T) {
	g := newGrader(t)
	const deepest = "def down(n):\n  try: return down(n + 1)\n  except RecursionError: return n\nreturn down(0)"
	var depths []string
	for _, whole := range []bool{false, true} {
		row, err := g.grade(t.Context(), whole, "print(f())", deepest)
		if depths = append(depths, row.GraderOutput); err != nil || row.Verdict != "passed" {
			t.Fatalf("%v: %+v", err, row)
		}
	}
	if depths[0] != depths[1] {
		t.Errorf("the deepest calls were %q", depths)
	}
}

func TestBareSandboxesAreNewAndHaveNoAgent(t *testing.T) {
	g := newGrader(t)
	const litter = `places = ['/tmp/litter', '/dev/shm/litter', 'litter']
found = [place for place in places if os.path.exists(place)]
for place in places: open(place, 'w').close()
socket.socket(socket.AF_UNIX).bind('\0taken')
assert ctypes.CDLL(None).shmget(7, 4096, 0o3600) >= 0
subprocess.Popen(['sleep', '600'])
return found, 'python' in open('/proc/1/cmdline').read()`
	for range 3 {
		row, err := g.grade(t.Context(), false, "assert f() == ([], True)", litter)
		if err != nil || row.Verdict != "passed" || len(row.Trace.Files) != 2 || fmt.Sprint(row.Flags) != "[left_processes]" || row.CPUMS <= 0 {
			t.Fatalf("%v: %+v, %+v", err, row, row.Trace)
		}
		g.expectNoSandbox(t)
	}
}

func (g grader) expectNoSandbox(t *testing.T) {
	t.Helper()
	// The one that stays is the templates'.
	if groups, _ := filepath.Glob(g.host.Cgroups().Unified + "/*/cgroup.procs"); len(groups) != 1 || sleeper() != 0 {
		t.Errorf("left behind: %v, process %d", groups, sleeper())
	}
}

func sleeper() int {
	for _, pid := range workertest.Descendants(os.Getpid()) {
		if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); strings.HasPrefix(string(name), "sleep\x00") {
			return pid
		}
	}
	return 0
}

func parentOf(pid int) (parent int) {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(status), "PPid:")
	_, _ = fmt.Sscan(rest, &parent)
	return parent
}

// initOf finds the first process of pid's namespace.
func initOf(pid int) int {
	want, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", pid))
	for _, other := range workertest.Descendants(os.Getpid()) {
		status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", other))
		if have, _ := os.Readlink(fmt.Sprintf("/proc/%d/ns/pid", other)); have == want && strings.Contains(string(status), "\t1\nNSpgid") {
			return other
		}
	}
	return 0
}

func TestABareSandboxEndedFromOutsideGivesNoVerdict(t *testing.T) {
	g := newGrader(t)
	for name, victim := range map[string]func(sleeper int) int{
		"cancelled":    nil,
		"its init":     initOf,
		"init's maker": func(pid int) int { return parentOf(initOf(pid)) },
		"the server":   func(pid int) int { return parentOf(parentOf(parentOf(pid))) },
	} {
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		go func() {
			for sleeper() == 0 && ctx.Err() == nil {
				time.Sleep(10 * time.Millisecond)
			}
			if victim == nil {
				cancel()
			} else if pid := victim(sleeper()); slices.Contains(workertest.Descendants(os.Getpid()), pid) {
				_ = syscall.Kill(pid, syscall.SIGKILL)
			}
		}()
		row, err := g.grade(ctx, false, "assert f() == 1", "subprocess.run(['sleep', '600'])")
		if err == nil || errors.Is(err, context.Canceled) != (victim == nil) {
			t.Errorf("%s: got %v, %+v", name, err, row)
		}
		g.expectNoSandbox(t)
		// The template may still be on its way down, which is a fault of the farm too.
		for deadline := time.Now().Add(time.Minute); err != nil && time.Now().Before(deadline); {
			row, err = g.grade(t.Context(), false, "assert f() == 1", "return 1")
		}
		if err != nil || row.Verdict != "passed" {
			t.Errorf("after %s: %v, %+v", name, err, row)
		}
	}
}
