package remote

import (
	"errors"
	"sync/atomic"
	"time"

	"github.com/hashicorp/yamux"

	"github.com/rollfarm/rollfarm/worker/host"
)

// A guest is hung after this many waits in a row. Counting them, and not
// timing one long one, forgives a spell in which the worker itself was frozen.
const (
	waits      = 24
	waitLength = 5 * time.Second
)

// waitCounts is the part of a wait that counts: less than all where the guest had next to no CPU.
func waitCounts() float64 {
	const fairLoad = 8
	return 1 / min(max(1, host.Load()/fairLoad), starvationAllowance)
}

var errSilent = errors.New("the guest stopped answering")

// patientStream fails a read or write only when the guest makes no progress for long.
type patientStream struct {
	*yamux.Stream
	abandoned atomic.Bool
	// endless is set where a write may rightly block: a command need not read its input.
	endless atomic.Bool
	// excused is above 0 while the guest has been told to be silent.
	excused atomic.Int32
}

func (s *patientStream) Read(p []byte) (int, error) {
	for waited := 0.0; waited < waits; {
		length, excused := waitLength, s.excused.Load() > 0
		if excused {
			length = time.Minute
		}
		_ = s.SetReadDeadline(time.Now().Add(length))
		if s.abandoned.Load() {
			break
		}
		if n, err := s.Stream.Read(p); err != yamux.ErrTimeout {
			return n, err
		}
		if !excused {
			waited += waitCounts()
		}
	}
	return 0, errSilent
}

func (s *patientStream) Write(p []byte) (int, error) {
	sent := 0
	for waited := 0.0; waited < waits || s.endless.Load(); waited += waitCounts() {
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
