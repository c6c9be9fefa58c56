package tasks

import (
	"maps"
	"reflect"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// maxFreeDepth is how many lists and mappings of free keys are described inside each other. Deeper, anything goes.
const maxFreeDepth = 2

// probe records what a reader asks of one node.
type probe struct {
	node                    *yaml.Node
	wantsMapping, wantsList bool
	readers                 keys
	choices                 []string
	otherSpellings          bool
	// advice is what the reader says to write instead.
	advice string
}

func (v value) tell(record func(*probe)) {
	if p := v.d.probe; p != nil && p.node == v.node {
		record(p)
	}
}

type schema = map[string]any

// JobSchema returns the JSON Schema of a job file. It is learnt by showing each of
// ParseJob's readers a scalar, a mapping and a list, so it accepts all that they do.
// They refuse more: it knows keys, shapes and choices, but no ranges or rules between keys.
func JobSchema(formats []string) map[string]any {
	w := &schemaWriter{store: blankStore(formats), shared: schema{}}
	root := w.describe(func(v value) { new(Job).read(v) }, 0)
	maps.Copy(root, schema{
		"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "rollfarm job", "$defs": w.shared,
		"type": "object", "required": []string{"tasks", "agent"}, "patternProperties": schema{"^" + anchorPrefix: true},
	})
	return root
}

type schemaWriter struct {
	store  Store
	shared schema
}

func (w *schemaWriter) show(read func(value), node *yaml.Node) *probe {
	d := &decoder{store: w.store, probe: &probe{node: node}}
	read(value{d: d, node: node})
	if len(d.errors) > 0 {
		_, d.probe.advice, _ = strings.Cut(d.errors[0].Message, "; write ")
	}
	return d.probe
}

func (w *schemaWriter) describe(read func(value), depth int) schema {
	s, types := schema{}, []string{"null"}
	if depth >= maxFreeDepth {
		return s
	}
	if p := w.show(read, textNode("?", Position{})); !p.wantsMapping {
		types = append(types, describeScalar(s, p)...)
	}
	if p := w.show(read, &yaml.Node{Kind: yaml.MappingNode}); p.readers != nil {
		types, s["properties"], s["additionalProperties"] = append(types, "object"), w.describeKeys(p.readers), false
	} else if p.wantsMapping {
		// Every reader of free keys takes this one, that of a dataset's columns too.
		key := textNode("environment", Position{})
		types, s["additionalProperties"] = append(types, "object"), w.describe(inside(read, yaml.MappingNode, key), depth+1)
	}
	if p := w.show(read, &yaml.Node{Kind: yaml.SequenceNode}); p.wantsList {
		types, s["items"] = append(types, "array"), w.describe(inside(read, yaml.SequenceNode), depth+1)
	}
	s["type"] = types
	return s
}

// describeScalar returns the types that a scalar may have. The readers take a number for text, and text for a number.
func describeScalar(s schema, p *probe) []string {
	switch {
	case p.otherSpellings:
		s["examples"] = p.choices
	case p.choices != nil:
		s["if"], s["then"] = schema{"type": "string"}, schema{"enum": p.choices}
		return []string{"string"}
	case p.advice != "":
		s["description"] = "Write " + p.advice
	}
	return []string{"string", "number", "boolean"}
}

// describeKeys writes out a mapping only once for all the keys of one name that take it.
func (w *schemaWriter) describeKeys(readers keys) schema {
	properties := schema{}
	for _, name := range slices.Sorted(maps.Keys(readers)) {
		s := w.describe(readers[name], 0)
		if old, taken := w.shared[name]; s["properties"] != nil && (!taken || reflect.DeepEqual(old, s)) {
			w.shared[name], s = s, schema{"$ref": "#/$defs/" + name}
		}
		properties[name] = s
	}
	return properties
}

// inside makes a reader of one member from the reader of a list or a mapping.
func inside(read func(value), kind yaml.Kind, key ...*yaml.Node) func(value) {
	return func(v value) {
		v.node = &yaml.Node{Kind: kind, Content: append(slices.Clone(key), v.node)}
		read(v)
	}
}

// blankStore has every file, empty, and these formats.
type blankStore []string

func (blankStore) Files(string, bool) ([]File, error) { return nil, nil }
func (blankStore) Image(LocalImage) (Image, error)    { return Image{}, nil }
func (blankStore) Text(string) (string, error)        { return "", nil }
func (s blankStore) Formats() []string                { return s }
