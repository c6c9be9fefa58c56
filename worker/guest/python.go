package guest

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

var errPythonGone = errors.New("the warm interpreter is gone")

// warmPython is the agent's end of warm.py. Its methods accept nil.
type warmPython struct {
	processes *processTable
	door      *os.File
	path      string
	// home is HOME as the interpreter started, the one variable that differs by user.
	home string
	// bytecode is for wire.Ready.
	bytecode []byte
	// pid and ended are set where the interpreter is our child. Otherwise it is
	// outside the sandbox, and self is the pidfd by which its forks come in.
	pid   int
	ended <-chan ending
	self  int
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

func (p *warmPython) start(l *launch, threadGroups []*os.File, tracer *tracer) (int, <-chan ending, error) {
	fds := l.streams.child[:]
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
	request := map[string]any{
		"program": l.Python.Program, "args": l.Python.Args, "seed": l.Python.Seed,
		"env": nil, "dir": l.dir, "uid": l.who.uid, "gid": l.who.gid, "groups": l.who.groups,
		"traced": l.Trace != nil,
	}
	if len(l.Env) > 0 || l.who.home != p.home {
		request["env"] = l.env
	}
	channel, theirs, err := socketPair()
	if err != nil {
		return 0, nil, err
	}
	knock := []int{theirs}
	if p.pid == 0 {
		knock = append(knock, p.self)
		request["namespaces"], request["capabilities"] = sandboxNamespaces&^unix.CLONE_NEWPID, capabilityMask(commandCapabilities)
	}
	p.wake()
	err = sendWithDescriptors(p.door, []byte{0}, knock...)
	closeAll(theirs)
	if err == nil {
		_ = sendToPython(channel, request, fds...) // a failure shows in the first report
	}
	reports := bufio.NewReaderSize(channel, 128)
	what, numbers := readReport(reports)
	if what != "started" {
		_ = channel.Close()
		if what == "failed" {
			return 0, nil, fmt.Errorf("python3: %w", unix.Errno(numbers[0]))
		}
		return 0, nil, errPythonGone
	}
	pid := int(numbers[0])
	ended := p.processes.expect(pid)
	if l.Trace != nil {
		tracer.adopt(l, pid, p.path, l.Trace.FirstChild)
		_, _ = channel.Write([]byte{0})
	}
	go func() {
		p.follow(pid, reports)
		_ = channel.Close()
	}()
	return pid, ended, nil
}

func (p *warmPython) follow(pid int, reports *bufio.Reader) {
	switch what, numbers := readReport(reports); what {
	case "ended":
		p.processes.end(pid, endingOf(unix.WaitStatus(numbers[0]), time.Duration(numbers[1])*time.Microsecond, numbers[2]))
	case "left": // a program's status, given early to keep its teardown off the clock
		p.processes.end(pid, ending{code: int(numbers[0]), early: true})
	default: // a command has killed the interpreter, and its forks are now our children
		p.processes.endIfGone(pid)
	}
}

func readReport(reports *bufio.Reader) (what string, numbers [3]int64) {
	line, _ := reports.ReadSlice('\n')
	what, rest, _ := strings.Cut(strings.TrimSpace(string(line)), " ")
	for i := range numbers {
		var field string
		field, rest, _ = strings.Cut(rest, " ")
		numbers[i], _ = strconv.ParseInt(field, 10, 64)
	}
	return what, numbers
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
	return p.pid
}
