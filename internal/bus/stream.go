package bus

import (
	"encoding/binary"
	"io"
	"net"
	"sync"
	"time"
)

// A frame is a kind, a connection's id, the frame's number on that connection, and a payload.
const (
	frameOpen = iota
	frameData
	// frameCredit lets as many more bytes be sent as its payload says. It also keeps a connection alive.
	frameCredit
	frameClose
	// frameReset answers a frame for an unknown connection, and is not numbered.
	frameReset

	frameHeader = 1 + 8 + 4
)

const (
	maxFrame     = 64 << 10
	streamWindow = 1 << 20
	pingEvery    = time.Second
	// maxSilence counts our own pings, so that a process that was starved blames no peer.
	maxSilence = 10
)

// stream is a connection over plain NATS messages. Those are lost only when a link
// breaks, so a gap or a silence ends it, as a reset would end one of TCP.
type stream struct {
	id   uint64
	send func([]byte) error
	// pipe's other end is the user's, which gives it deadlines.
	pipe  net.Conn
	onEnd func()

	sending sync.Mutex
	sent    uint32

	mu       sync.Mutex
	changed  sync.Cond
	received uint32
	inbox    [][]byte
	queued   int
	credit   int
	silence  int
	ended    bool
}

func newStream(id uint64, send func([]byte) error, onEnd func()) (*stream, net.Conn) {
	ours, theirs := net.Pipe()
	s := &stream{id: id, send: send, pipe: ours, onEnd: onEnd, credit: streamWindow}
	s.changed.L = &s.mu
	return s, theirs
}

func (s *stream) start() {
	go s.pumpOut()
	go s.pumpIn()
	time.AfterFunc(pingEvery, s.ping)
}

func frame(kind byte, id uint64, number uint32, payload []byte) []byte {
	header := append(make([]byte, 0, frameHeader+len(payload)), kind)
	return append(binary.BigEndian.AppendUint32(binary.BigEndian.AppendUint64(header, id), number), payload...)
}

func parseFrame(data []byte) (kind byte, id uint64, number uint32, payload []byte, ok bool) {
	if len(data) < frameHeader {
		return 0, 0, 0, nil, false
	}
	return data[0], binary.BigEndian.Uint64(data[1:]), binary.BigEndian.Uint32(data[9:]), data[frameHeader:], true
}

func (s *stream) write(kind byte, payload []byte) error {
	s.sending.Lock()
	defer s.sending.Unlock()
	err := s.send(frame(kind, s.id, s.sent, payload))
	if s.sent++; err != nil {
		s.end()
	}
	return err
}

// end lets what has come in order be read, and then closes the pipe.
func (s *stream) end() {
	s.mu.Lock()
	again := s.ended
	s.ended = true
	s.changed.Broadcast()
	s.mu.Unlock()
	if !again {
		s.onEnd()
	}
}

// receive never waits.
func (s *stream) receive(kind byte, number uint32, payload []byte) {
	s.mu.Lock()
	sound := number == s.received && !s.ended
	switch s.received, s.silence = s.received+1, 0; {
	case sound && kind == frameData && s.queued+len(payload) <= streamWindow:
		s.inbox, s.queued = append(s.inbox, payload), s.queued+len(payload)
	case sound && kind == frameCredit && len(payload) == 4:
		s.credit += int(binary.BigEndian.Uint32(payload))
	default:
		sound = false
	}
	s.changed.Broadcast()
	s.mu.Unlock()
	if !sound {
		s.end()
	}
}

func (s *stream) ping() {
	s.mu.Lock()
	s.silence++
	over := s.ended || s.silence > maxSilence
	s.mu.Unlock()
	if over {
		s.end()
	} else if s.write(frameCredit, make([]byte, 4)) == nil {
		time.AfterFunc(pingEvery, s.ping)
	}
}

func (s *stream) pumpOut() {
	defer s.end()
	for buffer := make([]byte, 4<<10); ; {
		n, err := s.pipe.Read(buffer)
		s.mu.Lock()
		for s.credit < n && !s.ended {
			s.changed.Wait()
		}
		s.credit -= n
		ended := s.ended
		s.mu.Unlock()
		if ended {
			_, _ = io.Copy(io.Discard, s.pipe) // a writer may have yet to read why it was cut off
			return
		} else if err != nil {
			_ = s.write(frameClose, nil)
			return
		} else if s.write(frameData, buffer[:n]) == nil && n == len(buffer) && n < maxFrame {
			buffer = make([]byte, maxFrame)
		}
	}
}

func (s *stream) pumpIn() {
	defer func() { _ = s.pipe.Close() }()
	for owed := 0; ; {
		s.mu.Lock()
		for len(s.inbox) == 0 && !s.ended {
			s.changed.Wait()
		}
		if len(s.inbox) == 0 {
			s.mu.Unlock()
			return
		}
		data := s.inbox[0]
		s.inbox[0], s.inbox, s.queued = nil, s.inbox[1:], s.queued-len(data)
		s.mu.Unlock()
		if _, err := s.pipe.Write(data); err != nil {
			return
		}
		if owed += len(data); owed >= streamWindow/4 {
			_ = s.write(frameCredit, binary.BigEndian.AppendUint32(nil, uint32(owed)))
			owed = 0
		}
	}
}
