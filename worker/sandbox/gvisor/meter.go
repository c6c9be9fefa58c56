package gvisor

// HostMemory implements sandbox.Meter.
func (m *machine) HostMemory() (int64, bool) { return m.group.Memory() }

// HostDisk implements sandbox.Meter. A sandbox's files are in its memory.
func (*machine) HostDisk() int64 { return 0 }
