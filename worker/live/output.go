package live

import (
	"encoding/base64"
	"fmt"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/internal/livewire"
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

// ends keeps the first and the last bytes that are written to it, limit in all.
type ends struct {
	limit      int
	head, tail []byte
	total      int64
}

func (e *ends) Write(data []byte) (int, error) {
	e.total += int64(len(data))
	n := min(len(data), e.limit/2-len(e.head))
	e.head, e.tail = append(e.head, data[:n]...), append(e.tail, data[n:]...)
	e.tail = e.tail[max(0, len(e.tail)-(e.limit-e.limit/2)):] // append lets go of the rest in time
	return len(data), nil
}

func (e *ends) omitted() int64 { return e.total - int64(len(e.head)+len(e.tail)) }

func (e *ends) encode(encoding string) string {
	var gap []byte
	if e.omitted() > 0 && encoding != livewire.Base64 {
		gap = fmt.Appendf(nil, "\n[%d bytes left out]\n", e.omitted())
	}
	return encode(slices.Concat(e.head, gap, e.tail), encoding)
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
