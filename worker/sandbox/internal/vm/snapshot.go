package vm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/live"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

const forkTimeout = 10 * time.Minute

type snapshot struct {
	host         *host.Host
	vmm          VMM
	entry, image *cache.Entry
	config       Config
	info         sandbox.Info
}

func (s *snapshot) Info() sandbox.Info { return s.info }
func (s *snapshot) Close() error       { return errors.Join(s.entry.Close(), s.image.Close()) }

func (s *snapshot) Fork(ctx context.Context, options sandbox.ForkOptions) (sandbox.Sandbox, error) {
	if options.Live {
		return (&live.Base{Host: s.host, Info: s.info, Start: s.startLive}).Fork(ctx)
	}
	machine, err := s.restore(ctx, s.config)
	if err != nil {
		return nil, err
	}
	fork, err := remote.Connect(ctx, machine.Stream(), machine, s.info)
	if err != nil {
		return nil, machine.Explain(fmt.Errorf("restore a %s microVM: %w", s.info.Runtime, err))
	}
	if !options.Bare {
		remote.ExpectNoProgram(fork)
	}
	return fork, nil
}

func (s *snapshot) restore(ctx context.Context, config Config) (Instance, error) {
	ctx, cancel := context.WithTimeout(ctx, forkTimeout)
	defer cancel()
	machine, err := s.vmm.Restore(ctx, config)
	if err != nil {
		return nil, fmt.Errorf("restore a %s microVM: %w", s.info.Runtime, err)
	}
	return machine, nil
}

func (s *snapshot) startLive(ctx context.Context, dir string) (live.Machine, error) {
	config := s.config
	if config.Live = true; dir != "" {
		config.Dir, config.Captured = dir, true
	}
	memory, err := os.Open(filepath.Join(config.Dir, MemoryFile))
	if err != nil {
		return nil, err
	}
	machine, err := s.restore(ctx, config)
	if err != nil {
		return nil, errors.Join(err, memory.Close())
	}
	return liveInstance{machine, memory}, nil
}

// liveInstance holds open the memory that it was restored from, whose capture may be closed first.
type liveInstance struct {
	Instance
	memory *os.File
}

func (m liveInstance) Save(ctx context.Context, dir string) error {
	if err := CopyInto(filepath.Join(dir, MemoryFile), m.memory); err != nil {
		return err
	}
	return m.Instance.Save(ctx, dir)
}

func (m liveInstance) Destroy() error {
	host.CloseFiles(m.memory)
	return m.Instance.Destroy()
}

// CopyInto makes a sparse copy at path of a file that may have no name.
func CopyInto(path string, from *os.File) error {
	to, err := os.Create(path)
	if err != nil {
		return err
	}
	return errors.Join(host.CopySparse(to, fmt.Sprint("/proc/self/fd/", from.Fd())), to.Close())
}
