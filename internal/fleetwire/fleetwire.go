// Package fleetwire is what a worker and a server say to each other over HTTP.
package fleetwire

import (
	"context"
	"net"
	"time"

	"github.com/coder/websocket"
)

const (
	// ConnectPath upgrades to a WebSocket that carries the NATS protocol.
	ConnectPath = "/v1/fleet/connect"
	// InstanceParam is InstanceLength capitals and digits, which a worker draws when it starts.
	InstanceParam  = "instance"
	InstanceLength = 16
	// WorkerHeader, in the upgrade's response, is the worker's id.
	WorkerHeader = "Rollfarm-Worker"

	// BlobsPath is followed by a digest, and takes GET, HEAD and PUT.
	BlobsPath = "/v1/fleet/blobs/"
	// MemoPath takes a POST of a Question, and gives an Answer.
	MemoPath = "/v1/fleet/memo"
)

// Question asks for the value that the whole fleet uses for a key. If there is
// none yet, it claims the right to work it out, or renews that claim.
type Question struct {
	Key string `json:"key"`
	// Holder names one try of one worker.
	Holder string `json:"holder"`
	// Scope is whom a Failure stands for: one generation of one job.
	Scope string `json:"scope"`
	// Lost is a value that turned out to be of no use, and is to be forgotten.
	Lost string `json:"lost,omitempty"`

	// Done ends the claim, with a Value, a Failure or neither. The first Value stays.
	Done    bool   `json:"done,omitempty"`
	Value   string `json:"value,omitempty"`
	Failure string `json:"failure,omitempty"`
}

// Answer is empty while someone else has the claim.
type Answer struct {
	Value   string `json:"value,omitempty"`
	Failure string `json:"failure,omitempty"`
	// Lease, if set, is how long the claim is the asker's.
	Lease time.Duration `json:"lease,omitempty"`
}

// Stream returns a WebSocket as a stream of bytes, which closes once nothing has been read for silence.
func Stream(socket *websocket.Conn, silence time.Duration) net.Conn {
	return &stream{
		Conn: websocket.NetConn(context.Background(), socket, websocket.MessageBinary), socket: socket,
		// A deadline would not do: it frees no writer, and the reader may be waiting for one.
		silence: silence, watch: time.AfterFunc(silence, func() { _ = socket.CloseNow() }),
	}
}

type stream struct {
	net.Conn
	socket  *websocket.Conn
	silence time.Duration
	watch   *time.Timer
}

func (s *stream) Read(p []byte) (int, error) {
	n, err := s.Conn.Read(p)
	if n > 0 {
		s.watch.Reset(s.silence)
	}
	return n, err
}

// Close waits for no goodbye, since the other end is often dead.
func (s *stream) Close() error {
	s.watch.Stop()
	err := s.socket.CloseNow()
	_ = s.Conn.Close()
	return err
}
