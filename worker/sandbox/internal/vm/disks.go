package vm

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	diskFile   = "root.ext4"
	initrdFile = "initrd"
	// largestImage only sizes the filesystem's tables.
	largestImage = 128 << 30
)

// rootDisk turns root into a read-only ext4 image. That needs no privilege and no mount.
func rootDisk(ctx context.Context, h *host.Host, root sandbox.Root) (*cache.Entry, error) {
	return h.Cache.Get(ctx, "disk-"+cache.Digest(root.Digest()), func(dir string) error {
		disk, err := os.Create(filepath.Join(dir, diskFile))
		if err != nil {
			return err
		}
		defer host.CloseFiles(disk)
		tar, fill := io.Pipe()
		defer func() { _ = tar.Close() }()
		go func() { fill.CloseWithError(root.WriteTar(ctx, fill)) }()
		if err := tar2ext4.ConvertTarToExt4(tar, disk, tar2ext4.MaximumDiskSize(largestImage)); err != nil {
			return fmt.Errorf("make the root disk: %w", err)
		}
		return disk.Chmod(0o444) // a jailed VMM runs as another user
	})
}

// initramfs holds the guest agent as init, and the drivers that it loads.
func initramfs(ctx context.Context, h *host.Host, linux *kernel.Kernel, transport []string) (*cache.Entry, error) {
	guest, err := h.Guest()
	if err != nil {
		return nil, err
	}
	modules := append([]string{"virtio_mmio", "virtio_blk", "ext4", "overlay"}, transport...)
	return h.Cache.Get(ctx, "initrd-"+cache.Digest(guest.Digest, linux.Digest, modules), func(dir string) error {
		program, err := os.ReadFile(guest.Path)
		if err != nil {
			return err
		}
		archive, err := linux.Initramfs(map[string][]byte{"init": program}, modules)
		if err != nil {
			return err
		}
		path := filepath.Join(dir, initrdFile)
		return errors.Join(os.WriteFile(path, archive, 0o444), os.Chmod(path, 0o444))
	})
}
