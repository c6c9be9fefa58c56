package jsonio

import (
	"cmp"
	"encoding"
	"encoding/json"
	"reflect"
	"strings"
	"sync"
)

var (
	streamedType   = reflect.TypeFor[streamed]()
	rawMessageType = reflect.TypeFor[json.RawMessage]()
)

// layout is what the encoder must know of a type.
type layout struct {
	streamed bool
	// opaque types are left to encoding/json, whatever their size.
	opaque bool
	fields []field
}

// field is one that a struct's JSON has. Of two with the same Go name, the outer one hides the other.
type field struct {
	name                string
	index               []int
	omitEmpty, omitZero bool
}

var layouts sync.Map

func layoutOf(t reflect.Type) *layout {
	if known, ok := layouts.Load(t); ok {
		return known.(*layout)
	}
	l := &layout{streamed: t.Implements(streamedType)}
	l.opaque = t.Kind() == reflect.Map && t.Key().Kind() != reflect.String || t != rawMessageType &&
		(t.Implements(reflect.TypeFor[json.Marshaler]()) || t.Implements(reflect.TypeFor[encoding.TextMarshaler]()))
	if t.Kind() == reflect.Struct {
		for _, f := range reflect.VisibleFields(t) {
			name, options, _ := strings.Cut(f.Tag.Get("json"), ",")
			if f.Anonymous && name != "" || strings.Contains(options, "string") {
				l.opaque = true
			} else if f.IsExported() && !f.Anonymous && name != "-" {
				l.fields = append(l.fields, field{
					cmp.Or(name, f.Name), f.Index, strings.Contains(options, "omitempty"),
					strings.Contains(options, "omitzero"),
				})
			}
		}
	}
	layouts.Store(t, l)
	return l
}

func fieldsOf(t reflect.Type) []field { return layoutOf(t).fields }

func (f field) omits(v reflect.Value) bool {
	if f.omitZero {
		if own, ok := v.Interface().(interface{ IsZero() bool }); v.IsZero() || ok && own.IsZero() {
			return true
		}
	}
	switch v.Kind() {
	case reflect.Struct:
		return false
	case reflect.Array, reflect.Map, reflect.Slice:
		return f.omitEmpty && v.Len() == 0
	}
	return f.omitEmpty && v.IsZero()
}

// fits takes a value's rough size from room, and reports whether encoding/json may have it whole.
func fits(v reflect.Value, room *int) bool {
	switch v.Kind() {
	case reflect.Pointer, reflect.Interface:
		return v.IsNil() || fits(v.Elem(), room)
	case reflect.String, reflect.Slice, reflect.Map:
		if v.Len() == 0 {
			return true
		}
	case reflect.Struct:
	default:
		return true
	}
	l := layoutOf(v.Type())
	switch {
	case l.streamed || l.opaque:
		return !l.streamed
	case v.Kind() == reflect.Struct:
		*room -= len(l.fields)
		for _, f := range l.fields {
			if value, err := v.FieldByIndexErr(f.index); err == nil && !fits(value, room) {
				return false
			}
		}
		return true
	}
	if *room -= v.Len(); *room < 0 {
		return false
	}
	if v.Kind() == reflect.Map {
		for key, value := range v.Seq2() {
			if !fits(key, room) || !fits(value, room) {
				return false
			}
		}
	} else if v.Kind() == reflect.Slice && v.Type().Elem().Kind() != reflect.Uint8 {
		for i := range v.Len() {
			if !fits(v.Index(i), room) {
				return false
			}
		}
	}
	return true
}
