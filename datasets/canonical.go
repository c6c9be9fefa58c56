package datasets

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
)

// appendCanonical appends strict JSON that does not depend on spacing, escapes or the order of keys.
func appendCanonical(out []byte, value json.RawMessage) ([]byte, error) {
	c := canonicalizer{rest: value, out: slices.Grow(out, len(value))}
	err := c.value()
	return c.out, err
}

// canonicalizer reads its input once, however deep that nests.
type canonicalizer struct {
	rest, out []byte
	// members are those of the objects that are open.
	members  []writtenMember
	unsorted []byte
}

// writtenMember is a place in out. It is small, since an object may have millions.
type writtenMember struct{ start, nameEnd, end uint32 }

// next passes over what lies between values.
func (c *canonicalizer) next() byte {
	for c.rest[0] <= ' ' || c.rest[0] == ',' || c.rest[0] == ':' {
		c.rest = c.rest[1:]
	}
	return c.rest[0]
}

func (c *canonicalizer) takeBracket() { c.out, c.rest = append(c.out, c.rest[0]), c.rest[1:] }

func (c *canonicalizer) value() error {
	switch c.next() {
	case '[':
		return c.list()
	case '{':
		return c.object()
	}
	c.scalar()
	return nil
}

func (c *canonicalizer) scalar() {
	end, _ := valueEnd(c.rest)
	switch text := c.rest[:end]; {
	case text[0] == '"' && bytes.IndexByte(text, '\\') >= 0:
		c.out = appendQuoted(c.out, unquote(text))
	case text[0] != '"' && bytes.ContainsAny(text, "NI"):
		c.out = append(c.out, "null"...)
	default:
		c.out = append(c.out, text...)
	}
	c.rest = c.rest[end:]
}

func (c *canonicalizer) list() error {
	c.takeBracket()
	for i := 0; c.next() != ']'; i++ {
		c.out = append(c.out, ","[:min(i, 1)]...)
		if err := c.value(); err != nil {
			return err
		}
	}
	c.takeBracket()
	return nil
}

func (c *canonicalizer) object() error {
	c.takeBracket()
	outer, start := len(c.members), len(c.out)
	for i := 0; c.next() != '}'; i++ {
		c.out = append(c.out, ","[:min(i, 1)]...)
		m := writtenMember{start: uint32(len(c.out))}
		c.scalar()
		m.nameEnd, c.out = uint32(len(c.out)), append(c.out, ':')
		if err := c.value(); err != nil {
			return err
		}
		m.end = uint32(len(c.out))
		c.members = append(c.members, m)
	}
	err := c.sort(c.members[outer:], start)
	c.members = c.members[:outer]
	c.takeBracket()
	return err
}

// sort rewrites the members, which are all that out has from start on.
func (c *canonicalizer) sort(members []writtenMember, start int) error {
	byName := func(a, b writtenMember) int {
		first, second := c.out[a.start:a.nameEnd], c.out[b.start:b.nameEnd]
		if bytes.IndexByte(first, '\\') >= 0 || bytes.IndexByte(second, '\\') >= 0 {
			return strings.Compare(unquote(first), unquote(second))
		}
		return bytes.Compare(first[:len(first)-1], second[:len(second)-1])
	}
	sorted := slices.IsSortedFunc(members, byName)
	slices.SortFunc(members, byName)
	for i := 1; i < len(members); i++ {
		if m := members[i]; byName(members[i-1], m) == 0 {
			return fmt.Errorf("duplicate key %.80q; remove one of the two", unquote(c.out[m.start:m.nameEnd]))
		}
	}
	if sorted {
		return nil
	}
	c.unsorted = append(c.unsorted[:0], c.out[start:]...)
	c.out = c.out[:start]
	for i, m := range members {
		c.out = append(append(c.out, ","[:min(i, 1)]...), c.unsorted[int(m.start)-start:int(m.end)-start]...)
	}
	return nil
}
