package qemu

import (
	"fmt"
	"os"

	"github.com/rollfarm/rollfarm/worker/host"
)

// HostMemory implements sandbox.Meter. The pages that a guest has not written are the snapshot's.
func (m *machine) HostMemory() (int64, bool) { return host.PrivateMemory(m.PID()), true }

// HostDisk implements sandbox.Meter.
func (m *machine) HostDisk() int64 {
	return host.Allocated(os.Stat(fmt.Sprintf("/proc/%d/fd/%s", m.PID(), scratchFD)))
}

// HostMemory implements sandbox.Meter.
func (m *movable) HostMemory() (int64, bool) { return m.now.Load().HostMemory() }

// HostDisk implements sandbox.Meter.
func (m *movable) HostDisk() int64 { return m.now.Load().HostDisk() }
