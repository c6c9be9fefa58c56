package plan

import (
	"errors"
	"io"
	"os"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/jsonio"
)

var errDamaged = errors.New("it is damaged")

// readJSON returns one of a plan's own blobs, without the escapes that would make it up to six times as large.
func readJSON(f *os.File, digest string) ([]byte, error) {
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	verified := blob.Verify(io.NewSectionReader(f, 0, info.Size()), digest, func(string) error { return errDamaged })
	if _, err := io.Copy(io.Discard, verified); err != nil {
		return nil, err
	}
	return jsonio.ReadUnescaped(io.NewSectionReader(f, 0, info.Size()))
}
