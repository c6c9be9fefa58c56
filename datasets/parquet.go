package datasets

import (
	"errors"
	"fmt"
	"io"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/format"

	"github.com/rollfarm/rollfarm/tasks"
)

// parquetRows reads a Parquet file of any schema, holding one page of each column. A row's number stands for its line.
type parquetRows struct {
	at     tasks.Position
	source io.ReaderAt
	size   int64
	file   *parquet.File
	fields []*parquetField
	leaves []leafCursor

	group          int   // the next one
	left           int64 // rows of the current group
	unpacked, text int64 // bytes of pages, and of JSON, so far
	buffer         []byte
}

func (s *source) openParquet() (recordReader, error) {
	magic := make([]byte, 4)
	if _, _ = s.file.ReadAt(magic, 0); string(magic) != "PAR1" { // so it is gzipped
		unpacked, err := s.bytes()
		if err == nil {
			err = s.spool(unpacked)
		}
		if err != nil {
			return nil, err
		}
	}
	info, err := s.file.Stat()
	if err != nil {
		return nil, err
	}
	p := &parquetRows{at: tasks.Position{File: s.path}, source: s.file, size: info.Size()}
	if err := guard(p.open); err != nil {
		return nil, p.fault(err)
	}
	return p, nil
}

func (p *parquetRows) open() (err error) {
	if err := checkFooter(p.source, p.size); err != nil {
		return err
	}
	if p.file, err = parquet.OpenFile(p.source, p.size, parquet.SkipPageIndex(true), parquet.SkipBloomFilters(true)); err != nil {
		return err
	}
	if p.file.NumRows() > maxRows {
		return beyondBound{errRows}
	}
	schema := []format.SchemaElement(p.file.Metadata().Schema)
	root := p.describe(p.file.Root(), &schema)
	p.fields = root.children
	seen := map[string]bool{}
	for _, f := range p.fields {
		if seen[trim(f.name)] {
			return beyondBound{fmt.Errorf("duplicate column %.80q; remove or rename one of the two", f.name)}
		}
		seen[trim(f.name)] = true
	}
	return nil
}

// beyondBound is a refusal of a file that may be whole.
type beyondBound struct{ error }

func (p *parquetRows) fault(err error) error {
	if errors.As(err, new(beyondBound)) {
		return p.at.Errorf("%v", err)
	}
	return p.at.Errorf("the Parquet file is cut short or damaged (%.200v); get a whole copy", err)
}

func (p *parquetRows) next() (r *record, err error) {
	if p.left == 0 && p.group == len(p.file.RowGroups()) {
		return nil, io.EOF
	}
	err = guard(func() (err error) {
		r, err = p.read()
		return err
	})
	if err != nil {
		return nil, p.fault(err)
	} else if r == nil {
		return nil, io.EOF
	}
	return r, nil
}

func (p *parquetRows) read() (*record, error) {
	for p.left == 0 {
		if p.group == len(p.file.RowGroups()) {
			return nil, nil
		}
		if err := p.nextGroup(); err != nil {
			return nil, err
		}
	}
	p.left--
	p.at.Line++
	p.buffer = p.buffer[:0]
	r := &record{at: p.at, cells: make([]cell, 0, len(p.fields))}
	for _, f := range p.fields {
		start := len(p.buffer)
		if err := p.appendField(f); err != nil {
			return nil, err
		}
		if f.name != "__index_level_0__" { // pandas' own
			r.add(f.name, p.buffer[start:len(p.buffer):len(p.buffer)])
		}
	}
	if p.text += int64(len(p.buffer)); p.text > max(freeInflation, maxParquetRatio*p.size) {
		return nil, errParquetInflation
	}
	for i := 0; p.left == 0 && i < len(p.leaves); i++ {
		if _, err := p.leaves[i].peek(); !errors.Is(err, io.EOF) {
			return nil, errors.Join(err, errors.New("a column has more rows than its group"))
		}
	}
	return r, nil
}

func (p *parquetRows) nextGroup() error {
	group, stored := p.file.RowGroups()[p.group], p.file.Metadata().RowGroups[p.group]
	p.group++
	if p.left = group.NumRows(); p.left < 0 || len(group.ColumnChunks()) != len(p.leaves) {
		return errors.New("a row group does not fit the schema")
	}
	for i, chunk := range group.ColumnChunks() {
		if p.left == 0 {
			break
		}
		empty, err := p.checkPages(&stored.Columns[i].MetaData)
		if err != nil {
			return err
		}
		p.leaves[i].reset(chunk.Pages(), empty)
	}
	return nil
}

// leafCursor yields the values of one column chunk.
type leafCursor struct {
	pages  parquet.Pages
	empty  []bool // of each page still to come
	page   parquet.Page
	reader parquet.ValueReader
	values []parquet.Value // read, and not yet used
	buffer [64]parquet.Value
}

func (c *leafCursor) reset(pages parquet.Pages, empty []bool) {
	if c.pages != nil {
		_ = c.pages.Close() // it was only read
	}
	c.pages, c.empty, c.reader, c.values = pages, empty, nil, nil
}

// peek returns the next value, which lasts until the one after is asked for.
func (c *leafCursor) peek() (_ parquet.Value, err error) {
	for len(c.values) == 0 {
		if c.reader == nil {
			parquet.Release(c.page)
			if c.page, err = c.nextPage(); err != nil {
				return parquet.Value{}, err
			}
			c.reader = c.page.Values()
		}
		n, err := c.reader.ReadValues(c.buffer[:])
		if err != nil && !errors.Is(err, io.EOF) {
			return parquet.Value{}, err
		}
		if c.values = c.buffer[:n]; n == 0 || err != nil {
			c.reader = nil
		}
	}
	return c.values[0], nil
}

func (c *leafCursor) nextPage() (parquet.Page, error) {
	for len(c.empty) > 0 {
		skip := c.empty[0]
		if c.empty = c.empty[1:]; !skip {
			return c.pages.ReadPage()
		}
		// pyarrow writes pages without values, on which the library panics once it has read past them.
		_ = guard(func() error {
			_, err := c.pages.ReadPage()
			return err
		})
	}
	return nil, io.EOF
}
