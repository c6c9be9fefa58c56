// Package qemu forks QEMU microVMs, with KVM where it works and by emulation elsewhere.
package qemu

import (
	"context"
	"os/exec"
	"strings"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

const (
	name    = "qemu"
	program = "qemu-system-x86_64"
)

// Runtime is the qemu sandbox.Runtime.
type Runtime struct {
	vm.Runtime
	vmm vmm
}

// New returns the runtime. It starts nothing yet.
func New(h *host.Host, linux kernel.Source) *Runtime {
	r := &Runtime{vmm: vmm{host: h, shedding: newShedding()}}
	r.Runtime = vm.Runtime{Host: h, Kernel: linux, VMM: &r.vmm, Examine: r.examine}
	return r
}

func (r *Runtime) examine(ctx context.Context) sandbox.Health {
	health := sandbox.Health{Runtime: name, Isolation: tasks.IsolationMicroVM}
	version, err := exec.CommandContext(ctx, program, "-version").Output()
	if err != nil {
		health.Problem, health.Fix = program+" is not installed, or does not run", "sudo apt-get install qemu-system-x86"
		return health
	}
	r.vmm.version, _, _ = strings.Cut(string(version), "\n")
	if health.Problem, health.Fix = vm.Missing(r.Host); health.Problem != "" {
		return health
	}
	noKVM, fix := vm.KVMProblem()
	if noKVM == "" {
		if err := r.Trial(ctx); err != nil {
			noKVM, _, _ = strings.Cut("a trial sandbox on KVM failed: "+err.Error(), "\n")
		}
	}
	if noKVM != "" {
		r.vmm.emulated, health.Emulated, health.Fix = true, true, fix
		health.Notes = []string{"emulated, so about ten times slower, and no security boundary by QEMU's own account: " + noKVM}
	}
	return health
}
