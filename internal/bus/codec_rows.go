package bus

import (
	"errors"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/fxamacker/cbor/v2"

	"github.com/rollfarm/rollfarm/tasks"
)

// A record's first byte gives its format. Its rows follow one another, as CBOR under their JSON names.
const (
	plainRows  = 1
	packedRows = 2
	// oneJSONRow is the first byte of a zstd frame, which is what encode writes.
	oneJSONRow = 0x28
)

// packFrom is the size at which a record gains enough from being compressed.
const packFrom = 3 << 10

// These fail only on invalid options. They refuse the numbers that JSON could not pass on.
var (
	rowEncoder, _ = cbor.EncOptions{Time: cbor.TimeRFC3339Nano, NaNConvert: cbor.NaNConvertReject, InfConvert: cbor.InfConvertReject}.EncMode()
	rowDecoder, _ = cbor.DecOptions{
		NaN: cbor.NaNDecodeForbidden, Inf: cbor.InfDecodeForbidden, UTF8: cbor.UTF8DecodeInvalid, MaxArrayElements: math.MaxInt32,
	}.DecMode()
)

// sparseRow is tasks.Result but for its tags, by which zero fields, as most are, go unwritten.
var sparseRow = func() reflect.Type {
	fields := slices.Collect(reflect.TypeFor[tasks.Result]().Fields())
	for i, field := range fields {
		name, _, _ := strings.Cut(field.Tag.Get("json"), ",")
		fields[i].Tag = reflect.StructTag(`cbor:"` + name + `,omitzero"`)
	}
	return reflect.StructOf(fields)
}()

func encodeRow(result *tasks.Result) ([]byte, error) {
	data, err := rowEncoder.Marshal(reflect.NewAt(sparseRow, reflect.ValueOf(result).UnsafePointer()).Interface())
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrBadResult, err)
	}
	return data, nil
}

func packRows(rows []byte) []byte {
	if len(rows) < packFrom {
		return append([]byte{plainRows}, rows...)
	}
	return compressor.EncodeAll(rows, append(make([]byte, 0, 1024), packedRows))
}

// unpackRows returns count rows, and roughly the bytes that they take up.
func unpackRows(data []byte, count int) (rows []tasks.Result, size int, err error) {
	switch {
	case len(data) == 0:
		err = errors.New("it is empty")
	case data[0] == plainRows:
		data = data[1:]
	case data[0] == packedRows:
		data, err = decompressor.DecodeAll(data[1:], nil)
	case data[0] == oneJSONRow && count == 1:
		row, size, err := decode(data)
		return []tasks.Result{row}, size, err
	default:
		err = fmt.Errorf("it has the unknown format %d", data[0])
	}
	rows, size = make([]tasks.Result, count), len(data)
	for i := 0; i < count && err == nil; i++ {
		if data, err = rowDecoder.UnmarshalFirst(data, &rows[i]); uint(rows[i].StartedAt.Year()) > 9999 {
			err = errors.New("its start is no date")
		}
	}
	if err == nil && len(data) > 0 {
		err = fmt.Errorf("it has more than the %d rows that it names", count)
	}
	if err != nil {
		return nil, 0, fmt.Errorf("%w: %w", ErrBadResult, err)
	}
	return rows, size, nil
}
