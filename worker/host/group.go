package host

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"syscall"
)

// GroupLimits are the limits of one group. A zero field sets none.
type GroupLimits struct {
	Memory, Processes int64
	CPUs              float64
	// DiskRate is in bytes a second each way, on Device ("major:minor").
	DiskRate int64
	Device   string
}

// Group is one sandbox's cgroup in each hierarchy that its limits need.
type Group struct {
	// Unified is its v2 folder, or empty. Legacy are its v1 folders.
	Unified string
	Legacy  []string
	// MemoryEvents and ProcessEvents are the files that count how often the
	// limit was enforced. One is empty if its limit could not be set.
	MemoryEvents, ProcessEvents string
	// MemoryPeak is a file that old kernels lack.
	MemoryPeak string

	memory int64
}

type setting struct {
	file, value string
	optional    bool
}

// NewGroup sets those of the limits that this host can enforce.
func (c *Cgroups) NewGroup(limits GroupLimits) (*Group, error) {
	g, name := &Group{memory: limits.Memory}, NewID()
	var err error
	if c.Unified != "" {
		g.Unified = filepath.Join(c.Unified, name)
		err = os.Mkdir(g.Unified, 0o755)
	}
	for controller, parent := range c.folders {
		v2 := parent == c.Unified
		settings := limits.settings(controller, v2)
		if parent == "" || len(settings) == 0 && (controller != "cpu" || !c.ranked) {
			continue
		}
		dir := filepath.Join(parent, name)
		if !v2 {
			g.Legacy = append(g.Legacy, dir)
			err = errors.Join(err, os.Mkdir(dir, 0o755))
		}
		for _, s := range settings {
			if failed := writeCgroup(dir, s.file, s.value); !s.optional {
				err = errors.Join(err, failed)
			}
		}
		switch {
		case controller == "pids":
			g.ProcessEvents = filepath.Join(dir, "pids.events")
		case controller == "memory" && v2:
			g.MemoryEvents, g.MemoryPeak = filepath.Join(dir, "memory.events"), filepath.Join(dir, "memory.peak")
		case controller == "memory":
			g.MemoryEvents, g.MemoryPeak = filepath.Join(dir, "memory.oom_control"), filepath.Join(dir, "memory.max_usage_in_bytes")
		}
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("make a cgroup: %w", err), g.Remove())
	}
	return g, nil
}

func (l GroupLimits) settings(controller string, v2 bool) []setting {
	const period = 100_000
	memory, quota := strconv.FormatInt(l.Memory, 10), strconv.Itoa(max(1000, int(l.CPUs*period)))
	rate := strconv.FormatInt(l.DiskRate, 10)
	switch {
	case controller == "memory" && l.Memory > 0 && v2:
		return []setting{{"memory.max", memory, false}, {"memory.swap.max", "0", true}}
	case controller == "memory" && l.Memory > 0:
		return []setting{{"memory.limit_in_bytes", memory, false}, {"memory.memsw.limit_in_bytes", memory, true}}
	case controller == "pids" && l.Processes > 0:
		return []setting{{"pids.max", strconv.FormatInt(l.Processes, 10), false}}
	case controller == "cpu" && l.CPUs > 0 && v2:
		return []setting{{"cpu.max", quota + " " + strconv.Itoa(period), false}}
	case controller == "cpu" && l.CPUs > 0:
		// v1 refuses a quota above the parent's, which then holds in its place.
		return []setting{{"cpu.cfs_quota_us", quota, true}}
	case controller == "io" && l.DiskRate > 0 && v2:
		return []setting{{"io.max", l.Device + " rbps=" + rate + " wbps=" + rate, false}}
	case controller == "io" && l.DiskRate > 0:
		return []setting{
			{"blkio.throttle.read_bps_device", l.Device + " " + rate, false},
			{"blkio.throttle.write_bps_device", l.Device + " " + rate, false},
		}
	}
	return nil
}

// Doors opens the files in which a process with one thread writes "0" to join the group. The caller closes them, even after an error.
func (g *Group) Doors() (fds []int, err error) {
	paths := []string{filepath.Join(g.Unified, "cgroup.procs")}
	for _, dir := range g.Legacy {
		paths = append(paths, filepath.Join(dir, "tasks"))
	}
	for _, path := range paths {
		fd, err := syscall.Open(path, syscall.O_WRONLY|syscall.O_CLOEXEC, 0)
		if err != nil {
			return fds, &os.PathError{Op: "open", Path: path, Err: err}
		}
		fds = append(fds, fd)
	}
	return fds, nil
}

// Kill ends every process in the group, without waiting. It needs cgroup v2.
func (g *Group) Kill() { _ = writeCgroup(g.Unified, "cgroup.kill", "1") }

// Remove kills what is left in the group, and removes it.
func (g *Group) Remove() error {
	var err error
	for _, dir := range append(slices.Clone(g.Legacy), g.Unified) {
		if dir != "" {
			err = errors.Join(err, removeCgroup(dir))
		}
	}
	return err
}

// StartIn starts cmd in a group. It joins v1 cgroups just after it starts, so
// it must do nothing that matters until it is told to.
func (h *Host) StartIn(g *Group, cmd *exec.Cmd) (*Process, error) {
	if g.Unified != "" {
		dir, err := os.Open(g.Unified)
		if err != nil {
			return nil, err
		}
		defer CloseFiles(dir)
		if cmd.SysProcAttr == nil {
			cmd.SysProcAttr = &syscall.SysProcAttr{}
		}
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(dir.Fd())
	}
	p, err := h.Start(cmd)
	if err != nil {
		return nil, err
	}
	for _, dir := range g.Legacy {
		if err := writeCgroup(dir, "cgroup.procs", strconv.Itoa(p.PID())); err != nil {
			p.Kill()
			return nil, err
		}
	}
	return p, nil
}
