// Package excerpt keeps the start and the end of a stream, so that a talkative
// program costs neither memory nor its last words.
package excerpt

import (
	"fmt"
	"io"
	"strings"
)

// Store is where a Writer keeps its bytes, such as a file.
type Store interface {
	io.ReaderAt
	io.WriterAt
}

// Writer keeps the first and the last bytes that are written to it. It is not safe for concurrent use.
type Writer struct {
	// store has the head, and then the tail as a ring.
	store              Store
	headSize, tailSize int64
	written            int64
	err                error
}

// New returns a Writer that keeps size bytes in all, in memory.
func New(size int) *Writer { return NewIn(new(memory), int64(size)) }

// NewIn is New for an empty store.
func NewIn(store Store, size int64) *Writer {
	return &Writer{store: store, headSize: size / 2, tailSize: size - size/2}
}

// Write never fails. Err says whether the store has.
func (w *Writer) Write(p []byte) (int, error) {
	for rest := p; len(rest) > 0; {
		at, n := w.written, int64(len(rest))
		switch {
		case at < w.headSize:
			n = min(n, w.headSize-at)
		case w.tailSize == 0:
			w.written += n
			return len(p), nil
		default:
			at = w.headSize + w.ringStart()
			n = min(n, w.headSize+w.tailSize-at)
		}
		if w.err == nil {
			_, w.err = w.store.WriteAt(rest[:n], at)
		}
		rest, w.written = rest[n:], w.written+n
	}
	return len(p), nil
}

// ringStart is where in the tail the next byte goes, which is where the oldest lies once it is full.
func (w *Writer) ringStart() int64 { return (w.written - w.headSize) % max(1, w.tailSize) }

// Err is the store's first failure.
func (w *Writer) Err() error { return w.err }

// Omitted is the number of bytes between the two ends.
func (w *Writer) Omitted() int64 { return max(0, w.written-w.headSize-w.tailSize) }

func (w *Writer) ends(between string) io.Reader {
	if w.Omitted() == 0 {
		return io.NewSectionReader(w.store, 0, w.written)
	}
	oldest := w.ringStart()
	return io.MultiReader(
		io.NewSectionReader(w.store, 0, w.headSize), strings.NewReader(between),
		io.NewSectionReader(w.store, w.headSize+oldest, w.tailSize-oldest),
		io.NewSectionReader(w.store, w.headSize, oldest),
	)
}

// Open reads the two ends, with nothing between them.
func (w *Writer) Open() io.Reader { return w.ends("") }

// OpenText reads the two ends, with a line between them if anything is omitted. It may not be valid UTF-8.
func (w *Writer) OpenText() io.Reader {
	return w.ends(fmt.Sprintf("\n[%d bytes left out]\n", w.Omitted()))
}

// Bytes returns what Open reads.
func (w *Writer) Bytes() []byte {
	data, _ := io.ReadAll(w.Open()) // memory does not fail
	return data
}

// String returns what OpenText reads.
func (w *Writer) String() string {
	text, _ := io.ReadAll(w.OpenText())
	return string(text)
}

// memory is a Store that is written with no gaps.
type memory []byte

func (m *memory) WriteAt(data []byte, offset int64) (int, error) {
	n := copy((*m)[offset:], data)
	*m = append(*m, data[n:]...)
	return len(data), nil
}

func (m *memory) ReadAt(data []byte, offset int64) (int, error) {
	return copy(data, (*m)[offset:]), nil
}
