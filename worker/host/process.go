package host

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
	"unicode"

	"golang.org/x/sys/unix"
)

// keeper leads a process group, and kills it when its input closes: that is,
// when the worker dies, however it dies. A parent-death signal would not do,
// since the kernel forgets it when a jailer changes user. The group also keeps
// a terminal's Ctrl-C away from sandboxes, which the worker ends in good order.
type keeper struct {
	mu    sync.Mutex
	cmd   *exec.Cmd
	input io.Closer
	ended chan struct{}
}

func (k *keeper) group() (int, error) {
	k.mu.Lock()
	defer k.mu.Unlock()
	select {
	case <-k.ended: // someone killed it
		k.cmd = nil
	default:
	}
	if k.cmd == nil {
		cmd := exec.Command("/bin/sh", "-c", "trap '' HUP INT TERM; read _; kill -KILL 0", "rollfarm-keeper")
		cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
		input, err := cmd.StdinPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			return 0, fmt.Errorf("start the process keeper: %w", err)
		}
		k.cmd, k.input, k.ended = cmd, input, make(chan struct{})
		go func(ended chan struct{}) {
			_ = cmd.Wait()
			close(ended)
		}(k.ended)
	}
	return k.cmd.Process.Pid, nil
}

func (k *keeper) stop() {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.cmd != nil {
		_ = k.input.Close()
		<-k.ended
		k.cmd = nil
	}
}

// Process is a child that dies with the worker.
type Process struct {
	cmd  *exec.Cmd
	log  tail
	done chan struct{}
}

// Start starts cmd. Output that cmd does not send elsewhere is kept for Log.
// A command that asks for its own session must see to its own end.
func (h *Host) Start(cmd *exec.Cmd) (*Process, error) {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = &syscall.SysProcAttr{}
	}
	if !cmd.SysProcAttr.Setsid {
		group, err := h.keeper.group()
		if err != nil {
			return nil, err
		}
		cmd.SysProcAttr.Setpgid, cmd.SysProcAttr.Pgid = true, group
	}
	p := &Process{cmd: cmd, done: make(chan struct{})}
	if cmd.Stdout == nil {
		cmd.Stdout = &p.log
	}
	if cmd.Stderr == nil {
		cmd.Stderr = &p.log
	}
	cmd.WaitDelay = 5 * time.Second
	if err := cmd.Start(); err != nil {
		return nil, err
	}
	go func() {
		_ = cmd.Wait()
		close(p.done)
	}()
	return p, nil
}

// Run runs cmd to its end. A failure carries the last of its output.
func (h *Host) Run(cmd *exec.Cmd) error {
	p, err := h.Start(cmd)
	if err != nil {
		return err
	}
	return p.Wait()
}

// Wait waits for the process to end. A failure carries the last of its output.
func (p *Process) Wait() error {
	<-p.done
	if !p.cmd.ProcessState.Success() {
		return p.Explain(errors.New(p.cmd.ProcessState.String()))
	}
	return nil
}

// PID is the process's id.
func (p *Process) PID() int { return p.cmd.Process.Pid }

// Done is closed once the process has ended.
func (p *Process) Done() <-chan struct{} { return p.done }

// ExitCode is -1 for a process that runs, or that a signal ended.
func (p *Process) ExitCode() int {
	select {
	case <-p.done:
		return p.cmd.ProcessState.ExitCode()
	default:
		return -1
	}
}

// Kill ends the process and waits for it.
func (p *Process) Kill() {
	_ = p.cmd.Process.Kill()
	<-p.done
}

// Log returns the last of the process's output, without control characters.
func (p *Process) Log() string {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	return strings.TrimSpace(strings.Map(func(r rune) rune {
		if r != '\n' && !unicode.IsPrint(r) {
			return -1
		}
		return r
	}, string(p.log.text)))
}

// Explain adds the log to err.
func (p *Process) Explain(err error) error {
	if log := p.Log(); log != "" {
		return fmt.Errorf("%w; its last output:\n%s", err, log)
	}
	return err
}

// CPU is the time that all its threads have used.
func (p *Process) CPU() (time.Duration, bool) {
	var used unix.Timespec
	// This is the clock that clock_getcpuclockid(3) returns.
	err := unix.ClockGettime(int32(^p.PID()<<3|2), &used)
	return time.Duration(used.Nano()), err == nil
}

// Disturbed returns an error if something outside killed or stopped the
// process. It gives a dying process a moment to finish.
func (p *Process) Disturbed() error {
	select {
	case <-p.done:
	case <-time.After(5 * time.Second):
		stat, _ := os.ReadFile("/proc/" + strconv.Itoa(p.PID()) + "/stat")
		if bytes.Contains(stat, []byte(") T ")) {
			return errors.New("the sandbox's process was stopped from outside")
		}
		return nil
	}
	status := p.cmd.ProcessState.Sys().(syscall.WaitStatus)
	switch signal := status.Signal(); signal {
	case syscall.SIGKILL, syscall.SIGTERM, syscall.SIGINT, syscall.SIGHUP:
		return fmt.Errorf("the sandbox's process was ended from outside (%v)", signal)
	}
	return nil
}

// tail keeps the end of what is written to it, since a guest can print without end.
type tail struct {
	mu   sync.Mutex
	text []byte
}

func (t *tail) Write(p []byte) (int, error) {
	const keep = 4 << 10
	t.mu.Lock()
	defer t.mu.Unlock()
	t.text = append(t.text, p[max(0, len(p)-keep):]...)
	t.text = t.text[max(0, len(t.text)-keep):]
	return len(p), nil
}

// ReadFrom spares each of thousands of processes io.Copy's large buffer.
func (t *tail) ReadFrom(r io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{t}, struct{ io.Reader }{r}, make([]byte, 1024))
}

// SocketPair returns our end of a stream, and the end to hand to a child.
func SocketPair() (ours, theirs *os.File, err error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("make a socket pair: %w", err)
	}
	_ = unix.SetNonblock(pair[0], true)
	return os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket"), nil
}

// CloseFiles closes those of files that are not nil.
func CloseFiles(files ...*os.File) {
	for _, f := range files {
		_ = f.Close()
	}
}
