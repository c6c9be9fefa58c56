package guest

import (
	"math"
	"os"

	"golang.org/x/sys/unix"
)

const (
	// leastFileSize is charged for an empty file, so that a limit on bytes also bounds their number.
	leastFileSize = 4096
	// deepestFolder is as deep as a path can name.
	deepestFolder = unix.PathMax / 2
)

// diskTally adds up the space that files take.
type diskTally struct {
	bytes int64
	// counted has the inodes that may be met again.
	counted map[uint64]bool
}

// diskUsage measures a sandbox's writable layer, with the removed files that its processes hold open.
func diskUsage(upper *os.Root) int64 {
	t := diskTally{counted: map[uint64]bool{}}
	if dir, err := upper.Open("."); err == nil {
		t.walk(dir, 0)
	}
	for _, pid := range numberedEntries("/proc") {
		for _, fd := range numberedEntries("/proc/" + pid + "/fd") {
			path := "/proc/" + pid + "/fd/" + fd
			var stat unix.Stat_t
			var system unix.Statfs_t
			if unix.Stat(path, &stat) == nil && stat.Nlink == 0 &&
				unix.Statfs(path, &system) == nil && system.Type == unix.OVERLAYFS_SUPER_MAGIC {
				t.add(&stat)
			}
		}
	}
	return t.bytes
}

func (t *diskTally) walk(dir *os.File, depth int) {
	defer func() { _ = dir.Close() }()
	if depth > deepestFolder {
		t.bytes = max(t.bytes, math.MaxInt64/4) // anything may be hidden there
		return
	}
	fd := int(dir.Fd())
	for {
		names, err := dir.Readdirnames(1024)
		for _, name := range names {
			var stat unix.Stat_t
			if unix.Fstatat(fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil {
				continue
			}
			if t.add(&stat); stat.Mode&unix.S_IFMT != unix.S_IFDIR {
				continue
			}
			if child, err := unix.Openat(fd, name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err == nil {
				t.walk(os.NewFile(uintptr(child), name), depth+1)
			}
		}
		if err != nil {
			return
		}
	}
}

func (t *diskTally) add(stat *unix.Stat_t) {
	if t.counted[stat.Ino] {
		return
	}
	if stat.Nlink != 1 {
		t.counted[stat.Ino] = true
	}
	t.bytes += max(stat.Blocks*512, leastFileSize)
}
