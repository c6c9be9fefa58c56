package image

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const downloadsAtOnce = 3

// description is what a registry says of an image. With it and the layers cached, a pull asks nothing.
type description struct {
	Config *v1.ConfigFile `json:"config"`
	Layers []v1.Hash      `json:"layers"`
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
