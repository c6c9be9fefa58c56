package audit

import (
	"bytes"
	"compress/zlib"
	"io"
	"testing"
)

func TestRefsThatCannotBeReadAreNoFinding(t *testing.T) {
	repo := &repository{files: map[string]*io.SectionReader{"reftable/tables.list": io.NewSectionReader(nil, 0, 0)}}
	if leaks, err := repo.leaks(t.Context(), nil); err == nil || leaks != nil {
		t.Errorf("got %q, %v", leaks, err)
	}
}

// A guest writes its repository, so no pack may crash or hang the reader.
func FuzzPack(f *testing.F) {
	entry := func(header, content string) []byte {
		packed := bytes.NewBufferString(header)
		z := zlib.NewWriter(packed)
		_, _ = io.WriteString(z, content)
		_ = z.Close()
		return packed.Bytes()
	}
	base := entry("P\x16", "parent")
	delta := entry("\x68"+string(rune(len(base)-1)), "\x06\x05\x91\x01\x03\x02a!")
	read := func(pack []byte, offset int64) ([]byte, error) {
		place := gitPlace{io.NewSectionReader(bytes.NewReader(pack), 0, int64(len(pack))), offset}
		return (&repository{objects: map[string]gitPlace{"id": place, string(bytes.Repeat([]byte("0"), 40)): place}}).read("id", gitCommit)
	}
	if got, err := read(append(base, delta...), int64(len(base))); string(got) != "area!" {
		f.Fatalf("a delta gave %q, %v", got, err)
	}
	f.Add(append(base, delta...), uint8(len(base)))
	f.Add(append([]byte("P\x70"), make([]byte, 20)...), uint8(1)) // a delta of itself
	f.Fuzz(func(t *testing.T, pack []byte, offset uint8) {
		if data, _ := read(pack, int64(offset)); len(data) > 2*maxObject {
			t.Errorf("read %d bytes", len(data))
		}
		_, _ = applyDelta([]byte("base"), pack)
	})
}
