package host

import (
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

// Memory is in bytes. Where nothing can be read, plenty is available.
type Memory struct{ Available, Total int64 }

// memoryGauge reads the host's memory, and that of the cgroups around this process.
type memoryGauge struct {
	meminfo string
	cgroups []memoryCgroup
}

type memoryCgroup struct {
	dir          string
	limits       []string
	usage, stats string // a file, and the prefix of the lines of memory.stat
}

// MemoryGauge returns a function that reads how much memory this process can have.
func MemoryGauge() func() Memory { return newMemoryGauge("/").read }

// PrivateMemory is how many bytes of a process's memory belong to no file.
func PrivateMemory(pid int) int64 {
	kib, _ := numberAfter(readText("/proc", strconv.Itoa(pid), "status"), "RssAnon:")
	return kib << 10
}

func newMemoryGauge(root string) *memoryGauge {
	g := &memoryGauge{meminfo: filepath.Join(root, "proc/meminfo")}
	for line := range strings.Lines(readText(root, "proc/self/cgroup")) {
		fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
		if len(fields) != 3 {
			continue
		}
		kind := memoryCgroup{dir: "sys/fs/cgroup", limits: []string{"memory.max", "memory.high"}, usage: "memory.current"}
		if slices.Contains(strings.Split(fields[1], ","), "memory") {
			kind = memoryCgroup{dir: "sys/fs/cgroup/memory", limits: []string{"memory.limit_in_bytes"}, usage: "memory.usage_in_bytes", stats: "total_"}
		} else if fields[1] != "" {
			continue
		}
		// In a container the mount starts at our cgroup, and the folders below do not exist.
		for path := filepath.Join("/", fields[2]); ; path = filepath.Dir(path) {
			c := kind
			if c.dir = filepath.Join(root, kind.dir, path); c.limit() < unlimited {
				g.cgroups = append(g.cgroups, c)
			}
			if path == "/" {
				break
			}
		}
	}
	return g
}

const unlimited = math.MaxInt64 / 2

func (c memoryCgroup) limit() int64 {
	limit := int64(unlimited)
	for _, name := range c.limits {
		if n, ok := numberAfter(readText(c.dir, name), ""); ok {
			limit = min(limit, n)
		}
	}
	return limit
}

func (g *memoryGauge) read() Memory {
	m := Memory{unlimited, unlimited}
	info := readText(g.meminfo)
	if available, ok := numberAfter(info, "MemAvailable:"); ok {
		total, _ := numberAfter(info, "MemTotal:")
		m = Memory{available << 10, total << 10}
	}
	for _, c := range g.cgroups {
		limit, stat := c.limit(), readText(c.dir, "memory.stat")
		used, _ := numberAfter(readText(c.dir, c.usage), "")
		// The kernel gives up cached files before it kills anything.
		active, _ := numberAfter(stat, c.stats+"active_file ")
		inactive, _ := numberAfter(stat, c.stats+"inactive_file ")
		m = Memory{min(m.Available, limit-used+active+inactive), min(m.Total, limit)}
	}
	return m
}

func readText(path ...string) string {
	data, _ := os.ReadFile(filepath.Join(path...))
	return string(data)
}

// numberAfter reads the number on the first line that starts with label.
func numberAfter(text, label string) (int64, bool) {
	for line := range strings.Lines(text) {
		if rest, ok := strings.CutPrefix(line, label); ok {
			word, _, _ := strings.Cut(strings.TrimSpace(rest), " ")
			n, err := strconv.ParseInt(word, 10, 64)
			return n, err == nil
		}
	}
	return 0, false
}
