package guest

import (
	"bytes"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// cgroupTree tracks a command with a cgroup of its own, which nothing escapes.
type cgroupTree struct {
	agent       *agent
	parent, dir int
	name        string
}

func newCgroupTree(parent int, name string, a *agent) (tree, error) {
	if err := unix.Mkdirat(parent, name, 0o755); err != nil {
		return nil, err
	}
	return openCgroupTree(parent, name, a)
}

func openCgroupTree(parent int, name string, a *agent) (tree, error) {
	dir, err := unix.Openat(parent, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	return &cgroupTree{agent: a, parent: parent, dir: dir, name: name}, err
}

func (t *cgroupTree) cgroup() (int, bool) { return t.dir, true }
func (t *cgroupTree) lead(int)            {}

func (t *cgroupTree) sample() usage {
	var used usage
	if t.agent.confine.polls() {
		used = sandboxUsage(t.agent, readProcesses())
	}
	used.cpu = t.finalCPU(ending{})
	for _, thread := range t.members("cgroup.threads") {
		if stat, ok := readStat(strconv.Itoa(thread)); ok && stat.state == 'R' {
			used.runnable = true
			break
		}
	}
	return used
}

func (t *cgroupTree) finalCPU(ending) time.Duration {
	return time.Duration(keyedValue(readAt(t.dir, "cpu.stat"), "usage_usec")) * time.Microsecond
}

func (t *cgroupTree) kill() {
	for deadline := time.Now().Add(killPatience); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if keyedValue(readAt(t.dir, "cgroup.events"), "populated") == 0 {
			return
		}
		if writeAt(t.dir, "cgroup.kill", "1") != nil { // before Linux 5.14
			for _, pid := range t.members("cgroup.procs") {
				_ = unix.Kill(pid, unix.SIGKILL)
			}
		}
	}
}

func (t *cgroupTree) members(file string) []int {
	var ids []int
	for field := range bytes.FieldsSeq(readAt(t.dir, file)) {
		if id, _ := strconv.Atoi(string(field)); id > 1 {
			ids = append(ids, id)
		}
	}
	return ids
}

func (t *cgroupTree) release() {
	// Most sandboxes are destroyed before this, which spares them the work. It
	// fails while background processes live; the group then goes with the sandbox.
	time.AfterFunc(longestTick, func() {
		closeAll(t.dir)
		_ = unix.Unlinkat(t.parent, t.name, unix.AT_REMOVEDIR)
	})
}
