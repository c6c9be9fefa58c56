package namespace

import "github.com/rollfarm/rollfarm/worker/host"

// HostMemory implements sandbox.Meter.
func (m *machine) HostMemory() (int64, bool) { return m.group.Memory() }

// HostDisk implements sandbox.Meter.
func (m *machine) HostDisk() int64 {
	if m.disk == nil {
		return 0
	}
	return host.Allocated(m.disk.file.Stat())
}
