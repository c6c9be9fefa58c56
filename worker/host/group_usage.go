package host

import (
	"errors"
	"path/filepath"
	"strconv"
	"strings"
	"time"
)

// CPU is the time that the group has used, where the host has cgroup v2.
func (g *Group) CPU() (time.Duration, bool) {
	micros, ok := readCounter(filepath.Join(g.Unified, "cpu.stat"), "usage_usec")
	return time.Duration(micros) * time.Microsecond, ok && g.Unified != ""
}

// OutOfMemory reports whether a process was killed for want of memory, and if
// so, fails when it was the host that ran out and not the group.
func (g *Group) OutOfMemory() (bool, error) {
	if kills, _ := readCounter(g.MemoryEvents, "oom_kill"); kills == 0 {
		return false, nil
	}
	hits, v2 := readCounter(g.MemoryEvents, "oom")
	if hits > 0 || !v2 && g.Peak() >= g.memory/8*7 {
		return true, nil
	}
	return true, errors.New("the host ran out of memory, and killed a process in the sandbox; lower --concurrency")
}

func readCounter(path, name string) (int64, bool) {
	return numberAfter(readKernelFile(path), name+" ")
}

// Peak is the most memory that the group has held or, before Linux 5.19 with cgroup v2, what it holds now.
func (g *Group) Peak() int64 {
	text := readKernelFile(g.MemoryPeak)
	if text == "" && g.MemoryPeak != "" {
		text = readKernelFile(filepath.Join(g.Unified, "memory.current"))
	}
	peak, _ := strconv.ParseInt(strings.TrimSpace(text), 10, 64)
	return peak
}

// RefusedForks reports whether the group has met its limit on processes.
func (g *Group) RefusedForks() bool {
	refused, _ := readCounter(g.ProcessEvents, "max")
	return refused > 0
}

// Asleep reports whether the group itself has threads, none of which is on a CPU or waiting for one.
func (g *Group) Asleep() bool {
	threads := strings.Fields(readKernelFile(filepath.Join(g.Unified, "cgroup.threads")))
	for _, thread := range threads {
		stat := readKernelFile("/proc/" + thread + "/stat")
		if strings.HasPrefix(stat[strings.LastIndexByte(stat, ')')+1:], " R") {
			return false
		}
	}
	return len(threads) > 0
}
