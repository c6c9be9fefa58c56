package cache

import (
	"os"

	"golang.org/x/sys/unix"
)

// syncFileSystem flushes all file systems, since macOS has no syncfs.
func syncFileSystem(*os.File) error { return unix.Sync() }
