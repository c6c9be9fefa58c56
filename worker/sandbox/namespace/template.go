package namespace

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

type snapshot struct {
	runtime *Runtime
	spec    sandbox.Spec
	tree    *cache.Entry
	info    sandbox.Info

	mu       sync.Mutex
	template *template
	// blankDisk is made for the first fork that needs one.
	blankDisk *cache.Entry
}

func (s *snapshot) Info() sandbox.Info { return s.info }

func (s *snapshot) Close() error {
	s.template.stop()
	if s.blankDisk != nil {
		_ = s.blankDisk.Close()
	}
	return s.tree.Close()
}

// liveTemplate replaces a template that was killed.
func (s *snapshot) liveTemplate(ctx context.Context) (*template, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	select {
	case <-s.template.Done():
		fresh, err := startTemplate(ctx, s)
		if err != nil {
			return nil, err
		}
		s.template.stop()
		s.template = fresh
	default:
	}
	return s.template, nil
}

// template is the host's end of guest.RunTemplate.
type template struct {
	*host.Process
	forks *net.UnixConn
	info  sandbox.Info
	// bare is the door of bare.py. barePython is its interpreter, or empty where there are no bare sandboxes.
	bare       *net.UnixConn
	barePython func() string
	// removeFolders removes what its sandboxes have left on the host's disk.
	removeFolders func()
}

func startTemplate(ctx context.Context, s *snapshot) (*template, error) {
	stream, theirStream, err := host.SocketPair()
	if err != nil {
		return nil, err
	}
	defer host.CloseFiles(stream, theirStream)
	forks, theirForks, err := unixPair(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, err
	}
	door, theirDoor, err := unixPair(unix.SOCK_SEQPACKET)
	if err != nil {
		return nil, errors.Join(err, forks.Close(), theirForks.Close())
	}
	r, t := s.runtime, &template{forks: forks, bare: door}
	t.barePython = sync.OnceValue(func() string {
		if !t.info.Python || !r.canBeBare() {
			_ = door.Close()
			return ""
		}
		path := make([]byte, unix.PathMax)
		_ = door.SetReadDeadline(time.Now().Add(5 * time.Minute))
		n, _ := door.Read(path)
		return string(path[:n])
	})
	t.Process, err = r.host.StartGuest(r.ids, r.templates, s.tree.Path, "template", nil, theirStream, theirForks, theirDoor)
	host.CloseFiles(theirStream, theirForks, theirDoor)
	if err != nil {
		return nil, errors.Join(err, forks.Close(), door.Close())
	}
	var folders string
	if folders, t.removeFolders, err = r.newScratchFolders(); err == nil {
		t.info, err = s.prepare(ctx, stream, folders)
	}
	if err != nil {
		t.stop()
		return nil, err
	}
	return t, nil
}

func (t *template) stop() {
	t.Kill()
	_, _ = t.forks.Close(), t.bare.Close()
	t.removeFolders()
}

// survey adds to report the files that a completion left on a scratch mount. A failure only shortens the trace.
func (t *template) survey(ctx context.Context, scratch int, report *process.Report) {
	found := process.Report{Truncated: true}
	if ours, theirs, err := host.SocketPair(); err == nil {
		defer host.CloseFiles(ours)
		defer context.AfterFunc(ctx, func() { host.CloseFiles(ours) })()
		err = t.sendDescriptors(wire.Fork{Survey: true}, int(theirs.Fd()), scratch)
		host.CloseFiles(theirs)
		_ = ours.SetReadDeadline(time.Now().Add(5 * time.Minute))
		var whole process.Report
		if err == nil && json.NewDecoder(ours).Decode(&whole) == nil {
			found = whole
		}
	}
	report.Files, report.Truncated = found.Files, report.Truncated || found.Truncated
}

// request is a Fork with its descriptors.
type request struct {
	wire.Fork
	files []*os.File
}

func (r *request) add(role wire.Role, f *os.File) {
	r.Files, r.files = append(r.Files, role), append(r.files, f)
}

func (t *template) send(r *request) error {
	var fds []int
	for _, f := range r.files {
		fds = append(fds, int(f.Fd()))
	}
	return t.sendDescriptors(r.Fork, fds...)
}

func (t *template) sendDescriptors(fork wire.Fork, fds ...int) error {
	packet, err := json.Marshal(fork)
	if err == nil {
		_ = t.forks.SetWriteDeadline(time.Now().Add(5 * time.Minute))
		_, _, err = t.forks.WriteMsgUnix(packet, unix.UnixRights(fds...), nil)
	}
	return err
}

func unixPair(kind int) (*net.UnixConn, *os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, kind|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("make a socket pair: %w", err)
	}
	ours, theirs := os.NewFile(uintptr(pair[0]), "socket"), os.NewFile(uintptr(pair[1]), "socket")
	defer host.CloseFiles(ours)
	conn, err := net.FileConn(ours)
	if err != nil {
		return nil, nil, errors.Join(err, theirs.Close())
	}
	return conn.(*net.UnixConn), theirs, nil
}
