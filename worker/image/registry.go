package image

import (
	"bytes"
	"io"
	"sync"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/cache"
)

const (
	downloadsAtOnce = 3
	notAReference   = "not a reference such as python:3.12-slim"
)

// description is what a registry says of an image. With it and the layers cached, a pull asks nothing.
//
// The cache serves all users, and a digest is no secret, so nothing in it may be had by its digest alone.
// A description is kept for the repository and the login that it was got with, once the registry has
// offered each of its layers to them. A layer is kept for the registry that sent it.
type description struct {
	Config *v1.ConfigFile `json:"config"`
	Layers []v1.Hash      `json:"layers"`
}

func (b *build) pull(text string) (*stage, error) {
	ref, err := name.ParseReference(text)
	if err != nil {
		return nil, failf(notAReference)
	}
	from, digest, described, err := b.lookUp(ref)
	if err != nil {
		return nil, err
	}
	b.origins.tags = append(b.origins.tags, pin{ref, digest})
	notice := sync.OnceFunc(func() { b.Host.Notice("pulling " + text) })
	layers, parts := make([]layer, len(described.Layers)), make([]build, len(described.Layers))
	downloads, ctx := errgroup.WithContext(b.ctx)
	downloads.SetLimit(downloadsAtOnce)
	for i, hash := range described.Layers {
		parts[i] = build{Store: b.Store, ctx: ctx}
		downloads.Go(func() (err error) {
			key := layerName("registry", from.name.RegistryStr(), hash)
			layers[i], err = parts[i].cached(key, func(tar io.Writer) error {
				notice()
				return parts[i].download(from, hash, tar)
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

// lookUp finds the image that a reference means for the job, if the job may have it.
func (b *build) lookUp(ref name.Reference) (from *repository, digest name.Digest, described description, err error) {
	if from, err = b.openRepository(ref.Context()); err == nil {
		digest, err = b.resolve(from, ref)
	}
	if err == nil {
		described, err = b.describe(from, digest)
	}
	return from, digest, described, err
}

func (b *build) download(from *repository, hash v1.Hash, tar io.Writer) error {
	remoteLayer, err := from.Layer(b.ctx, from.name.Digest(hash.String()))
	if err != nil {
		return from.judge(err)
	}
	packed, err := remoteLayer.Compressed()
	if err != nil {
		return from.judge(err)
	}
	defer func() { _ = packed.Close() }()
	return unpack(tar, packed)
}

func (b *build) describe(from *repository, digest name.Digest) (described description, err error) {
	key := "manifest-" + cache.Digest(formatVersion, from.name.Name(), from.login, digest.DigestStr())
	entry, err := b.Host.Cache.Get(b.ctx, key, func(dir string) error {
		fetched, err := b.fetchDescription(from, digest.DigestStr(), 0)
		if err == nil {
			err = b.confirmLayers(from, fetched.Layers)
		}
		if err != nil {
			return from.judge(err)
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

func (b *build) fetchDescription(from *repository, digest string, depth int) (described description, err error) {
	found, err := from.Get(b.ctx, from.name.Digest(digest))
	if err != nil {
		return described, err
	}
	if found.MediaType.IsIndex() {
		index, err := v1.ParseIndexManifest(bytes.NewReader(found.Manifest))
		if err != nil {
			return described, failf("its index is damaged: %v", err)
		} else if depth == maxIndexDepth {
			return described, failf("its indexes are nested too deep")
		}
		chosen, err := choose(index.Manifests)
		if err != nil {
			return described, err
		}
		return b.fetchDescription(from, chosen.String(), depth+1)
	}
	image, err := found.Image()
	if err != nil {
		return described, failf("%v", err)
	}
	listed, err := image.Manifest()
	if err != nil || !listed.Config.MediaType.IsConfig() {
		return described, failf("it is not a container image")
	} else if size := listed.Config.Size; size < 0 || size > maxJSON { // it is read into memory
		return described, failf("its config is not within %d MiB", maxJSON>>20)
	}
	// A foreign layer's URLs are left out: the registry must have it too.
	for _, d := range listed.Layers {
		described.Layers = append(described.Layers, d.Digest)
	}
	if described.Config, err = image.ConfigFile(); err != nil {
		return described, err
	}
	return described, checkPlatform(described.Config)
}

// confirmLayers sees that the repository has the layers. A manifest can list those of another's image.
func (b *build) confirmLayers(from *repository, hashes []v1.Hash) error {
	checks, ctx := errgroup.WithContext(b.ctx)
	checks.SetLimit(2 * downloadsAtOnce)
	for _, hash := range hashes {
		checks.Go(func() error {
			remoteLayer, err := from.Layer(ctx, from.name.Digest(hash.String()))
			if err != nil {
				return err
			} else if _, err := remoteLayer.Size(); err == nil { // by HEAD, which not every registry takes
				return nil
			}
			packed, err := remoteLayer.Compressed()
			if err == nil {
				_ = packed.Close()
			}
			return err
		})
	}
	return checks.Wait()
}
