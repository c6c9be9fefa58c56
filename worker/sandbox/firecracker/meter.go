package firecracker

import (
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

// HostMemory implements sandbox.Meter. The pages that a guest has not written are the snapshot's.
func (m *machine) HostMemory() (int64, bool) { return host.PrivateMemory(m.PID()), true }

// HostDisk implements sandbox.Meter.
func (m *machine) HostDisk() int64 {
	return host.Allocated(os.Stat(filepath.Join(m.dir, vm.ScratchFile)))
}
