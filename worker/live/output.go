package live

import (
	"encoding/base64"
	"io"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/scoring/excerpt"
)

func checkEncoding(name string) error {
	if name == "" || name == "text" || name == livewire.Base64 {
		return nil
	}
	return livewire.Invalid.Errorf("encoding is %.40q; give text or base64", name)
}

func encode(data []byte, encoding string) string {
	if encoding == livewire.Base64 {
		return base64.StdEncoding.EncodeToString(data)
	}
	return strings.ToValidUTF8(string(data), "\uFFFD")
}

// whole returns how much of data can be encoded before more comes: all but a character that has only begun.
func whole(data []byte, encoding string) int {
	if encoding == livewire.Base64 {
		return len(data)
	}
	return jsonio.WholeRunes(data)
}

// encodeFrom is encode for output that is read only while the answer is written.
func encodeFrom(output io.Reader, encoding string) any {
	if encoding == livewire.Base64 {
		return jsonio.Binary{From: output}
	}
	return jsonio.Text{From: output}
}

// encodeEnds marks the gap only in text.
func encodeEnds(kept *excerpt.Writer, encoding string) any {
	if encoding == livewire.Base64 {
		return encodeFrom(kept.Open(), encoding)
	}
	return encodeFrom(kept.OpenText(), encoding)
}

// pieces sends what is written to it as it comes, and never parts a character.
type pieces struct {
	encoding string
	send     func(string)
	begun    []byte
}

func (p *pieces) Write(data []byte) (int, error) {
	all := append(p.begun, data...)
	n := whole(all, p.encoding)
	if p.begun = slices.Clone(all[n:]); n > 0 {
		p.send(encode(all[:n], p.encoding))
	}
	return len(data), nil
}

func (p *pieces) flush() {
	if len(p.begun) > 0 {
		p.send(encode(p.begun, p.encoding))
	}
}
