package kerneltrace

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}

func open(t testing.TB) *Tracer {
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil || os.Geteuid() != 0 {
		t.Skip("eBPF takes root and a kernel with BTF")
	}
	// The second runs on what the first looked up, as a later worker's does.
	known := Offsets{}
	tracer, err := Open(known)
	must(t, err)
	must(t, tracer.Close())
	if len(known) == 0 {
		t.Fatal("no offset was noted")
	}
	tracer, err = Open(known)
	must(t, err)
	t.Cleanup(func() { must(t, tracer.Close()) })
	return tracer
}

// group is a cgroup of the test's own.
type group struct {
	t   testing.TB
	dir *os.File
	id  uint64
}

func newGroup(t testing.TB) group {
	for _, root := range []string{"/sys/fs/cgroup", "/sys/fs/cgroup/unified"} {
		var system unix.Statfs_t
		if unix.Statfs(root, &system) != nil || system.Type != unix.CGROUP2_SUPER_MAGIC {
			continue
		}
		path, err := os.MkdirTemp(root, "kerneltrace-test-")
		must(t, err)
		dir, err := os.Open(path)
		must(t, err)
		t.Cleanup(func() {
			must(t, os.WriteFile(filepath.Join(path, "cgroup.kill"), []byte("1"), 0))
			eventually(t, "the cgroup is empty", func() bool { return unix.Rmdir(path) == nil })
			must(t, dir.Close())
		})
		var stat unix.Stat_t
		must(t, unix.Stat(path, &stat))
		return group{t, dir, stat.Ino}
	}
	t.Skip("this host has no cgroup v2")
	return group{}
}

func (g group) shell(script string) *exec.Cmd {
	cmd := exec.Command("sh", "-c", script)
	cmd.Dir, cmd.SysProcAttr = g.t.TempDir(), &syscall.SysProcAttr{UseCgroupFD: true, CgroupFD: int(g.dir.Fd())}
	return cmd
}

// start follows a new cgroup. finish reports on it.
func start(t *testing.T, tracer *Tracer) (g group, finish func() *process.Report) {
	g, f := newGroup(t), tracer.Follow()
	t.Cleanup(f.Close)
	c, err := f.Command(g.id, false)
	must(t, err)
	return g, func() *process.Report {
		c.End(nil, "", now())
		return f.Report()
	}
}

func expect(t *testing.T, report *process.Report, want string) {
	t.Helper()
	var lines []string
	places := map[int]int{}
	for i, r := range report.Runs {
		places[r.ID] = i + 1
		line := fmt.Sprintf("%d<%d %.12s", i+1, places[r.Parent], strings.Join(r.Argv, " "))
		if r.Exited {
			line += fmt.Sprint(" = ", r.Code)
		}
		if r.Left {
			line += " left"
		}
		if r.Start > report.Now || r.End != 0 && r.End < r.Start {
			t.Errorf("at %v, the times of %+v", report.Now, r)
		}
		lines = append(lines, line)
	}
	if got := strings.Join(append(lines, fmt.Sprint(report.Truncated)), "\n"); got != want {
		t.Errorf("got\n%.2000s\nwant\n%s", got, want)
	}
}

func TestOnlyTheCgroupIsSeen(t *testing.T) {
	tracer := open(t)
	g, finish := start(t, tracer)
	must(t, newGroup(t).shell("/bin/true; /bin/true").Run())
	must(t, exec.Command("/bin/true").Run())
	if unread := tracer.ring.AvailableBytes(); unread != 0 {
		t.Errorf("other processes put %d bytes in the ring", unread)
	}
	must(t, g.shell(`/bin/true a; (exit 3); sh -c 'kill -9 $$'; mkfifo f g; (echo > f; read x < g) & read x < f; exec true`).Run())
	if tracer.ring.AvailableBytes() == 0 {
		t.Error("a few events woke the reader")
	}
	expect(t, finish(), "1<0 sh -c /bin/t\n2<1 /bin/true a = 0\n3<1 sh -c /bin/t = 3\n4<1 sh -c kill - = 137\n5<1 mkfifo f g = 0\n6<1 sh -c /bin/t left\n7<1 true = 0\nfalse")
}

func TestFirstChild(t *testing.T) {
	tracer, g := open(t), newGroup(t)
	for range 2 { // a cgroup can be used again
		f, err := tracer.FollowFirstChild(g.id, "/python")
		must(t, err)
		must(t, g.shell("(/bin/false; (exit 2); exit 4); /bin/true secret; exit 0").Run())
		report := f.Report()
		expect(t, report, "1<0  = 4\n2<1 /bin/false = 1\n3<1  = 2\nfalse")
		if report.Runs[0].Program != "/python" || report.Runs[2].Program != "/python" {
			t.Errorf("%+v", report.Runs)
		}
		f.Close()
	}
}

func TestProgramPaths(t *testing.T) {
	g, finish := start(t, open(t))
	cmd := g.shell(`mkdir -p a/b; cp /bin/true a/b/real; ln -s a/b/real link; ./link; exec 3< link; rm a/b/real; /proc/self/fd/3; exit 0`)
	must(t, cmd.Run())
	dir, err := filepath.EvalSymlinks(cmd.Dir)
	must(t, err)
	report := finish()
	if got, want := report.Runs[4].Program+", "+report.Runs[6].Program, dir+"/a/b/real, "+dir+"/a/b/real (deleted)"; got != want || report.Truncated {
		t.Errorf("got %s, want %s; truncated: %v", got, want, report.Truncated)
	}
}

func TestBounds(t *testing.T) {
	tracer := open(t)
	for name, script := range map[string]string{
		"a long command line": "/bin/true $(seq 2000)",
		"a deep path":         "d=$(seq -s/ 60); mkdir -p $d; cp /bin/true $d; $d/true",
		"many processes":      fmt.Sprintf("for i in $(seq %d); do (:); done", process.MaxRuns),
	} {
		g, finish := start(t, tracer)
		must(t, g.shell(script+"; exit 0").Run())
		if report := finish(); !report.Truncated || len(report.Runs) > process.MaxRuns || !report.Runs[0].Exited {
			t.Errorf("%s: %d runs, truncated: %v", name, len(report.Runs), report.Truncated)
		}
	}
}

func TestAFloodCostsOnlyItsOwnTrace(t *testing.T) {
	tracer := open(t)
	// Each would fill the ring by itself, and what the grader runs counts toward no other bound.
	flood := fmt.Sprintf(`(:); a=$(seq 1000); for i in $(seq %d); do /bin/true "$a"; done`, ringSize/3800)
	loud := []group{newGroup(t), newGroup(t)}
	var floods []*Following
	for _, g := range loud {
		f, err := tracer.FollowFirstChild(g.id, "")
		must(t, err)
		floods = append(floods, f)
	}
	quiet, finish := start(t, tracer)
	tracer.mu.Lock() // as if the worker got no CPU
	err := errors.Join(loud[0].shell(flood).Run(), loud[1].shell(flood).Run(), quiet.shell("/bin/true; exit 0").Run())
	tracer.mu.Unlock()
	must(t, err)
	expect(t, finish(), "1<0 sh -c /bin/t = 0\n2<1 /bin/true = 0\nfalse")
	for _, f := range floods {
		expect(t, f.Report(), "1<0  = 0\ntrue")
	}
}

func TestManyEventsWakeTheReader(t *testing.T) {
	tracer := open(t)
	g, _ := start(t, tracer)
	must(t, g.shell(fmt.Sprintf(`a=$(seq 1000); for i in $(seq %d); do /bin/true "$a"; done; exit 0`, 2*wakeAt/3800)).Run())
	eventually(t, "the ring is read", func() bool { return tracer.ring.AvailableBytes() < wakeAt })
}

func TestAKilledWorkerLeavesNoProgram(t *testing.T) {
	tracer := open(t)
	if os.Getenv("KERNELTRACE_TEST_DIE") != "" {
		for _, program := range tracer.programs {
			info, err := program.Info()
			must(t, err)
			id, _ := info.ID()
			fmt.Println(id)
		}
		must(t, unix.Kill(os.Getpid(), unix.SIGKILL))
	}
	worker := exec.Command(os.Args[0], "-test.run", t.Name())
	worker.Env = append(os.Environ(), "KERNELTRACE_TEST_DIE=1")
	output, _ := worker.Output()
	var ids [3]ebpf.ProgramID
	_, err := fmt.Sscan(string(output), &ids[0], &ids[1], &ids[2])
	must(t, err)
	for _, id := range ids {
		eventually(t, "the program is gone", func() bool {
			program, err := ebpf.NewProgramFromID(id)
			_ = program.Close()
			return errors.Is(err, os.ErrNotExist)
		})
	}
}

func BenchmarkOpen(b *testing.B) {
	for open(b); b.Loop(); {
		tracer, err := Open(Offsets{})
		must(b, errors.Join(err, tracer.Close()))
	}
}

func BenchmarkFollow(b *testing.B) {
	tracer, g := open(b), newGroup(b)
	for b.Loop() {
		f, err := tracer.FollowFirstChild(g.id, "")
		must(b, err)
		f.Report()
		f.Close()
	}
}
