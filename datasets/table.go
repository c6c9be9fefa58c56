package datasets

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path/filepath"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/tasks"
)

// Tables are the side tables. To add one, give tasks.Result a field that is tagged `table`, and list it here.
var Tables = []Table{transcripts, traces, replies}

// Table is a side table: a folder beside the parts, for what is too bulky for
// their rows. It has a file of the same name for each part that needs one.
type Table interface {
	// Folder starts with an underscore, which keeps it from readers of the parts.
	Folder() string
	// Has reports whether the table holds anything of a result.
	Has(result *tasks.Result) bool
	// Write writes a whole file, with a row for each of the results that it Has.
	Write(w io.Writer, metadata map[string]string, results []tasks.Result) error
	// Attach gives the results what a file holds of them.
	Attach(file Part, results []tasks.Result) error
	// AttachFew is Attach for a few results of a large file, most of which it leaves unread.
	AttachFew(file Part, results []tasks.Result) error
}

// sideTable is a Table whose Parquet schema is Row.
type sideTable[Row any] struct {
	folder string
	has    func(*tasks.Result) bool
	// row also returns roughly how many bytes it takes.
	row       func(*tasks.Result) (Row, int)
	rolloutID func(*Row) string
	attach    func(*Row, *tasks.Result)
}

func (t sideTable[Row]) Folder() string                { return t.folder }
func (t sideTable[Row]) Has(result *tasks.Result) bool { return t.has(result) }

func (t sideTable[Row]) Write(w io.Writer, metadata map[string]string, results []tasks.Result) error {
	var nested [][]string
	for _, path := range parquet.SchemaOf(new(Row)).Columns() {
		if len(path) > 1 {
			nested = append(nested, path)
		}
	}
	file := newGroupWriter[Row](w, metadata, nested)
	for i := range results {
		if t.has(&results[i]) {
			if err := file.write(t.row(&results[i])); err != nil {
				return err
			}
		}
	}
	return file.Close()
}

func (t sideTable[Row]) Attach(file Part, results []tasks.Result) error {
	byID := map[string]*tasks.Result{}
	for i := range results {
		byID[results[i].RolloutID] = &results[i]
	}
	return readPartRows(file.file, 1, func(r *Row) bool {
		if result := byID[t.rolloutID(r)]; result != nil {
			t.attach(r, result)
		}
		return true
	})
}

// ReadWholePart returns the rows of the part at path, with what the side tables hold of them.
func ReadWholePart(path string) (results []tasks.Result, _ error) {
	for result, err := range ReadPart(path) {
		if err != nil {
			return nil, err
		}
		results = append(results, result)
	}
	for _, table := range Tables {
		side := filepath.Join(filepath.Dir(path), table.Folder(), filepath.Base(path))
		err := withPart(side, func(file *parquet.File) error { return table.Attach(Part{file}, results) })
		if err != nil && !errors.Is(err, fs.ErrNotExist) {
			return nil, fmt.Errorf("%w; move that file away to go on without it", err)
		}
	}
	return results, nil
}
