package vm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"os"
	"runtime"
	"slices"
	"time"

	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

// KernelArguments are those that every guest gets.
const KernelArguments = "console=ttyS0 quiet loglevel=1 panic=-1 pci=off i8042.noaux i8042.nokbd i8042.nomux " +
	"nowatchdog audit=0 lsm=capability psi=0 noautogroup numa=off preempt=none cgroup.memory=nokmem,nosocket " +
	"cryptomgr.notests transparent_hugepage=never random.trust_cpu=on no_timer_check tsc=nowatchdog " +
	// Each of these would wake an idle guest. Its disk ends with it, so only a lack of memory need write pages out.
	"sysctl.vm.compaction_proactiveness=0 sysctl.vm.dirty_writeback_centisecs=0 sysctl.vm.stat_interval=60 sysctl.kernel.hung_task_timeout_secs=0 " +
	// After an oops the kernel would only kill the command, which would then seem to have failed.
	"oops=panic " +
	// The guest agent never computes for long, so it need not be interrupted.
	"GODEBUG=asyncpreemptoff=1,updatemaxprocs=0"

// Missing says what a microVM runtime lacks here, apart from its VMM, and how to mend it.
func Missing(h *host.Host) (problem, fix string) {
	if runtime.GOARCH != "amd64" {
		return "microVMs are supported on x86-64 only", ""
	}
	if _, err := h.Guest(); err != nil {
		return err.Error(), "make build"
	}
	if _, err := host.FindTool("mke2fs"); err != nil {
		return err.Error(), "sudo apt-get install e2fsprogs"
	}
	return "", ""
}

// KVMProblem says why KVM cannot be used, and how to mend it. Some hosts have a
// device that opens and yet runs no ordinary guest, so a Trial must follow.
func KVMProblem() (problem, fix string) {
	flags := host.CPUFlags()
	if !slices.Contains(flags, "vmx") && !slices.Contains(flags, "svm") {
		return "the CPU offers no virtualisation (neither vmx nor svm)", "turn on (nested) virtualisation, or use a bare-metal host"
	}
	device, err := os.OpenFile("/dev/kvm", os.O_RDWR, 0)
	switch {
	case errors.Is(err, os.ErrPermission):
		return "you may not open /dev/kvm", "sudo usermod -aG kvm $USER, then log in again"
	case err != nil:
		return err.Error(), "sudo modprobe kvm_intel || sudo modprobe kvm_amd"
	}
	host.CloseFiles(device)
	return "", ""
}

// OuterCalibration is set when this host is itself emulated, as the lab is. It
// is the time that the calibration workload takes on the real machine beneath.
func OuterCalibration() time.Duration {
	native, _ := time.ParseDuration(os.Getenv("ROLLFARM_OUTER_CALIBRATION"))
	return native
}

// measureScale finds how much slower the guest computes. Both sides are timed
// in host CPU time, which load does not stretch, and by their best of a few.
func measureScale(ctx context.Context, machine Instance) (float64, error) {
	emulated := time.Duration(math.MaxInt64)
	for range 2 {
		start, _ := machine.CPU()
		if _, err := remote.Greet(ctx, machine.Stream(), wire.Hello{Calibrate: true}); err != nil {
			return 0, fmt.Errorf("measure the cost of emulation: %w", err)
		}
		end, _ := machine.CPU()
		emulated = min(emulated, end-start)
	}
	return max(1, math.Ceil(float64(emulated)/float64(cmp.Or(OuterCalibration(), wire.TimeCalibration())))), nil
}
