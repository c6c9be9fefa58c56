// Package layer makes the tars that go into a sandbox, and tames those that come out.
package layer

import (
	"archive/tar"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	whiteoutPrefix = ".wh."
	opaqueMarker   = ".wh..wh..opq"
)

// Site says where a list of files lands, and whose they are.
type Site struct {
	Workdir  string
	UID, GID int
	ModTime  time.Time
	Blobs    blob.Source
}

// Abs resolves a path of a job file, which may start at the workdir.
func (s Site) Abs(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join("/", s.Workdir, name)
}

// Roots resolves the paths that changes are carried from; none means the workdir.
func (s Site) Roots(paths []string) []string {
	if len(paths) == 0 {
		return []string{s.Abs(".")}
	}
	roots := make([]string, len(paths))
	for i, p := range paths {
		roots[i] = s.Abs(p)
	}
	return roots
}

// Within reports whether name is one of the roots or lies below one.
// All must be clean and absolute.
func Within(name string, roots ...string) bool {
	for _, root := range roots {
		if rest, ok := strings.CutPrefix(name, root); ok && (rest == "" || rest[0] == '/' || root == "/") {
			return true
		}
	}
	return false
}

// Parents returns the directories above a clean, absolute name, nearest first, without "/".
func Parents(name string) []string {
	var parents []string
	for i := strings.LastIndexByte(name, '/'); i > 0; i = strings.LastIndexByte(name, '/') {
		name = name[:i]
		parents = append(parents, name)
	}
	return parents
}

// A Part writes some entries of a tar.
type Part func(ctx context.Context, w *tar.Writer) error

// Files is the Part that lays files, in order.
func (s Site) Files(files ...tasks.File) Part {
	return func(ctx context.Context, w *tar.Writer) error {
		for _, f := range files {
			if err := s.write(ctx, w, f); err != nil {
				return fmt.Errorf("lay %s: %w", f.Path, err)
			}
		}
		return nil
	}
}

func (s Site) write(ctx context.Context, w *tar.Writer, f tasks.File) error {
	h := &tar.Header{Name: s.Abs(f.Path)[1:], Mode: mode(f), Uid: s.UID, Gid: s.GID, ModTime: s.ModTime}
	switch {
	case h.Name == "":
		return nil
	case f.Dir:
		h.Typeflag, h.Name = tar.TypeDir, h.Name+"/"
		return w.WriteHeader(h)
	case f.Link != "":
		h.Typeflag, h.Linkname = tar.TypeSymlink, f.Link
		return w.WriteHeader(h)
	}
	content, err := s.Open(ctx, f)
	if err != nil {
		return err
	}
	defer func() { _ = content.Close() }()
	h.Typeflag, h.Size = tar.TypeReg, size(f)
	if err := w.WriteHeader(h); err != nil {
		return err
	}
	_, err = io.CopyN(w, content, h.Size)
	return err
}

// Open returns the content of a regular file.
func (s Site) Open(ctx context.Context, f tasks.File) (io.ReadCloser, error) {
	if f.Blob == "" {
		return io.NopCloser(strings.NewReader(f.Text)), nil
	}
	return s.Blobs.Open(ctx, f.Blob)
}

// WithText returns files with the Text of the smaller stored ones filled in, up to 1 MiB in all.
func (s Site) WithText(ctx context.Context, files []tasks.File) ([]tasks.File, error) {
	files = slices.Clone(files)
	room := int64(1 << 20)
	for i, f := range files {
		if f.Blob == "" || f.Size > min(room, 256<<10) {
			continue
		}
		content, err := s.Open(ctx, f)
		if err != nil {
			return nil, err
		}
		data, err := io.ReadAll(content)
		if err := errors.Join(err, content.Close()); err != nil {
			return nil, err
		}
		files[i].Text, room = string(data), room-max(f.Size, 4<<10)
	}
	return files, nil
}

func size(f tasks.File) int64 {
	if f.Blob != "" {
		return f.Size
	}
	return int64(len(f.Text))
}

func mode(f tasks.File) int64 {
	switch {
	case f.Mode != 0:
		return int64(f.Mode & 0o7777)
	case f.Dir:
		return 0o755
	}
	return 0o644
}

// Remove is the Part that deletes absolute paths, whatever is there.
func Remove(names ...string) Part {
	return func(_ context.Context, w *tar.Writer) error {
		for _, name := range names {
			if err := writeWhiteout(w, name); err != nil {
				return err
			}
		}
		return nil
	}
}

func writeWhiteout(w *tar.Writer, name string) error {
	dir, base := path.Split(name)
	return w.WriteHeader(&tar.Header{Typeflag: tar.TypeReg, Name: dir[1:] + whiteoutPrefix + base})
}

// Write writes the parts as one tar.
func Write(ctx context.Context, w io.Writer, parts ...Part) error {
	tw := tar.NewWriter(w)
	for _, part := range parts {
		if err := part(ctx, tw); err != nil {
			return err
		}
	}
	return tw.Close()
}

// Target unpacks tars, as a sandbox does.
type Target interface {
	Put(ctx context.Context, tar io.Reader) error
}

// Put streams the parts into target. When the host fails to make the tar, that
// error alone is returned, so that the guest is not blamed for a short one.
func Put(ctx context.Context, target Target, parts ...Part) error {
	r, w := io.Pipe()
	written := make(chan error, 1)
	go func() {
		err := Write(ctx, w, parts...)
		w.CloseWithError(err)
		written <- err
	}()
	err := target.Put(ctx, r)
	_ = r.Close()
	if hostErr := <-written; hostErr != nil && !errors.Is(hostErr, io.ErrClosedPipe) {
		return hostErr
	}
	return err
}

// TarSize is at least the room that those of the files within the roots take in a tar.
func (s Site) TarSize(roots []string, files []tasks.File) (total int64) {
	const headersAndPadding = 2048
	for name, f := range s.tree(files) {
		if Within(name, roots...) {
			total += size(f) + headersAndPadding
		}
	}
	return total
}
