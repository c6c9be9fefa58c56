package jsonio

import (
	"bufio"
	"bytes"
	"io"
)

// Unescaper reads JSON with '<', '>' and '&' in place of the six bytes that json.Marshal writes for each.
type Unescaper struct {
	from *bufio.Reader
	// Offset is how far it has come in the original.
	Offset int64
	// escaped says that the next byte follows a backslash.
	escaped bool
}

// NewUnescaper reads from r.
func NewUnescaper(r io.Reader) *Unescaper { return &Unescaper{from: bufio.NewReaderSize(r, pieceSize)} }

const escapeSize = len(`\u003c`)

// EscapedSize is how long what Marshal gave for a value without a json.RawMessage would be from json.Marshal.
func EscapedSize(text []byte) int {
	size := len(text)
	for _, c := range []byte("<>&") {
		size += (escapeSize - 1) * bytes.Count(text, []byte{c})
	}
	return size
}

func (u *Unescaper) Read(out []byte) (n int, err error) {
	for n < len(out) {
		ahead, err := u.from.Peek(max(escapeSize, u.from.Buffered()))
		if len(ahead) == 0 {
			return n, err
		}
		taken := 1
		if plain := unescape(ahead); plain != 0 && !u.escaped {
			out[n], n, taken = plain, n+1, escapeSize
		} else if u.escaped || ahead[0] == '\\' {
			out[n], n, u.escaped = ahead[0], n+1, !u.escaped
		} else {
			run, _, _ := bytes.Cut(ahead[:min(len(ahead), len(out)-n)], []byte(`\`))
			taken = copy(out[n:], run)
			n += taken
		}
		_, _ = u.from.Discard(taken) // they are buffered
		u.Offset += int64(taken)
	}
	return n, nil
}

// unescape returns the character whose escape text starts with, or 0.
func unescape(text []byte) byte {
	switch string(text[:min(len(text), escapeSize)]) {
	case `\u003c`:
		return '<'
	case `\u003e`:
		return '>'
	case `\u0026`:
		return '&'
	}
	return 0
}

// ReadUnescaped returns all that an Unescaper reads. It reads a large part twice, so as to allocate no more than that.
func ReadUnescaped(part *io.SectionReader) (data []byte, err error) {
	size := part.Size()
	if size > 4<<20 {
		if size, err = io.Copy(io.Discard, NewUnescaper(io.NewSectionReader(part.Outer()))); err != nil {
			return nil, err
		}
	}
	data = make([]byte, size)
	n, err := NewUnescaper(io.NewSectionReader(part.Outer())).Read(data)
	if err == io.EOF {
		err = nil
	}
	return data[:n], err
}
