//go:build linux

package main

import (
	"context"
	"path/filepath"
	"sync"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
)

// lazyTemporal starts at the first call of get. Both get and close may be called again.
type lazyTemporal struct {
	get   func() (*embedded.Temporal, error)
	close func()
	// early says that it began in a folder with nothing to salvage.
	early bool
}

// newLazyTemporal gives the server a head start where it can, since nothing else of a run takes as long to start.
func newLazyTemporal(ctx context.Context, serversDir string, kept *cache.Cache) lazyTemporal {
	var (
		once   sync.Once
		server *embedded.Temporal
		err    error
	)
	t := lazyTemporal{early: isMissing(serversDir) && checkRoom(filepath.Dir(serversDir)) == nil}
	t.get = func() (*embedded.Temporal, error) {
		once.Do(func() {
			dir := filepath.Join(serversDir, "temporal")
			embedded.SeedTemporal(ctx, dir, kept)
			server, err = embedded.StartTemporal(ctx, dir)
		})
		return server, err
	}
	t.close = sync.OnceFunc(func() {
		once.Do(func() { err = context.Canceled }) // it waits for a start that is under way, and rules out a later one
		if err == nil {
			server.Close()
		}
	})
	if t.early {
		go func() { _, _ = t.get() }()
	}
	return t
}
