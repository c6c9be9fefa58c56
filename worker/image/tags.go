package image

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// maxTags bounds what a host remembers of the fleet's pins.
const maxTags = 4096

type resolvedTag struct {
	sync.Mutex
	digest name.Digest
	known  bool
}

// resolve says what a tag means for this job.
func (b *build) resolve(from *repository, ref name.Reference) (name.Digest, error) {
	if digest, ok := ref.(name.Digest); ok {
		return digest, nil
	}
	tag := b.tagOf(b.job.ID, ref)
	tag.Lock()
	defer tag.Unlock()
	if tag.known {
		return tag.digest, nil
	}
	digest, err := readPin(b.PinDir, ref)
	if b.Fleet != nil {
		digest, err = b.pinned(ref, func() (name.Digest, error) { return b.ask(from, ref) })
	} else if errors.Is(err, fs.ErrNotExist) {
		if digest, err = b.ask(from, ref); err == nil {
			err = writePin(b.PinDir, ref, digest)
		}
	}
	tag.digest, tag.known = digest, err == nil
	return digest, err
}

func (s *Store) tagOf(job string, ref name.Reference) *resolvedTag {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.tags == nil || s.Fleet != nil && len(s.tags) > maxTags {
		s.tags = map[[2]string]*resolvedTag{}
	}
	key := [2]string{job, ref.Name()}
	if s.tags[key] == nil {
		s.tags[key] = &resolvedTag{}
	}
	return s.tags[key]
}

// ask falls back on the last answer that this host got.
func (b *build) ask(from *repository, ref name.Reference) (name.Digest, error) {
	found, err := b.digestOf(from, ref)
	if err == nil {
		digest := ref.Context().Digest(found.String())
		return digest, writePin(b.Host.Cache.Dir, ref, digest)
	}
	if err = from.judge(err); errors.As(err, new(*sandbox.BuildError)) || b.ctx.Err() != nil {
		return name.Digest{}, err
	}
	last, unknown := readPin(b.Host.Cache.Dir, ref)
	if unknown != nil {
		return last, err
	}
	b.Host.Notice(fmt.Sprintf("warning: the registry of %s does not answer, so the image pulled before is used (%s)", ref, last.DigestStr()))
	return last, nil
}

func pinPath(dir string, ref name.Reference) string {
	return filepath.Join(dir, "tag-"+cache.Digest(formatVersion, ref.Name()))
}

func readPin(dir string, ref name.Reference) (name.Digest, error) {
	if dir == "" {
		return name.Digest{}, fs.ErrNotExist
	}
	text, err := os.ReadFile(pinPath(dir, ref))
	if err != nil {
		return name.Digest{}, err
	}
	digest, err := name.NewDigest(strings.TrimSpace(string(text)))
	if err != nil {
		return digest, fmt.Errorf("%s is damaged: %w; delete it to resolve the tag again", pinPath(dir, ref), err)
	}
	return digest, nil
}

func writePin(dir string, ref name.Reference, digest name.Digest) error {
	if dir == "" {
		return nil
	}
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return atomicfile.WriteBytes(pinPath(dir, ref), 0o644, []byte(ref.Name()+"@"+digest.DigestStr()+"\n"))
}
