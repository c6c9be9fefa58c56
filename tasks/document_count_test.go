package tasks

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"

	"go.yaml.in/yaml/v3"
)

// parsedNodes is false for text that the parser refuses.
func parsedNodes(text []byte) (nodes int64, ok bool) {
	var count func(*yaml.Node)
	count = func(node *yaml.Node) {
		for _, child := range node.Content {
			nodes++
			count(child)
		}
	}
	var document yaml.Node
	if checkCharacters("", text) != nil || yaml.NewDecoder(bytes.NewReader(text)).Decode(&document) != nil {
		return 0, false
	}
	count(&document)
	return nodes, true
}

const manyValues = "[1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1,1]"

func TestNoValueGoesUncounted(t *testing.T) {
	pieces := []string{
		"a", "a: ", "b:", "- ", "? ", ": ", ":", "\n", "\n", "\n ", "\n  ", "\n    ", " ", "\t", "\r\n", "\u2028",
		"'", "''", `"`, `\`, "#", " #",
		"|", ">-", "|2", "[", "]", "{", "}", ",", "&x ", "*x", "!!str ", "---", "é", manyValues, "\nz: " + manyValues,
	}
	random, valid := rand.New(rand.NewPCG(1, 2)), 0
	for range 30_000 {
		var text []byte
		for range 1 + random.IntN(10) {
			text = append(text, pieces[random.IntN(len(pieces))]...)
		}
		counted := countValues(text)
		if nodes, ok := parsedNodes(text); ok && counted < nodes {
			t.Fatalf("%q has %d nodes, and %d were counted", text, nodes, counted)
		} else if ok {
			valid++
		}
	}
	if valid < 3000 {
		t.Errorf("only %d texts were YAML", valid)
	}
}

func TestTextIsNotTakenForValues(t *testing.T) {
	for _, text := range []string{
		"a:\n  - b: |\n      x = V\n\n      - V\n    c: 1", "a: 'it''s V\n  V'", `a: "\" V"`, "a: x = V\n  V",
		"a: >2\n    V\n  V", "# V\na: 1",
	} {
		text := []byte(strings.ReplaceAll(text, "V", manyValues))
		if nodes, ok := parsedNodes(text); !ok || countValues(text) > nodes+1 {
			t.Errorf("%q has %d nodes, and %d were counted", text, nodes, countValues(text))
		}
	}
}

func FuzzCountValues(f *testing.F) {
	f.Add([]byte("a:\n- b: |\n   'x\n  c: [d, {e: f}, 'g'] # h\n? i\n: &j k\n  \"l\nm: " + manyValues))
	f.Fuzz(func(t *testing.T, text []byte) {
		counted := countValues(text)
		if nodes, ok := parsedNodes(text); ok && counted < nodes {
			t.Errorf("it has %d nodes, and %d were counted", nodes, counted)
		}
	})
}
