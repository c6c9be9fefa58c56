package bus

import (
	"encoding/json"
	"errors"
	"fmt"

	"github.com/klauspost/compress/zstd"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// ErrBadResult marks a result that cannot be put into the log, or got back out
// of it, however often one tries.
var ErrBadResult = errors.New("malformed result")

// These fail only on invalid options. Each frame carries a checksum.
var (
	compressor, _   = zstd.NewWriter(nil, zstd.WithEncoderLevel(zstd.SpeedFastest), zstd.WithWindowSize(1<<20))
	decompressor, _ = zstd.NewReader(nil)
)

// encode returns a result as compressed JSON, and the size of that JSON.
func encode(result tasks.Result) (packed []byte, size int, err error) {
	data, err := jsonio.Marshal(result)
	if err != nil {
		return nil, 0, fmt.Errorf("%w: %w", ErrBadResult, err)
	}
	return compressor.EncodeAll(data, nil), len(data), nil
}

func decode(packed []byte) (result tasks.Result, size int, err error) {
	data, err := decompressor.DecodeAll(packed, nil)
	if err == nil {
		err = json.Unmarshal(data, &result)
	}
	if err != nil {
		return tasks.Result{}, 0, fmt.Errorf("%w: %w", ErrBadResult, err)
	}
	return result, len(data), nil
}
