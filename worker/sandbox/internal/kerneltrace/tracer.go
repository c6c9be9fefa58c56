// Package kerneltrace follows the processes of sandboxes that share the host's
// kernel, with eBPF, and so without stopping them. It sees only the cgroups that
// it is given. Nothing is pinned: the kernel drops it all when the worker ends.
package kerneltrace

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

const (
	ringSize = 4 << 20
	// wakeAt is how many unread bytes wake the worker. Fewer wait for the next report.
	wakeAt      = 128 << 10
	maxFollowed = 16 << 10
)

// Tracer is safe for concurrent use, as are its Followings.
type Tracer struct {
	accounts *ebpf.Map
	programs []*ebpf.Program
	held     []io.Closer

	// mu also guards every Following.
	mu       sync.Mutex
	ring     *ringbuf.Reader
	record   ringbuf.Record
	commands map[uint64]*Command // by serial, since a cgroup may be followed again
	serial   uint64
	closed   bool
}

// Open loads the tracer, and adds to known what it had to look up. Its error says why this host cannot.
func Open(known Offsets) (*Tracer, error) {
	t := &Tracer{commands: map[uint64]*Command{}}
	if err := t.load(known); err != nil {
		return nil, errors.Join(fmt.Errorf("cannot trace with eBPF: %w", err), t.Close())
	}
	return t, nil
}

func (t *Tracer) load(known Offsets) (err error) {
	if offsets, _ := os.ReadFile("/proc/self/timens_offsets"); strings.ContainsAny(string(offsets), "123456789") {
		return errors.New("a time namespace sets our clock apart from the kernel's")
	}
	a := assembler{layout: layout{known: known}}
	for table, spec := range map[**ebpf.Map]*ebpf.MapSpec{
		&a.accounts: {Name: "rollfarm_groups", Type: ebpf.Hash, KeySize: 8, ValueSize: uint32(unsafe.Sizeof(account{})), MaxEntries: maxFollowed},
		&a.scratch:  {Name: "rollfarm_exec", Type: ebpf.PerCPUArray, KeySize: 4, ValueSize: scratchSize, MaxEntries: 1},
		&a.ring:     {Name: "rollfarm_events", Type: ebpf.RingBuf, MaxEntries: ringSize},
	} {
		if *table, err = ebpf.NewMap(spec); errors.Is(err, unix.EPERM) {
			return errors.New("it takes root, outside any user namespace")
		} else if err != nil {
			return fmt.Errorf("it takes Linux 5.8 or later: %w", err)
		}
		t.held = append(t.held, *table)
	}
	programs := map[string]code{"fork": a.fork(), "exec": a.exec(), "exit": a.exit()}
	if a.err != nil {
		return a.err
	}
	for name, instructions := range programs {
		if err := t.attach(name, instructions); err != nil {
			return fmt.Errorf("sched_process_%s: %w", name, err)
		}
	}
	t.accounts = a.accounts
	return t.listen(a.ring)
}

func (t *Tracer) attach(name string, instructions code) error {
	// The kernel lets only programs with a licence that suits the GPL read its memory.
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{Name: "rollfarm_" + name, Type: ebpf.RawTracepoint, Instructions: instructions, License: "Dual MIT/GPL"})
	if err != nil {
		return err
	}
	t.held, t.programs = append(t.held, program), append(t.programs, program)
	attached, err := link.AttachRawTracepoint(link.RawTracepointOptions{Name: "sched_process_" + name, Program: program})
	if err == nil {
		t.held = append(t.held, attached)
	}
	return err
}

// listen waits in Go's own poller, since the reader's wait would keep reports from reading.
func (t *Tracer) listen(ring *ebpf.Map) (err error) {
	if t.ring, err = ringbuf.NewReader(ring); err != nil {
		return err
	}
	t.held = append(t.held, t.ring)
	t.ring.SetDeadline(time.Unix(1, 0))
	fd, err := unix.FcntlInt(uintptr(ring.FD()), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return err
	}
	err = unix.SetNonblock(fd, true)
	bell := os.NewFile(uintptr(fd), "ring")
	t.held = append(t.held, bell)
	raw, errRaw := bell.SyscallConn()
	if err = errors.Join(err, errRaw); err != nil {
		return err
	}
	go func() {
		_ = raw.Read(func(uintptr) bool {
			t.mu.Lock()
			defer t.mu.Unlock()
			if !t.closed && t.ring.AvailableBytes() >= wakeAt {
				t.drain()
			}
			return t.closed
		})
	}()
	return nil
}

// drain handles the events that are in the ring, but none that come meanwhile.
func (t *Tracer) drain() {
	if t.closed {
		return
	}
	for left := t.ring.AvailableBytes(); left > 0 && t.ring.ReadInto(&t.record) == nil; {
		e := event(t.record.RawSample)
		left -= unix.BPF_RINGBUF_HDR_SZ + (len(e)+7)&^7
		if c := t.commands[e.serial()]; c != nil {
			c.handle(e)
		}
	}
}

// skipped counts the times that the kernel did not run a program because it was already running
// on that CPU, which takes a kernel that preempts tracepoints. Whose event that was is not known.
func (t *Tracer) skipped() (total uint64) {
	for _, program := range t.programs {
		if stats, err := program.Stats(); err == nil {
			total += stats.RecursionMisses
		}
	}
	return total
}

// Close unloads the tracer. Any later report is Truncated.
func (t *Tracer) Close() (err error) {
	t.mu.Lock()
	held := t.held
	t.held, t.closed = nil, true
	t.mu.Unlock()
	for _, c := range slices.Backward(held) {
		err = errors.Join(err, c.Close())
	}
	return err
}

// now is the time on the clock of the events.
func now() time.Duration {
	var t unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &t)
	return time.Duration(t.Nano())
}
