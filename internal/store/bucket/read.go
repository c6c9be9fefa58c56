package bucket

import (
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"sync"

	"github.com/aws/aws-sdk-go-v2/service/s3"
	"gocloud.dev/blob"

	"github.com/rollfarm/rollfarm/internal/store"
)

const (
	// blockSize is the least that a request fetches. Opening a file fetches its last block, with any Parquet footer.
	blockSize = 256 << 10
	// maxBlocks lets a reader go through a file's columns side by side.
	maxBlocks = 48
)

type block struct {
	offset int64
	data   []byte
}

// file is one version of an object.
type file struct {
	*link
	ctx  context.Context
	key  string
	etag *string
	size int64

	mu     sync.Mutex
	blocks []block // least recently used first
}

func (f folder) Open(ctx context.Context, name string) (store.File, error) {
	opened := &file{link: f.link, ctx: ctx, key: f.key(name)}
	err := f.call(ctx, "open", opened.key, blockSize, func(ctx context.Context) error {
		err := opened.readTail(ctx, new(fmt.Sprintf("bytes=-%d", blockSize)))
		if hasCode(err, "InvalidRange") { // an empty file has no range, and some stores give none of a short one
			return opened.readTail(ctx, nil)
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	return opened, nil
}

func (f *file) readTail(ctx context.Context, span *string) error {
	r, err := f.bucket.NewReader(ctx, f.key, amend(func(in *s3.GetObjectInput) { in.Range = span }))
	if err != nil {
		return err
	}
	defer func() { _ = r.Close() }()
	var answer s3.GetObjectOutput
	if !r.As(&answer) || answer.ContentLength == nil {
		return errors.New("the store did not give the file's size")
	}
	f.size, f.etag = r.Size(), answer.ETag
	if length := *answer.ContentLength; length > 0 && length <= min(blockSize, f.size) {
		tail := block{f.size - length, make([]byte, length)}
		_, err = io.ReadFull(r, tail.data)
		f.blocks = []block{tail}
	}
	return err
}

func amend(change func(*s3.GetObjectInput)) *blob.ReaderOptions {
	return &blob.ReaderOptions{BeforeRead: func(as func(any) bool) error {
		var in *s3.GetObjectInput
		if !as(&in) {
			return errors.New("the request is not one of S3's")
		}
		change(in)
		return nil
	}}
}

func (f *file) Size() int64  { return f.size }
func (f *file) Close() error { return nil }

func (f *file) ReadAt(p []byte, offset int64) (n int, err error) {
	if offset < 0 {
		return 0, fmt.Errorf("read s3://%s/%s: negative offset", f.name, f.key)
	}
	for n < len(p) {
		at := offset + int64(n)
		if at >= f.size {
			return n, io.EOF
		}
		rest := p[n:][:min(int64(len(p)-n), f.size-at)]
		copied := f.copyCached(rest, at)
		switch {
		case copied > 0:
		case len(rest) >= blockSize:
			copied, err = len(rest), f.fetch(rest, at)
		default:
			fetched := block{at, make([]byte, min(blockSize, f.size-at))}
			if err = f.fetch(fetched.data, at); err == nil {
				copied = copy(rest, fetched.data)
				f.remember(fetched)
			}
		}
		if err != nil {
			return n, err
		}
		n += copied
	}
	return n, nil
}

func (f *file) copyCached(p []byte, offset int64) int {
	f.mu.Lock()
	defer f.mu.Unlock()
	for i, b := range f.blocks {
		if b.offset <= offset && offset < b.offset+int64(len(b.data)) {
			f.blocks = append(slices.Delete(f.blocks, i, i+1), b)
			return copy(p, b.data[offset-b.offset:])
		}
	}
	return 0
}

func (f *file) remember(b block) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.blocks = append(f.blocks, b); len(f.blocks) > maxBlocks {
		f.blocks = slices.Delete(f.blocks, 0, 1)
	}
}

func (f *file) fetch(p []byte, offset int64) error {
	return f.call(f.ctx, "read", f.key, int64(len(p)), func(ctx context.Context) error {
		r, err := f.bucket.NewRangeReader(ctx, f.key, offset, int64(len(p)), amend(func(in *s3.GetObjectInput) { in.IfMatch = f.etag }))
		if err != nil {
			return err
		}
		defer func() { _ = r.Close() }()
		if _, err = io.ReadFull(r, p); errors.Is(err, io.EOF) {
			return io.ErrUnexpectedEOF // or the caller would take it for the file's end
		}
		return err
	})
}
