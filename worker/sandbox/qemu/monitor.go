package qemu

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// opening leaves guest memory out of the migration stream: it is in its own file already.
const opening = `{"execute":"qmp_capabilities"}
{"execute":"migrate-set-capabilities","id":"opened","arguments":{"capabilities":[{"capability":"x-ignore-shared","state":true},{"capability":"events","state":true}]}}
`

// monitor speaks QMP.
type monitor struct {
	socket  *os.File
	replies *json.Decoder

	mu       sync.Mutex
	shutdown string
}

type reply struct {
	ID, Event string
	Data      struct{ Status, Reason string }
	Return    any
	Error     *struct{ Desc string }
}

func newMonitor(socket *os.File) *monitor {
	return &monitor{socket: socket, replies: json.NewDecoder(socket)}
}

// open returns once QEMU has started.
func (m *monitor) open(ctx context.Context) error {
	if _, err := m.socket.WriteString(opening); err != nil {
		return err
	}
	return m.await(ctx, func(r reply) bool { return r.ID == "opened" })
}

func (m *monitor) restore(ctx context.Context, fd string) error {
	if _, err := m.socket.WriteString(`{"execute":"migrate-incoming","arguments":{"uri":"fd:` + fd + `"}}`); err != nil {
		return err
	}
	return m.await(ctx, func(r reply) bool { return r.Event == "RESUME" })
}

// load is restore for a QEMU that was started with -S, and so stays stopped.
func (m *monitor) load(ctx context.Context, fd string) error {
	if _, err := m.socket.WriteString(`{"execute":"migrate-incoming","arguments":{"uri":"fd:` + fd + `"}}`); err != nil {
		return err
	}
	return m.await(ctx, func(r reply) bool { return r.Event == "MIGRATION" && r.Data.Status == "completed" })
}

func (m *monitor) resume(ctx context.Context) error {
	if _, err := m.socket.WriteString(`{"execute":"cont","id":"resumed"}`); err != nil {
		return err
	}
	return m.await(ctx, func(r reply) bool { return r.ID == "resumed" })
}

// save migrates a running machine, so that a restored one runs at once.
func (m *monitor) save(ctx context.Context, state *os.File) error {
	raw, err := m.socket.SyscallConn()
	if err = errors.Join(err, m.open(ctx)); err != nil {
		return err
	}
	commands := `{"execute":"getfd","arguments":{"fdname":"state"}}{"execute":"migrate","arguments":{"uri":"fd:state"}}`
	var sendErr error
	err = raw.Control(func(fd uintptr) {
		sendErr = unix.Sendmsg(int(fd), []byte(commands), unix.UnixRights(int(state.Fd())), nil, 0)
	})
	if err := errors.Join(err, sendErr); err != nil {
		return err
	}
	return m.await(ctx, func(r reply) bool { return r.Event == "MIGRATION" && r.Data.Status == "completed" })
}

// saveDevices stops the machine, which finishes its disk writes, and saves all
// but its memory. Migration would leave out only memory that is mapped shared.
// Despite its name, the command needs no Xen.
func (m *monitor) saveDevices(ctx context.Context, path string) error {
	quoted, _ := json.Marshal(path)
	_, err := fmt.Fprintf(m.socket, `{"execute":"stop"}{"execute":"xen-save-devices-state","id":"saved","arguments":{"filename":%s,"live":false}}`, quoted)
	if err != nil {
		return err
	}
	return m.await(ctx, func(r reply) bool { return r.ID == "saved" })
}

func (m *monitor) await(ctx context.Context, wanted func(reply) bool) error {
	defer context.AfterFunc(ctx, func() { _ = m.socket.SetReadDeadline(time.Now()) })()
	for {
		var r reply
		switch err := m.replies.Decode(&r); {
		case err != nil:
			return errors.Join(ctx.Err(), fmt.Errorf("QEMU's monitor: %w", err))
		case r.Error != nil:
			return errors.New("QEMU: " + r.Error.Desc)
		case r.Event == "MIGRATION" && r.Data.Status == "failed":
			return errors.New("QEMU could not move the machine's state")
		case wanted(r):
			return nil
		}
	}
}

// signalled reports whether QEMU shut down because of a signal on the host.
func (m *monitor) signalled(patience time.Duration) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	if m.shutdown == "" {
		_ = m.await(ctx, func(r reply) bool {
			m.shutdown = r.Data.Reason
			return r.Event == "SHUTDOWN"
		})
	}
	return m.shutdown == "host-signal"
}
