// Package image turns what a job says of its image into a root filesystem.
package image

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	tarFile      = "root.tar"
	manifestFile = "image.json"
)

// Config is what an image says about running it.
type Config struct {
	Env     map[string]string `json:"env,omitempty"`
	Workdir string            `json:"workdir,omitempty"`
	User    string            `json:"user,omitempty"`
}

// Image is a sandbox.Root, held in the cache.
type Image struct {
	manifest
	entry *cache.Entry
}

type manifest struct {
	Config Config `json:"config"`
	// Content is the digest of the tar.
	Content string `json:"content"`
}

// Digest implements sandbox.Root.
func (i *Image) Digest() string { return i.Content }

// WriteTar implements sandbox.Root.
func (i *Image) WriteTar(_ context.Context, w io.Writer) error {
	f, err := os.Open(filepath.Join(i.entry.Path, tarFile))
	if err != nil {
		return err
	}
	_, err = io.Copy(w, f)
	return errors.Join(err, f.Close())
}

// CacheDir is the cache entry that holds the image.
func (i *Image) CacheDir() string { return i.entry.Path }

// Close lets the cache evict the image.
func (i *Image) Close() error { return i.entry.Close() }

// Store builds images and keeps them in the host's cache.
// Debian images need only Host.
type Store struct {
	Host *host.Host
	// Blobs holds archives, directories and build contexts.
	Blobs blob.Source
	// Runtime runs RUN and setup.
	Runtime sandbox.Runtime
	// Network is for those commands. Nil means that they have none.
	Network Network
	// PinDir, if set, keeps what each tag meant, so that a resumed job runs the same bytes.
	PinDir string
}

// Network gives a build's sandbox its proxy, until stop is called. Commands find it through env.
type Network func(ctx context.Context, box sandbox.Sandbox) (env map[string]string, stop func(), err error)

// Open returns the image that source names, building it on first use.
func (s *Store) Open(ctx context.Context, source tasks.Image) (*Image, error) {
	if source.Ref != "" || source.Archive != "" || source.Dir != "" || source.Dockerfile != "" {
		return nil, &sandbox.BuildError{Reason: "only Debian images are supported"}
	}
	return s.debian(ctx, source.Debian, source.Packages)
}

// cached returns the image that inputs identify; build writes its tar on first use.
func (s *Store) cached(ctx context.Context, inputs []any, build func(tar io.Writer) (Config, error)) (*Image, error) {
	entry, err := s.Host.Cache.Get(ctx, "image-"+cache.Digest(inputs...), func(dir string) error {
		f, err := os.Create(filepath.Join(dir, tarFile))
		if err != nil {
			return err
		}
		hash := sha256.New()
		config, err := build(io.MultiWriter(f, hash))
		if err := errors.Join(err, f.Close()); err != nil {
			return err
		}
		return cache.WriteJSON(dir, manifestFile, manifest{config, "sha256:" + hex.EncodeToString(hash.Sum(nil))})
	})
	if err != nil {
		return nil, err
	}
	image := &Image{entry: entry}
	if err := entry.ReadJSON(manifestFile, &image.manifest); err != nil {
		return nil, err
	}
	return image, nil
}
