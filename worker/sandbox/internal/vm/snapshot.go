package vm

import (
	"context"
	"errors"
	"fmt"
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
}

func (s *snapshot) Info() sandbox.Info { return s.info }
func (s *snapshot) Close() error       { return errors.Join(s.entry.Close(), s.image.Close()) }

func (s *snapshot) Fork(ctx context.Context, _ sandbox.ForkOptions) (sandbox.Sandbox, error) {
	ctx, cancel := context.WithTimeout(ctx, forkTimeout)
	defer cancel()
	machine, err := s.vmm.Start(ctx, s.config)
	if err != nil {
		return nil, fmt.Errorf("start %s: %w", s.info.Runtime, err)
	}
	var fork sandbox.Sandbox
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
