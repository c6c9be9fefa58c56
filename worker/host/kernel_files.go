package host

import (
	"iter"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// readKernelFile takes fewer calls than os.ReadFile. A file that is gone reads as empty.
func readKernelFile(path string) string {
	fd, err := unix.Open(path, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer func() { _ = unix.Close(fd) }()
	var text []byte
	for buffer := make([]byte, 1024); ; {
		n, _ := unix.Read(fd, buffer)
		if text = append(text, buffer[:max(n, 0)]...); n < len(buffer)/2 {
			return string(text)
		}
	}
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

// ownCgroups yields this process's cgroup in each hierarchy: the v1 controllers, or nil for v2, and the path.
func ownCgroups(root string) iter.Seq2[[]string, string] {
	return func(yield func([]string, string) bool) {
		for line := range strings.Lines(readText(root, "proc/self/cgroup")) {
			fields := strings.SplitN(strings.TrimSpace(line), ":", 3)
			if len(fields) != 3 {
				continue
			}
			var controllers []string
			if fields[1] != "" {
				controllers = strings.Split(fields[1], ",")
			}
			if !yield(controllers, fields[2]) {
				return
			}
		}
	}
}
