package guest

import (
	"cmp"
	_ "embed"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

//go:embed warm.py
var warmSource string

// sharedStateError names what an interpreter holds that all its forks could change.
type sharedStateError string

func (e sharedStateError) Error() string { return string(e) }

// spawnPython starts warm.py and returns once it has imported
// everything. It returns nil if the image has no interpreter that can serve.
// bare is nil except in a template, whose interpreter serves many sandboxes and so may give a sharedStateError.
func spawnPython(tracer *tracer, env map[string]string, spec wire.Environment, bare *bareStart) (*warmPython, error) {
	p := &warmPython{processes: tracer.table, home: env["HOME"]}
	var err error
	if p.path, err = lookPath("python3", env["PATH"], "/"); err == nil {
		err = p.spawn(tracer, env, spec, bare)
	}
	switch {
	case err == nil:
		return p, nil
	case errors.As(err, new(sharedStateError)):
		return nil, err
	case len(spec.Preload) > 0:
		return nil, environmentError{fmt.Errorf("preload failed: %w", err)}
	}
	return nil, nil // with one that is missing, too old or broken, commands still run
}

func (p *warmPython) spawn(tracer *tracer, env map[string]string, spec wire.Environment, bare *bareStart) error {
	socket, theirs, err := socketPair()
	if err != nil {
		return err
	}
	var source, log [2]int
	if err := errors.Join(unix.Pipe2(source[:], unix.O_CLOEXEC), unix.Pipe2(log[:], unix.O_CLOEXEC)); err != nil {
		return err
	}
	_, _ = unix.Write(source[1], []byte(warmSource)) // as an argument it would fill every listing of processes
	p.pid, p.ended, err = tracer.spawn(nil, p.path, []string{p.path, "-c", "import os; exec(os.read(0, 65536))"}, &syscall.ProcAttr{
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
		start := cmp.Or(bare, &bareStart{})
		err = sendToPython(socket, map[string]any{
			"preload": spec.Preload, "programs": spec.Programs, "bytecode": spec.Bytecode,
			"template": bare != nil, "bare": start.setting,
		}, start.fds...)
	}
	if err == nil {
		p.bytecode, err = receiveBytecode(socket)
	}
	if err == nil {
		err = awaitImports(socket)
	}
	if err == nil {
		p.door = socket
		return nil
	}
	_ = socket.Close()
	if errors.As(err, new(sharedStateError)) {
		_ = unix.Kill(-p.pid, unix.SIGKILL) // with any helpers that the imports started
		return err
	}
	_ = output.SetReadDeadline(time.Now().Add(time.Second))
	return errors.New(cmp.Or(strings.TrimSpace(string(<-printed)), err.Error()))
}

// awaitImports reads "!", or "?" and what find_shared_state found.
func awaitImports(socket *os.File) error {
	answer := make([]byte, 512)
	n, err := socket.Read(answer)
	if err == nil && answer[0] == '?' {
		return sharedStateError(answer[1:n])
	}
	return err
}

// receiveBytecode reads a length and as many bytes. It drops what would not fit in a Ready.
func receiveBytecode(from io.Reader) ([]byte, error) {
	var size uint32
	if err := binary.Read(from, binary.LittleEndian, &size); err != nil {
		return nil, err
	}
	if size > wire.MaxBytecode {
		_, err := io.CopyN(io.Discard, from, int64(size))
		return nil, err
	}
	bytecode := make([]byte, size)
	_, err := io.ReadFull(from, bytecode)
	return bytecode, err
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
	return sendWithDescriptors(socket, message, fds...)
}

func sendWithDescriptors(socket *os.File, message []byte, fds ...int) error {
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
