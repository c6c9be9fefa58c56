// Package host is what the runtimes share on one machine: the cache, the guest
// program, and the means to leave nothing behind when the worker dies.
package host

import (
	"crypto/rand"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/home"
)

// Host is one worker's hold on the machine.
type Host struct {
	Cache *cache.Cache
	// RunDir is for files that must not outlive this worker. If it is killed,
	// the next Open removes them.
	RunDir string
	// Notice tells the user of slow work. It is safe for concurrent use.
	Notice func(string)
	// Guest returns the guest program.
	Guest func() (Program, error)
	// Cgroups returns this worker's cgroups, made on first use.
	Cgroups func() *Cgroups

	// mending guards runLock.
	mending sync.Mutex
	runLock *os.File
	keeper  keeper
}

// Program is an executable on the host.
type Program struct{ Path, Digest string }

// Open claims a folder in dir, and clears up after workers that died.
func Open(dir home.Dir, notice func(string)) (*Host, error) {
	h := &Host{Cache: dir.Cache(), Notice: notice, Guest: sync.OnceValues(findGuest)}
	h.Cache.Remove = h.removeAsSandboxRoot
	h.Cgroups = sync.OnceValue(func() *Cgroups { return openCgroups(h.RunDir) })
	if err := h.claim(dir.Path("run")); err != nil {
		return nil, fmt.Errorf("make a folder for this run: %w", err)
	}
	return h, nil
}

func (h *Host) claim(runs string) error {
	if err := os.MkdirAll(runs, 0o700); err != nil {
		return err
	}
	// Held throughout, so that nobody sweeps a folder that is made but not yet locked.
	all, err := lockDir(runs, unix.LOCK_EX)
	if err != nil {
		return err
	}
	defer func() { _ = all.Close() }()
	others, _ := filepath.Glob(filepath.Join(runs, "*"))
	for _, other := range others {
		if lock, err := lockDir(other, unix.LOCK_EX|unix.LOCK_NB); err == nil {
			_ = h.sweep(other)
			_ = lock.Close()
		}
	}
	h.RunDir = filepath.Join(runs, NewID())
	if err := os.Mkdir(h.RunDir, 0o700); err != nil {
		return err
	}
	h.runLock, err = lockDir(h.RunDir, unix.LOCK_EX)
	return err
}

// Close ends every process that Start started, and removes RunDir and the cgroups.
func (h *Host) Close() error {
	h.keeper.stop()
	_ = h.Mend() // or a deleted record would leave the cgroups
	h.mending.Lock()
	defer h.mending.Unlock()
	return errors.Join(h.sweep(h.RunDir), h.runLock.Close())
}

func (h *Host) sweep(runDir string) error {
	if err := removeRecordedCgroups(runDir); err != nil {
		return err // the record stays, for the next try
	}
	return h.RemoveAll(runDir)
}

// RemoveAll removes a folder, also if it holds what sandboxes wrote.
func (h *Host) RemoveAll(dir string) error {
	if os.RemoveAll(dir) == nil {
		return nil
	}
	return h.removeAsSandboxRoot(dir)
}

func lockDir(path string, how int) (*os.File, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	if err := unix.Flock(int(f.Fd()), how); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}

// NewID returns a short random name.
func NewID() string {
	var id [6]byte
	_, _ = rand.Read(id[:])
	return hex.EncodeToString(id[:])
}

// DiskFull returns an error when the disk under RunDir has next to no room.
// Sandboxes' disks are sparse files there, so a failure inside one is then not its own.
func (h *Host) DiskFull() error {
	var disk unix.Statfs_t
	if unix.Statfs(h.RunDir, &disk) == nil && disk.Bavail*uint64(disk.Bsize) < 32<<20 {
		return fmt.Errorf("the host's disk under %s is full; free some space", h.RunDir)
	}
	return nil
}

// FindTool looks for a system program, also in the sbin folders that an ordinary user's PATH lacks.
func FindTool(name string) (string, error) {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return filepath.Abs(path)
		}
	}
	return "", fmt.Errorf("%s is not installed", name)
}

func findGuest() (Program, error) {
	const name = "rollfarm-guest"
	path := os.Getenv("ROLLFARM_GUEST")
	if path == "" {
		self, _ := os.Executable()
		path = filepath.Join(filepath.Dir(self), name)
		if onPath, err := exec.LookPath(name); err == nil && unix.Access(path, unix.R_OK) != nil {
			path = onPath
		}
	}
	digest, err := FileDigest(path)
	if err != nil {
		return Program{}, fmt.Errorf("%s must stand beside rollfarm, or be named by ROLLFARM_GUEST: %w", name, err)
	}
	path, err = filepath.Abs(path)
	return Program{Path: path, Digest: digest}, err
}

// FileDigest returns the SHA-256 of a file, in hex.
func FileDigest(path string) (string, error) {
	f, err := os.Open(path)
	if err != nil {
		return "", err
	}
	defer func() { _ = f.Close() }()
	hash := sha256.New()
	_, err = io.Copy(hash, f)
	return hex.EncodeToString(hash.Sum(nil)), err
}
