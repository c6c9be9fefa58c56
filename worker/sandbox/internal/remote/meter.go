package remote

import "github.com/rollfarm/rollfarm/worker/sandbox"

// HostMemory implements sandbox.Meter.
func (r *remote) HostMemory() (int64, bool) {
	if meter, ok := r.machine.(sandbox.Meter); ok {
		return meter.HostMemory()
	}
	return 0, false
}

// HostDisk implements sandbox.Meter.
func (r *remote) HostDisk() int64 {
	if meter, ok := r.machine.(sandbox.Meter); ok {
		return meter.HostDisk()
	}
	return 0
}
