package tasks

import (
	"maps"
	"reflect"
	"slices"
)

// A layer is one mention of an environment or a score: the job's, a task's or
// the overrides'. Layers merge by being applied in turn.
type layer[T any] []*setting[T]

// setting is one key of a layer.
type setting[T any] struct {
	key   string
	at    Position
	apply func(*T)
}

// field is a key that a layer may have.
type field[T any] struct {
	read func(value) func(*T)
	// take, if set, returns the setting that a dataset made by filling in a T, or nil.
	take func(*T) func(*T)
	// adds is true when a later layer adds to the value instead of replacing it.
	adds bool
}

// replacing is a field that each layer sets as a whole.
func replacing[T, V any](read func(value) V, in func(*T) *V) field[T] {
	return merging(read, in, nil)
}

// merging is a field whose values are joined by merge, which must change neither.
func merging[T, V any](read func(value) V, in func(*T) *V, merge func(base, over V) V) field[T] {
	assign := func(over V) func(*T) {
		if merge == nil {
			return func(t *T) { *in(t) = over }
		}
		return func(t *T) { *in(t) = merge(*in(t), over) }
	}
	return field[T]{
		adds: merge != nil,
		read: func(v value) func(*T) { return assign(read(v)) },
		take: func(t *T) func(*T) {
			if reflect.ValueOf(in(t)).Elem().IsZero() {
				return nil
			}
			return assign(*in(t))
		},
	}
}

func readLayer[T any](v value, fields map[string]field[T]) layer[T] {
	var l layer[T]
	readers := keys{}
	for key, f := range fields {
		readers[key] = func(v value) { l = append(l, &setting[T]{key, v.at, f.read(v)}) }
	}
	v.object(readers)
	return l
}

// takeLayer makes a layer of the fields of t that are not zero.
func takeLayer[T any](t *T, fields map[string]field[T], at Position) layer[T] {
	if reflect.ValueOf(t).Elem().IsZero() {
		return nil
	}
	var l layer[T]
	for key, f := range fields {
		if f.take == nil {
			continue
		}
		if apply := f.take(t); apply != nil {
			l = append(l, &setting[T]{key, at, apply})
		}
	}
	return l
}

// with adds settings, each in place of the one that it would replace.
func (l layer[T]) with(fields map[string]field[T], settings ...*setting[T]) layer[T] {
	for _, s := range settings {
		l = slices.DeleteFunc(l, func(old *setting[T]) bool { return old.key == s.key && !fields[s.key].adds })
	}
	return append(l, settings...) // of which a list's parts share keys
}

func (l layer[T]) over(base T) T {
	for _, s := range l {
		s.apply(&base)
	}
	return base
}

func (l layer[T]) find(key string) *setting[T] {
	if i := slices.IndexFunc(l, func(s *setting[T]) bool { return s.key == key }); i >= 0 {
		return l[i]
	}
	return nil
}

func mergeVariables(base, over map[string]string) map[string]string {
	merged := map[string]string{}
	maps.Copy(merged, base)
	maps.Copy(merged, over)
	return merged
}
