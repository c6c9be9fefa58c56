// Package ready keeps one fork of a snapshot started ahead of need. That is no
// more work than starting it on demand, and it is done while others run.
package ready

import (
	"context"
	"errors"
	"sync"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// Keep wraps a snapshot whose forks come from package remote, are slow to start, and are the same
// whatever their options, Live apart.
func Keep(inner sandbox.Snapshot) sandbox.Snapshot {
	return KeepKinds(inner, func(options sandbox.ForkOptions) (sandbox.ForkOptions, bool) {
		return sandbox.ForkOptions{}, !options.Live
	})
}

// KeepKinds keeps a fork for each set of options that sort returns with true.
func KeepKinds(inner sandbox.Snapshot, sort func(sandbox.ForkOptions) (sandbox.ForkOptions, bool)) sandbox.Snapshot {
	ctx, cancel := context.WithCancel(context.Background())
	return &snapshot{Snapshot: inner, sort: sort, ctx: ctx, cancel: cancel, spares: map[kind]chan sandbox.Sandbox{}}
}

// kind is what sets spares apart. An urgent fork is in another cgroup.
type kind struct {
	options sandbox.ForkOptions
	urgent  bool
}

type snapshot struct {
	sandbox.Snapshot
	sort   func(sandbox.ForkOptions) (sandbox.ForkOptions, bool)
	ctx    context.Context
	cancel context.CancelFunc
	starts sync.WaitGroup

	mu sync.Mutex
	// A spare will yield a fork, or nil if that failed.
	spares map[kind]chan sandbox.Sandbox
}

func (s *snapshot) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	sorted, kept := s.sort(options)
	if options.OnDemand || !kept {
		return s.Snapshot.Fork(ctx, options)
	}
	if spare := s.replaceSpare(kind{sorted, host.IsUrgent(ctx)}); spare != nil {
		select {
		case fork := <-spare:
			// It may have been killed while it waited, which must not count against a rollout.
			if fork != nil && answers(ctx, fork) {
				return fork, nil
			}
		case <-ctx.Done():
			s.starts.Go(func() { _ = discard(spare) })
			return nil, ctx.Err()
		}
	}
	return s.Snapshot.Fork(ctx, options)
}

// replaceSpare returns the spare, if there is one, and starts the next.
func (s *snapshot) replaceSpare(k kind) (taken chan sandbox.Sandbox) {
	s.mu.Lock()
	defer s.mu.Unlock()
	// Many snapshots, such as those of builds, are forked only once.
	if _, asked := s.spares[k]; !asked {
		s.spares[k] = nil
		return nil
	}
	next := make(chan sandbox.Sandbox, 1)
	taken, s.spares[k] = s.spares[k], next
	ctx := s.ctx
	if k.urgent {
		ctx = host.Urgently(ctx)
	}
	s.starts.Go(func() {
		defer close(next) // whoever takes it will meet the same failure, and report it
		if fork, err := s.Snapshot.Fork(ctx, k.options); err == nil && answers(s.ctx, fork) {
			next <- fork
		}
	})
	return taken
}

// answers destroys a fork that does not.
func answers(ctx context.Context, fork sandbox.Sandbox) bool {
	if fork.(interface{ Ping(context.Context) error }).Ping(ctx) != nil {
		_ = fork.Destroy()
		return false
	}
	return true
}

func discard(spare chan sandbox.Sandbox) error {
	if fork := <-spare; fork != nil {
		return fork.Destroy()
	}
	return nil
}

func (s *snapshot) Close() (err error) {
	s.cancel()
	s.starts.Wait()
	for _, spare := range s.spares {
		if spare != nil {
			err = errors.Join(err, discard(spare))
		}
	}
	return errors.Join(err, s.Snapshot.Close())
}
