package image

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/bzip2"
	"io"

	"github.com/klauspost/compress/gzip"
	"github.com/klauspost/compress/zstd"
	"github.com/ulikunitz/xz"
)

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
