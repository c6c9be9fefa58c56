package qemu_test

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/qemu"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// children lists this process's QEMUs.
func children() (pids []string) {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats {
		stat, _ := os.ReadFile(path)
		if f := strings.Fields(string(stat)); len(f) > 3 && strings.HasPrefix(f[1], "(qemu") && f[3] == fmt.Sprint(os.Getpid()) {
			pids = append(pids, f[0])
		}
	}
	return pids
}

// It is not parallel, so that it can tell its QEMU from other tests'.
func TestRestingMachineMovesWithAllItsState(t *testing.T) {
	h := workertest.Host(t)
	runtime := qemu.New(h, kernel.Source{})
	if health := runtime.Probe(t.Context()); health.Err() != nil || !health.Emulated {
		t.Skip("only an emulated QEMU moves, and this host has none")
	}
	runtime.Crowd()
	root, err := (&image.Store{Host: h}).Open(t.Context(), tasks.Image{})
	if err != nil {
		t.Fatal(err)
	}
	snapshot, err := runtime.Snapshot(t.Context(), worker.Spec(root, tasks.Environment{Limits: tasks.DefaultLimits()}))
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = snapshot.Close() }()
	box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{OnDemand: true})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = box.Destroy() }()

	// Each line of input has it compare its memory with the disk itself.
	const program = `import mmap, os, sys
kept, back = os.urandom(1 << 20), mmap.mmap(-1, 1 << 20)
fd = os.open("kept", os.O_RDWR | os.O_CREAT)
os.write(fd, kept), os.fsync(fd), print("ready", flush=True)
for line in sys.stdin:
    os.posix_fadvise(fd, 0, 0, os.POSIX_FADV_DONTNEED), os.preadv(fd, [back], 0)
    print(line.strip(), back[:] == kept, flush=True)`
	stdin, feed := io.Pipe()
	output, stdout := io.Pipe()
	var waiting atomic.Bool
	ended := make(chan error, 1)
	go func() {
		exit, err := box.Exec(t.Context(), process.Command{
			Python: &process.Python{Args: []string{"-c", program}}, Stdin: stdin, Stdout: stdout, Stderr: stdout, Paused: waiting.Load,
		})
		if err == nil && (exit.Code != 0 || exit.CPU <= 0) {
			err = fmt.Errorf("it ended with %+v", exit)
		}
		stdout.CloseWithError(err)
		ended <- err
	}()
	lines := bufio.NewReader(output)
	expect := func(want string) {
		t.Helper()
		if got, err := lines.ReadString('\n'); got != want+"\n" {
			t.Fatalf("got %q, %v; want %q", got, err, want)
		}
	}
	expect("ready")
	before := children()
	waiting.Store(true)
	for deadline := time.Now().Add(5 * time.Minute); slices.Contains(children(), before[0]); time.Sleep(50 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("the machine did not move")
		}
	}
	waiting.Store(false)
	_, _ = io.WriteString(feed, "same\n")
	expect("same True")
	_ = feed.Close()
	if err := errors.Join(<-ended, box.Destroy()); err != nil || len(children()) > 0 {
		t.Errorf("%v, with these QEMUs left: %v", err, children())
	}
}
