package vm

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

const forkTimeout = 10 * time.Minute

type snapshot struct {
	vmm          VMM
	entry, image *cache.Entry
	config       Config
	info         sandbox.Info

	// One VMM is started ahead, so that a fork waits only for its restore.
	mu       sync.Mutex
	spare    Blank
	starting bool
	starts   sync.WaitGroup
}

func (s *snapshot) Info() sandbox.Info { return s.info }

func (s *snapshot) Close() error {
	s.starts.Wait()
	var err error
	if spare := s.takeSpare(); spare != nil {
		err = spare.Destroy()
	}
	return errors.Join(err, s.entry.Close(), s.image.Close())
}

func (s *snapshot) Fork(ctx context.Context, _ sandbox.ForkOptions) (sandbox.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, forkTimeout)
	defer cancel()
	defer s.startSpare()
	if spare := s.takeSpare(); spare != nil {
		if fork, err := s.restore(ctx, spare); err == nil {
			return fork, nil
		} // it may have been killed while it waited
	}
	machine, err := s.vmm.Start(ctx, s.config)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", s.info.Runtime, err)
	}
	return s.restore(ctx, machine)
}

func (s *snapshot) restore(ctx context.Context, machine Blank) (fork sandbox.Sandbox, err error) {
	if err = machine.Restore(ctx); err != nil {
		err = errors.Join(err, machine.Destroy())
	} else {
		fork, err = remote.Connect(ctx, machine.Stream(), machine, s.info)
	}
	if err != nil {
		return nil, machine.Explain(fmt.Errorf("restore a %s microVM: %w", s.info.Runtime, err))
	}
	return fork, nil
}

func (s *snapshot) takeSpare() (spare Blank) {
	s.mu.Lock()
	defer s.mu.Unlock()
	spare, s.spare = s.spare, nil
	return spare
}

func (s *snapshot) startSpare() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.starting || s.spare != nil {
		return
	}
	s.starting = true
	s.starts.Go(func() {
		ctx, cancel := context.WithTimeout(context.Background(), forkTimeout)
		defer cancel()
		spare, _ := s.vmm.Start(ctx, s.config) // the next fork will meet the same failure, and report it
		s.mu.Lock()
		defer s.mu.Unlock()
		s.spare, s.starting = spare, false
	})
}
