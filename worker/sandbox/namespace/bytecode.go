package namespace

import (
	"context"
	"io"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

// prepare warms a template. Unlike a saved machine it starts Python on every run, so the host keeps the programs'
// bytecode. That comes from the image's Python before any command has run, and only that Python gets it back.
func (s *snapshot) prepare(ctx context.Context, stream io.ReadWriteCloser) (sandbox.Info, error) {
	guest, err := s.runtime.host.Guest()
	if err != nil {
		return sandbox.Info{}, err
	}
	kept, key := s.runtime.host.Cache, "bytecode-"+cache.Digest(guest.Digest, s.spec.Root.Digest(), s.spec.Env, s.spec.Workdir, s.spec.Programs)
	info, compiled, err := remote.PrepareWithBytecode(ctx, stream, s.spec, append([]byte{}, kept.Recall(key)...))
	if err == nil && len(compiled) > 0 {
		kept.Remember(ctx, key, compiled)
	}
	return info, err
}
