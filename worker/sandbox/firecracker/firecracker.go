// Package firecracker forks Firecracker microVMs. As root it runs each under
// the jailer, with a user and a cgroup of its own.
package firecracker

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"

	"golang.org/x/mod/semver"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

const (
	name = "firecracker"
	// oldest has the fixes that vsock needs after a restore.
	oldest  = "v1.16.1"
	install = "run install-firecracker, which is in a checkout's deploy/ and an installation's share/rollfarm/"
)

// Runtime is the firecracker sandbox.Runtime.
type Runtime struct {
	vm.Runtime
	vmm vmm
}

// New returns the runtime. It starts nothing yet.
func New(h *host.Host, linux kernel.Source) *Runtime {
	r := &Runtime{vmm: vmm{host: h}}
	r.Runtime = vm.Runtime{Host: h, Kernel: linux, VMM: &r.vmm, Examine: r.examine}
	return r
}

func (r *Runtime) examine(ctx context.Context) sandbox.Health {
	health := sandbox.Health{Runtime: name, Isolation: tasks.IsolationMicroVM, Emulated: vm.OuterCalibration() > 0}
	health.Problem, health.Fix = r.problem(ctx)
	if health.Problem == "" && r.vmm.jailer == "" {
		health.Notes = []string{"not root, so VMMs run without the jailer and cgroups (seccomp stays on)"}
	}
	return health
}

func (r *Runtime) problem(ctx context.Context) (problem, fix string) {
	if problem, fix = vm.KVMProblem(); problem != "" {
		return problem, fix
	}
	if problem, fix = vm.Missing(r.Host); problem != "" {
		return problem, fix
	}
	var err error
	if r.vmm.program, err = host.FindTool(name); err == nil {
		r.vmm.program, err = filepath.EvalSymlinks(r.vmm.program) // the jailer names its folder after the real file
	}
	if err == nil && os.Geteuid() == 0 {
		r.vmm.jailer, err = host.FindTool("jailer")
	}
	if err != nil {
		return err.Error(), install
	}
	output, _ := exec.CommandContext(ctx, r.vmm.program, "--version").Output()
	_, _ = fmt.Sscanf(string(output), "Firecracker %s", &r.vmm.version)
	if semver.Compare(r.vmm.version, oldest) < 0 {
		return fmt.Sprintf("%s has version %q, and %s or later is needed", r.vmm.program, r.vmm.version, oldest), install
	}
	if err := r.Trial(ctx); err != nil {
		return "a trial sandbox failed: " + strings.TrimSpace(err.Error()), ""
	}
	return "", ""
}
