//go:build !amd64

package qemu

// Probe refuses other architectures before this is needed.
func readCycles() uint64 { return 0 }
