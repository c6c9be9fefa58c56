package datasets

import (
	"bufio"
	"bytes"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/tasks"
)

// Bounds on the rows of any container.
const (
	maxRow     = 256 << 20
	maxRows    = 100_000_000
	maxColumns = 10_000
	maxNesting = 200
)

var (
	errRowSize = fmt.Errorf("the row is larger than %d MiB; shorten it", maxRow>>20)
	errRows    = fmt.Errorf("there are more than %d rows; split them among several jobs", maxRows)
	errNesting = fmt.Errorf("it is nested more than %d levels deep; flatten it", maxNesting)
)

// recordReader yields the rows of a file, whatever its container.
type recordReader interface {
	// next returns io.EOF after the last row. After a *badRecord error it may be
	// called again; any other error is final. A record lasts until the next call.
	next() (*record, error)
}

// badRecord is a fault that spoils one row only.
type badRecord struct{ error }

func (b *badRecord) Unwrap() error { return b.error }

// columnSet holds the folded names that a reader hopes for. They tell a header from a title, and a row from a wrapper.
type columnSet map[string]bool

func (s columnSet) add(names ...string) columnSet {
	for _, name := range names {
		s[fold(name)] = true
	}
	return s
}

// eachRecord calls use for the rows of a file, or of its shards, until it returns false.
// Faults of the input go to c.faults.
func (c *compiler) eachRecord(file tasks.DataFile, known columnSet, use func(*record) bool) {
	paths, err := findShards(c.store.path(""), file.Path)
	if err != nil {
		c.faults.add(asInputError(file.At, err))
		return
	}
	if splits := splitsOf(paths); len(splits) > 1 {
		c.warn("%s: this reads the splits %s together; for one, name a pattern such as %s-*", file.At, strings.Join(splits, " and "), splits[0])
	}
	rows, going := 0, true
	for _, path := range paths {
		err := readRecords(path, known, func(r *record, fault error) bool {
			if rows++; rows > maxRows {
				fault, going = file.At.Errorf("%v", errRows), false
			}
			going = (c.faults.add(fault) || use(r)) && going && !c.faults.full()
			return going
		})
		if err != nil {
			c.faults.add(asInputError(file.At, err))
		}
		if err != nil || !going {
			return
		}
	}
}

// readRecords gives use each row of one file, or the fault that spoils the row.
func readRecords(path string, known columnSet, use func(*record, error) bool) error {
	source, err := openSource(path)
	if err != nil {
		return err
	}
	defer func() { _ = source.file.Close() }()
	records, err := source.open(known)
	for err == nil {
		var r *record
		if r, err = records.next(); err == nil || errors.As(err, new(*badRecord)) {
			if !use(r, err) {
				return nil
			}
			err = nil
		}
	}
	if errors.Is(err, io.EOF) {
		return nil
	}
	return err
}

// source is a file that can be read more than once.
type source struct {
	path string
	file *os.File
}

func openSource(path string) (*source, error) {
	f, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	s := &source{path, f}
	info, err := f.Stat()
	if err == nil && info.Mode()&fs.ModeNamedPipe != 0 {
		err = s.spool(f)
	} else if err == nil && !info.Mode().IsRegular() {
		err = fmt.Errorf("%s is not a file; name one, or a folder of them", path)
	}
	if err != nil {
		return nil, errors.Join(err, s.file.Close())
	}
	return s, nil
}

// spool replaces the file with a copy of what r holds.
func (s *source) spool(r io.Reader) error {
	copied, err := scratch.File("")
	if err != nil {
		return err
	}
	_, err = io.Copy(copied, r)
	_ = s.file.Close() // it was only read
	s.file = copied
	return err
}

func (s *source) bytes() (*bufio.Reader, error) {
	if _, err := s.file.Seek(0, io.SeekStart); err != nil {
		return nil, err
	}
	unpacked, err := inflate(s.file)
	if err != nil {
		return nil, err
	}
	if _, err := unpacked.Peek(1); err != nil && !errors.Is(err, io.EOF) {
		return nil, err
	}
	return unpacked, nil
}

func (s *source) text() (*bufio.Reader, error) {
	unpacked, err := s.bytes()
	if err != nil {
		return nil, err
	}
	return bufio.NewReaderSize(toUTF8(unpacked), 256<<10), nil
}

// foreign are the beginnings of files that are often taken for datasets.
var foreign = []struct{ magic, advice string }{
	{"PK\x03\x04", "a zip file or a workbook; unpack it, or save the sheet as CSV"},
	{"\xd0\xcf\x11\xe0", "an Excel workbook; save the sheet as CSV"},
	{"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it"},
	{"\xfd7zXZ", "compressed with xz; unpack it"},
	{"BZh9", "compressed with bzip2; unpack it"},
	{"\x1f\x8b", "gzipped twice; unpack it"},
	{"ARROW1", "an Arrow file; export it with to_parquet"},
	{"\xff\xff\xff\xff", "an Arrow stream; export it with to_parquet"},
	{"version https://git-lfs", "a Git LFS pointer; fetch the data with `git lfs pull`"},
	{"<", "a web page or XML; download the raw file"},
	{"//", "headed by a comment, which JSON does not allow; remove it"},
	{"```", "in a Markdown fence; remove the fence"},
}

// open tells the container by its content. The name decides only between texts that could be either.
func (s *source) open(known columnSet) (recordReader, error) {
	text, err := s.text()
	if err != nil {
		return nil, err
	}
	head, peekErr := text.Peek(4096)
	head = bytes.TrimLeftFunc(head, isBlank)
	at, extension := tasks.Position{File: s.path, Line: 1}, extensionOf(s.path)
	isTable := extension == ".csv" || extension == ".tsv"
	for _, f := range foreign {
		if bytes.HasPrefix(head, []byte(f.magic)) {
			return nil, at.Errorf("this is %s", f.advice)
		}
	}
	switch {
	case bytes.HasPrefix(head, []byte("PAR1")):
		return s.openParquet()
	case len(head) == 0 && peekErr != nil && !errors.Is(peekErr, io.EOF):
		return nil, peekErr
	case len(head) == 0:
		return newJSONLines(s.path, text), nil
	case bytes.HasPrefix(head, []byte(`{"`)), !isTable && (head[0] == '{' || head[0] == '['):
		return openJSON(s.path, s.text, known)
	case strings.Contains(extension, "json"):
		return newJSONLines(s.path, text), nil
	case !isTable && bytes.IndexByte(head, 0) >= 0, extension == ".parquet", extension == ".yaml", extension == ".yml":
		return nil, at.Errorf("this is not JSON Lines, JSON, CSV or Parquet; save the rows as one of those")
	}
	return openCSV(s.path, text, known)
}

func extensionOf(path string) string {
	return filepath.Ext(strings.TrimSuffix(strings.ToLower(path), ".gz"))
}
