package guest

import (
	"bufio"
	"cmp"
	_ "embed"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

//go:embed warm.py
var warmSource string

var errPythonGone = errors.New("the warm interpreter is gone")

// warmPython is the agent's end of warm.py. Its methods accept nil.
type warmPython struct {
	processes *processTable
	socket    *os.File
	path      string
	pid       atomic.Int64
	// serving is closed once pid is known, or never will be.
	serving chan struct{}

	startMu sync.Mutex
	started chan forked
}

type forked struct {
	pid   int
	ended <-chan ending
	err   error
}

// spawnPython starts warm.py and returns its socket once it has imported
// everything. The socket is nil if the image has no interpreter that can serve.
func spawnPython(processes *processTable, env map[string]string, spec wire.Environment) (socket *os.File, path string, err error) {
	if path, err = lookPath("python3", env["PATH"], "/"); err == nil {
		socket, err = spawnInterpreter(processes, path, env, spec)
	}
	if err != nil && len(spec.Preload) > 0 {
		return nil, "", environmentError{fmt.Errorf("preload failed: %w", err)}
	}
	return socket, path, nil // with one that is missing, too old or broken, commands still run
}

func spawnInterpreter(processes *processTable, path string, env map[string]string, spec wire.Environment) (*os.File, error) {
	socket, theirs, err := socketPair()
	if err != nil {
		return nil, err
	}
	var source, log [2]int
	if err := errors.Join(unix.Pipe2(source[:], unix.O_CLOEXEC), unix.Pipe2(log[:], unix.O_CLOEXEC)); err != nil {
		return nil, err
	}
	_, _ = unix.Write(source[1], []byte(warmSource)) // as an argument it would fill every listing of processes
	_, _, err = processes.start(path, []string{path, "-c", "import os; exec(os.read(0, 65536))"}, &syscall.ProcAttr{
		Dir: spec.Workdir, Env: environList(env), Sys: &syscall.SysProcAttr{Setsid: true},
		Files: []uintptr{uintptr(source[0]), uintptr(log[1]), uintptr(log[1]), uintptr(theirs)},
	})
	closeAll(theirs, log[1], source[0], source[1])
	_ = unix.SetNonblock(log[0], true)
	output := os.NewFile(uintptr(log[0]), "log")
	printed := make(chan []byte, 1)
	go func() {
		text, _ := io.ReadAll(io.LimitReader(output, 16<<10))
		_, _ = io.Copy(io.Discard, output)
		_ = output.Close()
		printed <- text
	}()
	if err == nil {
		err = sendToPython(socket, map[string]any{"preload": spec.Preload, "programs": spec.Programs})
	}
	if err == nil {
		_, err = io.ReadFull(socket, make([]byte, 1))
	}
	if err == nil {
		return socket, nil
	}
	_ = socket.Close()
	_ = output.SetReadDeadline(time.Now().Add(time.Second))
	return nil, errors.New(cmp.Or(strings.TrimSpace(string(<-printed)), err.Error()))
}

// socketPair returns our end, ready for the poller, and a child's.
func socketPair() (*os.File, int, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, 0, err
	}
	_ = unix.SetNonblock(pair[0], true)
	return os.NewFile(uintptr(pair[0]), "socket"), pair[1], nil
}

// sendToPython writes a length, with fds attached, and then request.
func sendToPython(socket *os.File, request any, fds ...int) error {
	body, err := json.Marshal(request)
	if err != nil {
		return err
	}
	message := append(binary.LittleEndian.AppendUint32(nil, uint32(len(body))), body...)
	var rights []byte
	if len(fds) > 0 {
		rights = unix.UnixRights(fds...)
	}
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	var sent int
	var sendErr error
	err = raw.Write(func(fd uintptr) bool {
		sent, sendErr = unix.SendmsgN(int(fd), message, rights, nil, unix.MSG_NOSIGNAL)
		return sendErr != unix.EAGAIN
	})
	if err = errors.Join(err, sendErr); err == nil && sent < len(message) {
		_, err = socket.Write(message[sent:])
	}
	return err
}

func attachPython(processes *processTable, socket *os.File, path string) *warmPython {
	p := &warmPython{processes: processes, socket: socket, path: path, serving: make(chan struct{}), started: make(chan forked, 1)}
	go p.listen()
	return p
}

func (p *warmPython) awaitServing() bool {
	<-p.serving
	return p.processID() != 0
}

// listen reads the interpreter's reports until it dies, which a command can bring about.
func (p *warmPython) listen() {
	children := map[int]bool{}
	known := sync.OnceFunc(func() { close(p.serving) })
	defer known()
	for lines := bufio.NewScanner(p.socket); lines.Scan(); {
		var what string
		var pid, status, micros, rss int64
		_, _ = fmt.Sscan(lines.Text(), &what, &pid, &status, &micros, &rss)
		switch what {
		case "serving":
			p.pid.Store(pid)
			known()
		case "started":
			children[int(pid)] = true
			p.started <- forked{pid: int(pid), ended: p.processes.expect(int(pid))}
		case "failed":
			p.started <- forked{err: fmt.Errorf("python3: fork: %w", unix.Errno(pid))}
		case "ended":
			delete(children, int(pid))
			p.processes.end(int(pid), endingOf(unix.WaitStatus(status), time.Duration(micros)*time.Microsecond, rss))
		}
	}
	close(p.started)
	for pid := range children {
		p.processes.endIfGone(pid)
	}
}

// serves reports whether a fork would behave as the interpreter that l names.
func (p *warmPython) serves(l *launch) bool {
	if p == nil || l.Terminal != nil {
		return false
	}
	if l.Python.Interpreter == "" {
		return true
	}
	for name := range l.Env {
		if strings.HasPrefix(name, "PYTHON") || strings.HasPrefix(name, "LD_") || strings.HasPrefix(name, "LC_") || name == "LANG" {
			return false // read only when the interpreter starts
		}
	}
	named, err := lookPath(l.Python.Interpreter, l.env["PATH"], l.dir)
	if err != nil || filepath.Dir(named) != filepath.Dir(p.path) { // another folder may be a venv
		return false
	}
	want, _ := os.Stat(named)
	have, _ := os.Stat(p.path)
	return want != nil && have != nil && os.SameFile(want, have)
}

func (p *warmPython) start(l *launch, threadGroups []*os.File) (int, <-chan ending, error) {
	var status [2]int
	if err := unix.Pipe2(status[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return 0, nil, err
	}
	early := os.NewFile(uintptr(status[0]), "status")
	pid, exited, err := p.fork(l, status[1], threadGroups)
	closeAll(status[1])
	if err != nil {
		_ = early.Close()
		return 0, nil, err
	}
	// A program may give its status before it exits, to keep its teardown off the clock.
	ended := make(chan ending, 2)
	go func() {
		var code [1]byte
		if n, _ := early.Read(code[:]); n == 1 {
			ended <- ending{code: int(code[0]), early: true}
		}
	}()
	go func() {
		ended <- <-exited
		_ = early.Close()
	}()
	return pid, ended, nil
}

func (p *warmPython) fork(l *launch, status int, threadGroups []*os.File) (int, <-chan ending, error) {
	fds := append(l.streams.child[:], status)
	for _, tasks := range threadGroups {
		fds = append(fds, int(tasks.Fd()))
	}
	if dir, ok := l.tree.cgroup(); ok {
		procs, err := unix.Openat(dir, "cgroup.procs", unix.O_WRONLY|unix.O_CLOEXEC, 0)
		if err != nil {
			return 0, nil, err
		}
		defer closeAll(procs)
		fds = append(fds, procs)
	}
	p.startMu.Lock()
	defer p.startMu.Unlock()
	p.wake()
	if sendToPython(p.socket, map[string]any{
		"program": l.Python.Program, "args": l.Python.Args, "seed": l.Python.Seed,
		"env": l.env, "dir": l.dir, "uid": l.who.uid, "gid": l.who.gid, "groups": l.who.groups,
	}, fds...) != nil {
		return 0, nil, errPythonGone
	}
	child, ok := <-p.started
	if !ok {
		return 0, nil, errPythonGone
	}
	return child.pid, child.ended, child.err
}

// wake undoes a SIGSTOP from a command, which would hold back its own exit status.
func (p *warmPython) wake() {
	if pid := p.processID(); pid > 0 {
		_ = unix.Kill(pid, unix.SIGCONT)
	}
}

func (p *warmPython) processID() int {
	if p == nil {
		return 0
	}
	return int(p.pid.Load())
}
