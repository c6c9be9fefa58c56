package tasks

import (
	"bytes"
	"encoding/json"
	"fmt"

	"go.yaml.in/yaml/v3"
)

// AsJSON rewrites YAML that came from elsewhere, within the bounds of CheckCost.
// Keys keep their order, and each scalar its spelling.
func AsJSON(file string, text []byte, maxValues int64) ([]byte, error) {
	v, whole, err := parseSent(file, text, maxValues)
	if err != nil {
		return nil, err
	} else if whole.bytes > maxRewrittenBytes {
		return nil, v.at.Errorf("with its aliases written out, it passes %s; send it as JSON",
			formatSize(maxRewrittenBytes))
	}
	return appendJSON(make([]byte, 0, whole.bytes+3*whole.nodes), v), v.d.err()
}

func appendJSON(out []byte, v value) []byte {
	quote := func(text string) {
		quoted, _ := json.Marshal(text) // any string can be
		out = append(out, quoted...)
	}
	switch {
	case v.isMapping():
		out = append(out, '{')
		for i, e := range v.entries() {
			out = append(out, ","[:min(i, 1)]...)
			quote(e.name)
			out = appendJSON(append(out, ':'), e.value)
		}
		return append(out, '}')
	case v.node.Kind == yaml.SequenceNode:
		out = append(out, '[')
		for i, item := range v.items() {
			out = appendJSON(append(out, ","[:min(i, 1)]...), item)
		}
		return append(out, ']')
	case isNull(v.node):
		return append(out, "null"...)
	}
	if tag := v.node.ShortTag(); (tag == "!!bool" || tag == "!!int" || tag == "!!float") && json.Valid([]byte(v.node.Value)) {
		return append(out, v.node.Value...)
	}
	quote(text(v))
	return out
}

func textNode(text string, at Position) *yaml.Node {
	return &yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text, Line: at.Line, Column: at.Column}
}

// jsonNode returns JSON as YAML that is all at one position.
func jsonNode(data []byte, at Position) *yaml.Node {
	if len(data) > 1 && data[0] == '"' && bytes.IndexByte(data, '\\') < 0 {
		return textNode(string(data[1:len(data)-1]), at)
	}
	tokens := json.NewDecoder(bytes.NewReader(data))
	tokens.UseNumber()
	var next func() *yaml.Node
	next = func() *yaml.Node {
		token, _ := tokens.Token() // what is not JSON reads as null
		node := textNode(fmt.Sprint(token), at)
		switch token := token.(type) {
		case nil:
			node.Tag, node.Value = "!!null", ""
		case bool:
			node.Tag = "!!bool"
		case json.Number:
			node.Tag = "!!float"
		case json.Delim:
			if node.Kind, node.Tag, node.Value = yaml.MappingNode, "", ""; token == '[' {
				node.Kind = yaml.SequenceNode
			}
			for tokens.More() {
				node.Content = append(node.Content, next())
			}
			_, _ = tokens.Token() // the closing bracket
		}
		return node
	}
	return next()
}
