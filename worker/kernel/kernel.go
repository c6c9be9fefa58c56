// Package kernel provides the Linux kernel that microVMs boot.
package kernel

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/host"
)

const (
	elfFile    = "vmlinux"
	digestFile = "digest.json"
	// suite has Linux 6.1, which boots under every QEMU from 7.2 on.
	suite = "bookworm"
)

// Source names a kernel. The zero value is Debian's cloud kernel.
type Source struct {
	// Path is a vmlinux or bzImage. Modules is the folder of its modules, if it
	// needs any; for /boot/vmlinuz-VERSION that defaults to /lib/modules/VERSION.
	Path, Modules string
}

// Kernel is an unpacked kernel, held in the cache.
type Kernel struct {
	// Path is its ELF file.
	Path    string
	Digest  string
	modules string
	entry   *cache.Entry
}

// Close lets the cache evict it.
func (k *Kernel) Close() error { return k.entry.Close() }

// Open returns the kernel, fetching and unpacking it on first use.
func (s Source) Open(ctx context.Context, h *host.Host) (*Kernel, error) {
	name, build := "kernel-"+suite, func(dir string) error { return fetchDebian(ctx, h, dir) }
	if s.Path != "" {
		digest, err := host.FileDigest(s.Path)
		if err != nil {
			return nil, fmt.Errorf("read the guest kernel: %w", err)
		}
		name, build = "kernel-"+digest, func(dir string) error { return install(s.Path, dir) }
		if version, ok := strings.CutPrefix(filepath.Base(s.Path), "vmlinuz-"); ok && s.Modules == "" {
			s.Modules = filepath.Join("/lib/modules", version)
		}
	}
	entry, err := h.Cache.Get(ctx, name, build)
	if err != nil {
		return nil, fmt.Errorf("prepare the guest kernel: %w", err)
	}
	k := &Kernel{Path: filepath.Join(entry.Path, elfFile), modules: s.Modules, entry: entry}
	if err := entry.ReadJSON(digestFile, &k.Digest); err != nil {
		return nil, err
	}
	if s.Path == "" {
		k.modules = entry.Path
	} else {
		k.Digest = cache.Digest(k.Digest, s.Modules)
	}
	return k, nil
}

// install unpacks the kernel at path into dir.
func install(path, dir string) error {
	image, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if image, err = toELF(image); err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	elf := filepath.Join(dir, elfFile)
	if err := errors.Join(os.WriteFile(elf, image, 0o444), os.Chmod(elf, 0o444)); err != nil {
		return err
	}
	digest, err := host.FileDigest(elf)
	return errors.Join(err, cache.WriteJSON(dir, digestFile, digest))
}

func fetchDebian(ctx context.Context, h *host.Host, dir string) error {
	h.Notice("fetching Debian's cloud kernel (first use only)")
	tree := filepath.Join(dir, "tree")
	if err := h.Mmdebstrap(ctx, nil, "--mode=chrootless", "--variant=extract", "--include=linux-image-cloud-amd64", suite, tree); err != nil {
		return err
	}
	images, _ := filepath.Glob(filepath.Join(tree, "boot/vmlinuz-*"))
	if len(images) != 1 {
		return fmt.Errorf("the kernel package holds %d kernels", len(images))
	}
	err := filepath.WalkDir(tree, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && moduleName(path) != "" {
			err = os.Rename(path, filepath.Join(dir, entry.Name()))
		}
		return err
	})
	return errors.Join(err, install(images[0], dir), os.RemoveAll(tree))
}

// Check reports a named kernel or folder that is not there.
func (s Source) Check() error {
	if s.Path == "" && s.Modules != "" {
		return errors.New("--kernel-modules goes with --kernel")
	}
	for _, path := range []string{s.Path, s.Modules} {
		if _, err := os.Stat(path); path != "" && err != nil {
			return fmt.Errorf("find the guest kernel: %w", err)
		}
	}
	return nil
}
