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
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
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
	r, t := s.runtime, &template{forks: forks}
	t.Process, err = r.host.StartGuest(r.ids, r.templates, s.tree.Path, "template", nil, theirStream, theirForks)
	host.CloseFiles(theirStream, theirForks)
	if err != nil {
		return nil, errors.Join(err, forks.Close())
	}
	if t.info, err = remote.Prepare(ctx, stream, s.spec); err != nil {
		t.stop()
		return nil, err
	}
	return t, nil
}

func (t *template) stop() {
	t.Kill()
	_ = t.forks.Close()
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
	packet, err := json.Marshal(r.Fork)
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
