package image

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	downloadsAtOnce = 3
	// maxTags bounds what a host remembers of the fleet's pins.
	maxTags = 4096
)

// description is what a registry says of an image. With it and the layers cached, a pull asks nothing.
type description struct {
	Config *v1.ConfigFile `json:"config"`
	Layers []v1.Hash      `json:"layers"`
}

type resolvedTag struct {
	sync.Mutex
	digest name.Digest
	known  bool
}

func newPuller() (*remote.Puller, error) {
	return remote.NewPuller(remote.WithAuthFromKeychain(authn.DefaultKeychain), remote.WithUserAgent("rollfarm"),
		remote.WithRetryBackoff(remote.Backoff{Steps: 1})) // the rollout is retried
}

func (b *build) pull(text string) (*stage, error) {
	ref, err := name.ParseReference(text)
	if err != nil {
		return nil, failf("not a reference such as python:3.12-slim")
	}
	puller, err := newPuller()
	if err != nil {
		return nil, err
	}
	digest, err := b.resolve(puller, ref)
	if err != nil {
		return nil, err
	}
	b.origins.tags = append(b.origins.tags, pin{ref, digest})
	described, err := b.describe(puller, digest)
	if err != nil {
		return nil, err
	}
	notice := sync.OnceFunc(func() { b.Host.Notice("pulling " + text) })
	layers, parts := make([]layer, len(described.Layers)), make([]build, len(described.Layers))
	downloads, ctx := errgroup.WithContext(b.ctx)
	downloads.SetLimit(downloadsAtOnce)
	for i, hash := range described.Layers {
		parts[i] = build{Store: b.Store, ctx: ctx}
		downloads.Go(func() (err error) {
			layers[i], err = parts[i].cached(layerName(hash), func(tar io.Writer) error {
				notice()
				return parts[i].download(puller, ref.Context().Digest(hash.String()), tar)
			})
			return during("layer "+hash.String(), err)
		})
	}
	err = downloads.Wait()
	for _, part := range parts {
		b.held = append(b.held, part.held...)
	}
	if err != nil {
		return nil, err
	}
	return b.stageOf(described.Config, layers)
}

func (b *build) download(puller *remote.Puller, digest name.Digest, tar io.Writer) error {
	remoteLayer, err := puller.Layer(b.ctx, digest)
	if err != nil {
		return judge(err)
	}
	packed, err := remoteLayer.Compressed()
	if err != nil {
		return judge(err)
	}
	defer func() { _ = packed.Close() }()
	return unpack(tar, packed)
}

// resolve says what a tag means for this job.
func (b *build) resolve(puller *remote.Puller, ref name.Reference) (name.Digest, error) {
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
		digest, err = b.pinned(ref, func() (name.Digest, error) { return b.ask(puller, ref) })
	} else if errors.Is(err, fs.ErrNotExist) {
		if digest, err = b.ask(puller, ref); err == nil {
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
func (b *build) ask(puller *remote.Puller, ref name.Reference) (name.Digest, error) {
	found, err := puller.Get(b.ctx, ref)
	if err == nil {
		digest := ref.Context().Digest(found.Digest.String())
		return digest, writePin(b.Host.Cache.Dir, ref, digest)
	}
	if err = judge(err); errors.As(err, new(*sandbox.BuildError)) || b.ctx.Err() != nil {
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

func (b *build) describe(puller *remote.Puller, digest name.Digest) (described description, err error) {
	entry, err := b.Host.Cache.Get(b.ctx, "manifest-"+cache.Digest(formatVersion, digest.DigestStr()), func(dir string) error {
		fetched, err := b.fetchDescription(puller, digest)
		if err != nil {
			return judge(err)
		}
		return cache.WriteJSON(dir, manifestFile, fetched)
	})
	if err == nil {
		err = entry.ReadJSON(manifestFile, &described)
	}
	if err == nil {
		b.held = append(b.held, entry)
	}
	return described, err
}

func (b *build) fetchDescription(puller *remote.Puller, digest name.Digest) (described description, err error) {
	found, err := puller.Get(b.ctx, digest)
	if err != nil {
		return described, err
	}
	if found.MediaType.IsIndex() { // it cannot hold its own digest, so this ends
		index, err := v1.ParseIndexManifest(strings.NewReader(string(found.Manifest)))
		if err != nil {
			return described, failf("its index is damaged: %v", err)
		}
		chosen, err := choose(index.Manifests)
		if err != nil {
			return described, err
		}
		return b.fetchDescription(puller, digest.Context().Digest(chosen.String()))
	}
	image, err := found.Image()
	if err != nil {
		return described, failf("%v", err)
	}
	listed, err := image.Manifest()
	if err != nil || !listed.Config.MediaType.IsConfig() {
		return described, failf("it is not a container image")
	}
	for _, d := range listed.Layers {
		described.Layers = append(described.Layers, d.Digest)
	}
	if described.Config, err = image.ConfigFile(); err != nil {
		return described, err
	}
	return described, checkPlatform(described.Config)
}

// judge tells a registry's refusal from a fault that may pass.
func judge(err error) error {
	if answer, ok := errors.AsType[*transport.Error](err); ok {
		switch answer.StatusCode {
		case http.StatusUnauthorized, http.StatusForbidden:
			return &sandbox.BuildError{Reason: fmt.Sprint("access is denied; check the name, or `docker login` on the worker: ", answer), OnThisHost: true}
		case http.StatusNotFound, http.StatusBadRequest, http.StatusGone:
			return failf("the registry does not have it; check the name and the tag: %v", answer)
		}
	}
	return err
}
