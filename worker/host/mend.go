package host

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// Mend makes RunDir again if someone has deleted it, as they do when they clear the user's caches.
func (h *Host) Mend() error {
	h.mending.Lock()
	defer h.mending.Unlock()
	held, err := h.runLock.Stat()
	if err != nil {
		return err // it is closed
	} else if now, err := os.Stat(h.RunDir); err == nil && os.SameFile(held, now) {
		return nil
	}
	var lock *os.File
	if err = os.MkdirAll(h.RunDir, 0o700); err == nil {
		lock, err = lockDir(h.RunDir, unix.LOCK_EX)
	}
	if err != nil {
		return fmt.Errorf("the worker's folder was deleted, and cannot be made again: %w", err)
	}
	CloseFiles(h.runLock)
	h.runLock = lock
	for _, dir := range h.Cgroups().roots() {
		err = errors.Join(err, record(h.RunDir, dir))
	}
	return err
}

// Check says why this host can build nothing at present, whatever the job.
func (h *Host) Check() error { return cmp.Or(h.Mend(), h.Cache.Check(), h.DiskFull()) }

// roots are the cgroups that a sweep must remove.
func (c *Cgroups) roots() []string {
	dirs := append(slices.Collect(maps.Values(c.folders)), c.Unified)
	if c.ranks != nil {
		dirs = append(dirs, c.ranks.urgent.folders["cpu"])
	}
	return slices.DeleteFunc(dirs, func(dir string) bool { return dir == "" })
}
