package guest

import (
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"io"
	"maps"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Bounds on a look at the files.
const (
	maxScanned   = 50_000
	maxScanDepth = 64
	maxScanPath  = 1024
	maxChanges   = 4096
	maxText      = 64 << 10
	maxTextKept  = 4 << 20 // of what was laid
	maxTextSent  = 1 << 20
	maxHashed    = 256 << 20
	maxScanTime  = 5 * time.Second
)

const nobody = 65534

// stamp differs whenever a file has been written.
type stamp struct {
	device, inode           uint64
	size, modified, changed int64
	mode, uid               uint32
}

func stampOf(s *unix.Stat_t) stamp {
	return stamp{s.Dev, s.Ino, s.Size, s.Mtim.Nano(), s.Ctim.Nano(), s.Mode, s.Uid}
}

func (s stamp) is(kind uint32) bool { return s.mode&unix.S_IFMT == kind }
func (s stamp) hasContent() bool    { return s.is(unix.S_IFREG) || s.is(unix.S_IFLNK) }

// survey is the writable layer at one time.
type survey struct {
	stamps map[string]stamp
	// contents holds small files, for diffs.
	contents map[string][]byte
	partial  bool
	deadline time.Time
}

func (a *agent) survey() *survey {
	s := &survey{stamps: map[string]stamp{}, deadline: time.Now().Add(maxScanTime)}
	if root, err := a.upper.Open("."); err == nil {
		s.walk(root, "", 0)
	}
	return s
}

func (s *survey) walk(dir *os.File, prefix string, depth int) {
	defer func() { _ = dir.Close() }()
	fd := int(dir.Fd())
	for {
		names, err := dir.Readdirnames(1024)
		for _, name := range names {
			var stat unix.Stat_t
			if len(s.stamps) >= maxScanned || depth > maxScanDepth || len(prefix) > maxScanPath || time.Now().After(s.deadline) {
				s.partial = true
				return
			} else if unix.Fstatat(fd, name, &stat, unix.AT_SYMLINK_NOFOLLOW) != nil {
				continue
			}
			if s.stamps[prefix+name] = stampOf(&stat); stat.Mode&unix.S_IFMT != unix.S_IFDIR {
				continue
			}
			if child, err := unix.Openat(fd, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); err == nil {
				s.walk(os.NewFile(uintptr(child), name), prefix+name+"/", depth+1)
			}
		}
		if err != nil {
			return
		}
	}
}

// markFiles notes what an agent is given, unless that has been done.
func (a *agent) markFiles() {
	if a.given.Load() != nil {
		return
	}
	s, room := a.survey(), int64(maxTextKept)
	s.contents = map[string][]byte{}
	for _, name := range slices.Sorted(maps.Keys(s.stamps)) {
		if file := s.stamps[name]; file.hasContent() && file.size <= min(room, maxText) && time.Now().Before(s.deadline) {
			s.contents[name], _ = readContent(a.upper, name, file, maxText)
			room -= file.size
		}
	}
	a.given.Store(s)
}

// readContent returns a file's digest and, if it is small, its content. A link's is its target.
func readContent(root *os.Root, name string, file stamp, limit int64) (small []byte, digest string) {
	var content io.Reader
	if file.size > limit {
		return nil, ""
	} else if file.is(unix.S_IFLNK) {
		target, _ := root.Readlink(name)
		content = strings.NewReader(target)
	} else if f, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0); err == nil {
		defer func() { _ = f.Close() }()
		if info, err := f.Stat(); err != nil || !info.Mode().IsRegular() {
			return nil, ""
		}
		content = io.LimitReader(f, file.size)
	} else {
		return nil, ""
	}
	hash, kept := sha256.New(), bytes.NewBuffer([]byte{})
	if file.size <= maxText {
		content = io.TeeReader(content, kept)
	}
	if _, err := io.Copy(hash, content); err != nil {
		return nil, ""
	} else if file.size <= maxText {
		small = kept.Bytes()
	}
	return small, hex.EncodeToString(hash.Sum(nil))
}
