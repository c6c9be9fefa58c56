package qemu

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

// QEMU gets everything that is a fork's own as a descriptor, so a fork has no file or socket to leave behind.
const (
	streamFD  = "3"
	monitorFD = "4"
	scratchFD = "5"
	stateFD   = "6"
)

// board has no interval timer, which would wake QEMU 36 times a second though the guest never uses it.
const board = "microvm,acpi=on,rtc=on,pit=off,pic=off,x-option-roms=on,memory-backend=ram"

// maxCPUs is as many as have an APIC id of one byte. For more, the board would need an IOMMU.
const maxCPUs = 255

type vmm struct {
	host     *host.Host
	version  string
	emulated bool
	shedding shedding
}

func (v *vmm) Describe(context.Context) vm.Traits {
	return vm.Traits{
		Name: name, Version: v.version, Emulated: v.emulated, MaxCPUs: maxCPUs,
		Hardware: v.arguments(vm.Config{}, ""), Modules: []string{"virtio_console"},
	}
}

// Boot maps the memory file shared, so that it is the snapshot once the machine stops.
func (v *vmm) Boot(ctx context.Context, config vm.Config) (vm.Instance, error) {
	scratch, err := os.OpenFile(filepath.Join(config.Dir, vm.ScratchFile), os.O_RDWR, 0)
	if err != nil {
		return nil, err
	}
	defer host.CloseFiles(scratch)
	arguments := vm.KernelArguments + " reboot=t" // a panic must end QEMU, and there is no keyboard to reset by
	if v.emulated {
		// Calibrating the clock against an emulated timer goes wrong on a busy host.
		arguments += fmt.Sprintf(" mitigations=off init_on_alloc=0 hardened_usercopy=off randomize_kstack_offset=off tsc=reliable tsc_early_khz=%d", cycleRateKHz())
	}
	m, err := v.start(nil, config, "on", []*os.File{scratch},
		"-kernel", config.Kernel, "-initrd", config.Initrd, "-append", arguments+" ROLLFARM_VM=serial")
	if err != nil {
		return nil, err
	}
	return m, nil
}

// Restore maps the memory file privately, so forks share the pages that they do not write.
func (v *vmm) Restore(ctx context.Context, config vm.Config) (vm.Instance, error) {
	scratch, err := v.host.TempFile()
	if err != nil {
		return nil, err
	}
	m, err := v.restore(ctx, config, scratch)
	switch {
	case err != nil:
		host.CloseFiles(scratch)
		return nil, err
	case config.Live:
		return &liveMachine{m, scratch, config.Memory}, nil
	case v.emulated:
		return newMovable(v, config, m, scratch), nil
	}
	host.CloseFiles(scratch)
	return m, nil
}

func (v *vmm) restore(ctx context.Context, config vm.Config, scratch *os.File) (*machine, error) {
	if err := host.CopySparse(scratch, filepath.Join(config.Dir, vm.ScratchFile)); err != nil {
		return nil, err
	}
	state, err := os.Open(filepath.Join(config.Dir, vm.StateFile))
	if err != nil {
		return nil, err
	}
	defer host.CloseFiles(state)
	m, err := v.start(nil, config, "off", []*os.File{scratch, state}, incoming(config.Captured)...)
	if err != nil {
		return nil, err
	}
	if err = m.monitor.open(ctx); err == nil {
		err = m.monitor.restore(ctx, stateFD)
	}
	if err != nil {
		return nil, m.Explain(errors.Join(err, m.Destroy()))
	}
	return m, nil
}

// incoming has QEMU wait for a state: that of a migration, or of saveDevices, which lacks two sections.
func incoming(devicesOnly bool) []string {
	if devicesOnly {
		return []string{"-incoming", "defer", "-global", "migration.send-configuration=off", "-machine", "suppress-vmdesc=on"}
	}
	return []string{"-incoming", "defer"}
}

// start runs QEMU, by way of launcher if there is one.
func (v *vmm) start(launcher []string, config vm.Config, share string, files []*os.File, more ...string) (*machine, error) {
	stream, guestEnd, err := host.SocketPair()
	if err != nil {
		return nil, err
	}
	control, monitorEnd, err := host.SocketPair()
	defer host.CloseFiles(guestEnd, monitorEnd)
	if err != nil {
		host.CloseFiles(stream)
		return nil, err
	}
	argv := slices.Concat(launcher, []string{program}, v.arguments(config, share), more)
	cmd := exec.Command(argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), "MALLOC_ARENA_MAX=1") // further arenas grow a page at a time
	cmd.ExtraFiles = append([]*os.File{guestEnd, monitorEnd}, files...)
	process, err := v.host.Start(cmd)
	if err != nil {
		host.CloseFiles(stream, control)
		return nil, err
	}
	m := &machine{Process: process, host: v.host, stream: stream, monitor: newMonitor(control)}
	m.kernelStuck = sync.OnceValue(m.monitor.kernelStuck)
	return m, nil
}

func (v *vmm) arguments(config vm.Config, share string) []string {
	accelerator, cpu := "kvm", "host"
	if v.emulated {
		// Five-level paging and byte-wise string copies are slow to emulate.
		accelerator, cpu = "tcg,tb-size=64", "max,la57=off,erms=off,fsrm=off,svm=off,smap=off,pku=off,pks=off,mpx=off"
	}
	scratch := "if=none,id=scratch,format=raw,cache=unsafe,werror=report,file.locking=off,file=/proc/self/fd/" + scratchFD
	if config.DiskRate > 0 {
		scratch += fmt.Sprintf(",throttling.bps-read=%d,throttling.bps-write=%[1]d", config.DiskRate)
	}
	quote := strings.NewReplacer(",", ",,").Replace
	return []string{
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		"-machine", board,
		"-accel", accelerator, "-cpu", cpu, "-smp", strconv.Itoa(config.CPUs), "-m", fmt.Sprintf("%dM", config.Memory>>20),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,merge=off,size=%d,share=%s,mem-path=%s", config.Memory, share, quote(filepath.Join(config.Dir, vm.MemoryFile))),
		"-drive", "if=none,id=image,format=raw,readonly=on,file.locking=off,file=" + quote(config.Image),
		"-device", "virtio-blk-device,drive=image",
		"-drive", scratch, "-device", "virtio-blk-device,drive=scratch",
		"-chardev", "socket,id=agent,fd=" + streamFD,
		"-device", "virtio-serial-device,max_ports=2", "-device", "virtserialport,chardev=agent,name=agent",
		"-chardev", "socket,id=monitor,fd=" + monitorFD, "-mon", "chardev=monitor,mode=control",
		"-chardev", "file,id=console,path=/dev/stdout", "-serial", "chardev:console",
	}
}

// machine is one QEMU process.
type machine struct {
	*host.Process
	host    *host.Host
	stream  *os.File
	monitor *monitor
	// kernelStuck looks once, so that all calls that fail are blamed alike.
	kernelStuck func() bool
}

func (m *machine) Stream() io.ReadWriteCloser { return m.stream }

// Rest implements remote.Rester. A quiet guest is all that is needed on KVM.
func (m *machine) Rest(context.Context) {}

// Save is for a booted machine, whose memory and scratch disk are in dir already.
func (m *machine) Save(ctx context.Context, dir string) error {
	state, err := os.Create(filepath.Join(dir, vm.StateFile))
	if err != nil {
		return err
	}
	defer host.CloseFiles(state)
	return m.monitor.save(ctx, state)
}

func (m *machine) Fault(broken bool) error {
	if broken {
		crash := vm.Crash(m.Process, m.kernelStuck)
		if m.monitor.signalled(time.Second) { // QEMU catches SIGTERM and exits with 0
			return errors.New("QEMU was told to stop from outside")
		}
		if crash != nil {
			return crash
		}
	}
	return m.host.DiskFull()
}

func (m *machine) Destroy() error {
	m.Kill()
	host.CloseFiles(m.stream, m.monitor.socket)
	return nil
}

// liveMachine is a restored machine that can be saved again.
type liveMachine struct {
	*machine
	scratch    *os.File
	memorySize int64
}

func (m *liveMachine) Save(ctx context.Context, dir string) error {
	if err := m.monitor.saveDevices(ctx, filepath.Join(dir, vm.StateFile)); err != nil {
		return err
	}
	if err := saveWrittenPages(ctx, m.PID(), filepath.Join(dir, vm.MemoryFile), m.memorySize); err != nil {
		return fmt.Errorf("save the guest's memory: %w", err)
	}
	return vm.CopyInto(filepath.Join(dir, vm.ScratchFile), m.scratch)
}

func (m *liveMachine) Destroy() error {
	defer host.CloseFiles(m.scratch)
	return m.machine.Destroy()
}
