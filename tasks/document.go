package tasks

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"unicode"
	"unicode/utf8"

	"go.yaml.in/yaml/v3"
)

// Bounds on a job file, with every alias written out.
const (
	maxDepth         = 100
	maxExpandedNodes = 5_000_000
	maxExpandedBytes = 512 << 20
)

// parseDocument returns the root of the one YAML document in text. The tree
// has no cycle, and is safe to walk through its aliases.
func parseDocument(file string, text []byte) (*yaml.Node, error) {
	if err := checkCharacters(file, text); err != nil {
		return nil, err
	}
	var root *yaml.Node
	for stream := yaml.NewDecoder(bytes.NewReader(text)); ; {
		var document yaml.Node
		err := stream.Decode(&document)
		if errors.Is(err, io.EOF) {
			break
		} else if err != nil {
			return nil, syntaxError(file, text, err)
		}
		if len(document.Content) == 0 || isNull(document.Content[0]) {
			continue
		}
		if root != nil {
			return nil, positionOf(file, &document).Errorf("a second YAML document starts here; keep one job to a file")
		}
		root = document.Content[0]
	}
	if root == nil {
		return nil, Position{File: file, Line: 1}.Errorf("the file is empty; a job needs tasks and agent")
	}
	return root, (&expansion{file: file}).walk(root, nil, 0)
}

func positionOf(file string, node *yaml.Node) Position {
	return Position{File: file, Line: node.Line, Column: node.Column}
}

func isNull(node *yaml.Node) bool {
	return node.Kind == yaml.ScalarNode && node.ShortTag() == "!!null"
}

// checkCharacters finds what the parser would refuse without saying where.
func checkCharacters(file string, text []byte) error {
	for offset := 0; offset < len(text); {
		r, size := utf8.DecodeRune(text[offset:])
		if r == utf8.RuneError && size == 1 {
			return positionAt(file, text, offset).Errorf("byte 0x%02x is not UTF-8; save the file as UTF-8", text[offset])
		}
		if unicode.IsControl(r) && !strings.ContainsRune("\t\n\r\u0085", r) {
			return positionAt(file, text, offset).Errorf(`control character %U; remove it, or write "\x%02x" in double quotes`, r, r)
		}
		offset += size
	}
	return nil
}

func positionAt(file string, text []byte, offset int) Position {
	before := text[:offset]
	line := before[bytes.LastIndexByte(before, '\n')+1:]
	return Position{File: file, Line: bytes.Count(before, []byte("\n")) + 1, Column: utf8.RuneCount(line) + 1}
}

var (
	syntaxMessage = regexp.MustCompile(`(?s)^(?:yaml: )?(?:line (\d+): )?(.*)$`)
	unknownAnchor = regexp.MustCompile(`^unknown anchor '(.*)' referenced`)
	// Text copied from a web page has these in its indentation, or after a key.
	noBreakSpace = regexp.MustCompile(`(?m)^[ -]*(\w+:)?\x{a0}`)
	// The library counts lines from 0 for its parser's errors, and from 1 for its scanner's.
	parserProblem = regexp.MustCompile(`^did not find expected (key|node content|'-' indicator|',' or|<document start>)`)
)

func syntaxError(file string, text []byte, err error) error {
	parts := syntaxMessage.FindStringSubmatch(err.Error())
	line, _ := strconv.Atoi(parts[1]) // absent on the first line
	problem, advice := parts[2], "check the indentation, quotes and brackets from here on"
	if parserProblem.MatchString(problem) {
		line++
	}
	at := Position{File: file, Line: max(line, 1)}
	switch anchor := unknownAnchor.FindStringSubmatch(problem); {
	case anchor != nil:
		at = positionAt(file, text, max(0, bytes.Index(text, []byte("*"+anchor[1]))))
		advice = fmt.Sprintf("define &%s above, or put the text in quotes", anchor[1])
	case bytes.HasPrefix(bytes.TrimSpace(text), []byte("```")):
		advice = "remove the Markdown fence (```) around the job"
	case noBreakSpace.Match(text):
		at = positionAt(file, text, noBreakSpace.FindIndex(text)[1]-len("\u00a0"))
		advice = "replace the no-break spaces (U+00A0), such as this one, with plain ones"
	case strings.Contains(problem, "cannot start any token"), strings.Contains(problem, "tab character"):
		advice = "indent with spaces, not tabs, and quote text that starts with @, ` or %"
	case strings.Contains(problem, "mapping values are not allowed"):
		advice = `check the indentation, and quote text that contains ": "`
	case strings.Contains(problem, "alphabetic or numeric"):
		advice = "quote text that starts with * or &"
	case strings.Contains(problem, "max depth"):
		advice = fmt.Sprintf("nest at most %d levels", maxDepth)
	}
	return at.Errorf("not valid YAML: %s; %s", problem, advice)
}

// expansion counts what a document holds once its aliases are written out.
type expansion struct {
	file         string
	nodes, bytes int
}

// walk blames the outermost alias, if it came through one.
func (e *expansion) walk(node, alias *yaml.Node, depth int) error {
	blamed := node
	if alias != nil {
		blamed = alias
	}
	e.nodes++
	e.bytes += len(node.Value)
	switch {
	case depth > maxDepth:
		return positionOf(e.file, blamed).Errorf("nested more than %d levels deep; flatten it, and let no alias contain itself", maxDepth)
	case e.nodes > maxExpandedNodes || e.bytes > maxExpandedBytes:
		return positionOf(e.file, blamed).Errorf("with its aliases written out, the file passes %d values or %s; put what tasks share at the top level",
			maxExpandedNodes, formatSize(maxExpandedBytes))
	case node.Kind == yaml.AliasNode:
		return e.walk(node.Alias, blamed, depth+1)
	}
	for _, child := range node.Content {
		if err := e.walk(child, alias, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// TopKeys lists the keys of a job file, or none if it cannot be read.
func TopKeys(text []byte) (names []string) {
	if root, err := parseDocument("", text); err == nil {
		for _, e := range (value{d: new(decoder)}).child(root, "").entries() {
			names = append(names, e.name)
		}
	}
	return names
}
