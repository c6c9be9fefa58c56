package audit

import (
	"bufio"
	"bytes"
	"compress/zlib"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"io"
	"os"
	"regexp"
	"strings"
)

// The kinds of object, as a pack numbers them.
const (
	gitCommit      = 1
	gitTree        = 2
	gitOffsetDelta = 6
	gitNamedDelta  = 7

	maxObject     = 64 << 20
	maxDeltaChain = 4096
	idSize        = 20
)

var (
	errGitFormat = errors.New("an object is damaged, too large, or in a format that is not SHA-1")
	looseObject  = regexp.MustCompile(`^objects/([0-9a-f]{2})/([0-9a-f]{38})$`)
)

// repository reads a guest's .git folder. The image need not have git, and could not be trusted if it did.
type repository struct {
	spool   *os.File
	files   map[string]*io.SectionReader
	objects map[string]gitPlace
}

// gitPlace is where an object is: in a file of its own if offset is 0, and else in a pack.
type gitPlace struct {
	file   *io.SectionReader
	offset int64
}

func (p gitPlace) reader() *bufio.Reader {
	return bufio.NewReaderSize(io.NewSectionReader(p.file, p.offset, p.file.Size()-p.offset), 512)
}

func (r *repository) close() { _ = r.spool.Close() }

func (r *repository) text(name string) string {
	file := r.files[name]
	if file == nil {
		return ""
	}
	data, _ := io.ReadAll(io.NewSectionReader(file, 0, min(file.Size(), 8*maxObject)))
	return string(data)
}

func (r *repository) listObjects() error {
	r.objects = map[string]gitPlace{}
	if strings.Contains(strings.ToLower(r.text("config")), "objectformat = sha256") {
		return errGitFormat
	}
	for name, file := range r.files {
		if match := looseObject.FindStringSubmatch(name); match != nil {
			r.objects[match[1]+match[2]] = gitPlace{file: file}
		}
		base, isIndex := strings.CutSuffix(name, ".idx")
		pack := r.files[base+".pack"]
		if !isIndex || pack == nil {
			continue
		}
		const header = 8 + 256*4
		index := []byte(r.text(name))
		if len(index) < header || string(index[:8]) != "\xfftOc\x00\x00\x00\x02" {
			return errGitFormat
		}
		n := int(binary.BigEndian.Uint32(index[header-4:]))
		if len(index) < header+n*(idSize+8) {
			return errGitFormat
		}
		offsets := index[header+n*(idSize+4):]
		for i := range n {
			offset := int64(binary.BigEndian.Uint32(offsets[4*i:]))
			if at := 4*n + 8*int(offset&^(1<<31)); offset >= 1<<31 && at+8 <= len(offsets) {
				offset = int64(binary.BigEndian.Uint64(offsets[at:]))
			}
			if offset <= 0 || offset >= pack.Size() {
				return errGitFormat
			}
			r.objects[hex.EncodeToString(index[header+i*idSize:][:idSize])] = gitPlace{pack, offset}
		}
	}
	return nil
}

// read returns an object's content if it is of the wanted kind, and else nil.
func (r *repository) read(id string, wanted byte) ([]byte, error) {
	place, ok := r.objects[id]
	var deltas []*bufio.Reader
	for ; ok && len(deltas) < maxDeltaChain; ok = place.file != nil {
		in := place.reader()
		var kind byte
		var data []byte
		var err error
		if place.offset == 0 {
			kind, data, err = readLoose(in, wanted)
		} else if kind, place, err = r.packHeader(in, place); err == nil && kind >= gitOffsetDelta {
			deltas = append(deltas, in)
			continue
		} else if err == nil && kind == wanted {
			data, err = inflate(in)
		}
		if err != nil || kind != wanted {
			return nil, err
		}
		for i := len(deltas) - 1; i >= 0 && err == nil; i-- {
			var delta []byte
			if delta, err = inflate(deltas[i]); err == nil {
				data, err = applyDelta(data, delta)
			}
		}
		return data, err
	}
	if len(deltas) > 0 {
		return nil, errGitFormat
	}
	return nil, nil
}

func inflate(in io.Reader) ([]byte, error) {
	z, err := zlib.NewReader(in)
	if err != nil {
		return nil, err
	}
	return io.ReadAll(io.LimitReader(z, maxObject))
}

func readLoose(in io.Reader, wanted byte) (kind byte, data []byte, err error) {
	z, err := zlib.NewReader(in)
	if err != nil {
		return 0, nil, err
	}
	content := bufio.NewReaderSize(io.LimitReader(z, maxObject), 64)
	header, err := content.ReadSlice(0)
	name, _, _ := bytes.Cut(header, []byte(" "))
	if kind = map[string]byte{"commit": gitCommit, "tree": gitTree}[string(name)]; err == nil && kind == wanted {
		data, err = io.ReadAll(content)
	}
	return kind, data, err
}

// packHeader returns an entry's kind and, for a delta, where its base is.
func (r *repository) packHeader(in *bufio.Reader, place gitPlace) (kind byte, base gitPlace, err error) {
	b, err := in.ReadByte()
	for kind = b >> 4 & 7; err == nil && b >= 0x80; {
		b, err = in.ReadByte()
	}
	switch {
	case err != nil:
	case kind == gitNamedDelta:
		var id [idSize]byte
		_, err = io.ReadFull(in, id[:])
		base = r.objects[hex.EncodeToString(id[:])]
	case kind == gitOffsetDelta:
		back := int64(-1)
		for b = 0x80; err == nil && b >= 0x80 && back < place.offset; {
			b, err = in.ReadByte()
			back = (back+1)<<7 | int64(b&0x7f)
		}
		if back > 0 && back < place.offset {
			base = gitPlace{place.file, place.offset - back}
		}
	}
	return kind, base, err
}

func applyDelta(base, delta []byte) ([]byte, error) {
	for range 2 { // the sizes before and after
		_, n := binary.Uvarint(delta)
		if n <= 0 {
			return nil, errGitFormat
		}
		delta = delta[n:]
	}
	out := []byte{}
	for len(delta) > 0 {
		op := int(delta[0])
		delta = delta[1:]
		if op < 0x80 {
			if op > len(delta) {
				return nil, errGitFormat
			}
			out, delta = append(out, delta[:op]...), delta[op:]
			continue
		}
		var fields uint64 // four bytes of offset and three of size, each there only if its bit is set
		for bit := range 7 {
			if op>>bit&1 == 1 && len(delta) > 0 {
				fields, delta = fields|uint64(delta[0])<<(8*bit), delta[1:]
			}
		}
		offset, size := fields&(1<<32-1), fields>>32
		if size == 0 {
			size = 1 << 16
		}
		if offset+size > uint64(len(base)) || len(out) > maxObject {
			return nil, errGitFormat
		}
		out = append(out, base[offset:offset+size]...)
	}
	return out, nil
}
