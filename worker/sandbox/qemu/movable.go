package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"os"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

const (
	// settling lets a guest that was told to rest fall quiet.
	settling    = 1500 * time.Millisecond
	moveTimeout = time.Minute
)

// shedding says when resting machines give up their translated code.
type shedding struct {
	memory  func() host.Memory
	crowded func() bool
	// turns bounds the moves under way, each of which needs a second QEMU.
	turns chan struct{}
}

func newShedding() shedding {
	gauge := sync.OnceValue(host.MemoryGauge)
	memory := func() host.Memory { return gauge()() }
	return shedding{memory: memory, turns: make(chan struct{}, 4*runtime.GOMAXPROCS(0)), crowded: func() bool {
		now := memory()
		return now.Available < now.Total/3*2
	}}
}

// fits reports whether the host has room for a copy of what a process has written, in each turn at once.
func (s shedding) fits(written int64) bool {
	return 2*written*int64(cap(s.turns)) < s.memory().Available
}

// movable is an emulated machine that can move to a new QEMU process. Most of
// its memory is translated code, which QEMU has no way to give back.
type movable struct {
	vmm     *vmm
	config  vm.Config
	scratch *os.File
	now     atomic.Pointer[stay]
	moved   atomic.Bool

	// moving is held for a whole move, and gate while the guest cannot take input.
	moving, gate sync.Mutex
	life         context.Context
	end          context.CancelFunc
	// reading is where the guest's output has been read up to. One goroutine reads at a time.
	reading *stay
}

// stay is a machine's time in one process.
type stay struct {
	*machine
	// earlier is to be added to the process's CPU time.
	earlier time.Duration
	// next is set before the process is ended by a move.
	next atomic.Pointer[stay]
}

func newMovable(v *vmm, config vm.Config, first *machine, scratch *os.File) *movable {
	m := &movable{vmm: v, config: config, scratch: scratch, reading: &stay{machine: first}}
	m.life, m.end = context.WithCancel(context.Background())
	m.now.Store(m.reading)
	return m
}

func (m *movable) Fault(broken bool) error    { return m.now.Load().Fault(broken) }
func (m *movable) Explain(err error) error    { return m.now.Load().Explain(err) }
func (m *movable) Stream() io.ReadWriteCloser { return movableStream{m} }

func (m *movable) Save(context.Context, string) error { return errors.ErrUnsupported }

func (m *movable) CPU() (time.Duration, bool) {
	for {
		now := m.now.Load()
		if used, ok := now.CPU(); ok || now.next.Load() == nil {
			return now.earlier + used, ok
		}
	}
}

func (m *movable) Destroy() error {
	m.end()
	_ = m.now.Load().Destroy() // which ends a write that a move waits behind
	m.moving.Lock()
	defer m.moving.Unlock()
	host.CloseFiles(m.scratch)
	return m.now.Load().Destroy()
}

// Rest implements remote.Rester. It moves the machine when memory is short, and
// only once in its life, since translating again counts as the guest's CPU time.
func (m *movable) Rest(ctx context.Context) {
	for wait := settling; !m.moved.Load(); wait = 5 * time.Second {
		select {
		case <-ctx.Done():
			return
		case <-time.After(wait):
		}
		if !m.vmm.shedding.crowded() {
			continue
		}
		select {
		case <-ctx.Done():
			return
		case m.vmm.shedding.turns <- struct{}{}:
		}
		err := m.move(ctx)
		if <-m.vmm.shedding.turns; err != nil && ctx.Err() == nil && m.life.Err() == nil {
			slog.Debug("a resting microVM keeps its translated code", "error", err)
		}
	}
}

// move leaves the guest running where it was if it fails, or if wanted ends early enough.
func (m *movable) move(wanted context.Context) error {
	m.moving.Lock()
	defer m.moving.Unlock()
	if err := m.life.Err(); err != nil || m.moved.Load() {
		return err
	}
	if !m.vmm.shedding.fits(host.PrivateMemory(m.now.Load().PID())) {
		return errors.New("the host has no room for a second copy")
	}
	guest, err := m.vmm.host.Guest()
	if err != nil {
		return err
	}
	state, err := m.vmm.host.TempFile()
	if err != nil {
		return err
	}
	defer host.CloseFiles(state)
	// QEMU asks for huge pages, of which an idle guest would fill a small part.
	fresh, err := m.vmm.start([]string{guest.Path, "small-pages"}, m.config, "off", []*os.File{m.scratch, state}, append(incoming(true), "-S")...)
	if err != nil {
		return err
	}
	if err = errors.Join(fresh.monitor.open(m.life), wanted.Err()); err == nil {
		err = m.handOver(fresh, state)
	}
	if err != nil {
		return fresh.Explain(errors.Join(err, fresh.Destroy()))
	}
	return nil
}

func (m *movable) handOver(fresh *machine, state *os.File) error {
	m.gate.Lock()
	defer m.gate.Unlock()
	old := m.now.Load()
	if !drained(old.stream) {
		return errors.New("the guest has input to read")
	}
	old.monitor.mu.Lock()
	defer old.monitor.mu.Unlock()
	// Only Destroy may cut this short, since a monitor cannot be read after that.
	err := old.monitor.saveDevices(m.life, fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), state.Fd()))
	ctx, cancel := context.WithTimeout(m.life, moveTimeout)
	defer cancel()
	if err == nil {
		err = moveWrittenPages(ctx, old.PID(), fresh.PID(), m.config.Memory)
	}
	if err == nil {
		err = fresh.monitor.load(ctx, stateFD)
	}
	if err != nil {
		return errors.Join(err, old.monitor.resume(m.life))
	}
	used, _ := m.CPU()
	starting, _ := fresh.CPU()
	next := &stay{machine: fresh, earlier: used - starting}
	if err := fresh.monitor.resume(m.life); err != nil {
		return errors.Join(err, old.monitor.resume(m.life))
	}
	old.next.Store(next)
	m.now.Store(next)
	m.moved.Store(true)
	old.Kill()
	host.CloseFiles(old.monitor.socket)
	return nil
}
