package datasets

import (
	"runtime"

	"github.com/klauspost/compress/zstd"
	"github.com/parquet-go/parquet-go/compress"
)

// pageCodec is zstd with encoders that last, and a window that suits a page. The library's
// own take 16 MiB each, and are made again after nearly every collection of garbage.
type pageCodec struct{ compress.Codec }

// This fails only on invalid options.
var pageEncoder, _ = zstd.NewWriter(nil,
	zstd.WithWindowSize(1<<20), zstd.WithEncoderConcurrency(min(runtime.GOMAXPROCS(0), 4)), zstd.WithZeroFrames(true), zstd.WithEncoderCRC(false))

func (pageCodec) Encode(dst, src []byte) ([]byte, error) {
	return pageEncoder.EncodeAll(src, dst[:0]), nil
}
