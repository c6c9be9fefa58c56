package main

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/worker/host"
)

// usedCPU is the time that the worker and its sandboxes have used. A row's cpu_ms leaves out the tracer.
func usedCPU(h *rig.Host) (time.Duration, error) {
	all := host.Group{Unified: h.Cgroups().Unified}
	if all.Unified == "" || h.Runtime.Name == "qemu" { // which uses no cgroups
		return familyCPU()
	}
	sandboxes, ok := all.CPU()
	if !ok {
		return 0, errors.New("cannot read cpu.stat in " + all.Unified)
	}
	var own syscall.Rusage
	err := syscall.Getrusage(syscall.RUSAGE_SELF, &own)
	return sandboxes + time.Duration(own.Utime.Nano()+own.Stime.Nano()), err
}

// familyCPU adds up this process and its descendants, living or waited for.
func familyCPU() (time.Duration, error) {
	entries, err := os.ReadDir("/proc")
	ticks, children := map[int]int{}, map[int][]int{}
	for _, entry := range entries {
		pid, _ := strconv.Atoi(entry.Name())
		text, _ := os.ReadFile("/proc/" + entry.Name() + "/stat")
		fields := strings.Fields(string(text[bytes.LastIndexByte(text, ')')+1:]))
		if pid == 0 || len(fields) < 15 {
			continue
		}
		parent, _ := strconv.Atoi(fields[1])
		children[parent] = append(children[parent], pid)
		for _, field := range fields[11:15] {
			n, _ := strconv.Atoi(field)
			ticks[pid] += n
		}
	}
	var total time.Duration
	for family := []int{os.Getpid()}; len(family) > 0; family = append(family[1:], children[family[0]]...) {
		total += time.Duration(ticks[family[0]]) * 10 * time.Millisecond
	}
	return total, err
}
