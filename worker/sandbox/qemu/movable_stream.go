package qemu

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/host"
)

// movableStream is one stream to the guest, through whichever process holds it.
type movableStream struct{ m *movable }

func (s movableStream) Read(p []byte) (int, error) {
	for {
		n, err := s.m.reading.stream.Read(p)
		next := s.m.reading.next.Load()
		if err == nil || next == nil {
			return n, err
		}
		host.CloseFiles(s.m.reading.stream)
		s.m.reading = next
	}
}

func (s movableStream) Write(p []byte) (int, error) {
	s.m.gate.Lock()
	defer s.m.gate.Unlock()
	return s.m.now.Load().stream.Write(p)
}

func (s movableStream) Close() error { return s.m.now.Load().stream.Close() }

// drained reports whether the other end has read all that was written to a socket.
func drained(socket *os.File) (empty bool) {
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			unread, err := unix.IoctlGetInt(int(fd), unix.SIOCOUTQ)
			empty = err == nil && unread == 0
		})
	}
	return empty
}
