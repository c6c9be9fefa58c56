package tasks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxErrors is how many faults are reported at once.
const maxErrors = 20

// decoder gathers the faults of one job file, so that reading can go on past each.
type decoder struct {
	store  Store
	errors []*InputError
	faults int // counts those that were not kept, too
	// destinations are the entries of every network.allow that was read.
	destinations []Destination
	// probe is set only while JobSchema asks a reader what it takes.
	probe *probe
}

func (d *decoder) fail(at Position, format string, args ...any) {
	d.faults++
	e := &InputError{Position: at, Message: fmt.Sprintf(format, args...)}
	// One fault in a default or an anchor shows up in every task that uses it.
	repeated := slices.ContainsFunc(d.errors, func(old *InputError) bool {
		return old.Line == e.Line && old.Column == e.Column && old.Message == e.Message
	})
	if !repeated && len(d.errors) < maxErrors {
		d.errors = append(d.errors, e)
	}
}

func (d *decoder) err() error {
	slices.SortStableFunc(d.errors, func(a, b *InputError) int { return a.Line - b.Line })
	var all []error
	for _, e := range d.errors {
		all = append(all, e)
	}
	return errors.Join(all...)
}

// value is a YAML node and its place. Its readers record a fault and return a zero value.
type value struct {
	d    *decoder
	node *yaml.Node
	at   Position
}

func (v value) fail(format string, args ...any) { v.d.fail(v.at, format, args...) }

func (v value) child(node *yaml.Node, key string) value {
	if node.Kind == yaml.AliasNode {
		node = node.Alias
	}
	at := positionOf(v.at.File, node)
	at.Key = key
	return value{v.d, node, at}
}

func (v value) isMapping() bool { return v.node.Kind == yaml.MappingNode }
func (v value) isScalar() bool  { return v.node.Kind == yaml.ScalarNode }

// found describes v for a message.
func (v value) found() string {
	switch {
	case v.isMapping():
		return "a mapping"
	case v.node.Kind == yaml.SequenceNode:
		return "a list"
	case isNull(v.node):
		return "nothing"
	}
	return fmt.Sprintf("%.60q", v.node.Value)
}

// entry is a pair in a mapping.
type entry struct {
	name       string
	key, value value
}

// entries returns a mapping's own pairs, then those that its merge keys add.
func (v value) entries() []entry {
	v.tell(func(p *probe) { p.wantsMapping = true })
	if !v.isMapping() {
		v.fail(`expected a mapping, found %s; write "key: value" pairs`, v.found())
		return nil
	}
	all := make([]entry, 0, len(v.node.Content)/2)
	var merged []value
	lines := map[string]int{}
	for pair := range slices.Chunk(v.node.Content, 2) {
		key := v.child(pair[0], v.at.Key)
		if !key.isScalar() {
			key.fail("a key cannot be %s; put text that starts with { or [ in quotes", key.found())
			continue
		}
		if key.node.ShortTag() == "!!merge" {
			merged = append(merged, v.child(pair[1], v.at.Key).items()...)
			continue
		}
		name := key.node.Value
		key.at.Key = joinKey(v.at.Key, name)
		if line, repeated := lines[name]; repeated {
			key.fail("duplicate key, first set on line %d; remove one of the two", line)
			continue
		}
		lines[name] = key.at.Line
		all = append(all, entry{name, key, v.child(pair[1], key.at.Key)})
	}
	for _, source := range merged {
		source.at.Key = v.at.Key
		for _, e := range source.entries() {
			if _, set := lines[e.name]; !set {
				lines[e.name] = e.key.at.Line
				all = append(all, e)
			}
		}
	}
	return all
}

func joinKey(parent, name string) string {
	if name == "" || len(name) > 80 || strings.ContainsFunc(name, func(r rune) bool { return r < ' ' }) {
		name = fmt.Sprintf("%.80q", name)
	}
	if parent == "" {
		return name
	}
	return parent + "." + name
}

// keys maps each key of a mapping to what reads it.
type keys map[string]func(value)

// strayKeys have a home that no likeness of spelling would find.
var strayKeys = map[string]string{
	"limit":               "write tasks: {from: PATH, limit: N}",
	"limits":              "put it under environment",
	"image":               "put it under environment",
	"samples":             "write agent: {samples: PATH}, or rollouts for the number to each task",
	"model":               "put it under agent",
	"temperature":         "put it under agent.model",
	"agent.model.api_key": "a job holds no key; write secret: NAME, and run with --secret NAME=HOST",
}

// object reads a mapping and returns the keys that it sets. A key without a value is not set.
func (v value) object(readers keys) map[string]value { return v.readEntries(v.entries(), readers) }

func (v value) readEntries(entries []entry, readers keys) map[string]value {
	v.tell(func(p *probe) { p.readers = readers })
	set := map[string]value{}
	for _, e := range entries {
		switch read, known := readers[e.name]; {
		case !known:
			e.key.fail("unknown key %.80q; %s", e.name, cmp.Or(strayKeys[e.key.at.Key], Advise(e.name, slices.Sorted(maps.Keys(readers)))))
		case !isNull(e.value.node):
			set[e.name] = e.key
			read(e.value)
		}
	}
	return set
}

// into makes the reader of a key from a reader of values.
func into[V any](field *V, read func(value) V) func(value) {
	return func(v value) { *field = read(v) }
}

// items returns a list's items. Anything else stands for a list of one.
func (v value) items() []value {
	v.tell(func(p *probe) { p.wantsList = true })
	if v.node.Kind != yaml.SequenceNode {
		return []value{v}
	}
	items := make([]value, len(v.node.Content))
	for i, node := range v.node.Content {
		items[i] = v.child(node, fmt.Sprintf("%s[%d]", v.at.Key, i))
	}
	return items
}

func listOf(read func(value) string) func(value) []string {
	return func(v value) (list []string) {
		for _, item := range v.items() {
			list = append(list, read(item))
		}
		return list
	}
}

// scalar returns a scalar as it was written, so that 007 and 1.10 stay what they are.
func (v value) scalar() (string, bool) {
	if !v.isScalar() {
		v.fail("expected one value, found %s; if it is text, put it in quotes", v.found())
		return "", false
	}
	if tag := v.node.ShortTag(); tag == "!!binary" || !strings.HasPrefix(tag, "!!") {
		v.fail("the tag %s is not supported; remove it, or put the text in quotes", tag)
		return "", false
	}
	return v.node.Value, true
}

func text(v value) string {
	s, _ := v.scalar()
	return s
}

// argument reads text that a program is given, such as a command or a path.
func argument(v value) string {
	s, ok := v.scalar()
	if ok && strings.TrimSpace(s) == "" {
		v.fail("it is empty; give it a value or remove it")
	} else if strings.ContainsRune(s, 0) {
		v.fail("it contains a NUL character; remove that")
	}
	return s
}

// matching reads text of a form that what and example describe.
func matching(pattern, what, example string) func(value) string {
	form := regexp.MustCompile("^(?:" + pattern + ")$")
	return func(v value) string {
		s, ok := v.scalar()
		if ok && !form.MatchString(s) {
			v.fail("%s is not %s; write it like %s", v.found(), what, example)
		}
		return s
	}
}

func (v value) oneOf(choices []string) string {
	v.tell(func(p *probe) { p.choices = choices })
	switch s, ok := v.scalar(); {
	case !ok:
	case slices.Contains(choices, s):
		return s
	default:
		v.fail("unknown value %s; %s", v.found(), Advise(s, choices))
	}
	return ""
}

// oneOfUsual is oneOf for a reader that has already looked for other spellings.
func (v value) oneOfUsual(choices []string) string {
	v.tell(func(p *probe) { p.otherSpellings = true })
	return v.oneOf(choices)
}

func variables(v value) map[string]string {
	all := map[string]string{}
	for _, e := range v.entries() {
		if e.name == "" || strings.ContainsAny(e.name, "=\x00 \t\n") {
			e.key.fail(`this cannot name a variable; write "NAME: value"`)
		}
		if all[e.name] = text(e.value); strings.ContainsRune(all[e.name], 0) {
			e.value.fail("it contains a NUL character; remove that")
		}
	}
	return all
}
