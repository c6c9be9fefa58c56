package sandboxtest

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/prometheus/procfs"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func (s *suite) isMicroVM() bool { return s.runtime == "qemu" || s.runtime == "firecracker" }

// blame is invariant 2: what a sandbox does to itself is told from what is done to it.
func (s *suite) blame(t *testing.T) {
	var sabotages []string
	if s.isMicroVM() {
		sabotages = []string{"echo c >/proc/sysrq-trigger", "echo b >/proc/sysrq-trigger"}
	} else if s.runtime == "gvisor" {
		sabotages = []string{"kill -KILL 1; sleep 600"}
	}
	for _, sabotage := range sabotages {
		if _, err := s.fork(t).Exec(t.Context(), shell(sabotage)); !errors.Is(err, process.ErrBroken) {
			t.Errorf("%s gave %v", sabotage, err)
		}
	}
	// Having the kernel kill the agent must not pass for a kill from outside.
	starve := python("import os, resource, time\nfor thread in os.listdir('/proc/1/task'):\n  try: resource.prlimit(int(thread), resource.RLIMIT_CPU, (0, 0))\n  except OSError: pass\n" +
		"for _ in range(20000): os.write(1, b'x' * 100)")
	if _, err := s.fork(t).Exec(t.Context(), starve); err != nil && !errors.Is(err, process.ErrBroken) {
		t.Errorf("limiting the agent's CPU gave %v", err)
	}
	signals := []syscall.Signal{syscall.SIGKILL}
	if s.isMicroVM() { // a VMM catches some of these, and exits
		signals = append(signals, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGABRT)
	}
	for _, signal := range signals {
		b := s.fork(t)
		command := shell("echo running; sleep 600")
		command.Stdout = writerFunc(func() {
			for _, pid := range workertest.Descendants(os.Getpid()) {
				if name, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid)); !strings.Contains(string(name), "rollfarm-keeper") {
					_ = syscall.Kill(pid, signal)
				}
			}
		})
		if _, err := b.Exec(t.Context(), command); err == nil || errors.Is(err, process.ErrBroken) {
			t.Errorf("%v from outside gave %v, and should be the farm's fault", signal, err)
		}
		must(t, b.Destroy())
		await(t, "a fork after that", func() bool {
			fork, err := s.snapshot.Fork(t.Context(), sandbox.ForkOptions{})
			return err == nil && fork.Destroy() == nil
		})
	}
}

// kernelFault is invariant 2 for a fork of a capture whose kernel dies as it would of a bad CPU or a bad restore.
func (s *suite) kernelFault(t *testing.T) {
	if !s.isMicroVM() {
		t.Skip("sandboxes have no kernel of their own on this runtime")
	}
	source := liveFork(t, s.snapshot)
	source.expect(shell(":"), "")
	b := forkOf(t, source.capture())
	must(t, source.Destroy())
	const name = "honest-worker-1"
	command := shell("printf " + name + " >/proc/$$/comm; echo running; while :; do : </etc/passwd; done")
	command.Stdout = writerFunc(func() { corruptTask(t, name) })
	_, err := b.Exec(t.Context(), command)
	if err == nil || errors.Is(err, process.ErrBroken) || !strings.Contains(err.Error(), "Kernel panic") {
		t.Errorf("a fault in the guest's kernel gave %v, and should be the farm's", err)
	}
}

// corruptTask overwrites the pointers that follow a process's name in its task_struct.
func corruptTask(t *testing.T, name string) {
	const chunkSize, nameSize = 4 << 20, 16
	garbage, chunk, found := bytes.Repeat([]byte{0xaa}, 96), make([]byte, chunkSize), false
	eachGuestMemory(func(memory *os.File, start, end int64) {
		for ; start < end; start += chunkSize {
			size, _ := memory.ReadAt(chunk[:min(chunkSize, end-start)], start)
			for at := nameSize; at < size; at += nameSize {
				next := bytes.Index(chunk[at:size], []byte(name+"\x00"))
				if next < 0 {
					break
				}
				// Other copies of the name do not follow a pointer into the kernel.
				if at += next; bytes.Contains(chunk[at-nameSize:at], []byte{0x88, 0xff, 0xff}) {
					_, err := memory.WriteAt(garbage, start+int64(at+nameSize))
					found = found || err == nil
				}
			}
		}
	})
	if !found {
		t.Fatalf("no guest has a process named %s", name)
	}
}

// eachGuestMemory visits the address ranges at which our VMMs hold their guests' memory.
func eachGuestMemory(visit func(memory *os.File, start, end int64)) {
	for _, pid := range workertest.Descendants(os.Getpid()) {
		vmm, errProc := procfs.NewProc(pid)
		memory, err := os.OpenFile(fmt.Sprintf("/proc/%d/mem", pid), os.O_RDWR, 0)
		if errProc != nil || err != nil {
			continue
		}
		mappings, _ := vmm.ProcMaps()
		for _, m := range mappings {
			if filepath.Base(m.Pathname) == vm.MemoryFile {
				visit(memory, int64(m.StartAddr), int64(m.EndAddr))
			}
		}
		_ = memory.Close()
	}
}

// lastRestored is a VMM that keeps hold of its latest machine.
type lastRestored struct {
	vm.VMM
	machine vm.Instance
}

func (v *lastRestored) Restore(ctx context.Context, config vm.Config) (_ vm.Instance, err error) {
	v.machine, err = v.VMM.Restore(ctx, config)
	return v.machine, err
}

// RunStuckKernel is invariant 2 for a guest that hangs. It asks the machine what
// a sandbox would ask it only after minutes of silence.
func RunStuckKernel(t *testing.T, runtime *vm.Runtime) {
	if err := runtime.Probe(t.Context()).Err(); err != nil {
		t.Skip(err)
	}
	vmm := &lastRestored{VMM: runtime.VMM}
	runtime.VMM = vmm
	s := &suite{pool: worker.NewSnapshotPool(runtime, &image.Store{Host: runtime.Host})}
	t.Cleanup(func() { must(t, s.pool.Close()) })
	snapshot := s.acquire(t, s.environment())

	// A command can silence the guest agent in many ways, which all leave the kernel running.
	b := liveFork(t, snapshot)
	b.background(shell("while :; do :; done &"))
	if fault := vmm.machine.Fault(true); fault != nil {
		t.Errorf("a busy guest gave %v", fault)
	}
	must(t, b.Destroy())

	// The kernel's code becomes a loop with interrupts off: many times cli, then a jump back.
	const kernelStart, kernelSize = 16 << 20, 8 << 20
	loop := append(bytes.Repeat([]byte{0xfa}, 62), 0xeb, 0xfd)
	b = liveFork(t, snapshot)
	command := shell("echo running; while :; do ls -lR /proc /sys; done >/dev/null 2>&1")
	ctx, cancel := context.WithCancel(t.Context())
	stuck, arrive := context.WithCancel(ctx)
	command.Stdout = writerFunc(func() {
		eachGuestMemory(func(memory *os.File, start, _ int64) {
			_, _ = memory.WriteAt(bytes.Repeat(loop, kernelSize/len(loop)), start+kernelStart)
		})
		arrive()
	})
	var running sync.WaitGroup
	running.Go(func() {
		defer arrive()
		_, _ = b.Exec(ctx, command)
	})
	<-stuck.Done()
	if fault := vmm.machine.Fault(true); fault == nil || !strings.Contains(fault.Error(), "stopped without a word") {
		t.Errorf("a stuck kernel gave %v, and should be the farm's fault", fault)
	}
	cancel()
	must(t, b.Destroy())
	running.Wait()
}
