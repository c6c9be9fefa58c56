package excerpt_test

import (
	"slices"
	"testing"

	"github.com/rollfarm/rollfarm/scoring/excerpt"
)

func TestEndsDoNotDependOnHowTheStreamIsCut(t *testing.T) {
	const stream = "0123456789abcdef"
	for _, c := range []struct {
		size       int
		kept, text string
	}{
		{0, "", "\n[16 bytes left out]\n"},
		{1, "f", "\n[15 bytes left out]\nf"},
		{5, "01def", "01\n[11 bytes left out]\ndef"},
		{15, "012345689abcdef", "0123456\n[1 bytes left out]\n89abcdef"},
		{16, stream, stream},
		{100, stream, stream},
	} {
		for piece := 1; piece <= len(stream); piece++ {
			w := excerpt.New(c.size)
			for p := range slices.Chunk([]byte(stream), piece) {
				if n, err := w.Write(p); n != len(p) || err != nil {
					t.Fatalf("wrote %d of %d bytes: %v", n, len(p), err)
				}
			}
			if w.String() != c.text || string(w.Bytes()) != c.kept || w.Omitted() != int64(len(stream)-len(c.kept)) {
				t.Errorf("size %d in pieces of %d: %q, %q, %d omitted", c.size, piece, w, w.Bytes(), w.Omitted())
			}
		}
	}
}
