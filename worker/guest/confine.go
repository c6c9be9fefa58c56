package guest

import (
	"bytes"
	"errors"
	"fmt"
	"math"
	"os"
	"strconv"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// confinement is the means that a runtime gives the agent to hold commands to
// their limits. The agent itself stays outside, so a command cannot starve it.
type confinement struct {
	// group is a cgroup v2 that gets a child for each command. Without it,
	// process trees are found in /proc.
	group *os.File
	// ownGroup says that the limits on group are ours to set.
	ownGroup bool
	// threadGroups are the "tasks" files of v1 cgroups that commands join.
	threadGroups []*os.File
	// memoryEvents and processEvents count the times that the kernel enforced
	// a limit. Where one is nil, the agent enforces that limit by polling.
	memoryEvents, processEvents *os.File
	// memoryPeak may be nil too.
	memoryPeak *os.File
	// quota is nil where the file system holds the sandbox to its disk limit.
	quota *diskQuota
	// ownMemory says that /proc/meminfo is about this sandbox alone.
	ownMemory bool
	// firstTick puts off the first look at a command, where looking is slow.
	firstTick time.Duration

	mu       sync.Mutex
	commands int
	scanned  []*scanTree
}

// usage is one look at a command's processes.
type usage struct {
	cpu      time.Duration
	runnable bool
	// memory and threads are the whole sandbox's, and zero unless polled.
	memory, threads int64
}

// tree is all the processes that come from one command.
type tree interface {
	// cgroup returns the directory that the first process must start in, if any.
	cgroup() (fd int, ok bool)
	lead(pid int)
	sample() usage
	// finalCPU is called once the first process has ended.
	finalCPU(leader ending) time.Duration
	// kill returns once no process is left, or after killPatience.
	kill()
	release()
}

const killPatience = 5 * time.Second

func (c *confinement) newTree(a *agent) (tree, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.commands++
	if c.group != nil {
		return newCgroupTree(int(c.group.Fd()), "command-"+strconv.Itoa(c.commands), a)
	}
	t := newScanTree(a)
	c.scanned = append(c.scanned, t)
	return t, nil
}

func (c *confinement) limit(env wire.Environment) error {
	if !c.ownGroup {
		return nil
	}
	dir := int(c.group.Fd())
	err := errors.Join(
		writeAt(dir, "memory.max", strconv.FormatInt(env.Memory, 10)),
		writeAt(dir, "pids.max", strconv.FormatInt(env.Processes, 10)),
	)
	if env.CPUs != math.Ceil(env.CPUs) { // whole ones are the VM's own
		err = errors.Join(err, writeAt(dir, "../cgroup.subtree_control", "+cpu"),
			writeAt(dir, "cpu.max", fmt.Sprintf("%d 100000", int(env.CPUs*100000))))
	}
	return err
}

// freeze holds every command still, or lets them go on. They get no signal.
func (c *confinement) freeze(frozen bool) error {
	if c.group == nil {
		return errors.ErrUnsupported
	}
	return writeAt(int(c.group.Fd()), "cgroup.freeze", map[bool]string{false: "0", true: "1"}[frozen])
}

// joinThreadGroups moves the calling thread alone.
func (c *confinement) joinThreadGroups() error {
	for _, tasks := range c.threadGroups {
		if _, err := tasks.WriteString("0"); err != nil {
			return fmt.Errorf("join a cgroup: %w", err)
		}
	}
	return nil
}

func (c *confinement) polls() bool { return c.memoryEvents == nil || c.processEvents == nil }

func (c *confinement) nextTick(elapsed time.Duration) time.Duration {
	if c.polls() {
		return shortestTick
	}
	return min(max(elapsed/8, shortestTick, c.firstTick), longestTick)
}

// overLimit names a limit that has been passed and that no kernel enforces.
func (c *confinement) overLimit(used usage, env wire.Environment) process.Status {
	switch {
	case c.processEvents == nil && used.threads > env.Processes:
		return process.ProcessLimit
	case c.memoryEvents == nil && used.memory > env.Memory:
		return process.MemoryLimit
	}
	return ""
}

type limitCounters struct{ memoryKills, refusedForks, diskOverruns int64 }

func (c *confinement) counters() limitCounters {
	return limitCounters{
		keyedValue(reread(c.memoryEvents), "oom_kill"), keyedValue(reread(c.processEvents), "max"), c.quota.count(),
	}
}

// peak is the most memory that commands have held so far, with their cached files.
func (c *confinement) peak() int64 {
	peak, _ := strconv.ParseInt(string(bytes.TrimSpace(reread(c.memoryPeak))), 10, 64)
	return peak
}

func reread(f *os.File) []byte {
	if f == nil {
		return nil
	}
	buffer := make([]byte, 512)
	n, _ := unix.Pread(int(f.Fd()), buffer, 0)
	return buffer[:max(n, 0)]
}

// keyedValue finds the line "name number".
func keyedValue(text []byte, name string) int64 {
	for line := range bytes.Lines(text) {
		if fields := bytes.Fields(line); len(fields) >= 2 && string(fields[0]) == name {
			value, _ := strconv.ParseInt(string(fields[1]), 10, 64)
			return value
		}
	}
	return 0
}

func writeAt(dir int, name, text string) error {
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(text))
		closeAll(fd)
	}
	if err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	return nil
}

// readAt reads a kernel file; one that is gone reads as empty.
func readAt(dir int, name string) []byte {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil
	}
	defer closeAll(fd)
	var text []byte
	var buffer [1024]byte
	for {
		n, _ := unix.Read(fd, buffer[:])
		if n <= 0 {
			return text
		}
		text = append(text, buffer[:n]...)
	}
}
