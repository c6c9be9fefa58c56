package qemu

func readCycles() uint64
