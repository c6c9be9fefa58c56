//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/replay"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

// replayHosts opens each runtime when a row first names it, since a farm's rows may name several.
type replayHosts struct {
	dir      home.Dir
	flags    hostFlags
	compiled datasets.Compiled
	gateway  *egress.Gateway
	notice   func(string)
	// stateDir has a copy of what the job's tags meant, as the folder of results must not be written to.
	stateDir string

	mu    sync.Mutex
	hosts map[replayHostKey]openedHost
}

type replayHostKey struct {
	runtime string
	floor   tasks.Isolation
}

type openedHost struct {
	*host
	err error
}

func openReplayHosts(dir home.Dir, flags hostFlags, compiled datasets.Compiled, folder string, network bool, notice func(string)) (_ *replayHosts, err error) {
	compiled.Manifest = new(*compiled.Manifest)
	compiled.Manifest.Agent = replay.WithoutKeys(compiled.Manifest.Agent, network)
	h := &replayHosts{dir: dir, flags: flags, compiled: compiled, notice: notice, hosts: map[replayHostKey]openedHost{}}
	if h.gateway, err = flags.network.open(compiled, notice); err != nil {
		return nil, err
	}
	h.flags.network.secrets = nil // the gateway has taken them, and builds need none
	if pins := filepath.Join((&outDir{path: folder}).hostDir(), "pins"); !isMissing(pins) {
		if h.stateDir, err = os.MkdirTemp("", "rollfarm-replay-"); err != nil {
			return nil, err
		}
		if err := os.CopyFS(filepath.Join(h.stateDir, "pins"), os.DirFS(pins)); err != nil {
			notice(fmt.Sprintf("warning: cannot read what the job's image tags meant, so they are resolved again: %v", err))
		}
	}
	return h, nil
}

func (h *replayHosts) runner(ctx context.Context, runtime string, floor tasks.Isolation) (*worker.Runner, error) {
	if runtime == replay.NoSandbox {
		return &worker.Runner{Blobs: h.dir.Blobs(), Egress: h.gateway}, nil
	}
	flags := h.flags
	if flags.runtime == runtimes.Auto {
		flags.runtime = runtime
	}
	key := replayHostKey{flags.runtime, floor}
	h.mu.Lock()
	defer h.mu.Unlock()
	opened, known := h.hosts[key]
	if !known {
		compiled := withAgent(h.compiled, tasks.AgentNop)
		compiled.Manifest.Isolation = floor
		if opened.host, opened.err = openHost(ctx, h.dir, flags, compiled, h.stateDir, h.notice); opened.err == nil {
			opened.runner.Egress = h.gateway
			for _, other := range h.hosts {
				if other.err == nil {
					opened.runner.Admission = other.runner.Admission // they share the memory
				}
			}
		}
		h.hosts[key] = opened
	}
	if opened.err != nil {
		return nil, opened.err
	}
	return opened.runner, nil
}

func (h *replayHosts) close() {
	var err error
	for _, opened := range h.hosts {
		if opened.err == nil {
			err = errors.Join(err, opened.Close())
		}
	}
	if err = errors.Join(err, os.RemoveAll(h.stateDir)); err != nil {
		h.notice("warning: clean up the host: " + err.Error())
	}
}
