package layer

import (
	"archive/tar"
	"bytes"
	"cmp"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// Source packs tars, as a sandbox does.
type Source interface {
	Get(ctx context.Context, paths []string, limit int64, tar io.Writer) error
}

// Read returns the regular files at or below an absolute path, and nothing for a
// link. Past limit bytes of tar it fails with process.ErrTooLarge.
func Read(ctx context.Context, source Source, name string, limit int64) ([]tasks.Artifact, error) {
	packed, err := get(ctx, source, name, limit)
	if err != nil {
		return nil, err
	}
	var files []tasks.Artifact
	content := map[string][]byte{}
	for r := tar.NewReader(packed); ; {
		h, err := r.Next()
		if err == io.EOF {
			return files, nil
		} else if err != nil {
			return nil, malformed(err)
		}
		abs, ok := clean(h.Name)
		if !ok || !Within(abs, name) {
			continue
		}
		var data []byte
		switch h.Typeflag {
		case tar.TypeLink:
			target, _ := clean(h.Linkname)
			if data, ok = content[target]; !ok {
				continue
			}
		case tar.TypeReg:
			if data, err = io.ReadAll(io.LimitReader(r, limit+1)); err != nil {
				return nil, malformed(err)
			}
		default:
			continue
		}
		// Sparse files and hard links hold more than the tar's own size.
		if limit -= int64(len(data)); limit < 0 {
			return nil, process.ErrTooLarge
		}
		content[abs] = data
		files = append(files, tasks.Artifact{Path: abs, Data: data})
	}
}

// ReadFile returns what is at an absolute path, or nil. A directory comes without its content.
func ReadFile(ctx context.Context, source Source, name string, limit int64) (*tasks.File, error) {
	packed, err := get(ctx, source, name, limit)
	if err != nil {
		return nil, err
	}
	r := tar.NewReader(packed)
	h, err := r.Next()
	if err == io.EOF {
		return nil, nil
	} else if err != nil {
		return nil, malformed(err)
	}
	data, err := io.ReadAll(io.LimitReader(r, limit))
	if err != nil {
		return nil, malformed(err)
	}
	return &tasks.File{Path: name, Mode: uint32(h.Mode & 0o7777), Dir: h.Typeflag == tar.TypeDir, Link: h.Linkname, Text: string(data)}, nil
}

// Fingerprint is ReadFile for a file of any size: Blob has the digest of its content, which is not kept.
func Fingerprint(ctx context.Context, source Source, name string, limit int64) (file *tasks.File, err error) {
	fetch := func(w io.Writer) error { return source.Get(ctx, []string{name}, limit, w) }
	err = stream(limit, fetch, func(packed io.Reader) error {
		r, content := tar.NewReader(packed), sha256.New()
		h, err := r.Next()
		if err == io.EOF {
			return nil
		}
		if err == nil {
			_, err = io.Copy(content, io.LimitReader(r, limit))
		}
		if err != nil {
			return malformed(err)
		}
		file = &tasks.File{Path: name, Link: h.Linkname, Blob: fmt.Sprintf("sha256:%x", content.Sum(nil))}
		return nil
	})
	return file, err
}

// stream has read take up to limit bytes as fetch writes them. An error of fetch comes before one of read.
func stream(limit int64, fetch func(io.Writer) error, read func(io.Reader) error) error {
	r, w := io.Pipe()
	fetched := make(chan error, 1)
	go func() {
		err := receive(w, limit, fetch)
		w.CloseWithError(err)
		fetched <- err
	}()
	err := read(r)
	if err == nil {
		_, _ = io.Copy(io.Discard, r)
	}
	r.CloseWithError(err)
	return cmp.Or(<-fetched, err)
}

func exists(ctx context.Context, source Source, name string) (bool, error) {
	packed, err := get(ctx, source, name, 16<<10)
	if errors.Is(err, process.ErrTooLarge) {
		return true, nil
	} else if err != nil {
		return false, err
	}
	_, err = tar.NewReader(packed).Next()
	return err == nil, nil
}

func get(ctx context.Context, source Source, name string, limit int64) (*bytes.Buffer, error) {
	var packed bytes.Buffer
	return &packed, receive(&packed, limit, func(w io.Writer) error { return source.Get(ctx, []string{name}, limit, w) })
}

// Bytes returns the parts as one tar, or process.ErrTooLarge.
func Bytes(ctx context.Context, limit int64, parts ...Part) ([]byte, error) {
	var packed bytes.Buffer
	if err := receive(&packed, limit, func(w io.Writer) error { return Write(ctx, w, parts...) }); err != nil {
		return nil, err
	}
	return packed.Bytes(), nil
}

// receive bounds what fetch writes. A failure of w, such as a full disk on the
// host, is reported as itself whatever fetch makes of it.
func receive(w io.Writer, limit int64, fetch func(io.Writer) error) error {
	bounded := &boundedWriter{w: w, left: limit}
	err := fetch(bounded)
	if bounded.err != nil {
		return bounded.err
	}
	return err
}

type boundedWriter struct {
	w    io.Writer
	left int64
	err  error
}

func (b *boundedWriter) Write(p []byte) (n int, err error) {
	if b.left -= int64(len(p)); b.err == nil && b.left < 0 {
		b.err = process.ErrTooLarge
	}
	if b.err == nil {
		n, b.err = b.w.Write(p)
	}
	return n, b.err
}

func malformed(err error) error {
	return fmt.Errorf("%w: it sent a malformed tar: %v", process.ErrBroken, err)
}
