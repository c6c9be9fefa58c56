package sandbox

// Meter is a Sandbox, or a runtime's machine, whose cost the host can count without the guest's word.
// Its methods may be called at any time, even during and after Destroy.
type Meter interface {
	// HostMemory is the bytes that the host would get back by destroying it, if that can be known.
	HostMemory() (bytes int64, known bool)
	// HostDisk is the same for the disk under the worker's folder.
	HostDisk() int64
}
