package bucket

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"

	"gocloud.dev/blob"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/scratch"
)

const (
	probePrefix = atomicfile.TempPrefix + "probe-"
	// writerKey is the metadata by which a writer knows its own file.
	writerKey = "rollfarm-writer"
	// A file up to partSize goes in one request, and one up to maxInMemory needs no disk.
	partSize    = 1 << 30
	maxInMemory = 8 << 20
)

// errUnconditional marks a store that lets a second writer take a name.
var errUnconditional = errors.New("the store ignores If-None-Match, so it could double or lose results; use one with conditional writes, or a folder")

func (f folder) Create(ctx context.Context, name string, fill func(io.Writer) error) error {
	if err := f.ensureConditional(ctx); err != nil {
		return err
	}
	return spool(fill, func(content *io.SectionReader) error { return f.create(ctx, f.key(name), content) })
}

func (f folder) Replace(ctx context.Context, name string, fill func(io.Writer) error) error {
	return spool(fill, func(content *io.SectionReader) error {
		return f.upload(ctx, "replace", f.key(name), content, blob.WriterOptions{})
	})
}

func (l *link) create(ctx context.Context, key string, content *io.SectionReader) error {
	writer := rand.Text()
	taken := l.upload(ctx, "create", key, content, blob.WriterOptions{IfNotExist: true, Metadata: map[string]string{writerKey: writer}})
	if !errors.Is(taken, fs.ErrExist) {
		return taken
	}
	// If an answer was lost, the request was sent again and met its own file.
	var found *blob.Attributes
	err := l.call(ctx, "examine", key, 0, func(ctx context.Context) (err error) {
		found, err = l.bucket.Attributes(ctx, key)
		return err
	})
	if errors.Is(err, fs.ErrNotExist) || err == nil && found.Metadata[writerKey] != writer {
		return taken
	}
	return err
}

func (l *link) upload(ctx context.Context, verb, key string, content *io.SectionReader, o blob.WriterOptions) error {
	o.ContentType, o.BufferSize = "application/octet-stream", partSize
	return l.call(ctx, verb, key, content.Size(), func(ctx context.Context) error { return l.bucket.Upload(ctx, key, content, &o) })
}

// ensureConditional lets the first writers share one probe, which outlasts any of them that gives up.
func (f folder) ensureConditional(ctx context.Context) error {
	if f.conditional.Load() {
		return nil
	}
	select {
	case result := <-f.probing.DoChan("", func() (any, error) { return nil, f.probe(context.WithoutCancel(ctx)) }):
		return result.Err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// probe writes one name twice. A store that does not know the condition accepts both.
func (f folder) probe(ctx context.Context) error {
	name := probePrefix + rand.Text()
	write := func() error { return f.create(ctx, f.key(name), io.NewSectionReader(strings.NewReader("x"), 0, 1)) }
	err := write()
	if err == nil {
		err = write()
		_ = f.Remove(ctx, name) // no listing shows it
	}
	switch {
	case err == nil, hasCode(err, "NotImplemented"):
		return fmt.Errorf("s3://%s: %w", f.name, errUnconditional)
	case !errors.Is(err, fs.ErrExist):
		return err
	}
	f.conditional.Store(true)
	return nil
}

// spool gathers all that fill writes before any is sent, so that a failed fill
// publishes nothing, a slow one spends no request's time, and a request can be repeated.
func spool(fill func(io.Writer) error, send func(*io.SectionReader) error) error {
	var s spooler
	defer func() {
		if s.file != nil {
			_ = s.file.Close()
		}
	}()
	if err := fill(&s); err != nil {
		return err
	}
	if s.file == nil {
		return send(io.NewSectionReader(bytes.NewReader(s.memory.Bytes()), 0, s.size))
	}
	if err := s.spill(); err != nil {
		return err
	}
	return send(io.NewSectionReader(s.file, 0, s.size))
}

type spooler struct {
	memory bytes.Buffer
	file   *os.File
	size   int64
}

func (s *spooler) Write(p []byte) (int, error) {
	s.memory.Write(p)
	if s.size += int64(len(p)); s.memory.Len() > maxInMemory {
		if err := s.spill(); err != nil {
			return 0, err
		}
	}
	return len(p), nil
}

func (s *spooler) spill() (err error) {
	if s.file == nil {
		if s.file, err = scratch.File(""); err != nil {
			return err
		}
	}
	_, err = s.memory.WriteTo(s.file)
	return err
}
