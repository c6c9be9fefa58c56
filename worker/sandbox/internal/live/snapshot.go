// Package live makes forks that can be captured while they run, for every runtime.
package live

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

// filesName is the one file of a capture without memory.
const filesName = "files.tar"

// Machine is a started sandbox whose guest waits for a Hello.
type Machine interface {
	remote.Machine
	// Stream leads to the guest agent.
	Stream() io.ReadWriteCloser
	// Explain adds what the machine printed to err.
	Explain(err error) error
}

// Saver is the Machine of a runtime whose captures carry memory.
type Saver interface {
	// Save stops the machine for good, and leaves its whole state in dir.
	Save(ctx context.Context, dir string) error
}

// Base is the snapshot that a family of live forks and captures comes from.
type Base struct {
	Host *host.Host
	Info sandbox.Info
	// Start starts a machine from what a Saver left in dir or, if dir is empty,
	// from the snapshot. The machine must outlast the removal of dir.
	Start func(ctx context.Context, dir string) (Machine, error)
	// Check, if set, refuses a sandbox that saving would fail on, and so lose.
	Check func(ctx context.Context, link *remote.Link) error
	// FileLimit bounds the size of a capture without memory.
	FileLimit int64
}

// Fork starts a sandbox that is a sandbox.Capturer.
func (b *Base) Fork(ctx context.Context) (sandbox.Sandbox, error) { return b.fork(ctx, "") }

func (b *Base) fork(ctx context.Context, dir string) (sandbox.Sandbox, error) {
	saved := ""
	if b.Info.CapturesMemory {
		saved = dir
	}
	machine, err := b.Start(ctx, saved)
	if err != nil {
		return nil, err
	}
	link, err := remote.Attach(ctx, machine.Stream(), machine, b.Info, saved != "")
	if err != nil {
		err = errors.Join(err, destroy(machine))
		return nil, machine.Explain(fmt.Errorf("start a %s sandbox: %w", b.Info.Runtime, err))
	}
	if saved != dir {
		if err := restoreFiles(ctx, link, dir); err != nil {
			return nil, errors.Join(fmt.Errorf("restore a capture's files: %w", err), link.Destroy())
		}
	}
	return newFork(ctx, b, machine, link), nil
}

func destroy(machine Machine) error {
	err := machine.Destroy()
	_ = machine.Stream().Close()
	return err
}

func saveFiles(ctx context.Context, link *remote.Link, dir string, limit int64) error {
	files, err := os.Create(filepath.Join(dir, filesName))
	if err != nil {
		return err
	}
	return errors.Join(link.SaveFiles(ctx, limit, files), files.Close())
}

func restoreFiles(ctx context.Context, link *remote.Link, dir string) error {
	files, err := os.Open(filepath.Join(dir, filesName))
	if err != nil {
		return err
	}
	defer host.CloseFiles(files)
	return link.RestoreFiles(ctx, files)
}

// capture is a folder that needs no earlier capture. It lies in RunDir, so it is swept if the worker is killed.
type capture struct {
	base *Base
	dir  string
	info sandbox.Info
}

func (b *Base) newCapture() (*capture, error) {
	if err := b.Host.DiskFull(); err != nil {
		return nil, err
	}
	c := &capture{base: b, dir: filepath.Join(b.Host.RunDir, "capture-"+host.NewID()), info: b.Info}
	// No two captures are alike, so hashing their content would only cost time.
	c.info.Digest = "sha256:" + cache.Digest(b.Info.Digest, rand.Text())
	return c, os.Mkdir(c.dir, 0o700)
}

func (c *capture) measure() {
	entries, _ := os.ReadDir(c.dir)
	for _, entry := range entries {
		if info, err := entry.Info(); err == nil {
			c.info.Size += info.Sys().(*syscall.Stat_t).Blocks * 512
		}
	}
}

func (c *capture) Info() sandbox.Info { return c.info }
func (c *capture) Close() error       { return os.RemoveAll(c.dir) }

func (c *capture) Fork(ctx context.Context, _ sandbox.ForkOptions) (sandbox.Sandbox, error) {
	if _, err := os.Stat(c.dir); err != nil {
		return nil, fmt.Errorf("the capture %s is gone: %w", c.info.Digest, err)
	}
	return c.base.fork(ctx, c.dir)
}
