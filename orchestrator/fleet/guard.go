package fleet

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"strconv"
	"strings"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// maxSubscriptions is for the life of one tunnel. A worker needs two.
const maxSubscriptions = 64

var errForbidden = errors.New("a worker may not do this")

// guard passes on what a worker says to NATS. NATS checks the subjects that a client publishes and
// subscribes to, but not where it asks for replies to go, nor the headers by which it steers JetStream.
// A reply could thus overwrite a table's entry, and a header could probe the log.
type guard struct {
	from *bufio.Reader
	to   *bufio.Writer
	// inbox starts every reply subject.
	inbox string
	// pass never leaves the server.
	pass          string
	connected     func() bool
	subscriptions int
}

func newGuard(from io.Reader, to io.Writer, worker, pass string, connected func() bool) *guard {
	g := &guard{to: bufio.NewWriterSize(to, bufferSize), inbox: bus.Inbox(worker) + ".", pass: pass, connected: connected}
	g.from = bufio.NewReaderSize(flushFirst{from, g.to}, bufferSize)
	return g
}

// flushFirst sends on what has been checked before it waits for more.
type flushFirst struct {
	from io.Reader
	to   *bufio.Writer
}

func (f flushFirst) Read(p []byte) (int, error) {
	if err := f.to.Flush(); err != nil {
		return 0, err
	}
	return f.from.Read(p)
}

// run returns why the tunnel must end.
func (g *guard) run() error {
	for {
		line, err := g.from.ReadSlice('\n')
		if err == nil {
			err = g.relay(strings.Fields(string(line)))
		}
		if err != nil {
			return err
		}
	}
}

// relay writes each command anew from its words, so that NATS cannot read it otherwise than we did.
func (g *guard) relay(words []string) error {
	if len(words) == 0 {
		return fmt.Errorf("%w: an empty command", errForbidden)
	}
	switch words[0] {
	case "PUB":
		return g.publish(words, 1)
	case "HPUB":
		return g.publish(words, 2)
	case "CONNECT":
		words = []string{"CONNECT", `{"verbose":false,"protocol":1,"headers":true,"no_responders":true,"auth_token":"` + g.pass + `"}`}
	case "PING":
		if !g.connected() { // another server may do better
			return errCutOff
		}
	case "SUB":
		if g.subscriptions++; g.subscriptions > maxSubscriptions {
			return fmt.Errorf("%w: over %d subscriptions", errForbidden, maxSubscriptions)
		}
	case "PONG", "UNSUB":
	default:
		return fmt.Errorf("%w: the command %.20q", errForbidden, words[0])
	}
	g.write(words)
	return nil
}

// write leaves its error to the next flush.
func (g *guard) write(words []string) {
	for i, word := range words {
		if i > 0 {
			_ = g.to.WriteByte(' ')
		}
		_, _ = g.to.WriteString(word)
	}
	_, _ = g.to.WriteString("\r\n")
}

// publish takes a command, a subject, perhaps a reply subject, and the sizes: that of any header, then that of all.
func (g *guard) publish(words []string, sizes int) error {
	subjects := len(words) - 1 - sizes
	if subjects != 1 && subjects != 2 || strings.ContainsAny(words[1], "*>") {
		return fmt.Errorf("%w: a malformed message", errForbidden)
	}
	if reply := words[2]; subjects == 2 && (!strings.HasPrefix(reply, g.inbox) || strings.ContainsAny(reply, "*>")) {
		return fmt.Errorf("%w: a reply to %.100q", errForbidden, reply)
	}
	total, err := strconv.ParseUint(words[len(words)-1], 10, 24)
	if err != nil {
		return fmt.Errorf("%w: a malformed size", errForbidden)
	}
	if sizes == 2 {
		size, err := strconv.ParseUint(words[len(words)-2], 10, 10)
		if err != nil || size > total {
			return fmt.Errorf("%w: a malformed header", errForbidden)
		}
		header, err := g.from.Peek(int(size))
		if err != nil {
			return err
		}
		if !plainHeader(header) {
			return fmt.Errorf("%w: the header %.100q", errForbidden, header)
		}
	}
	g.write(words)
	for left := int(total) + len("\r\n"); left > 0; {
		part, err := g.from.Peek(min(left, max(1, g.from.Buffered())))
		if err != nil {
			return err
		}
		_, _ = g.to.Write(part)
		_, _ = g.from.Discard(len(part))
		left -= len(part)
	}
	return nil
}

// plainHeader allows our own fields, and the id that keeps a chunk from being stored twice.
func plainHeader(header []byte) bool {
	fields, begins := bytes.CutPrefix(header, []byte("NATS/1.0\r\n"))
	fields, ends := bytes.CutSuffix(fields, []byte("\r\n\r\n"))
	for field := range bytes.SplitSeq(fields, []byte("\r\n")) {
		rest, known := bytes.CutPrefix(field, []byte("Rollfarm-"))
		if !known {
			rest, known = bytes.CutPrefix(field, []byte("Nats-Msg-Id:"))
		}
		if !known || bytes.ContainsAny(rest, "\r\n") || bytes.Contains(rest, []byte("Nats-")) {
			return false
		}
	}
	return begins && ends
}
