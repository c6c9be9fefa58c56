// Package datasets reads tasks and samples into a stored plan, and reads and
// writes results as Parquet.
package datasets

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"iter"
	"maps"
	"os"
	"slices"
	"strings"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

	"github.com/rollfarm/rollfarm/tasks"
)

const (
	schemaVersionKey = "rollfarm.schema_version"
	schemaVersion    = "1"

	// A row group is held in memory until it is complete.
	maxGroupRows  = 1 << 16
	maxGroupBytes = 32 << 20
	rowsAtOnce    = 64
	// Each column of each file being written has a buffer of this size.
	pageSize = 64 << 10
)

// longColumns get no statistics, which would copy whole values into the footer.
var longColumns = [][]string{
	{"error"}, {"completion"}, {"stdout"}, {"stderr"}, {"patch"}, {"grader_output"}, {"metadata"},
	{"artifacts", "list", "element", "path"}, {"artifacts", "list", "element", "data"},
	{"tests", "list", "element", "name"}, {"tests", "list", "element", "message"},
	{"metrics", "list", "element", "name"},
}

// PartWriter writes one Parquet file of results. It is not safe for concurrent use.
type PartWriter struct{ *groupWriter[row] }

// NewPartWriter starts a file on w. The file's metadata is the given pairs and
// the schema version, under "rollfarm.schema_version".
func NewPartWriter(w io.Writer, metadata map[string]string) *PartWriter {
	return &PartWriter{newGroupWriter[row](w, metadata, longColumns)}
}

// Write adds a row, which must not change until Close. Bytes of text that are not UTF-8 become U+FFFD.
func (w *PartWriter) Write(result tasks.Result) error { return w.write(toRow(result)) }

// groupWriter writes a file whose row groups are bounded in size.
type groupWriter[Row any] struct {
	file     *parquet.GenericWriter[Row]
	buffered int
	// pending has the rows that the file has yet to get. It takes many for little more than one.
	pending []Row
}

func newGroupWriter[Row any](w io.Writer, metadata map[string]string, longColumns [][]string) *groupWriter[Row] {
	options := []parquet.WriterOption{
		parquet.Compression(pageCodec{&parquet.Zstd}),
		parquet.PageBufferSize(pageSize),
		parquet.MaxRowsPerRowGroup(maxGroupRows),
		// The plainest page format and string encoding, which old readers know too.
		parquet.DataPageVersion(1),
		parquet.DefaultEncodingFor(parquet.ByteArray, &parquet.Plain),
	}
	for _, path := range longColumns {
		options = append(options, parquet.SkipPageBounds(path...), parquet.SkipPageStatistics(path...))
	}
	file := parquet.NewGenericWriter[Row](w, options...)
	for _, key := range slices.Sorted(maps.Keys(metadata)) {
		file.SetKeyValueMetadata(validText(key), validText(metadata[key]))
	}
	file.SetKeyValueMetadata(schemaVersionKey, schemaVersion)
	return &groupWriter[Row]{file: file}
}

func (w *groupWriter[Row]) write(r Row, size int) error {
	w.pending = append(w.pending, r)
	if w.buffered += size; w.buffered >= maxGroupBytes {
		w.buffered = 0
		return errors.Join(w.pass(), w.file.Flush())
	}
	// A page ends only between calls, so large rows go one by one.
	if len(w.pending) == rowsAtOnce || size > 16<<10 {
		return w.pass()
	}
	return nil
}

func (w *groupWriter[Row]) pass() error {
	_, err := w.file.Write(w.pending)
	w.pending = w.pending[:0]
	return err
}

// Close finishes the file. It neither syncs nor closes the underlying writer.
func (w *groupWriter[Row]) Close() error {
	if err := w.pass(); err != nil {
		return err
	}
	return w.file.Close()
}

// ReadPart yields the rows of a file in order. An error ends the sequence.
func ReadPart(path string) iter.Seq2[tasks.Result, error] { return readPart(path, 16, (*row).result) }

// Part is an open file of results.
type Part struct{ file *parquet.File }

// OpenPart reads the footer of a file, which must stay open while the Part is used.
func OpenPart(r io.ReaderAt, size int64) (p Part, err error) {
	err = guard(func() (err error) {
		p.file, err = parquet.OpenFile(r, size, parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true))
		return err
	})
	return p, err
}

// Metadata returns the file's value for a key, whatever its schema version.
func (p Part) Metadata(key string) string {
	value, _ := p.file.Lookup(key)
	return value
}

// Each passes on the rows in order, until visit returns false.
func (p Part) Each(visit func(tasks.Result) bool) error {
	batch := int64(16)
	for _, group := range p.file.Metadata().RowGroups { // large rows come singly
		batch = min(batch, 1+group.NumRows<<20/max(1, group.TotalByteSize))
	}
	return readPartRows(p.file, int(max(1, batch)), func(r *row) bool { return visit(r.result()) })
}

// ReadPartRewards is ReadPart for the few columns that statistics need: the
// ids, sample, status, reward, passed, verdict, agent_status, error, metrics and worker.
func ReadPartRewards(path string) iter.Seq2[tasks.Result, error] {
	return readPart(path, 512, (*rewardRow).result)
}

// readPart reads only the columns that Row has.
func readPart[Row any](path string, batch int, convert func(*Row) tasks.Result) iter.Seq2[tasks.Result, error] {
	return func(yield func(tasks.Result, error) bool) {
		err := withPart(path, func(file *parquet.File) error {
			return readPartRows(file, batch, func(r *Row) bool { return yield(convert(r), nil) })
		})
		if err != nil {
			yield(tasks.Result{}, err)
		}
	}
}

// ErrOtherSchema marks a file of results that this version cannot read.
var ErrOtherSchema = errors.New("use the rollfarm that wrote it")

func checkSchemaVersion(file *parquet.File) error {
	if version, _ := file.Lookup(schemaVersionKey); version != schemaVersion {
		return fmt.Errorf("its schema version is %q and this rollfarm reads %q; %w", version, schemaVersion,
			ErrOtherSchema)
	}
	return nil
}

// checkColumns finds damage in the footer, which unlike the pages has no checksum. A column whose name has changed
// would read as empty, and the library's LZ4 decoder allocates without end for a page of another codec.
func checkColumns(file *parquet.File) error {
	paths, rows := file.Schema().Columns(), int64(0)
	for _, group := range file.Metadata().RowGroups {
		rows += group.NumRows
		for i, column := range group.Columns {
			if !slices.Equal(column.MetaData.PathInSchema, paths[i]) || column.MetaData.Codec == format.Lz4Raw {
				return fmt.Errorf("its footer is wrong about the column %q", strings.Join(paths[i], "."))
			}
		}
	}
	if rows != file.NumRows() {
		return errors.New("its footer is wrong about the number of rows")
	}
	return nil
}

// checkDictionaries reads the start of each column that has one. Only so does the library verify a dictionary's
// checksum: its reader of rows skips that.
func checkDictionaries(file *parquet.File) error {
	for g, group := range file.RowGroups() {
		for c, column := range group.ColumnChunks() {
			if file.Metadata().RowGroups[g].Columns[c].MetaData.DictionaryPageOffset == 0 {
				continue
			}
			pages := column.Pages()
			page, err := pages.ReadPage()
			parquet.Release(page)
			if err = cmp.Or(err, pages.Close()); err != nil {
				return err
			}
		}
	}
	return nil
}

func readPartRows[Row any](file *parquet.File, batch int, yield func(*Row) bool) error {
	if err := checkSchemaVersion(file); err != nil {
		return err
	} else if err := guard(func() error { return checkColumns(file) }); err != nil {
		return err // its pages may not be safe to read
	} else if err := guard(func() error { return checkDictionaries(file) }); err != nil {
		return err
	}
	var reader *parquet.GenericReader[Row]
	if err := guard(func() error { reader = parquet.NewGenericReader[Row](file); return nil }); err != nil {
		return err
	}
	defer func() { _ = reader.Close() }()
	for {
		var n int
		rows := make([]Row, batch)
		err := guard(func() (err error) { n, err = reader.Read(rows); return err })
		for i := range n {
			if !yield(&rows[i]) {
				return nil
			}
		}
		if errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
	}
}

func withPart(path string, use func(*parquet.File) error) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer func() { _ = f.Close() }()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	part, err := OpenPart(f, info.Size())
	if err == nil {
		err = use(part.file)
	}
	if err != nil {
		return fmt.Errorf("read results from %s: %w", path, err)
	}
	return nil
}

// guard turns the panics that parquet-go raises on a foreign or damaged file into errors.
func guard(call func() error) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("the file is damaged: %v", r)
		}
	}()
	return call()
}
