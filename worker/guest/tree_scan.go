package guest

import (
	"bytes"
	"os"
	"strconv"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// clockTick is the unit of times in /proc.
const clockTick = 10 * time.Millisecond

// scanTree tracks a command where there are no cgroups. A process belongs to
// the command that it descends from. An orphan belongs to the command whose
// session it is in, or else to the last one that began before it was first seen.
type scanTree struct {
	agent  *agent
	leader atomic.Int64
	// older holds the processes that were there before the command.
	older map[int]bool
	// orphanCPU is the process table's count when the command began.
	orphanCPU time.Duration
}

func newScanTree(a *agent) *scanTree {
	t := &scanTree{agent: a, older: map[int]bool{}, orphanCPU: a.processes.orphansUsed()}
	for _, name := range numberedEntries("/proc") {
		pid, _ := strconv.Atoi(name)
		t.older[pid] = true
	}
	return t
}

func (t *scanTree) cgroup() (int, bool) { return 0, false }
func (t *scanTree) lead(pid int)        { t.leader.Store(int64(pid)) }
func (t *scanTree) release()            {}

func (t *scanTree) members(all map[int]procStat) []procStat {
	confine := &t.agent.confine
	confine.mu.Lock()
	trees := confine.scanned
	confine.mu.Unlock()
	var members []procStat
	for _, stat := range all {
		if t.agent.isOurs(stat.pid) {
			continue
		}
		top := stat
		for range all { // bounded, since a scan is not one instant and may hold a cycle
			parent, ok := all[top.parent]
			if !ok || t.agent.isOurs(parent.pid) {
				break
			}
			top = parent
		}
		if ownerOf(top, trees) == t {
			members = append(members, stat)
		}
	}
	return members
}

func ownerOf(top procStat, trees []*scanTree) *scanTree {
	var last *scanTree
	for _, t := range trees {
		if leader := int(t.leader.Load()); leader == top.pid || leader == top.session {
			return t
		}
		if !t.older[top.pid] {
			last = t
		}
	}
	return last
}

func (t *scanTree) sample() usage {
	all := readProcesses()
	used := sandboxUsage(t.agent, all)
	used.cpu = t.finalCPU(ending{})
	for _, stat := range t.members(all) {
		used.cpu += stat.cpu
		used.runnable = used.runnable || stat.runnable()
	}
	return used
}

func (t *scanTree) finalCPU(leader ending) time.Duration {
	if leader.early {
		return t.sample().cpu
	}
	return leader.cpu + t.agent.processes.orphansUsed() - t.orphanCPU
}

func (t *scanTree) kill() {
	for deadline := time.Now().Add(killPatience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		// One signal to the group stops a fork bomb that a scan could not keep up with.
		_ = unix.Kill(-int(t.leader.Load()), unix.SIGKILL)
		alive := false
		for _, stat := range t.members(readProcesses()) {
			if stat.state != 'Z' || stat.threads > 1 {
				alive = true
				_ = unix.Kill(stat.pid, unix.SIGKILL)
			}
		}
		if !alive {
			return
		}
	}
}

// isOurs reports whether pid is the agent or its warm interpreter.
func (a *agent) isOurs(pid int) bool { return pid == 1 || pid == a.python.processID() }

// sandboxUsage adds up the memory and threads of every command.
func sandboxUsage(a *agent, all map[int]procStat) usage {
	var used usage
	for _, stat := range all {
		if !a.isOurs(stat.pid) {
			used.memory += stat.rss
			used.threads += stat.threads
		}
	}
	if used.memory <= a.env.Memory {
		return used
	}
	// Resident sizes count shared pages once for each process; the exact figure is slower.
	if a.confine.ownMemory {
		info := readAt(unix.AT_FDCWD, "/proc/meminfo")
		used.memory = min(used.memory, (keyedValue(info, "AnonPages:")-keyedValue(info, "Shmem:"))<<10)
		return used
	}
	used.memory = 0
	for _, stat := range all {
		if a.isOurs(stat.pid) {
			continue
		}
		if share := keyedValue(readAt(unix.AT_FDCWD, "/proc/"+strconv.Itoa(stat.pid)+"/smaps_rollup"), "Pss:"); share > 0 {
			stat.rss = share << 10
		}
		used.memory += stat.rss
	}
	return used
}

// procStat is a line of /proc/PID/stat.
type procStat struct {
	pid, parent, session int
	state                byte
	cpu                  time.Duration // with that of waited-for children
	threads, rss         int64
}

func (s procStat) runnable() bool {
	if s.state == 'R' || s.threads == 1 {
		return s.state == 'R'
	}
	folder := strconv.Itoa(s.pid) + "/task/"
	for _, thread := range numberedEntries("/proc/" + folder) {
		if stat, ok := readStat(folder + thread); ok && stat.state == 'R' {
			return true
		}
	}
	return false
}

func readProcesses() map[int]procStat {
	all := map[int]procStat{}
	for _, name := range numberedEntries("/proc") {
		if stat, ok := readStat(name); ok {
			all[stat.pid] = stat
		}
	}
	return all
}

func numberedEntries(path string) []string {
	dir, err := os.Open(path)
	if err != nil {
		return nil
	}
	defer func() { _ = dir.Close() }()
	names, _ := dir.Readdirnames(-1)
	numbered := names[:0]
	for _, name := range names {
		if name[0] >= '0' && name[0] <= '9' {
			numbered = append(numbered, name)
		}
	}
	return numbered
}

func readStat(folder string) (procStat, bool) {
	text := readAt(unix.AT_FDCWD, "/proc/"+folder+"/stat")
	// The name, in brackets, may itself hold spaces and brackets.
	fields := bytes.Fields(text[bytes.LastIndexByte(text, ')')+1:])
	if len(fields) < 22 {
		return procStat{}, false
	}
	number := func(field int) int64 { // numbered as in proc(5)
		value, _ := strconv.ParseInt(string(fields[field-3]), 10, 64)
		return value
	}
	pid, _ := strconv.Atoi(string(text[:bytes.IndexByte(text, ' ')]))
	return procStat{
		pid: pid, state: fields[0][0], parent: int(number(4)), session: int(number(6)),
		cpu:     time.Duration(number(14)+number(15)+number(16)+number(17)) * clockTick,
		threads: number(20), rss: number(24) * int64(os.Getpagesize()),
	}, pid > 0 // gVisor shows 0 for one that has just gone, and to kill(2) that means us
}
