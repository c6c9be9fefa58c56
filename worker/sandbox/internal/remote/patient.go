package remote

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"
)

// A guest is hung after this many waits in a row. Counting them, and not
// timing one long one, forgives a spell in which the worker itself was frozen.
const (
	waits      = 24
	waitLength = 5 * time.Second
)

var errSilent = errors.New("the guest stopped answering")

// patientStream fails a read or write only when the guest makes no progress for long.
type patientStream struct {
	*yamux.Stream
	abandoned atomic.Bool
	// endless is set where a write may rightly block: a command need not read its input.
	endless atomic.Bool
}

func (s *patientStream) Read(p []byte) (int, error) {
	for range waits {
		_ = s.SetReadDeadline(time.Now().Add(waitLength))
		if s.abandoned.Load() {
			break
		}
		if n, err := s.Stream.Read(p); err != yamux.ErrTimeout {
			return n, err
		}
	}
	return 0, errSilent
}

func (s *patientStream) Write(p []byte) (int, error) {
	sent := 0
	for waited := 0; waited < waits || s.endless.Load(); waited++ {
		_ = s.SetWriteDeadline(time.Now().Add(waitLength))
		if s.abandoned.Load() {
			break
		}
		n, err := s.Stream.Write(p[sent:])
		if sent += n; err != yamux.ErrTimeout {
			return sent, err
		}
		if n > 0 {
			waited = 0
		}
	}
	return sent, errSilent
}

// abandon ends reads and writes that are under way, and closes our half.
func (s *patientStream) abandon() {
	if !s.abandoned.Swap(true) {
		_ = s.SetDeadline(time.Now())
		go func() { _ = s.Close() }() // which would wait for a hung guest
	}
}
