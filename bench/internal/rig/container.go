package rig

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
)

// ErrMissing marks a peer that cannot run on this host, and is left out.
var ErrMissing = errors.New("not measured")

// ImageRoot unpacks the default image for peers, which must not write to it. It needs root.
func (h *Host) ImageRoot(ctx context.Context) (path string, release func(), err error) {
	if os.Geteuid() != 0 {
		return "", nil, fmt.Errorf("%w: peers that use the sandbox's image need root", ErrMissing)
	}
	root, err := (&image.Store{Host: h.Host}).Open(ctx, tasks.Image{})
	if err != nil {
		return "", nil, err
	}
	tree, err := h.Tree(ctx, host.ContiguousIDs(0), root.Digest(), root.WriteTar)
	if err != nil {
		return "", nil, err
	}
	return filepath.Join(tree.Path, "root"), func() { _ = tree.Close() }, nil
}

// Cold makes a command that runs in a new container.
type Cold func(context.Context) *exec.Cmd

// Runc runs argv with `runc run` on a read-only root, with runc's default configuration.
func Runc(ctx context.Context, scratch, root string, argv ...string) (Cold, error) {
	return container(ctx, "runc", nil, scratch, root, argv)
}

// Runsc is like Runc for gVisor, which is spared a network and cgroups.
func Runsc(ctx context.Context, scratch, root string, argv ...string) (Cold, error) {
	return container(ctx, "runsc", []string{"--network=none", "--ignore-cgroups"}, scratch, root, argv)
}

func container(ctx context.Context, name string, flags []string, scratch, root string, argv []string) (Cold, error) {
	tool, err := findPeer(name)
	if err != nil {
		return nil, err
	}
	bundle, err := os.MkdirTemp(scratch, name)
	if err != nil {
		return nil, err
	}
	if _, _, err := Output(Command(ctx, tool, "spec", "--bundle", bundle)); err != nil {
		return nil, err
	}
	var spec specs.Spec
	path := filepath.Join(bundle, "config.json")
	text, err := os.ReadFile(path)
	if err = errors.Join(err, json.Unmarshal(text, &spec)); err != nil {
		return nil, fmt.Errorf("read what `%s spec` wrote: %w", name, err)
	}
	spec.Root, spec.Process.Args, spec.Process.Terminal = &specs.Root{Path: root, Readonly: true}, argv, false
	text, err = json.Marshal(spec)
	return func(ctx context.Context) *exec.Cmd {
		return Command(ctx, tool, slices.Concat(flags, []string{"--root", filepath.Join(bundle, "state"), "run", "--bundle", bundle, "bench-" + host.NewID()})...)
	}, errors.Join(err, os.WriteFile(path, text, 0o644))
}

// Bubblewrap runs argv with `bwrap` on a read-only root, in all the namespaces that it can make.
func Bubblewrap(root string, argv ...string) (Cold, error) {
	tool, err := findPeer("bwrap")
	args := append([]string{"--unshare-all", "--die-with-parent", "--ro-bind", root, "/", "--proc", "/proc", "--dev", "/dev", "--tmpfs", "/tmp", "--chdir", "/"}, argv...)
	return func(ctx context.Context) *exec.Cmd {
		cmd := Command(ctx, tool, args...)
		cmd.Env = []string{"PATH=/usr/bin:/bin"}
		return cmd
	}, err
}

func findPeer(name string) (string, error) {
	tool, err := host.FindTool(name)
	if err != nil {
		return "", fmt.Errorf("%w: %s is not installed", ErrMissing, name)
	}
	return tool, nil
}
