package namespace

import (
	"context"
	"io"
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

const bytecodeFile = "bytecode"

// prepare warms a template. Unlike a saved machine it starts Python on every run, so the host keeps the programs'
// bytecode. That comes from the image's Python before any command has run, and only that Python gets it back.
func (s *snapshot) prepare(ctx context.Context, stream io.ReadWriteCloser) (sandbox.Info, error) {
	guest, err := s.runtime.host.Guest()
	if err != nil {
		return sandbox.Info{}, err
	}
	kept, entryName := s.runtime.host.Cache, "bytecode-"+cache.Digest(guest.Digest, s.spec.Root.Digest(), s.spec.Env, s.spec.Workdir, s.spec.Programs)
	known := []byte{}
	if entry, err := kept.Find(entryName); err == nil {
		known, _ = os.ReadFile(filepath.Join(entry.Path, bytecodeFile))
		_ = entry.Close()
	}
	info, compiled, err := remote.PrepareWithBytecode(ctx, stream, s.spec, known)
	if err != nil || len(compiled) == 0 {
		return info, err
	}
	// Failing to keep it only makes the next start slower.
	if entry, err := kept.Get(ctx, entryName, func(dir string) error { return os.WriteFile(filepath.Join(dir, bytecodeFile), compiled, 0o600) }); err == nil {
		_ = entry.Close()
	}
	return info, nil
}
