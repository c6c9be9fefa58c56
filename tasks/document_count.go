package tasks

import "strings"

// countValues returns no less than the nodes and comments that the YAML parser would make of text.
// The parser takes some hundred bytes for each, and cannot be stopped halfway. So this finds
// tokens by the same rules, and keeps none.
func countValues(text []byte) int64 {
	c := valueCounter{text: lineBreaks.Replace(strings.TrimPrefix(string(text), "\uFEFF")), keyColumn: -1, values: 1}
	for c.at < len(c.text) {
		c.token()
	}
	return c.values
}

var lineBreaks = strings.NewReplacer("\r", "\n", "\u0085", "\n", "\u2028", "\n", "\u2029", "\n")

// valueCounter counts the places that indicators open, since each holds one node even if nothing is written there.
type valueCounter struct {
	text          string
	at, lineStart int
	values        int64
	// indents are the columns of the open block collections, and flows the brackets of the open flow ones.
	indents []int
	flows   []byte
	// keyColumn is where a key would have started if a colon came now, or -1.
	keyColumn int
}

// peek takes the end for a line break.
func (c *valueCounter) peek(ahead int) byte {
	if c.at+ahead < len(c.text) {
		return c.text[c.at+ahead]
	}
	return '\n'
}

func (c *valueCounter) advance() {
	if c.at++; c.at <= len(c.text) && c.text[c.at-1] == '\n' {
		c.lineStart, c.keyColumn = c.at, -1
	}
}

func (c *valueCounter) skipWhile(is func(byte) bool) {
	for c.at < len(c.text) && is(c.text[c.at]) {
		c.advance()
	}
}

func isSpace(b byte) bool { return b == ' ' || b == '\t' || b == '\n' }
func inLine(b byte) bool  { return b != '\n' }

func inAnchor(b byte) bool {
	return b == '_' || b == '-' || '0' <= b && b <= '9' || 'a' <= b|0x20 && b|0x20 <= 'z'
}

func (c *valueCounter) column() int { return c.at - c.lineStart }

func (c *valueCounter) indent() int {
	if len(c.indents) == 0 {
		return -1
	}
	return c.indents[len(c.indents)-1]
}

func (c *valueCounter) atDocumentMark() bool {
	rest := c.text[min(c.at, len(c.text)):]
	return c.column() == 0 && (strings.HasPrefix(rest, "---") || strings.HasPrefix(rest, "...")) && isSpace(c.peek(3))
}

func (c *valueCounter) token() {
	if c.skipWhile(isSpace); c.at == len(c.text) {
		return
	}
	b, inFlow := c.peek(0), len(c.flows) > 0
	if b == '#' {
		c.values++
		c.skipWhile(inLine)
		return
	}
	for !inFlow && c.indent() > c.column() {
		c.indents = c.indents[:len(c.indents)-1]
	}
	inBraces := inFlow && c.flows[len(c.flows)-1] == '{'
	switch {
	case c.atDocumentMark():
		c.indents, c.at, c.values = nil, c.at+3, c.values+1
	case b == '%' && c.column() == 0:
		c.indents, c.values = nil, c.values+1
		c.skipWhile(inLine)
	case b == '-' && isSpace(c.peek(1)):
		c.open(c.column(), 1)
	case b == ',' && inBraces:
		c.open(c.column(), 2)
	case b == ',':
		c.open(c.column(), 1)
	case (b == '?' || b == ':') && inBraces:
		c.open(c.column(), 0)
	case b == ':' && c.keyColumn >= 0 && isSpace(c.peek(1)):
		c.open(c.keyColumn, 2)
	case (b == '?' || b == ':') && (inFlow || isSpace(c.peek(1))):
		c.open(c.column(), 2)
	case b == ']' || b == '}':
		c.flows, c.at = c.flows[:max(0, len(c.flows)-1)], c.at+1
	default:
		if c.keyColumn < 0 && !inFlow {
			c.keyColumn = c.column()
		}
		c.node(b)
	}
}

// open passes an indicator of a collection at column, which makes places for so many nodes.
func (c *valueCounter) open(column int, places int64) {
	if len(c.flows) == 0 {
		if c.keyColumn = -1; c.indent() < column {
			c.indents = append(c.indents, column)
		}
	}
	c.at, c.values = c.at+1, c.values+places
}

func (c *valueCounter) node(first byte) {
	switch c.at++; first {
	case '[':
		c.flows, c.values = append(c.flows, first), c.values+1
	case '{':
		c.flows, c.values = append(c.flows, first), c.values+2
	case '&', '*':
		c.skipWhile(inAnchor)
	case '!':
		c.skipWhile(func(b byte) bool { return !isSpace(b) })
	case '|', '>':
		c.blockScalar()
	case '\'', '"':
		for ; c.at < len(c.text) && c.peek(0) != first; c.advance() {
			if first == '"' && c.peek(0) == '\\' {
				c.advance()
			}
		}
		c.advance()
	default:
		c.plainScalar()
	}
}

func (c *valueCounter) plainScalar() {
	for inFlow := len(c.flows) > 0; c.at < len(c.text); {
		switch b := c.peek(0); {
		case b == ':' && isSpace(c.peek(1)), inFlow && strings.IndexByte(",?[]{}", b) >= 0:
			return
		case !isSpace(b):
			c.at++
		default:
			if c.skipWhile(isSpace); c.peek(0) == '#' || c.atDocumentMark() || !inFlow && c.column() <= c.indent() {
				return
			}
		}
	}
}

func (c *valueCounter) blockScalar() {
	indent := 0
	for _, b := range []byte{c.peek(0), c.peek(1)} {
		if '1' <= b && b <= '9' {
			indent = max(0, c.indent()) + int(b-'0')
		} else if b != '+' && b != '-' {
			break
		}
	}
	for widest := max(1, c.indent()+1); c.at < len(c.text); {
		c.skipWhile(inLine)
		c.advance()
		c.skipWhile(func(b byte) bool { return b == ' ' })
		if widest = max(widest, c.column()); c.peek(0) == '\n' {
			continue
		} else if indent == 0 {
			indent = widest
		}
		if c.column() < indent {
			return
		}
	}
}
