package sandboxtest

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

func (b box) changed(paths ...string) string {
	b.t.Helper()
	var changes bytes.Buffer
	must(b.t, b.Changes(b.t.Context(), paths, 1<<20, &changes))
	return listing(b.t, &changes)
}

func (s *suite) captureFiles(t *testing.T) {
	source := liveFork(t, s.snapshot)
	source.expect(shell(`set -e; echo new >added; rm /etc/debian_version /etc/hosts; echo shared >/dev/shm/file; mkdir -m 1750 /tmp/kept; cd /tmp/kept
		echo text >file; ln file twin; ln -s file link; mkfifo pipe; echo named >.wh.link; chown 1000:1000 file || :; chmod 4710 file; touch -d @1000000000 file
		truncate -s 3G /tmp/sparse; echo middle | dd of=/tmp/sparse bs=1M seek=2 conv=notrunc status=none
		rm /sbin; mkdir /sbin; echo real >/sbin/folder; head -c 3000000 /dev/urandom >/tmp/random`), "")
	const attribute = "import os\ntry: %s\nexcept OSError: print('not here')"
	source.output(python(fmt.Sprintf(attribute, `os.setxattr("/tmp/random", "user.note", b"noted")`)))
	state := shell(`cd /tmp/kept; stat -c '%n %F %a %u:%g %h %Y' . .wh.link * /sbin /tmp/sparse; cat twin link .wh.link /dev/shm/file /sbin/*; cksum /tmp/random
		stat -c %s /tmp/sparse; head -c 4M /tmp/sparse | cksum; ls /etc/debian_version /etc/hosts /usr/sbin/folder 2>&1; true`)
	note := python(fmt.Sprintf(attribute, `print(os.getxattr("/tmp/random", "user.note"))`))
	wantState, wantNote := source.output(state), source.output(note)
	captured := source.capture()
	source.expect(state, wantState)
	source.expect(shell("echo later >added"), "")
	must(t, source.Destroy())

	child := forkOf(t, captured)
	child.expect(shell("echo more >second; rm /etc/issue"), "")
	grandchild := forkOf(t, child.capture())
	grandchild.expect(state, wantState)
	grandchild.expect(note, wantNote)
	// Grading needs all that differs from the base, however many captures lie between.
	paths := []string{"/etc/apt", "/etc/debian_version", "/etc/issue", "/usr/share"}
	equal(t, grandchild.changed(paths...), "etc/apt/ etc/apt/added=new etc/apt/second=more etc/.wh.debian_version etc/.wh.issue")
	equal(t, forkOf(t, captured).changed(paths...), "etc/apt/ etc/apt/added=new etc/.wh.debian_version")
}

// captureServices has a port, a connection and a view open at the capture.
func (s *suite) captureServices(t *testing.T) {
	serve := func(b box, answer string) <-chan error {
		listener, err := b.Listen(t.Context(), 8080)
		must(t, err)
		ended := make(chan error, 1)
		go func() {
			for {
				conn, err := listener.Accept()
				if err != nil {
					ended <- err
					return
				}
				_, _ = io.WriteString(conn, answer) // and it stays open
			}
		}()
		b.background(python(`
import os, socket, time
c = socket.create_connection(("127.0.0.1", 8080))
open("/tmp/answer", "wb").write(c.recv(99))
if os.fork() == 0:
    time.sleep(600)`))
		b.expect(shell("cat /tmp/answer"), answer)
		return ended
	}
	grade := func(b box) sandbox.Sandbox {
		view, err := b.Shield(t.Context(), []string{"/tests"})
		must(t, err)
		box{view, t}.expect(shell("ls /tests; echo hidden >/tests/file"), "")
		b.expect(shell("ls /tests"), "")
		return view
	}
	source := liveFork(t, s.snapshot)
	ended, view := serve(source, "before"), grade(source)
	captured := source.capture()
	equal(t, errors.Is(<-ended, net.ErrClosed), true)
	if _, err := view.Exec(t.Context(), shell(":")); err == nil || errors.Is(err, process.ErrBroken) {
		t.Errorf("a view from before a capture gave %v", err)
	}
	for name, b := range map[string]box{"source": source, "child": forkOf(t, captured)} {
		if name == "source" || captured.Info().CapturesMemory {
			b.expect(python(`import socket; print(socket.socket().connect_ex(("127.0.0.1", 8080)))`), "0") // it waits for Listen
		}
		serve(b, name)
		grade(b)
	}
}

// captureProcess has a process hold what is hard to save.
func (s *suite) captureProcess(t *testing.T) {
	if !s.snapshot.Info().CapturesMemory {
		t.Skip("captures carry only files on this runtime")
	}
	source := liveFork(t, s.snapshot)
	source.background(python(`
import mmap, os, socket, zlib
server = socket.create_server(("127.0.0.1", 7000))
near = socket.create_connection(("127.0.0.1", 7000))
far = server.accept()[0]
if os.fork() == 0:
    heap = os.urandom(1 << 20) * 16
    near.send(b"unread")
    master, slave = os.openpty()
    removed = os.open("/tmp/removed", os.O_CREAT | os.O_RDWR)
    os.write(removed, b"mapped")
    mapped = mmap.mmap(removed, 0)
    os.remove("/tmp/removed")
    while True:
        with server.accept()[0] as client:
            near.send(far.recv(6))
            os.write(slave, b"typed")
            client.send(b"%d %s %s" % (zlib.crc32(heap), mapped[:], os.read(master, 5)))`))
	ask := python(`import socket; print(socket.create_connection(("127.0.0.1", 7000)).recv(99).decode())`)
	want := source.output(ask)
	equal(t, strings.HasSuffix(want, " mapped typed"), true)
	forkOf(t, source.capture()).expect(ask, want)
	source.expect(ask, want)
}

// captureEpoll has a server of the usual kind running. A runtime may refuse that, but not lose the sandbox.
func (s *suite) captureEpoll(t *testing.T) {
	source := liveFork(t, s.snapshot)
	source.background(python(`
import os, select, socket
server = socket.create_server(("127.0.0.1", 7000))
poller = select.epoll()
poller.register(server, select.EPOLLIN)
if os.fork() == 0:
    while poller.poll():
        server.accept()[0].send(b"served")`))
	ask := python(`import socket; print(socket.create_connection(("127.0.0.1", 7000)).recv(9).decode())`)
	captured, err := sandbox.Capture(t.Context(), source.Sandbox)
	source.expect(ask, "served")
	if s.runtime == "gvisor" && errors.Is(err, process.ErrRefused) {
		t.Skip(err)
	}
	must(t, err)
	t.Cleanup(func() { must(t, captured.Close()) })
	if captured.Info().CapturesMemory {
		forkOf(t, captured).expect(ask, "served")
	}
}

func (s *suite) captureLimits(t *testing.T) {
	const cpu = 300 * time.Millisecond
	scaled := time.Duration(float64(cpu) * s.snapshot.Info().CPUScale)
	spin := shell("while :; do :; done")
	spin.CPUTime = cpu
	source := liveFork(t, s.snapshot)
	source.expectStatus(spin, process.Timeout)
	child := forkOf(t, source.capture())
	for _, b := range []box{source, child} {
		if got := b.run(shell(":")); got.CPU >= scaled {
			t.Errorf("a command that does nothing was charged %v", got.CPU)
		}
		if got := b.expectStatus(spin, process.Timeout); got.CPU < scaled {
			t.Errorf("stopped after %v of CPU, with a limit of %v", got.CPU, scaled)
		}
	}
	child.expectStatus(shell("for i in $(seq 200); do sleep 600 & done; wait"), process.ProcessLimit)
	child.expectStatus(python("import time; x = b'x' * (200 << 20); time.sleep(5)"), process.MemoryLimit)
}
