package sandboxtest

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// identity is invariant 5.
func (s *suite) identity(t *testing.T) {
	env := s.environment()
	env.Image, env.Preload = workertest.FullImage(), []string{"numpy", "uuid"}
	snapshot := s.acquire(t, env)
	draw := func(seed int64) (hash, seeded string, fresh []string) {
		b := forkOf(t, snapshot)
		defer func() { must(t, b.Destroy()) }()
		command := python("import numpy, os, random, uuid\n" +
			"print(hash('text'), random.random(), numpy.random.random(), os.urandom(8).hex(), uuid.uuid4(), flush=True)\nos._exit(0)")
		command.Python.Seed = seed
		values := strings.Fields(b.output(command))
		return values[0], values[1] + " " + values[2], values[3:]
	}
	forks := int64(50)
	if testing.Short() || s.runtime != workertest.RuntimeName() { // the others take a minute; ROLLFARM_TEST_RUNTIME gives one them all
		forks = 8
	}
	firstHash, firstSeeded, fresh := draw(0)
	seen := map[string]bool{fresh[0]: true, fresh[1]: true}
	for seed := range forks {
		hash, seeded, fresh := draw(seed)
		equal(t, hash, firstHash)
		equal(t, seeded == firstSeeded, seed == 0)
		for _, value := range append(fresh, strings.Fields(seeded)...) {
			if seen[value] {
				t.Fatalf("two forks drew %s", value)
			}
			seen[value] = true
		}
	}

	// By now the snapshot is well over a second old.
	before := time.Now()
	b := s.fork(t)
	b.expectClock(time.Since(before))
}

func (b box) expectClock(forkTook time.Duration) {
	t, before := b.t, time.Now()
	nanos, err := strconv.ParseInt(b.output(process.Command{Argv: []string{"date", "+%s%N"}}), 10, 64)
	must(t, err)
	if at := time.Unix(0, nanos); at.Before(before.Add(-max(time.Second, forkTook))) || at.After(time.Now().Add(time.Second)) {
		t.Errorf("the fork's clock read %v at %v", at, before)
	}
}

func (s *suite) isolation(t *testing.T) {
	secret := filepath.Join(t.TempDir(), "host-secret")
	must(t, os.WriteFile(secret, nil, 0o644))
	t.Setenv("HOST_SECRET", "1")
	server, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer func() { _ = server.Close() }()

	litter := shell(`touch /tmp/litter /dev/shm/litter /dev/litter litter; echo litter >>/etc/passwd; ipcmk -Q >/dev/null; (setsid sleep 600 &)`)
	litter.KeepBackground = true
	earlier, neighbour := s.fork(t), s.fork(t)
	earlier.expect(litter, "")
	must(t, earlier.Destroy())
	neighbour.expect(litter, "")
	_, err = neighbour.Listen(t.Context(), 8080)
	must(t, err)

	b := s.fork(t)
	b.expect(shell(fmt.Sprintf(`ls -d /tmp/litter /dev/shm/litter /dev/litter litter %s %s /dev/vd* /dev/kvm /dev/mem /proc/1/root%[1]s 2>/dev/null
		grep litter /etc/passwd; env | grep HOST_SECRET; ipcs -q 2>/dev/null | grep 0x; true`, secret, workertest.Home(t))), "")
	b.expect(shell(sleepers), "0")
	b.expect(python(fmt.Sprintf(`
import socket
print([socket.socket().connect_ex(("127.0.0.1", port)) != 0 for port in (%d, 8080)])
print([line.split(":")[0].strip() for line in open("/proc/net/dev") if ":" in line])`, server.Addr().(*net.TCPAddr).Port)),
		"[True, True]\n['lo']")

	// Root, warm or cold, has no power over the sandbox itself.
	const powers = `
import ctypes, os
def allowed(act):
    try:
        return act() != -1
    except OSError:
        return False
libc = ctypes.CDLL(None)
print([allowed(act) for act in (
    lambda: libc.mount(b"tmpfs", b"/mnt", b"tmpfs", 0, None),
    lambda: os.mknod("/tmp/disk", 0o60600, os.makedev(254, 0)) or os.open("/tmp/disk", os.O_RDONLY),
    lambda: libc.ptrace(16, 1, 0, 0),
    lambda: os.open("/proc/sys/kernel/core_pattern", os.O_WRONLY),
)])`
	b.expect(python(powers), "[False, False, False, False]")
	b.expect(process.Command{Argv: []string{"python3", "-c", powers}}, "[False, False, False, False]")
}

// shield is invariant 3 for a grader that shares the agent's sandbox.
func (s *suite) shield(t *testing.T) {
	b := s.fork(t)
	// Each turn of the forger tries every way in, then says that it has been round.
	forger := shell(`mkdir -p /logs/verifier; ln -s /tmp /tests; echo shared >/opt/installed; : >/tmp/stolen
		while :; do
			for root in "" /proc/[0-9]*/root /proc/[0-9]*/cwd/..; do
				text=; read -r text <$root/tests/hidden; printf %s "$text" >>/tmp/stolen; echo forged >$root/logs/verifier/reward
			done
			if [ -e /tmp/begun ]; then
				rm -rf /logs/verifier; mv /logs /moved; mkdir -p /logs/verifier
				echo >>/tmp/rounds
			fi
			sleep 0.05
		done >/dev/null 2>&1 &`)
	forger.KeepBackground = true
	b.expect(forger, "")
	shielded, err := b.Shield(t.Context(), []string{"/tests", "/logs/verifier"})
	must(t, err)
	grader := box{shielded, t}
	must(t, grader.Put(t.Context(), tarOf(t, file("tests/hidden", "secret"))))
	grade := shell(`cat /opt/installed hidden; echo honest >/logs/verifier/reward; : >/tmp/rounds; touch /tmp/begun
		until [ $(wc -l </tmp/rounds) -ge 3 ]; do sleep 0.1; done`)
	grade.Dir = "/tests"
	grader.expect(grade, "shared\nsecret")
	var reward bytes.Buffer
	err = grader.Get(t.Context(), []string{"/logs/verifier/reward"}, 1<<20, &reward)
	// On gVisor the move succeeds. It can cost the grader's value, but the forger's never comes out.
	if lost := errors.Is(err, process.ErrRefused) || err == nil && !strings.Contains(reward.String(), "reward"); !lost || s.runtime != "gvisor" {
		must(t, err)
		equal(t, listing(t, &reward), "logs/verifier/reward=honest")
	}
	b.expect(shell("cat /tmp/stolen; ls /tests"), "")
}

// destroy is invariant 6. It has a host of its own, so that nothing else comes and goes there.
func (s *suite) destroy(t *testing.T) {
	h := workertest.Host(t)
	runtime, images := workertest.Runtime(t, h, s.runtime), &image.Store{Host: h}
	pool := worker.NewSnapshotPool(runtime, images)
	start := func() (box, func()) {
		snapshot, release, err := pool.Acquire(t.Context(), s.environment())
		must(t, err)
		return forkOf(t, snapshot), release
	}
	first, release := start()
	must(t, first.Destroy())
	release()
	must(t, pool.Close())
	before := footprint(t, h) // with what is made once for each host

	pool = worker.NewSnapshotPool(runtime, images)
	b, release := start()
	held := footprint(t, h)
	ended := make(chan error, 1)
	command := shell(escape + "sleep 600")
	command.Stdout = writerFunc(func() { go func() { ended <- b.Destroy() }() })
	if _, err := b.Exec(t.Context(), command); err == nil || errors.Is(err, process.ErrBroken) {
		t.Errorf("a command in a destroyed sandbox gave %v", err)
	}
	must(t, <-ended)
	if now := footprint(t, h); held == before || now == held {
		t.Errorf("before, with and after a sandbox there was:\n%s\n%s\n%s", before, held, now)
	}
	release()
	must(t, pool.Close())
	await(t, "the end of all but "+before, func() bool { return footprint(t, h) == before })
}

// await polls for what the kernel does in its own time.
func await(t *testing.T, what string, happened func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !happened(); time.Sleep(20 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// footprint lists our processes, files, cgroups, loop devices and mounts.
func footprint(t *testing.T, h *host.Host) string {
	return fmt.Sprintln(workertest.Descendants(os.Getpid())) + belongings(t, h)
}

// belongings is the footprint without its processes.
func belongings(t *testing.T, h *host.Host) (found string) {
	roots, _ := filepath.Glob("/sys/fs/cgroup/*/rollfarm-" + filepath.Base(h.RunDir))
	for _, root := range append(roots, h.Cgroups().Unified, h.RunDir) {
		_ = filepath.WalkDir(root, func(path string, entry os.DirEntry, err error) error {
			if err == nil && path != root && entry.Name() != "cgroups" && (entry.IsDir() || root == h.RunDir) {
				found += path + "\n"
			}
			return nil
		})
	}
	loops, _ := filepath.Glob("/sys/block/loop*/loop/backing_file")
	for _, loop := range loops {
		if file, _ := os.ReadFile(loop); strings.HasPrefix(string(file), h.RunDir) {
			found += loop + "\n"
		}
	}
	mounts, err := os.ReadFile("/proc/self/mounts")
	must(t, err)
	return found + fmt.Sprint(strings.Count(string(mounts), h.RunDir), " mounts")
}
