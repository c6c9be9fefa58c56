package datasets

import (
	"bufio"
	"bytes"
	"compress/flate"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/text/encoding"
	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/encoding/unicode/utf32"

	"github.com/rollfarm/rollfarm/tasks"
)

// Compressed input may grow to either bound, whichever is larger.
const (
	freeInflation = 1 << 30
	maxRatio      = 200
)

// inflate returns what r holds, unpacked if it is gzip.
func inflate(r io.Reader) (*bufio.Reader, error) {
	packed := &countingReader{r: r}
	buffered := bufio.NewReader(packed)
	if magic, _ := buffered.Peek(2); string(magic) != "\x1f\x8b" {
		return buffered, nil
	}
	unpacked, err := gzip.NewReader(buffered)
	if err != nil {
		return nil, err
	}
	return bufio.NewReader(&boundedInflation{packed, countingReader{r: unpacked}}), nil
}

type countingReader struct {
	r io.Reader
	n int64
}

func (c *countingReader) Read(p []byte) (int, error) {
	n, err := c.r.Read(p)
	c.n += int64(n)
	return n, err
}

type boundedInflation struct {
	packed   *countingReader
	unpacked countingReader
}

var errInflation = fmt.Errorf("it unpacks to over %d GiB and %d times its size", freeInflation>>30, maxRatio)

func (b *boundedInflation) Read(p []byte) (int, error) {
	if b.unpacked.n > max(freeInflation, maxRatio*b.packed.n) {
		return 0, errInflation
	}
	return b.unpacked.Read(p)
}

// toUTF8 converts UTF-16 and UTF-32, and drops a byte order mark. Bad UTF-8 is
// passed on, for the parser to say where it is.
func toUTF8(r *bufio.Reader) io.Reader {
	head, _ := r.Peek(4)
	starts := func(prefix string) bool { return bytes.HasPrefix(head, []byte(prefix)) }
	var from encoding.Encoding
	switch {
	case starts("\xef\xbb\xbf"):
		_, _ = r.Discard(3) // they are buffered
		return r
	case starts("\xff\xfe\x00\x00"), starts("\x00\x00\xfe\xff"):
		from = utf32.UTF32(utf32.LittleEndian, utf32.UseBOM)
	case starts("\xff\xfe"), len(head) == 4 && head[0] != 0 && head[1] == 0 && head[3] == 0:
		from = unicode.UTF16(unicode.LittleEndian, unicode.UseBOM)
	case starts("\xfe\xff"), len(head) == 4 && head[0] == 0 && head[1] != 0 && head[2] == 0:
		from = unicode.UTF16(unicode.BigEndian, unicode.UseBOM)
	default:
		return r
	}
	return from.NewDecoder().Reader(r)
}

// textBound is the largest that a file which is read whole may be, and what to do with a larger one.
type textBound struct {
	size   int64
	advice string
}

var (
	configBound = textBound{32 << 20, "move bulk data to files of its own (a job file names them with {from: PATH})"}
	// The text becomes a part of its task, and a farm takes no task of over 256 MiB.
	namedTextBound = textBound{128 << 20, "make it smaller, or give it to a `script` grader under `files`"}
)

// readText returns a file as it is stored, and as UTF-8.
func readText(path string) (raw, text []byte, err error) { return configBound.read(path) }

func (b textBound) read(path string) (raw, text []byte, err error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer func() { _ = f.Close() }()
	if raw, err = io.ReadAll(io.LimitReader(f, b.size+1)); err != nil {
		return nil, nil, err
	}
	if int64(len(raw)) > b.size {
		return nil, nil, fmt.Errorf("%s is larger than %d MiB; %s", path, b.size>>20, b.advice)
	}
	text, err = io.ReadAll(toUTF8(bufio.NewReader(bytes.NewReader(raw))))
	return raw, text, err
}

// explain words a failure to read one of the user's files.
func explain(err error) error {
	var failed *fs.PathError
	switch {
	case errors.Is(err, errInflation):
		return fmt.Errorf("%w; if that is right, unpack it first", errInflation)
	case errors.Is(err, io.ErrUnexpectedEOF), errors.Is(err, gzip.ErrChecksum), errors.Is(err, gzip.ErrHeader), isCorruptFlate(err):
		return fmt.Errorf("the file is cut short or damaged (%w); get a whole copy", err)
	case !errors.As(err, &failed):
		return err
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s does not exist; %s", failed.Path, adviseOnPath(failed.Path))
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("cannot read %s: %w; make it readable", failed.Path, failed.Err)
	}
	return fmt.Errorf("cannot read %s: %w; check the path", failed.Path, failed.Err)
}

func isCorruptFlate(err error) bool { return errors.As(err, new(flate.CorruptInputError)) }

func adviseOnPath(path string) string {
	entries, _ := os.ReadDir(filepath.Dir(path)) // without them there is only no hint
	var names []string
	for _, e := range entries {
		names = append(names, e.Name())
	}
	if nearest := tasks.Nearest(filepath.Base(path), names); nearest != "" && nearest != filepath.Base(path) {
		return fmt.Sprintf("did you mean %q?", nearest)
	}
	return "check the path (those in a job file start at its folder)"
}
