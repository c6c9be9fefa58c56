package namespace

import (
	"context"
	"fmt"
	"io"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

// prepare warms a template. Unlike a saved machine it starts Python on every run, so the host keeps the programs'
// bytecode. That comes from the image's Python before any command has run, and only that Python gets it back.
func (s *snapshot) prepare(ctx context.Context, stream io.ReadWriteCloser, folders string) (sandbox.Info, error) {
	guest, err := s.runtime.host.Guest()
	if err != nil {
		return sandbox.Info{}, err
	}
	kept, key := s.runtime.host.Cache, "bytecode-"+cache.Digest(guest.Digest, s.spec.Root.Digest(), s.spec.Env, s.spec.Workdir, s.spec.Programs)
	info, ready, err := remote.PrepareTemplate(ctx, stream, s.spec, append([]byte{}, kept.Recall(key)...), folders)
	if err == nil && len(ready.Bytecode) > 0 {
		kept.Remember(ctx, key, ready.Bytecode)
	}
	if err == nil && ready.SharedState != "" {
		s.runtime.host.Notice(fmt.Sprintf("each sandbox starts its own Python, which is slower, because "+
			"importing leaves what they must not share (%.200q); "+
			"take the module that makes it out of preload", ready.SharedState))
	}
	return info, err
}
