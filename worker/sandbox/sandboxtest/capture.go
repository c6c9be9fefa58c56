package sandboxtest

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func liveFork(t *testing.T, snapshot sandbox.Snapshot) box {
	t.Helper()
	return forkWith(t, snapshot, sandbox.ForkOptions{Live: true})
}

func (b box) capture() sandbox.Snapshot {
	b.t.Helper()
	start := time.Now()
	captured, err := sandbox.Capture(b.t.Context(), b.Sandbox)
	must(b.t, err)
	b.t.Logf("captured %d KiB in %v", captured.Info().Size>>10, time.Since(start).Round(time.Millisecond))
	b.t.Cleanup(func() { must(b.t, captured.Close()) })
	return captured
}

func (b box) background(command process.Command) {
	b.t.Helper()
	command.KeepBackground = true
	b.output(command)
}

// counter keeps two numbers in memory alone: ticks, which grows by itself, and
// a total of what it is sent. It writes to the streams of a command that has long ended.
const counter = `
import os, select, signal, socket
server = socket.create_server(("127.0.0.1", 7000))
if os.fork() == 0:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    ticks = total = 0
    while True:
        asked = select.select([server], [], [], 0.5)[0]
        ticks += 1
        os.write(1, b"tick\n"), os.write(2, b"tock\n")
        if asked:
            with server.accept()[0] as client:
                total += int(client.recv(32))
                client.sendall(b"%d %d %s" % (ticks, total, os.urandom(8).hex().encode()))`

type count struct {
	ticks, total int
	random       string
}

func (b box) add(number int) (c count) {
	b.t.Helper()
	answer := b.output(python(fmt.Sprintf(`import socket; c = socket.create_connection(("127.0.0.1", 7000)); c.send(b"%d"); print(c.recv(99).decode())`, number)))
	_, err := fmt.Sscan(answer, &c.ticks, &c.total, &c.random)
	must(b.t, err)
	return c
}

func (s *suite) captureMemory(t *testing.T) {
	equal(t, s.snapshot.Info().CapturesMemory, s.runtime != "namespace")
	source := liveFork(t, s.snapshot)
	source.background(python(counter))
	source.add(400)
	parent := source.add(600)
	captured := source.capture()
	equal(t, source.add(1).total, 1001)
	if !captured.Info().CapturesMemory {
		forkOf(t, captured).expect(python(`import socket; print(socket.socket().connect_ex(("127.0.0.1", 7000)) != 0)`), "True")
		t.Skip("captures carry only files on this runtime")
	}
	if size := captured.Info().Size; size <= 0 || size > 512<<20 {
		t.Errorf("a capture of next to nothing holds %d bytes", size)
	}
	again := source.capture()
	if a, b := captured.Info().Digest, again.Info().Digest; a == b || a == s.snapshot.Info().Digest {
		t.Errorf("two snapshots are named %s", a)
	}
	must(t, source.Destroy())

	var children []box
	for range 10 {
		children = append(children, forkOf(t, captured))
	}
	drawn := map[string]bool{}
	for i, child := range children {
		got := child.add(10 * i)
		if got.total != 1000+10*i || got.ticks <= parent.ticks || drawn[got.random] {
			t.Errorf("child %d counted %+v after its parent's %+v, and its siblings drew %v", i, got, parent, drawn)
		}
		drawn[got.random] = true
	}
	for i, child := range children {
		equal(t, child.add(i).total, 1000+11*i)
		if i != 7 {
			must(t, child.Destroy())
		}
	}
	equal(t, forkOf(t, again).add(0).total, 1001)

	must(t, captured.Close()) // a fork needs nothing more of its capture
	second := children[7].capture()
	must(t, children[7].Destroy())
	before := time.Now()
	grandchild := forkOf(t, second)
	grandchild.expectClock(time.Since(before))
	equal(t, grandchild.add(0).total, 1077)
}

// captureClose is invariant 6. It has a host of its own, so that nothing else comes and goes there.
func (s *suite) captureClose(t *testing.T) {
	h := workertest.Host(t)
	pool := worker.NewSnapshotPool(workertest.Runtime(t, h, s.runtime), &image.Store{Host: h})
	t.Cleanup(func() { must(t, pool.Close()) })
	s.pool = pool
	base := s.acquire(t, s.environment())
	ordinary := forkOf(t, base)
	if _, err := sandbox.Capture(t.Context(), ordinary.Sandbox); !errors.Is(err, sandbox.ErrNotLive) {
		t.Errorf("capturing an ordinary fork gave %v", err)
	}
	must(t, ordinary.Destroy())
	held := func() string { return fmt.Sprintln(allButPython(), belongings(t, h), openFilesIn(h.RunDir)) }
	before := held()

	source := liveFork(t, base)
	source.expect(shell("echo kept >/tmp/file"), "")
	captured := source.capture()
	child := forkOf(t, captured)
	// A caller that gives up loses nothing, whether the capture had begun or not.
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Millisecond)
	defer cancel()
	if early, err := sandbox.Capture(ctx, child.Sandbox); err == nil {
		must(t, early.Close())
	} else if !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("a capture that was given up gave %v", err)
	}
	child.expect(shell("cat /tmp/file"), "kept")
	destroyed := make(chan error, 1)
	time.AfterFunc(2*time.Millisecond, func() { destroyed <- child.Destroy() })
	if late, err := sandbox.Capture(t.Context(), child.Sandbox); err == nil {
		must(t, late.Close())
	} else if errors.Is(err, process.ErrBroken) {
		t.Errorf("a Destroy during a capture was blamed on the guest: %v", err)
	}
	must(t, errors.Join(<-destroyed, source.Destroy()))
	if held() == before {
		t.Errorf("a capture lies outside %s, where no later run would sweep it", h.RunDir)
	}
	must(t, captured.Close())
	await(t, "the end of all but "+before, func() bool { return held() == before })
	if _, err := captured.Fork(t.Context(), sandbox.ForkOptions{}); err == nil {
		t.Error("a closed capture was forked")
	}
}

// allButPython lists our other processes. An open snapshot's warm Python starts its helpers in its
// own time, and its forks in a sandbox end with that sandbox's first process, which is listed.
func allButPython() []int {
	return slices.DeleteFunc(workertest.Descendants(os.Getpid()), func(pid int) bool {
		name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/comm", pid))
		return strings.HasPrefix(string(name), "python")
	})
}

// openFilesIn lists our descriptors below dir, which hold disk space even for a removed file.
func openFilesIn(dir string) (found string) {
	links, _ := filepath.Glob("/proc/self/fd/*")
	for _, link := range links {
		if target, _ := os.Readlink(link); strings.HasPrefix(target, dir+"/") {
			found += target + "\n"
		}
	}
	return found
}
