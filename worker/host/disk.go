package host

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"syscall"

	"golang.org/x/sys/unix"
)

// DirectorySeed decides the order in which a folder lists its files. Left to chance, each host would have its own.
const DirectorySeed = "726f6c6c-6661-726d-0000-000000000001"

// FormatDisk makes a sparse, empty ext4 file. It has no journal and no backups,
// as it lasts for one sandbox; that leaves little for CopySparse to copy.
func (h *Host) FormatDisk(ctx context.Context, path string, size int64) error {
	mke2fs, err := FindTool("mke2fs")
	if err != nil {
		return err
	}
	if err := errors.Join(os.WriteFile(path, nil, 0o644), os.Truncate(path, size&^4095)); err != nil {
		return err
	}
	err = h.Run(exec.CommandContext(ctx, mke2fs, "-q", "-F", "-t", "ext4", "-b", "4096", "-m", "0", "-I", "256", "-i", "8192", "-G", "1024",
		"-O", "none,extent,flex_bg,dir_index,filetype,ext_attr,large_file,huge_file,dir_nlink,extra_isize,sparse_super,sparse_super2,uninit_bg",
		"-E", "lazy_itable_init=1,num_backup_sb=0,root_owner=0:0,hash_seed="+DirectorySeed, path))
	if err != nil {
		return fmt.Errorf("format a scratch disk with mke2fs: %w", err)
	}
	return PunchZeros(path)
}

// CopySparse copies the file at path into to, keeping its holes.
func CopySparse(to *os.File, path string) error {
	from, err := os.Open(path)
	if err != nil {
		return err
	}
	defer CloseFiles(from)
	size, err := eachExtent(from, func(start, end int64) error {
		buffer := make([]byte, min(end-start, 256<<10))
		_, err := io.CopyBuffer(io.NewOffsetWriter(to, start), io.NewSectionReader(from, start, end-start), buffer)
		return err
	})
	return errors.Join(err, to.Truncate(size))
}

// PunchZeros turns a file's runs of zero pages into holes, where the filesystem can.
func PunchZeros(path string) error {
	const page = 4096
	f, err := os.OpenFile(path, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer CloseFiles(f)
	buffer, zeros := make([]byte, 256*page), make([]byte, page)
	_, err = eachExtent(f, func(start, end int64) error {
		hole := start
		punchTo := func(at int64) {
			if at > hole {
				_ = unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, hole, at-hole)
			}
		}
		for at := start; at < end; {
			chunk := buffer[:min(end-at, int64(len(buffer)))]
			if _, err := f.ReadAt(chunk, at); err != nil {
				return err
			}
			for ; len(chunk) > 0; chunk, at = chunk[min(page, len(chunk)):], at+page {
				if !bytes.HasPrefix(chunk, zeros) {
					punchTo(at)
					hole = at + page
				}
			}
		}
		punchTo(end)
		return nil
	})
	return err
}

// eachExtent visits the parts of f that hold data, and returns its size.
func eachExtent(f *os.File, visit func(start, end int64) error) (int64, error) {
	for end := int64(0); ; {
		start, err := f.Seek(end, unix.SEEK_DATA)
		if errors.Is(err, unix.ENXIO) {
			return f.Seek(0, io.SeekEnd)
		}
		if err == nil {
			end, err = f.Seek(start, unix.SEEK_HOLE)
		}
		if err == nil {
			err = visit(start, end)
		}
		if err != nil {
			return 0, err
		}
	}
}

// DiskAvailable is the room on the disk under dir. Where that cannot be read, there is plenty.
func DiskAvailable(dir string) int64 {
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) != nil || disk.Blocks == 0 {
		return unlimited
	}
	return int64(disk.Bavail) * disk.Bsize
}

// Allocated is what a sparse file takes of its disk, from its Stat. One that is gone takes nothing.
func Allocated(info fs.FileInfo, gone error) int64 {
	if gone != nil {
		return 0
	}
	return info.Sys().(*syscall.Stat_t).Blocks * 512
}

// TempFile returns a file in RunDir that has no name, so it goes when it is closed.
func (h *Host) TempFile() (*os.File, error) {
	f, err := os.CreateTemp(h.RunDir, "")
	if err != nil {
		return nil, err
	}
	return f, os.Remove(f.Name())
}
