package live

import (
	"encoding/base64"
	"slices"
	"strings"
	"unicode/utf8"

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
	for i := len(data) - 1; encoding != livewire.Base64 && i >= max(0, len(data)-utf8.UTFMax+1); i-- {
		if utf8.RuneStart(data[i]) && !utf8.FullRune(data[i:]) {
			return i
		}
	}
	return len(data)
}

// encodeEnds marks the gap only in text.
func encodeEnds(kept *excerpt.Writer, encoding string) string {
	if encoding == livewire.Base64 {
		return encode(kept.Bytes(), encoding)
	}
	return encode([]byte(kept.String()), encoding)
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
