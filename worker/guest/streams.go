package guest

import (
	"encoding/json"
	"errors"
	"io"
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// streams joins a command's standard descriptors to the host.
type streams struct {
	child   [3]int
	input   *os.File
	outputs []*os.File
	pumps   sync.WaitGroup
}

// openStreams must be called on a locked thread.
func openStreams(terminal *process.Size, uid int) (*streams, error) {
	s := &streams{}
	// They must be the command's user's, or it could not open them again as /dev/stdout.
	if uid != 0 {
		setThreadUser(uid)
		defer setThreadUser(0)
	}
	if terminal != nil {
		return s, s.openTerminal(*terminal)
	}
	return s, s.openPipes()
}

func setThreadUser(uid int) {
	const unchanged = ^uintptr(0)
	_, _, _ = unix.RawSyscall(unix.SYS_SETRESUID, unchanged, uintptr(uid), unchanged)
}

func (s *streams) attach(conn *wire.Conn, request wire.Exec) {
	for i, output := range s.outputs {
		to := conn.Writer([]wire.Kind{wire.KindData, wire.KindStderr}[i])
		s.pumps.Go(func() { pump(to, output) })
	}
	if request.Stdin || request.Terminal != nil {
		go s.feed(conn, request.Terminal != nil)
	} else {
		_ = s.input.Close()
	}
}

// discard is for streams that will never be attached.
func (s *streams) discard() {
	for _, f := range append(s.outputs, s.input) {
		_ = f.Close()
	}
}

func (s *streams) openPipes() error {
	var ours [3]*os.File
	for i := range ours {
		var pipe [2]int
		if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
			closeAll(s.child[:i]...)
			return err
		}
		if i == 0 {
			pipe[0], pipe[1] = pipe[1], pipe[0]
		}
		_ = unix.SetNonblock(pipe[0], true)
		_ = unix.Fchmod(pipe[1], 0o666) // and, where the kernel allows, any user that it becomes
		ours[i], s.child[i] = os.NewFile(uintptr(pipe[0]), "pipe"), pipe[1]
	}
	s.input, s.outputs = ours[0], ours[1:]
	return nil
}

func (s *streams) openTerminal(size process.Size) error {
	master, err := unix.Open("/dev/ptmx", unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NONBLOCK, 0)
	if err != nil {
		return err
	}
	s.input = os.NewFile(uintptr(master), "terminal")
	number, err := unix.IoctlGetInt(master, unix.TIOCGPTN)
	if err := errors.Join(err, unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0)); err != nil {
		return err
	}
	slave, err := unix.Open("/dev/pts/"+strconv.Itoa(number), unix.O_RDWR|unix.O_NOCTTY|unix.O_CLOEXEC|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	s.child, s.outputs = [3]int{slave, slave, slave}, []*os.File{s.input}
	s.resize(size)
	return nil
}

func (s *streams) resize(size process.Size) {
	control(s.input, func(fd int) {
		_ = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{Row: size.Rows, Col: size.Cols})
	})
}

func (s *streams) feed(conn *wire.Conn, terminal bool) {
	data := &dataReader{conn: conn, onMessage: func(message []byte) {
		var size process.Size
		if json.Unmarshal(message, &size) == nil {
			s.resize(size)
		}
	}}
	_, err := io.CopyBuffer(struct{ io.Writer }{s.input}, data, make([]byte, bufferSize))
	if terminal {
		_, _ = s.input.Write([]byte{4}) // Ctrl-D
	} else {
		_ = s.input.Close()
	}
	if err != nil {
		_, _ = io.Copy(io.Discard, data)
	}
}

// started closes our copies of the command's ends.
func (s *streams) started() { closeAll(slices.Compact(s.child[:])...) }

// finish sends the output that is already written. It does not wait for
// background processes that still hold the pipes.
func (s *streams) finish() {
	_ = s.input.SetWriteDeadline(time.Now())
	for _, output := range s.outputs {
		_ = output.SetReadDeadline(time.Now())
	}
	s.pumps.Wait()
}

const (
	bufferSize = 16 << 10
	// largestPipe is the most that an unprivileged process can make a pipe hold.
	largestPipe = 1 << 20
)

func pump(to io.Writer, from *os.File) {
	buffer := make([]byte, bufferSize)
	_, err := io.CopyBuffer(to, struct{ io.Reader }{from}, buffer)
	if !errors.Is(err, os.ErrDeadlineExceeded) {
		_ = from.Close()
		return
	}
	control(from, func(fd int) {
		for left := largestPipe; left > 0; {
			n, _ := unix.Read(fd, buffer)
			if n <= 0 {
				return
			}
			_, _ = to.Write(buffer[:n])
			left -= n
		}
	})
	// A daemon that writes later must not die of a closed pipe.
	_ = from.SetReadDeadline(time.Time{})
	go func() {
		_, _ = io.Copy(io.Discard, struct{ io.Reader }{from})
		_ = from.Close()
	}()
}

// control lends out a descriptor without making it blocking, as File.Fd would.
func control(f *os.File, use func(fd int)) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { use(int(fd)) })
	}
}
