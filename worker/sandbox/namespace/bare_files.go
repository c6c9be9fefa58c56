package namespace

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

// bareFiles is a bare sandbox's writable layer and standard streams. The streams
// are files in memory and not pipes, so that the worker sleeps until the end.
type bareFiles struct {
	scratch int
	streams [3]int
}

func (s *snapshot) newBareFiles(stdin io.Reader) (*bareFiles, error) {
	f := &bareFiles{scratch: -1, streams: [3]int{-1, -1, -1}}
	err := f.mountScratch(s.spec.Limits.Disk, s.runtime.ids.UIDs[0].HostID, s.runtime.ids.GIDs[0].HostID)
	for i := 0; i < len(f.streams) && err == nil; i++ {
		f.streams[i], err = unix.MemfdCreate("stream", unix.MFD_CLOEXEC)
	}
	if err == nil && stdin != nil {
		_, err = io.Copy(io.NewOffsetWriter(descriptor(f.streams[0]), 0), stdin)
	}
	if err != nil {
		f.close()
		return nil, fmt.Errorf("make a sandbox's files: %w", err)
	}
	return f, nil
}

func (f *bareFiles) mountScratch(size int64, uid, gid int) error {
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return err
	}
	defer closeAll(config)
	err = errors.Join(unix.FsconfigSetString(config, "size", strconv.FormatInt(size, 10)),
		unix.FsconfigSetString(config, "nr_inodes", strconv.FormatInt(max(1024, size/8192), 10)), unix.FsconfigCreate(config))
	if err != nil {
		return err
	}
	if f.scratch, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0); err != nil {
		return err
	}
	for _, name := range []string{"upper", "work"} {
		err = errors.Join(err, unix.Mkdirat(f.scratch, name, 0o755), unix.Fchownat(f.scratch, name, uid, gid, 0))
	}
	return errors.Join(err, unix.Fchmodat(f.scratch, "upper", 0o755, 0)) // whatever our umask: it is the root's mode
}

func (f *bareFiles) close() { closeAll(f.scratch, f.streams[0], f.streams[1], f.streams[2]) }

func (f *bareFiles) input() io.Reader {
	return io.NewSectionReader(descriptor(f.streams[0]), 0, math.MaxInt64)
}

// over reports whether stdout or stderr has passed limit.
func (f *bareFiles) over(limit int64) bool {
	return limit > 0 && max(descriptor(f.streams[1]).size(), descriptor(f.streams[2]).size()) > limit
}

func (f *bareFiles) deliver(command *process.Command) error {
	for i, to := range []io.Writer{command.Stdout, command.Stderr} {
		stream := descriptor(f.streams[1+i])
		if size := min(stream.size(), cmp.Or(command.Output, math.MaxInt32)); to != nil && size > 0 {
			if _, err := io.CopyN(to, io.NewSectionReader(stream, 0, size), size); err != nil && err != io.EOF {
				return err
			}
		}
	}
	return nil
}

func (f *bareFiles) full() bool {
	var disk unix.Statfs_t
	return unix.Fstatfs(f.scratch, &disk) == nil && (disk.Bavail*uint64(disk.Bsize) < 1<<20 || disk.Ffree == 0)
}

// written reports whether the writable layer may hold more than the folders down to the workdir.
func (f *bareFiles) written() bool {
	dir, name := f.scratch, "upper"
	for range 16 {
		next, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
		if err != nil {
			return true
		}
		defer closeAll(next)
		var buffer [1024]byte // any two names fit
		n, err := unix.ReadDirent(next, buffer[:])
		if err != nil {
			return true
		}
		_, _, names := unix.ParseDirent(buffer[:n], 2, nil)
		if len(names) != 1 {
			return len(names) > 1
		}
		dir, name = next, names[0]
	}
	return true
}

// descriptor is a file in memory, without an os.File's cost of trying the poller.
type descriptor int

func (d descriptor) WriteAt(p []byte, offset int64) (int, error) {
	n, err := unix.Pwrite(int(d), p, offset)
	return max(n, 0), err
}

func (d descriptor) ReadAt(p []byte, offset int64) (int, error) {
	n, err := unix.Pread(int(d), p, offset)
	if err == nil && n < len(p) {
		err = io.EOF
	}
	return max(n, 0), err
}

func (d descriptor) size() int64 {
	var stat unix.Stat_t
	_ = unix.Fstat(int(d), &stat)
	return stat.Size
}
