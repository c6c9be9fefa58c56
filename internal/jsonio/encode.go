// Package jsonio handles JSON that may be large. encoding/json builds all of its output in memory,
// where a NUL or a '<' takes six bytes. This package gives it only small pieces at a time.
package jsonio

import (
	"bytes"
	"cmp"
	"encoding/json"
	"io"
	"reflect"
	"slices"
	"strings"
	"sync"
)

// pieceSize is about the most input that encoding/json gets at once.
const pieceSize = 24 << 10

// Encode writes what json.Marshal would, except that it leaves '<', '>' and '&' as they are.
// The value may hold an Object, a Text, a Binary or a Raw.
func Encode(w io.Writer, value any) error { return encode(w, value, false) }

// EncodeEscaped writes exactly what json.Marshal would, for the digests that depend on that.
func EncodeEscaped(w io.Writer, value any) error { return encode(w, value, true) }

// Marshal returns what Encode writes. It encodes a large value twice, so as to allocate only once.
func Marshal(value any) ([]byte, error) {
	var size counter
	if room := pieceSize; !fits(reflect.ValueOf(value), &room) {
		if err := Encode(&size, value); err != nil {
			return nil, err
		}
	}
	out := bytes.NewBuffer(make([]byte, 0, size))
	err := Encode(out, value)
	return out.Bytes(), err
}

type counter int

func (c *counter) Write(data []byte) (int, error) {
	*c += counter(len(data))
	return len(data), nil
}

// encoder keeps its first error, and does nothing after it.
type encoder struct {
	to         io.Writer
	escapeHTML bool
	err        error
	// pending has yet to be written. piece is the output of standard.
	pending, piece bytes.Buffer
	standard       *json.Encoder
}

var encoders = sync.Pool{New: func() any {
	e := new(encoder)
	e.standard = json.NewEncoder(&e.piece)
	e.standard.SetEscapeHTML(false)
	return e
}}

func encode(w io.Writer, value any, escapeHTML bool) error {
	e := encoders.Get().(*encoder)
	defer encoders.Put(e)
	e.to, e.escapeHTML, e.err = w, escapeHTML, nil
	e.value(reflect.ValueOf(&value).Elem())
	e.flush()
	e.to = nil
	return e.err
}

func (e *encoder) flush() {
	if e.err == nil {
		_, e.err = e.to.Write(e.pending.Bytes())
	}
	e.pending.Reset()
}

// write takes JSON that ends with a whole character.
func (e *encoder) write(text []byte) {
	if e.escapeHTML {
		json.HTMLEscape(&e.pending, text)
	} else {
		e.pending.Write(text)
	}
	if e.pending.Len() >= pieceSize {
		e.flush()
	}
}

// marshal returns a small value's JSON, which lasts until the next call.
func (e *encoder) marshal(value any) []byte {
	e.piece.Reset()
	e.err = cmp.Or(e.err, e.standard.Encode(value))
	return bytes.TrimSuffix(e.piece.Bytes(), []byte("\n"))
}

func (e *encoder) value(v reflect.Value) {
	switch room := pieceSize; {
	case e.err != nil:
	case fits(v, &room):
		e.write(e.marshal(v.Interface()))
	case v.Kind() == reflect.Pointer || v.Kind() == reflect.Interface:
		e.value(v.Elem())
	case v.Type().Implements(streamedType):
		v.Interface().(streamed).stream(e)
	case v.Type() == rawMessageType:
		if !json.Valid(v.Bytes()) {
			e.marshal(v.Interface()) // for its error
		}
		Raw{bytes.NewReader(v.Bytes())}.stream(e)
	case v.Kind() == reflect.String:
		e.text(strings.NewReader(v.String()), func(piece string) string { return piece })
	case v.Kind() == reflect.Slice && v.Type().Elem().Kind() == reflect.Uint8:
		Binary{bytes.NewReader(v.Bytes())}.stream(e)
	case v.Kind() == reflect.Slice:
		e.list(v)
	case v.Kind() == reflect.Map:
		e.mapping(v)
	default:
		e.object(v)
	}
}

func (e *encoder) list(v reflect.Value) {
	e.pending.WriteByte('[')
	for i := range v.Len() {
		e.pending.WriteString(","[:min(i, 1)])
		e.value(v.Index(i))
	}
	e.pending.WriteByte(']')
}

func (e *encoder) mapping(v reflect.Value) {
	keys := v.MapKeys()
	slices.SortFunc(keys, func(a, b reflect.Value) int { return strings.Compare(a.String(), b.String()) })
	e.pending.WriteByte('{')
	for i, key := range keys {
		e.member(i, key, v.MapIndex(key))
	}
	e.pending.WriteByte('}')
}

func (e *encoder) object(v reflect.Value) {
	e.pending.WriteByte('{')
	written := 0
	for _, f := range fieldsOf(v.Type()) {
		if value, err := v.FieldByIndexErr(f.index); err == nil && !f.omits(value) {
			e.member(written, reflect.ValueOf(f.name), value)
			written++
		}
	}
	e.pending.WriteByte('}')
}

func (e *encoder) member(position int, key, value reflect.Value) {
	e.pending.WriteString(","[:min(position, 1)])
	e.value(key)
	e.pending.WriteByte(':')
	e.value(value)
}
