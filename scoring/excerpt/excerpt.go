// Package excerpt keeps the start and the end of a stream, so that a talkative
// program costs neither memory nor its last words.
package excerpt

import (
	"fmt"
	"slices"
)

// Writer keeps the first and the last bytes that are written to it. It is not safe for concurrent use.
type Writer struct {
	headSize, tailSize int
	head, tail         []byte
	written            int64
}

// New returns a Writer that keeps size bytes in all.
func New(size int) *Writer { return &Writer{headSize: size / 2, tailSize: size - size/2} }

// Write never fails.
func (w *Writer) Write(p []byte) (int, error) {
	w.written += int64(len(p))
	n := min(len(p), w.headSize-len(w.head))
	w.head, w.tail = append(w.head, p[:n]...), append(w.tail, p[n:]...)
	if len(w.tail) > 2*w.tailSize {
		w.tail = append(w.tail[:0], w.end()...)
	}
	return len(p), nil
}

func (w *Writer) end() []byte { return w.tail[max(0, len(w.tail)-w.tailSize):] }

// Omitted is the number of bytes between the two ends.
func (w *Writer) Omitted() int64 { return w.written - int64(len(w.head)+len(w.end())) }

// Bytes returns the two ends, with nothing between them.
func (w *Writer) Bytes() []byte { return slices.Concat(w.head, w.end()) }

// String returns the two ends, with a line between them if anything is omitted. It may not be valid UTF-8.
func (w *Writer) String() string {
	if omitted := w.Omitted(); omitted > 0 {
		return fmt.Sprintf("%s\n[%d bytes left out]\n%s", w.head, omitted, w.end())
	}
	return string(w.head) + string(w.end())
}
