package main

import (
	"bytes"
	"os"
	"strconv"
	"strings"
	"time"
)

// familyCPU adds up this process and its descendants, living or waited for. A row's cpu_ms leaves out the tracer.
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
