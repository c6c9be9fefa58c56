package lane

import (
	"bytes"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/rollfarm/rollfarm/internal/scratch"
)

// spool keeps a call's bytes: the first in memory, and the rest in a file that has no name. It is safe for concurrent use.
type spool struct {
	dir string

	mu   sync.Mutex
	head []byte
	file *os.File
	size int64
}

// span is some bytes of a spool.
type span struct{ offset, size int64 }

func (s *spool) add(data []byte) (at span, err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	at = span{s.size, int64(len(data))}
	if s.file == nil && s.size+at.size > small {
		if s.file, err = scratch.File(s.dir); err == nil {
			_, err = s.file.Write(s.head)
			s.head = nil
		}
	}
	if err == nil && s.file != nil {
		_, err = s.file.WriteAt(data, at.offset)
	} else if err == nil {
		s.head = append(s.head, data...)
	}
	if err != nil {
		return span{}, fmt.Errorf("keep the call on the server's disk: %w", err)
	}
	s.size += at.size
	return at, nil
}

func (s *spool) open(at span) io.Reader {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.file == nil {
		return bytes.NewReader(s.head[at.offset:][:at.size])
	}
	return io.NewSectionReader(s.file, at.offset, at.size)
}

func (s *spool) read(at span) ([]byte, error) {
	data := make([]byte, at.size)
	_, err := io.ReadFull(s.open(at), data)
	return data, err
}

func (s *spool) close() {
	if s.file != nil {
		_ = s.file.Close()
	}
}

// charged is a spool whose bytes count toward the backlog.
type charged struct {
	*spool
	tab *tab
}

func (c charged) add(data []byte) (span, error) {
	if err := c.tab.add(load{bytes: int64(len(data))}); err != nil {
		return span{}, err
	}
	return c.spool.add(data)
}

func (c charged) Write(data []byte) (int, error) {
	at, err := c.add(data)
	return int(at.size), err
}

// receive takes a whole body before any of it is parsed, so that a slow sender holds no memory.
func (l *Lane) receive(t *tab, body io.Reader) (*spool, error) {
	s := &spool{dir: l.config.SpoolDir}
	if _, err := io.Copy(charged{s, t}, body); err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}
