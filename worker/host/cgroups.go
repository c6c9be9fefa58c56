package host

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

const (
	cgroupRoot   = "/sys/fs/cgroup"
	cgroupRecord = "cgroups"
	// likelyChild is what the guest calls its first command's cgroup. A wrong guess costs only a listing.
	likelyChild = "command-1"
)

// Cgroups is a worker's own corner of each hierarchy that it may write to.
type Cgroups struct {
	// Unified is its folder in the v2 hierarchy, or empty. That one tracks
	// processes even on hosts whose controllers are all in v1.
	Unified string
	// folders has a folder for each usable controller, by its v2 name.
	folders map[string]string
	// ranks is set once Rank has been called, and ranked in each of the two.
	ranks  *Ranks
	ranked bool
}

// Controls reports whether "memory", "pids", "cpu" or "io" can be limited.
func (c *Cgroups) Controls(controller string) bool { return c.folders[controller] != "" }

// Legacy reports whether a controller is in a v1 hierarchy.
func (c *Cgroups) Legacy(controller string) bool {
	return c.Controls(controller) && c.folders[controller] != c.Unified
}

func openCgroups(runDir string) *Cgroups {
	c := &Cgroups{folders: map[string]string{}}
	name := "rollfarm-" + filepath.Base(runDir)
	create := func(parent string) string {
		// Recorded first, so that no kill leaves one that is not.
		dir := filepath.Join(parent, name)
		if unix.Access(parent, unix.W_OK) != nil || record(runDir, dir) != nil || os.Mkdir(dir, 0o755) != nil {
			return ""
		}
		return dir
	}
	for controllers, own := range ownCgroups("/") {
		if controllers == nil {
			c.Unified = create(unifiedParent(own))
			continue
		}
		for v1, controller := range map[string]string{"memory": "memory", "pids": "pids", "cpu": "cpu", "blkio": "io"} {
			if slices.Contains(controllers, v1) {
				c.folders[controller] = create(ownFolder(filepath.Join(cgroupRoot, v1), own, unix.CGROUP_SUPER_MAGIC))
			}
		}
	}
	for _, controller := range []string{"memory", "pids", "cpu", "io"} {
		if c.Unified != "" && !c.Controls(controller) && writeCgroup(c.Unified, "cgroup.subtree_control", "+"+controller) == nil {
			c.folders[controller] = c.Unified
		}
	}
	return c
}

// ownFolder allows for containers, where the mount already starts at our cgroup.
func ownFolder(mount, path string, magic int64) string {
	for _, dir := range []string{filepath.Join(mount, path), mount} {
		var stat unix.Statfs_t
		if unix.Statfs(dir, &stat) == nil && stat.Type == magic {
			return dir
		}
	}
	return ""
}

// unifiedParent picks the nearest cgroup that can hand controllers down. Our
// own cannot, unless it is the root, because it holds processes.
func unifiedParent(path string) string {
	own := ownFolder(cgroupRoot, path, unix.CGROUP2_SUPER_MAGIC)
	if own == "" {
		return ownFolder(cgroupRoot+"/unified", path, unix.CGROUP2_SUPER_MAGIC)
	}
	for dir := own; strings.HasPrefix(dir, cgroupRoot); dir = filepath.Dir(dir) {
		if writeCgroup(dir, "cgroup.subtree_control", "+memory +pids") == nil {
			_ = writeCgroup(dir, "cgroup.subtree_control", "+cpu")
			_ = writeCgroup(dir, "cgroup.subtree_control", "+io")
			return dir
		}
	}
	if unix.Access(filepath.Join(own, "cgroup.procs"), unix.W_OK) != nil {
		return ""
	}
	return own
}

func record(runDir, cgroup string) error {
	f, err := os.OpenFile(filepath.Join(runDir, cgroupRecord), os.O_WRONLY|os.O_APPEND|os.O_CREATE, 0o600)
	if err != nil {
		return err
	}
	_, err = f.WriteString(cgroup + "\n")
	return errors.Join(err, f.Close())
}

func removeRecordedCgroups(runDir string) error {
	recorded, _ := os.ReadFile(filepath.Join(runDir, cgroupRecord))
	var err error
	for line := range strings.Lines(string(recorded)) {
		err = errors.Join(err, removeCgroup(strings.TrimSpace(line)))
	}
	return err
}

// removeCgroup removes a cgroup and those below it, killing what is still in them.
func removeCgroup(dir string) error {
	for pause, deadline := 200*time.Microsecond, time.Now().Add(30*time.Second); ; pause = min(2*pause, 50*time.Millisecond) {
		err := unix.Rmdir(dir)
		if err == nil || err == unix.ENOENT {
			return nil
		}
		if err != unix.EBUSY || time.Now().After(deadline) {
			return &fs.PathError{Op: "remove the cgroup", Path: dir, Err: err}
		}
		// Listing a cgroup is slow, and most have just the one that the guest agent made.
		if unix.Rmdir(filepath.Join(dir, likelyChild)) == nil {
			continue
		}
		entries, _ := os.ReadDir(dir)
		for _, entry := range entries {
			if entry.IsDir() {
				_ = removeCgroup(filepath.Join(dir, entry.Name()))
			}
		}
		if unix.Rmdir(dir) == nil {
			return nil
		}
		procs, _ := os.ReadFile(filepath.Join(dir, "cgroup.procs"))
		for field := range strings.FieldsSeq(string(procs)) {
			if pid, _ := strconv.Atoi(field); pid > 1 {
				_ = unix.Kill(pid, unix.SIGKILL)
			}
		}
		time.Sleep(pause)
	}
}

func writeCgroup(dir, name, value string) error {
	path := filepath.Join(dir, name)
	fd, err := unix.Open(path, unix.O_WRONLY|unix.O_CLOEXEC, 0)
	if err == nil {
		_, err = unix.Write(fd, []byte(value))
		_ = unix.Close(fd)
	}
	if err != nil {
		return &fs.PathError{Op: "write " + value + " to", Path: path, Err: err}
	}
	return nil
}
