package datasets

import (
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"math"
	"math/big"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode/utf8"

	"github.com/parquet-go/parquet-go"
	"github.com/parquet-go/parquet-go/deprecated"
	"github.com/parquet-go/parquet-go/format"
)

// parquetField is a node of the schema, with what is needed to put its leaves' values together as JSON.
type parquetField struct {
	name                   string
	children               []*parquetField
	first, end             int // its leaves
	optional, repeated     bool
	definition, repetition int
	logical                format.LogicalTypeValue
	isText                 bool

	// holdsOne is true of a list's wrappers, which stand for their only child.
	holdsOne bool
	// isEntry is true of a map's repeated key and value.
	isEntry bool
}

// describe consumes the column's elements of the schema, which are in the same order.
func (p *parquetRows) describe(column *parquet.Column, schema *[]format.SchemaElement) *parquetField {
	element := (*schema)[0]
	*schema = (*schema)[1:]
	is := func(logical string, converted deprecated.ConvertedType) bool {
		return element.LogicalType.String() == logical || element.ConvertedType.Valid && element.ConvertedType.V == converted
	}
	f := &parquetField{
		name: strings.ToValidUTF8(column.Name(), "\uFFFD"), first: len(p.leaves), optional: column.Optional(), repeated: column.Repeated(),
		definition: column.MaxDefinitionLevel(), repetition: column.MaxRepetitionLevel(),
		logical: element.LogicalType.Value, isText: is("STRING", deprecated.UTF8),
	}
	if column.Leaf() {
		p.leaves = append(p.leaves, leafCursor{})
	}
	for _, child := range column.Columns() {
		f.children = append(f.children, p.describe(child, schema))
	}
	if f.end = len(p.leaves); len(f.children) != 1 || !f.children[0].repeated {
		return f
	}
	switch inner := f.children[0]; {
	case is("LIST", deprecated.List):
		f.holdsOne = true
		// Old writers repeat the element itself, under one of these names.
		inner.holdsOne = inner.holdsOne || len(inner.children) == 1 && inner.name != "array" && inner.name != f.name+"_tuple"
	case is("MAP", deprecated.Map) && len(inner.children) == 2:
		f.holdsOne, inner.isEntry = true, true
	}
	return f
}

func (p *parquetRows) appendField(f *parquetField) error {
	if f.first == f.end {
		p.buffer = append(p.buffer, "null"...)
		return nil
	}
	leaf := &p.leaves[f.first]
	value, err := leaf.peek()
	if err != nil {
		return fmt.Errorf("column %s: %w", f.name, err)
	}
	brackets := "[]"
	if f.isEntry {
		brackets = "{}"
	}
	if (f.optional || f.repeated) && value.DefinitionLevel() < f.definition {
		if f.optional {
			brackets = "null"
		}
		p.buffer = append(p.buffer, brackets...)
		return p.skip(f)
	}
	if !f.repeated {
		return p.appendContent(f)
	}
	for separator := brackets[0]; separator == brackets[0] || err == nil && value.RepetitionLevel() == f.repetition; separator = ',' {
		p.buffer = append(p.buffer, separator)
		if err := p.appendContent(f); err != nil {
			return err
		}
		if value, err = leaf.peek(); err != nil && !errors.Is(err, io.EOF) {
			return err
		}
	}
	p.buffer = append(p.buffer, brackets[1])
	return nil
}

// skip passes the one value that each leaf has for a field that is null or empty.
func (p *parquetRows) skip(f *parquetField) error {
	for i := f.first; i < f.end; i++ {
		if _, err := p.leaves[i].peek(); err != nil {
			return err
		}
		p.leaves[i].values = p.leaves[i].values[1:]
	}
	return nil
}

func (p *parquetRows) appendContent(f *parquetField) error {
	switch start := len(p.buffer); {
	case start > maxRow:
		return beyondBound{errRowSize}
	case len(f.children) == 0:
		value := p.leaves[f.first].values[0]
		if f.isText && !utf8.Valid(value.ByteArray()) {
			return fmt.Errorf("column %s has text that is not UTF-8", f.name)
		}
		p.buffer = appendScalar(p.buffer, f.logical, value)
		return p.skip(f)
	case f.holdsOne:
		return p.appendField(f.children[0])
	case f.isEntry:
		if err := p.appendField(f.children[0]); err != nil {
			return err
		}
		if p.buffer[start] != '"' {
			p.buffer = appendQuoted(p.buffer[:start], string(p.buffer[start:]))
		}
		p.buffer = append(p.buffer, ':')
		return p.appendField(f.children[1])
	}
	separator := byte('{')
	for _, child := range f.children {
		p.buffer, separator = append(appendQuoted(append(p.buffer, separator), child.name), ':'), ','
		if err := p.appendField(child); err != nil {
			return err
		}
	}
	p.buffer = append(p.buffer, '}')
	return nil
}

var ticksPerSecond = map[string]int64{"MILLIS": 1e3, "MICROS": 1e6, "NANOS": 1e9}

func appendScalar(out []byte, logical format.LogicalTypeValue, v parquet.Value) []byte {
	switch t := logical.(type) {
	case *format.DateType:
		return appendQuoted(out, time.Unix(int64(v.Int32())*86400, 0).UTC().Format(time.DateOnly))
	case *format.TimestampType:
		ticks := max(1, ticksPerSecond[t.Unit.String()])
		return appendQuoted(out, time.Unix(v.Int64()/ticks, v.Int64()%ticks*(1e9/ticks)).UTC().Format(time.RFC3339Nano))
	case *format.DecimalType:
		return appendDecimal(out, v, min(max(int(t.Scale), 0), 100))
	case *format.IntType:
		if !t.IsSigned && v.Kind() == parquet.Int32 {
			return strconv.AppendUint(out, uint64(v.Uint32()), 10)
		} else if !t.IsSigned {
			return strconv.AppendUint(out, v.Uint64(), 10)
		}
	}
	switch v.Kind() {
	case parquet.Boolean:
		return strconv.AppendBool(out, v.Boolean())
	case parquet.Int32:
		return strconv.AppendInt(out, int64(v.Int32()), 10)
	case parquet.Int64:
		return strconv.AppendInt(out, v.Int64(), 10)
	case parquet.Int96: // Spark's timestamp: nanoseconds, then a Julian day
		const unixEpochDay = 2440588
		t := v.Int96()
		return appendQuoted(out, time.Unix((int64(t[2])-unixEpochDay)*86400, int64(t[1])<<32|int64(t[0])).UTC().Format(time.RFC3339Nano))
	case parquet.Float:
		return appendFloat(out, float64(v.Float()), 32)
	case parquet.Double:
		return appendFloat(out, v.Double(), 64)
	case parquet.ByteArray, parquet.FixedLenByteArray:
		if utf8.Valid(v.ByteArray()) {
			return appendQuoted(out, v.ByteArray())
		}
		return appendQuoted(out, base64.StdEncoding.EncodeToString(v.ByteArray()))
	}
	return append(out, "null"...)
}

// appendFloat writes a number as Python does, so that it reads the same as in JSON.
func appendFloat(out []byte, f float64, bits int) []byte {
	switch size := math.Abs(f); {
	case math.IsNaN(f) || math.IsInf(f, 0):
		return append(out, "null"...)
	case size >= 1e16 || size != 0 && size < 1e-4:
		return strconv.AppendFloat(out, f, 'e', -1, bits)
	case f == math.Trunc(f):
		return strconv.AppendFloat(out, f, 'f', 1, bits)
	}
	return strconv.AppendFloat(out, f, 'f', -1, bits)
}

func appendDecimal(out []byte, v parquet.Value, scale int) []byte {
	n := new(big.Int)
	switch v.Kind() {
	case parquet.Int32:
		n.SetInt64(int64(v.Int32()))
	case parquet.Int64:
		n.SetInt64(v.Int64())
	default: // two's complement, of at most 256 bits
		digits := slices.Clip(v.ByteArray()[max(0, len(v.ByteArray())-32):])
		if n.SetBytes(digits); len(digits) > 0 && digits[0] >= 0x80 {
			n.Sub(n, new(big.Int).Lsh(big.NewInt(1), uint(8*len(digits))))
		}
	}
	unit := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(scale)), nil)
	return append(out, new(big.Rat).SetFrac(n, unit).FloatString(scale)...)
}
