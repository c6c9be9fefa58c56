package image

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/scratch"
)

const (
	tarFile      = "root.tar"
	manifestFile = "image.json"
	// formatVersion is part of the keys of what this package derives.
	formatVersion = 1
)

// layer is an uncompressed tar, open until its build or image is closed.
type layer struct {
	manifest
	file *os.File
	// flat says that the tar is already what a runtime takes.
	flat bool
	// fetched says that it is another host's build.
	fetched bool
	// undated says that it is a stored folder, whose tar keeps no times. It is its stack's lowest.
	undated bool
}

type manifest struct {
	// Content is the digest of the tar.
	Content string `json:"content"`
}

// cached holds the layer of that name; write makes its tar on first use.
func (b *build) cached(name string, write func(tar io.Writer) error) (layer, error) {
	hit := true
	entry, err := b.Host.Cache.Get(b.ctx, name, func(dir string) error {
		hit = false
		f, err := os.Create(filepath.Join(dir, tarFile))
		if err != nil {
			return err
		}
		hash := sha256.New()
		if err := errors.Join(write(io.MultiWriter(f, hash)), f.Close()); err != nil {
			return err
		}
		return cache.WriteJSON(dir, manifestFile, manifest{fmt.Sprintf("sha256:%x", hash.Sum(nil))})
	})
	var l layer
	if err == nil {
		err = entry.ReadJSON(manifestFile, &l.manifest)
	}
	if err != nil {
		return l, err
	}
	b.Meter.Count(cache.KindLayer, hit)
	return b.hold(entry, l)
}

// present holds the layer of that name, if this host has it with that content.
func (b *build) present(name, content string) (l layer, ok bool) {
	entry, err := b.Host.Cache.Find(name)
	if err != nil || entry.ReadJSON(manifestFile, &l.manifest) != nil {
		return l, false
	}
	if l.Content != content {
		_ = entry.Close()
		return l, false
	}
	b.Meter.Count(cache.KindLayer, true)
	l, err = b.hold(entry, l)
	return l, err == nil
}

func (b *build) hold(entry *cache.Entry, l layer) (_ layer, err error) {
	b.held = append(b.held, entry)
	if l.file, err = os.Open(filepath.Join(entry.Path, tarFile)); err == nil {
		b.held = append(b.held, l.file)
	}
	return l, err
}

func layerName(inputs ...any) string { return "layer-" + cache.Digest(formatVersion, inputs) }

func (b *build) blob(digest string) (*os.File, error) {
	if b.Blobs == nil {
		return nil, errors.New("this store of images has no blobs to read local files from")
	}
	f, err := b.Blobs.Open(b.ctx, digest)
	if err != nil {
		return nil, fmt.Errorf("open the image's stored files: %w", err)
	}
	b.held = append(b.held, f)
	return f, nil
}

// spool keeps what fill writes in a file that has no name.
func (b *build) spool(fill func(io.Writer) error) (*os.File, error) {
	f, err := scratch.File(b.Host.RunDir)
	if err != nil {
		return nil, err
	}
	if err := fill(f); err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}
