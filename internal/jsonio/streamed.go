package jsonio

import (
	"cmp"
	"encoding/base64"
	"io"
	"reflect"
	"strings"
	"sync"
)

// streamed is a value that encodes itself. One that has a reader can do so only once.
type streamed interface{ stream(*encoder) }

// Text is a string. Bytes that are not UTF-8 become U+FFFD.
type Text struct{ From io.Reader }

// Binary is a string in base64, as a []byte is.
type Binary struct{ From io.Reader }

// Raw is valid JSON, as a json.RawMessage is. It too loses the space between its tokens.
type Raw struct{ From io.Reader }

// Object is one whose keys keep their order.
type Object []Member

// Member is a key and its value.
type Member struct {
	Key   string
	Value any
}

func (o Object) stream(e *encoder) {
	e.pending.WriteByte('{')
	for i := range o {
		e.member(i, reflect.ValueOf(o[i].Key), reflect.ValueOf(&o[i].Value).Elem())
	}
	e.pending.WriteByte('}')
}

func (t Text) stream(e *encoder) {
	e.text(t.From, func(piece string) string { return strings.ToValidUTF8(piece, "\uFFFD") })
}

func (e *encoder) text(from io.Reader, mend func(piece string) string) {
	e.pending.WriteByte('"')
	e.eachPiece(from, WholeRunes, func(piece []byte) {
		quoted := e.marshal(mend(string(piece)))
		e.write(quoted[1 : len(quoted)-1])
	})
	e.pending.WriteByte('"')
}

func (b Binary) stream(e *encoder) {
	e.pending.WriteByte('"')
	e.eachPiece(b.From, func(data []byte) int { return len(data) / 3 * 3 }, func(piece []byte) {
		e.piece.Reset()
		e.piece.Grow(base64.StdEncoding.EncodedLen(len(piece)))
		e.write(base64.StdEncoding.AppendEncode(e.piece.AvailableBuffer(), piece))
	})
	e.pending.WriteByte('"')
}

func (r Raw) stream(e *encoder) {
	var inString, escaped bool
	e.eachPiece(r.From, WholeRunes, func(piece []byte) {
		kept := piece[:0]
		for _, b := range piece {
			if inString {
				inString, escaped = escaped || b != '"', !escaped && b == '\\'
			} else if inString = b == '"'; b <= ' ' {
				continue
			}
			kept = append(kept, b)
		}
		e.write(kept)
	})
}

var pieces = sync.Pool{New: func() any { return new([pieceSize]byte) }}

// eachPiece passes on all of r. whole says how much of a piece can be used before the next has come.
func (e *encoder) eachPiece(r io.Reader, whole func([]byte) int, use func([]byte)) {
	buffer := pieces.Get().(*[pieceSize]byte)
	defer pieces.Put(buffer)
	for filled := 0; e.err == nil; {
		n, err := r.Read(buffer[filled:])
		if filled += n; err == io.EOF {
			use(buffer[:filled])
			return
		} else if e.err = cmp.Or(e.err, err); filled == pieceSize {
			end := whole(buffer[:])
			use(buffer[:end])
			filled = copy(buffer[:], buffer[end:])
		}
	}
}
