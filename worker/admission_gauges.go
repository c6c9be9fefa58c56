package worker

import "github.com/rollfarm/rollfarm/worker/host"

// resource is something of the host's that rollouts can use up.
type resource int

const (
	memory resource = iota
	disk
	resources // counts them
)

func (r resource) String() string { return [resources]string{"memory", "disk"}[r] }

// amounts are in bytes.
type amounts [resources]int64

// level is how much of a resource the host has now, and how much of that is not for rollouts.
type level struct{ available, spare int64 }

func (l level) free() int64 { return l.available - l.spare }

type gauges [resources]func() level

// hostGauges reads the memory of this host and this process's cgroup, and the disk under dir.
func hostGauges(dir string) gauges {
	read := host.MemoryGauge()
	return gauges{
		memory: func() level { return memoryLevel(read()) },
		disk:   func() level { return level{host.DiskAvailable(dir), 256 << 20} },
	}
}

func memoryLevel(m host.Memory) level { return level{m.Available, max(m.Total/20, 128<<20)} }
