package sandboxtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math/rand/v2"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

func (s *suite) exec(t *testing.T) {
	b := s.fork(t)
	command := shell(`echo "$PWD $FROM_JOB $EXTRA $PYTHONHASHSEED $HOME"; printf '\377\000' >&2; exit 3`)
	command.Env = map[string]string{"EXTRA": "extra"}
	got := b.expectStatus(command, process.Exited)
	equal(t, got.stdout, "/etc/apt job extra 0 /root\n")
	equal(t, got.stderr, "\xff\x00")
	equal(t, got.Code, 3)

	b.expect(process.Command{Argv: []string{"pwd"}, Dir: "/tmp"}, "/tmp")
	b.expect(shell("ls -l /etc/passwd | cut -c1-10"), "-rw-r--r--")
	equal(t, b.run(shell("kill -TERM $$")).Code, 143)
	equal(t, b.run(process.Command{Argv: []string{"no-such-program"}}).Code, 127)
	equal(t, b.run(process.Command{Argv: []string{"/etc/passwd"}}).Code, 126)
	equal(t, b.run(process.Command{Argv: []string{"true"}, Dir: "/no/such/dir"}).Code, 126)
}

func (s *suite) streams(t *testing.T) {
	b := s.fork(t)
	input := make([]byte, 50<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(input)

	sum := python("import sys, zlib\nc = 0\nwhile True:\n  b = sys.stdin.buffer.read(1 << 20)\n  if not b: break\n  c = zlib.crc32(b, c)\nprint(c)")
	sum.Stdin = bytes.NewReader(input)
	b.expect(sum, fmt.Sprint(crc32.ChecksumIEEE(input)))

	deaf := shell("echo unread")
	deaf.Stdin = bytes.NewReader(input)
	b.expect(deaf, "unread")

	echo := shell("cat")
	echo.Stdin = bytes.NewReader(input[:1<<20])
	equal(t, b.run(echo).stdout == string(input[:1<<20]), true)
	b.expect(shell("cat; echo no input is empty input"), "no input is empty input")
}

func (s *suite) users(t *testing.T) {
	s.needUsers(t)
	b := s.fork(t)
	for _, command := range []process.Command{
		shell("echo $(id -u) $(id -g) $HOME > /dev/stdout"),
		python("import os; print(os.getuid(), os.getgid(), os.environ['HOME'])"),
	} {
		command.User = "nobody"
		b.expect(command, "65534 65534 /nonexistent")
		command.User = "1234:56"
		b.expect(command, "1234 56 /")
		command.User = "stranger"
		if got := b.run(command); got.Code != 126 || !strings.Contains(got.stderr, "stranger") {
			t.Errorf("an unknown user gave %+v", got)
		}
	}
	command := shell("cat /etc/shadow")
	command.User = "nobody"
	equal(t, b.run(command).Code, 1)
}

func (s *suite) terminal(t *testing.T) {
	command := shell("stty -echo; test -t 0 && stty size; read line; echo got $line")
	command.Terminal = &process.Terminal{Size: process.Size{Rows: 24, Cols: 99}}
	command.Stdin = strings.NewReader("typed\n")
	if got := s.fork(t).output(command); !strings.Contains(got, "24 99\r\n") || !strings.HasSuffix(got, "got typed") {
		t.Errorf("got %q", got)
	}
}

func (s *suite) warmPython(t *testing.T) {
	b := s.fork(t)
	equal(t, s.snapshot.Info().Python, true)
	b.expect(python("import sys; print('uuid' in sys.modules, __name__, sys.argv)"), "True __main__ ['-c']")
	b.expect(python("import sys; sys.leak = 1; open('kept', 'w').write('unflushed')"), "")
	b.expect(python("import sys, os; print(hasattr(sys, 'leak'), open('kept').read(), sorted(os.listdir('/proc/self/fd')))"),
		"False unflushed ['0', '1', '2', '3']")

	// A warm run must be what a cold one would be.
	must(t, b.Put(t.Context(), tarOf(t,
		file("etc/apt/lib/helper.py", "VALUE = 7"),
		file("etc/apt/lib/script.py", "import sys, helper\nprint(helper.VALUE, sys.argv, __file__, __name__)\nraise ValueError('no')"),
	)))
	for _, args := range [][]string{{"lib/script.py", "a b"}, {"-c", "import sys; sys.exit('bye')"}, {"-m", "lib.helper"}, {"missing.py"}} {
		cold := b.run(process.Command{Argv: append([]string{"/usr/bin/python3"}, args...)})
		warm := b.run(process.Command{Python: &process.Python{Interpreter: "python3", Args: args}})
		equal(t, fmt.Sprint(warm.Code, warm.stdout, warm.stderr), fmt.Sprint(cold.Code, cold.stdout, cold.stderr))
	}
	other := shell("echo cold")
	other.Python = &process.Python{Interpreter: "/opt/venv/bin/python", Args: []string{"-c", "print('warm')"}}
	b.expect(other, "cold")
}

// sleepers counts the processes called sleep that are not zombies.
const sleepers = "cat /proc/[0-9]*/stat 2>/dev/null | grep -c '(sleep) [^Z]'; true"

// escape starts a sleep that holds stdout, has a session of its own and no parent.
const escape = `(setsid sleep 600 &); until grep -qs '(sleep)' /proc/[0-9]*/stat; do :; done; echo started; `

func (s *suite) background(t *testing.T) {
	b := s.fork(t)
	b.expect(shell(escape), "started")
	b.expect(shell(sleepers), "0")

	ctx, cancel := context.WithCancel(t.Context())
	command := shell(escape + "sleep 600")
	command.KeepBackground, command.Stdout = true, writerFunc(cancel)
	if _, err := b.Exec(ctx, command); !errors.Is(err, context.Canceled) {
		t.Errorf("a cancelled command gave %v", err)
	}
	b.expect(shell(sleepers), "0")

	command = shell(escape)
	command.KeepBackground = true
	b.expect(command, "started")
	b.expect(shell(sleepers), "1")
	b.expect(shell(sleepers), "1") // the command before did not take it along
}

// writerFunc calls itself on each write.
type writerFunc func()

func (f writerFunc) Write(p []byte) (int, error) {
	f()
	return len(p), nil
}

func (s *suite) listen(t *testing.T) {
	b := s.fork(t)
	listener, err := b.Listen(t.Context(), 8080)
	must(t, err)
	served := make(chan error, 1)
	go func() {
		served <- http.Serve(listener, http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			size, _ := io.Copy(io.Discard, r.Body)
			_, _ = fmt.Fprint(w, r.URL.Path, " ", size)
		}))
	}()
	b.expect(python(`
import socket
c = socket.create_connection(("localhost", 8080))
c.sendall(b"POST /hello HTTP/1.0\r\nContent-Length: 1000000\r\n\r\n" + b"x" * 1000000)
print(c.makefile().read().splitlines()[-1])`), "/hello 1000000")
	must(t, b.Destroy())
	equal(t, errors.Is(<-served, net.ErrClosed), true)
}

func (s *suite) badEnvironment(t *testing.T) {
	env := s.environment()
	env.Preload = []string{"no_such_module"}
	_, _, err := s.pool.Acquire(t.Context(), env)
	if !errors.As(err, new(*sandbox.BuildError)) || !strings.Contains(err.Error(), "No module named 'no_such_module'") {
		t.Errorf("got %v", err)
	}
}

// needUsers skips a test on a host that can map only one user into a sandbox.
func (s *suite) needUsers(t *testing.T) {
	if s.snapshot.Info().SingleUser {
		t.Skip("this host gives a sandbox only one user")
	}
}
