// Package gvisor isolates with gVisor's kernel in user space, and forks by checkpoint and restore.
package gvisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/live"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/ready"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/trial"
)

const (
	name     = "gvisor"
	infoFile = "info.json"
)

// Runtime is the gvisor sandbox.Runtime.
type Runtime struct {
	host           *host.Host
	runsc, version string
	probed         sync.Once
	health         sandbox.Health

	searched sync.Once
	// losesPolledSockets says that a checkpoint fails, and ends the sandbox, while epoll watches a TCP socket.
	losesPolledSockets bool
}

// New returns the runtime. It starts nothing yet.
func New(h *host.Host) *Runtime { return &Runtime{host: h} }

// Probe implements sandbox.Runtime.
func (r *Runtime) Probe(ctx context.Context) sandbox.Health {
	r.probed.Do(func() {
		r.health = sandbox.Health{Runtime: name, Isolation: tasks.IsolationGVisor}
		if r.health.Problem, r.health.Fix = r.probe(ctx); r.health.Problem != "" {
			return
		}
		r.health.Notes = []string{
			"sandboxes keep their files in the host's memory, up to limits.disk, and limits.disk_rate does not apply",
			"forks and system calls are slow; where its weaker isolation will do, --runtime namespace is much faster",
		}
		if cgroups := r.host.Cgroups(); !cgroups.Controls("cpu") || !cgroups.Controls("memory") {
			r.health.Notes = append(r.health.Notes, "without cgroups, limits.cpus is not enforced, and limits.memory only by a check every 50 ms")
		}
	})
	return r.health
}

func (r *Runtime) probe(ctx context.Context) (problem, fix string) {
	var err error
	if r.runsc, err = host.FindTool("runsc"); err != nil {
		return err.Error(), "sudo apt-get install runsc"
	}
	if os.Geteuid() != 0 {
		return "runsc restores checkpoints only for root", "run rollfarm with sudo"
	}
	guest, err := r.host.Guest()
	if err != nil {
		return err.Error(), "make build"
	}
	version, _ := exec.CommandContext(ctx, r.runsc, "--version").Output()
	r.version = string(version)
	err = trial.Once(ctx, r.host.Cache, cache.Digest(r.version, guest.Digest, host.Class()), func(string) error {
		return trial.Fork(ctx, r.snapshot, sandbox.ForkOptions{})
	})
	if err != nil {
		return "a trial sandbox failed: " + err.Error(), ""
	}
	return "", ""
}

// Snapshot implements sandbox.Runtime.
func (r *Runtime) Snapshot(ctx context.Context, spec sandbox.Spec) (sandbox.Snapshot, error) {
	if err := r.Probe(ctx).Err(); err != nil {
		return nil, err
	}
	return r.snapshot(ctx, spec)
}

func (r *Runtime) snapshot(ctx context.Context, spec sandbox.Spec) (sandbox.Snapshot, error) {
	guest, err := r.host.Guest()
	if err != nil {
		return nil, err
	}
	// gVisor shows files with the owners that they have on the host.
	tree, err := r.host.Tree(ctx, host.ContiguousIDs(0), spec.Root.Digest(), spec.Root.WriteTar)
	if err != nil {
		return nil, err
	}
	s := &snapshot{runtime: r, tree: tree, limits: spec.Limits}
	// A checkpoint names the image's files by inode, so it goes with this very copy of them.
	copyID, err := os.Stat(filepath.Join(tree.Path, "mnt"))
	if err != nil {
		return nil, errors.Join(err, tree.Close())
	}
	digest := remote.Digest(name, spec, r.version, guest.Digest, host.Class())
	s.entry, err = r.host.Cache.Get(ctx, "snapshot-"+cache.Digest(digest, tree.Path, copyID.ModTime()), func(dir string) error { return s.build(ctx, dir, guest, spec) })
	if err == nil {
		err = s.entry.ReadJSON(infoFile, &s.info)
	}
	if err != nil {
		return nil, errors.Join(err, tree.Close())
	}
	s.info.Runtime, s.info.Digest, s.info.CapturesMemory = name, "sha256:"+digest, true
	return ready.Keep(s), nil
}

type snapshot struct {
	runtime     *Runtime
	tree, entry *cache.Entry
	limits      tasks.Limits
	info        sandbox.Info
}

func (s *snapshot) Info() sandbox.Info { return s.info }
func (s *snapshot) Close() error       { return errors.Join(s.entry.Close(), s.tree.Close()) }

func (s *snapshot) build(ctx context.Context, dir string, guest host.Program, spec sandbox.Spec) error {
	if err := writeBundle(dir, guest, filepath.Join(s.tree.Path, "root"), spec.Limits); err != nil {
		return err
	}
	m, err := s.start(ctx, "run", "--bundle", dir)
	if err != nil {
		return err
	}
	info, err := remote.Prepare(ctx, m.stream, spec)
	if err == nil {
		_, err = remote.Greet(ctx, m.stream, wire.Hello{Rehearse: true})
	}
	if err == nil {
		err = m.Save(ctx, dir)
	}
	if err = errors.Join(err, m.Destroy()); errors.As(err, new(*sandbox.BuildError)) {
		return err
	} else if err != nil {
		return m.Explain(fmt.Errorf("take a gVisor checkpoint: %w", err))
	}
	return errors.Join(inflateCheckpoint(filepath.Join(dir, checkpointFile)), cache.WriteJSON(dir, infoFile, info))
}

// restore starts from the checkpoint in dir, or from the snapshot's own.
func (s *snapshot) restore(ctx context.Context, dir string) (live.Machine, error) {
	m, err := s.start(ctx, "restore", "--bundle", s.entry.Path, "--image-path", cmp.Or(dir, s.entry.Path))
	if err != nil {
		return nil, err
	}
	return m, nil
}

func (s *snapshot) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	if options.Live {
		return (&live.Base{Host: s.runtime.host, Info: s.info, Start: s.restore, Check: s.runtime.checkSockets}).Fork(ctx)
	}
	m, err := s.restore(ctx, "")
	if err != nil {
		return nil, err
	}
	fork, err := remote.Connect(ctx, m.Stream(), m, s.info)
	if err != nil {
		return nil, m.Explain(fmt.Errorf("restore a gVisor checkpoint: %w", err))
	}
	return fork, nil
}
