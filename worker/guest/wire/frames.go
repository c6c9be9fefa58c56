// Package wire is the protocol between a worker and the guest agent.
//
// The stream starts with plain frames: the host sends a Hello and the guest
// answers it, as often as needed. A snapshot is taken between two such
// exchanges. After the Hello that starts a fork, the stream carries yamux, and
// each of its streams opens with one Request. A fork that may be captured has
// yamux inside a Tunnel, and when that ends the stream carries Hellos again.
package wire

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/hashicorp/yamux"
)

// Kind says what a frame holds.
type Kind byte

// The kinds of frame.
const (
	KindMessage Kind = iota + 1 // JSON
	KindData                    // a tar, standard input or standard output
	KindStderr
	KindEnd   // of data
	KindTrace // a piece of a process.Report, in JSON
)

const (
	headerSize = 5
	chunkSize  = 32 << 10
	// HostLimit bounds a frame that the host reads. GuestLimit allows for the
	// largest arguments and environment that a kernel takes.
	HostLimit  = 256 << 10
	GuestLimit = 32 << 20
	// MaxBytecode bounds Ready.Bytecode, which comes on top of HostLimit.
	MaxBytecode = 1 << 20
)

// Conn frames a stream. Any goroutine may send; one may receive.
type Conn struct {
	stream io.ReadWriter
	limit  uint32
	sendMu sync.Mutex
	buffer []byte
}

// NewConn returns a Conn that refuses frames over limit bytes. It never reads ahead.
func NewConn(stream io.ReadWriter, limit uint32) *Conn { return &Conn{stream: stream, limit: limit} }

// Send writes one frame.
func (c *Conn) Send(kind Kind, payload []byte) error {
	frame := make([]byte, headerSize, headerSize+len(payload))
	frame[0] = byte(kind)
	binary.BigEndian.PutUint32(frame[1:], uint32(len(payload)))
	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	_, err := c.stream.Write(append(frame, payload...))
	return err
}

// Receive reads one frame. The payload is valid until the next call.
func (c *Conn) Receive() (Kind, []byte, error) {
	var header [headerSize]byte
	if _, err := io.ReadFull(c.stream, header[:]); err != nil {
		return 0, nil, err
	}
	size := binary.BigEndian.Uint32(header[1:])
	if size > c.limit {
		return 0, nil, fmt.Errorf("a frame of %d bytes is over the limit of %d", size, c.limit)
	}
	if uint32(cap(c.buffer)) < size {
		c.buffer = make([]byte, size)
	}
	_, err := io.ReadFull(c.stream, c.buffer[:size])
	return Kind(header[0]), c.buffer[:size], err
}

// SendMessage writes message as one frame.
func (c *Conn) SendMessage(message any) error {
	payload, err := json.Marshal(message)
	if err != nil {
		return err
	}
	return c.Send(KindMessage, payload)
}

// ReceiveMessage reads a frame, which must be a message.
func (c *Conn) ReceiveMessage(message any) error {
	kind, payload, err := c.Receive()
	if err != nil {
		return err
	}
	if kind != KindMessage {
		return fmt.Errorf("got a frame of kind %d in place of a message", kind)
	}
	return json.Unmarshal(payload, message)
}

// Writer returns a writer that sends frames of one kind.
func (c *Conn) Writer(kind Kind) io.Writer { return frameWriter{c, kind} }

type frameWriter struct {
	conn *Conn
	kind Kind
}

func (w frameWriter) Write(p []byte) (int, error) {
	for sent := 0; sent < len(p); sent += chunkSize {
		if err := w.conn.Send(w.kind, p[sent:min(sent+chunkSize, len(p))]); err != nil {
			return sent, err
		}
	}
	return len(p), nil
}

// Multiplexing returns the settings of both ends. yamux's own timers are off
// or long, since a starved host must not look like a dead guest.
func Multiplexing() *yamux.Config {
	config := yamux.DefaultConfig()
	config.EnableKeepAlive = false
	config.StreamOpenTimeout = 0
	config.ConnectionWriteTimeout = 10 * time.Minute
	config.LogOutput = io.Discard
	return config
}

// Join copies between a and b until both directions end, then closes both.
// The end of one direction is passed on as a half-close.
func Join(a, b io.ReadWriteCloser) {
	var copies sync.WaitGroup
	pass := func(to, from io.ReadWriteCloser) {
		_, err := io.Copy(to, from)
		if half, ok := to.(interface{ CloseWrite() error }); ok && err == nil {
			_ = half.CloseWrite()
		} else {
			_ = to.Close() // a half-close on a yamux stream
		}
	}
	copies.Go(func() { pass(a, b) })
	pass(b, a)
	copies.Wait()
	_, _ = a.Close(), b.Close()
}
