package image

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/bzip2"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"

	"github.com/rollfarm/rollfarm/internal/cache"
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
	f, err := os.CreateTemp(b.Host.RunDir, "layer-")
	if err != nil {
		return nil, err
	}
	if err = os.Remove(f.Name()); err == nil {
		err = fill(f)
	}
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return f, nil
}

// decompress goes by the first bytes, since media types are often wrong.
func decompress(from io.Reader) (io.ReadCloser, error) {
	r := bufio.NewReaderSize(from, 256<<10)
	magic, _ := r.Peek(10)
	switch {
	case bytes.HasPrefix(magic, []byte("\x1f\x8b\x08")):
		return gzip.NewReader(r)
	case bytes.HasPrefix(magic, []byte("\x28\xb5\x2f\xfd")), len(magic) > 4 && magic[0]>>4 == 5 && string(magic[1:4]) == "\x2a\x4d\x18":
		z, err := zstd.NewReader(r, zstd.WithDecoderConcurrency(1))
		if err != nil {
			return nil, err
		}
		return z.IOReadCloser(), nil
	case bytes.HasPrefix(magic, []byte("BZh")) && bytes.HasSuffix(magic, []byte("1AY&SY")):
		return io.NopCloser(bzip2.NewReader(r)), nil
	case bytes.HasPrefix(magic, []byte("\xfd7zXZ\x00")):
		z, err := xz.NewReader(r)
		return io.NopCloser(z), err
	}
	return io.NopCloser(r), nil
}

// unpack decompresses. A fault of from or w is not blamed on the content.
func unpack(w io.Writer, from io.Reader) error {
	source := &watchedReader{Reader: from}
	plain, err := decompress(source)
	if err == nil {
		defer func() { _ = plain.Close() }()
		var n int64
		if n, err = io.Copy(w, io.LimitReader(plain, maxLayerSize)); n == maxLayerSize {
			return failf("a layer unpacks to more than %d GiB", maxLayerSize>>30)
		}
	}
	_, _ = io.Copy(io.Discard, source) // a download's digest is checked at its end
	if err != nil {
		err = damaged(err)
	}
	return cmp.Or(source.err, err)
}

type watchedReader struct {
	io.Reader
	err error
}

func (r *watchedReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if err != io.EOF && r.err == nil {
		r.err = err
	}
	return n, err
}
