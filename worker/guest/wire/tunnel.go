package wire

import (
	"io"
	"sync"
	"sync/atomic"
)

// Tunnel carries a session in frames, so that it can end while the stream
// beneath lives on. One side calls End, and the other's Read answers it.
type Tunnel struct {
	stream io.Closer
	conn   *Conn
	rest   []byte
	ended  atomic.Bool

	mu      sync.Mutex
	sentEnd bool
}

// NewTunnel returns a Tunnel over stream. It never reads past its end.
func NewTunnel(stream io.ReadWriteCloser) *Tunnel {
	return &Tunnel{stream: stream, conn: NewConn(stream, chunkSize)}
}

func (t *Tunnel) Read(p []byte) (int, error) {
	for len(t.rest) == 0 {
		if t.Ended() {
			return 0, io.EOF
		}
		kind, payload, err := t.conn.Receive()
		if err == nil && kind == KindEnd {
			err = t.End()
			t.ended.Store(err == nil)
		} else if err == nil {
			t.rest = payload
		}
		if err != nil {
			return 0, err
		}
	}
	n := copy(p, t.rest)
	t.rest = t.rest[n:]
	return n, nil
}

// Write drops what comes after End. An error would stop the session before it had read the other side's.
func (t *Tunnel) Write(p []byte) (int, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sentEnd {
		return len(p), nil
	}
	return t.conn.Writer(KindData).Write(p)
}

// End ends our direction.
func (t *Tunnel) End() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.sentEnd {
		return nil
	}
	t.sentEnd = true
	return t.conn.Send(KindEnd, nil)
}

// Ended reports whether both directions have ended, which leaves nothing of the session on the stream.
func (t *Tunnel) Ended() bool { return t.ended.Load() }

// Close closes the stream beneath, unless the tunnel has ended.
func (t *Tunnel) Close() error {
	if t.Ended() {
		return nil
	}
	return t.stream.Close()
}
