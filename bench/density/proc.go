package main

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

// footprint is the memory of some processes together, in bytes.
type footprint struct{ PSS, PageTables int64 }

// vmmsOf lists the children of a process that are the runtime's VMM.
func vmmsOf(parent int, runtime string) (pids []int) {
	paths, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range paths {
		stat, _ := os.ReadFile(path)
		var pid, itsParent int
		var name, state string
		if _, err := fmt.Sscan(string(stat), &pid, &name, &state, &itsParent); err == nil && itsParent == parent && strings.HasPrefix(name, "("+runtime) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func footprintOf(pids []int) (f footprint) {
	for _, pid := range pids {
		f.PSS += sizeIn(fmt.Sprintf("/proc/%d/smaps_rollup", pid), "Pss")
		f.PageTables += sizeIn(fmt.Sprintf("/proc/%d/status", pid), "VmPTE")
	}
	return f
}

// coresUsed watches processes for a while.
func coresUsed(pids []int, watch time.Duration) float64 {
	used := func() (sum time.Duration) {
		for _, pid := range pids {
			sum += rig.ProcessCPU(pid)
		}
		return sum
	}
	start, before := time.Now(), used()
	time.Sleep(watch)
	passed := time.Since(start)
	return float64(used()-before) / float64(passed)
}

func meminfo(name string) int64 { return sizeIn("/proc/meminfo", name) }

// sizeIn reads the line "name: N kB", in bytes.
func sizeIn(path, name string) int64 {
	text, _ := os.ReadFile(path)
	for line := range strings.Lines(string(text)) {
		if fields := strings.Fields(line); len(fields) == 3 && fields[0] == name+":" {
			size, _ := strconv.ParseInt(fields[1], 10, 64)
			return size << 10
		}
	}
	return 0
}
