package qemu

// Crowd has the runtime find memory short whenever it looks.
func (r *Runtime) Crowd() { r.vmm.shedding.crowded = func() bool { return true } }
