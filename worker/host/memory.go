package host

import (
	"math"
	"path/filepath"
	"slices"
	"strconv"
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

var (
	memoryV1 = memoryCgroup{
		dir: "sys/fs/cgroup/memory", limits: []string{"memory.limit_in_bytes"},
		usage: "memory.usage_in_bytes", stats: "total_",
	}
	memoryV2 = memoryCgroup{
		dir: "sys/fs/cgroup", limits: []string{"memory.max", "memory.high"},
		usage: "memory.current",
	}
)

// MemoryGauge returns a function that reads how much memory this process can have.
func MemoryGauge() func() Memory { return newMemoryGauge("/").read }

// PrivateMemory is how many bytes of a process's memory belong to no file.
func PrivateMemory(pid int) int64 {
	kib, _ := numberAfter(readText("/proc", strconv.Itoa(pid), "status"), "RssAnon:")
	return kib << 10
}

func newMemoryGauge(root string) *memoryGauge {
	g := &memoryGauge{meminfo: filepath.Join(root, "proc/meminfo")}
	for controllers, own := range ownCgroups(root) {
		kind := memoryV2
		if slices.Contains(controllers, "memory") {
			kind = memoryV1
		} else if controllers != nil {
			continue
		}
		// In a container the mount starts at our cgroup, and the folders below do not exist.
		for path := filepath.Join("/", own); ; path = filepath.Dir(path) {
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

// held leaves out cached files, which the kernel gives up before it kills anything.
func (c memoryCgroup) held() int64 {
	stat := readText(c.dir, "memory.stat")
	used, _ := numberAfter(readText(c.dir, c.usage), "")
	active, _ := numberAfter(stat, c.stats+"active_file ")
	inactive, _ := numberAfter(stat, c.stats+"inactive_file ")
	return max(0, used-active-inactive)
}

// Memory is what the group holds now, if it has a memory limit.
func (g *Group) Memory() (bytes int64, known bool) {
	if g.MemoryEvents == "" {
		return 0, false
	}
	c, dir := memoryV1, filepath.Dir(g.MemoryEvents)
	if dir == g.Unified {
		c = memoryV2
	}
	c.dir = dir
	return c.held(), true
}

func (g *memoryGauge) read() Memory {
	m := Memory{unlimited, unlimited}
	info := readText(g.meminfo)
	if available, ok := numberAfter(info, "MemAvailable:"); ok {
		total, _ := numberAfter(info, "MemTotal:")
		m = Memory{available << 10, total << 10}
	}
	for _, c := range g.cgroups {
		limit := c.limit()
		m = Memory{min(m.Available, limit-c.held()), min(m.Total, limit)}
	}
	return m
}
