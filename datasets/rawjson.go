package datasets

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"iter"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"
)

// Values stay JSON text until a format asks for them, so that no number loses a digit.
// The functions here take only what checkJSON has accepted.

// nonNumbers yields where text has NaN or Infinity, which Python writes and JSON lacks. It takes any text.
func nonNumbers(text []byte) iter.Seq2[int, int] {
	return func(yield func(start, end int) bool) {
		for i := 0; i < len(text); {
			size := 1
			switch rest := text[i:]; {
			case rest[0] == '"':
				size, _ = valueEnd(rest)
			case bytes.HasPrefix(rest, []byte("NaN")):
				size = len("NaN")
			case bytes.HasPrefix(rest, []byte("Infinity")):
				size = len("Infinity")
			}
			if size > 1 && text[i] != '"' && !yield(i, i+size) {
				return
			}
			i += size
		}
	}
}

// checkJSON returns what is wrong with text, and the offset of the byte that shows it.
func checkJSON(text []byte) (offset int, err error) {
	if offset := invalidUTF8(text); offset >= 0 {
		return offset, fmt.Errorf("byte 0x%02x is not UTF-8; save the file as UTF-8", text[offset])
	}
	if !json.Valid(text) {
		numbered := text
		for start, end := range nonNumbers(text) {
			if &numbered[0] == &text[0] {
				numbered = bytes.Clone(text)
			}
			copy(numbered[start:end], "0.000000")
		}
		if syntax, ok := errors.AsType[*json.SyntaxError](json.Unmarshal(numbered, new(struct{}))); ok {
			return max(0, min(int(syntax.Offset), len(text))-1), fmt.Errorf("not valid JSON: %w; check the quotes, commas and brackets", syntax)
		}
	}
	if bytes.Count(text, []byte("["))+bytes.Count(text, []byte("{")) > maxNesting {
		if _, depth := valueEnd(bytes.TrimSpace(text)); depth > maxNesting {
			return 0, errNesting
		}
	}
	return 0, nil
}

// invalidUTF8 returns the offset of the first bad byte, or -1.
func invalidUTF8(text []byte) int {
	if utf8.Valid(text) {
		return -1
	}
	for offset := 0; ; {
		r, size := utf8.DecodeRune(text[offset:])
		if r == utf8.RuneError && size <= 1 {
			return offset
		}
		offset += size
	}
}

// valueEnd returns the length of the value that text starts with, and how deep it nests.
func valueEnd(text []byte) (end, deepest int) {
	depth := 0
	for i := 0; i < len(text); i++ {
		switch text[i] {
		case '"':
			for i++; i < len(text) && text[i] != '"'; i++ {
				if text[i] == '\\' {
					i++
				}
			}
			if depth == 0 {
				return min(i+1, len(text)), 0
			}
		case '[', '{':
			depth++
			deepest = max(deepest, depth)
		case ']', '}':
			if depth--; depth <= 0 {
				return i + 1 + depth, deepest
			}
		case ',', ' ', '\t', '\r', '\n':
			if depth == 0 {
				return i, 0
			}
		}
	}
	return len(text), deepest
}

// elements yields those of a list or, of an object, its names and values in turn.
func elements(container json.RawMessage) iter.Seq[json.RawMessage] {
	return func(yield func(json.RawMessage) bool) {
		for rest := container[1:]; ; {
			rest = bytes.TrimLeft(rest, ",: \t\r\n")
			end, _ := valueEnd(rest)
			if end == 0 || !yield(rest[:end:end]) {
				return
			}
			rest = rest[end:]
		}
	}
}

func members(object json.RawMessage) iter.Seq2[string, json.RawMessage] {
	return func(yield func(string, json.RawMessage) bool) {
		var name json.RawMessage
		for item := range elements(object) {
			if name == nil {
				name = item
			} else if yield(unquote(name), item) {
				name = nil
			} else {
				return
			}
		}
	}
}

func unquote(quoted json.RawMessage) (s string) {
	if bytes.IndexByte(quoted, '\\') < 0 {
		return string(quoted[1 : len(quoted)-1])
	}
	_ = json.Unmarshal(quoted, &s) // it was checked
	return s
}

// appendQuoted appends UTF-8 as a JSON string.
func appendQuoted[T string | []byte](out []byte, text T) []byte {
	out = append(slices.Grow(out, len(text)+2), '"')
	for i := range len(text) {
		switch b := text[i]; {
		case b == '"' || b == '\\':
			out = append(out, '\\', b)
		case b == '\n':
			out = append(out, `\n`...)
		case b == '\t':
			out = append(out, `\t`...)
		case b < ' ':
			out = fmt.Appendf(out, `\u%04x`, b)
		default:
			out = append(out, b)
		}
	}
	return append(out, '"')
}

func isNumber(value []byte) bool { return value[0] == '-' || '0' <= value[0] && value[0] <= '9' }

// wholeNumber drops the ".0" that a column of integers gains by passing through floats.
func wholeNumber(s string) string {
	whole, fraction, found := strings.Cut(s, ".")
	digits := strings.TrimPrefix(whole, "-")
	if found && digits != "" && fraction != "" && strings.Trim(digits, "0123456789") == "" && strings.Trim(fraction, "0") == "" {
		return whole
	}
	return s
}

// parseStructure returns the list or object that text spells, in JSON or in Python, or else nil.
func parseStructure(text string) json.RawMessage {
	if text == "" || text[0] != '[' && text[0] != '{' {
		return nil
	}
	value := bytes.TrimSpace([]byte(text))
	if _, err := checkJSON(value); err == nil {
		return value
	}
	value = pythonToJSON(text)
	if _, err := checkJSON(value); err == nil {
		return value
	}
	return nil
}

var pythonWords = strings.NewReplacer("True", "true", "False", "false", "None", "null")

// pythonToJSON rewrites a Python literal, which is how pandas saves a list in CSV.
// NumPy leaves out the commas. The result is still to be checked.
func pythonToJSON(text string) (out []byte) {
	for afterString := false; ; afterString = true {
		open := strings.IndexAny(text, `'"`)
		if open < 0 {
			return append(out, pythonWords.Replace(strings.TrimSpace(text))...)
		}
		if out = append(out, pythonWords.Replace(text[:open])...); afterString && open > 0 && trim(text[:open]) == "" {
			out = append(out, ',')
		}
		quote := text[open]
		var content []byte
		for text = text[open+1:]; text == "" || text[0] != quote; {
			r, _, tail, err := strconv.UnquoteChar(text, quote)
			if err != nil {
				return nil
			}
			content, text = utf8.AppendRune(content, r), tail
		}
		out, text = appendQuoted(out, content), text[1:]
	}
}
