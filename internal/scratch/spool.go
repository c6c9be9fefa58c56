package scratch

import (
	"fmt"
	"io"
	"os"
	"sync"
)

// inMemory is the size up to which a Spool needs no file.
const inMemory = 64 << 10

// Spool keeps bytes: in memory while they are few, and then in a File.
// It is safe for concurrent use. Close it when done.
type Spool struct {
	// Dir is as for File.
	Dir string

	adding sync.Mutex

	mu   sync.Mutex
	head []byte
	file *os.File
	size int64
}

// Write appends.
func (s *Spool) Write(data []byte) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writeAt(data, s.size)
}

// WriteAt implements io.WriterAt.
func (s *Spool) WriteAt(data []byte, offset int64) (int, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.writeAt(data, offset)
}

func (s *Spool) writeAt(data []byte, offset int64) (n int, err error) {
	size := max(s.size, offset+int64(len(data)))
	if s.file == nil && size <= inMemory {
		s.head, s.size = append(s.head, make([]byte, size-s.size)...), size
		return copy(s.head[offset:], data), nil
	}
	if s.file == nil {
		err = s.moveToFile()
	}
	if err == nil {
		n, err = s.file.WriteAt(data, offset)
	}
	if err != nil {
		return n, fmt.Errorf("keep data on disk: %w", err)
	}
	s.size = size
	return n, nil
}

func (s *Spool) moveToFile() error {
	file, err := File(s.Dir)
	if err != nil {
		return err
	}
	if _, err := file.Write(s.head); err != nil {
		_ = file.Close()
		return err
	}
	s.file, s.head = file, nil
	return nil
}

// ReadAt implements io.ReaderAt.
func (s *Spool) ReadAt(data []byte, offset int64) (n int, err error) {
	s.mu.Lock()
	if file := s.file; file != nil {
		s.mu.Unlock()
		return file.ReadAt(data, offset)
	}
	defer s.mu.Unlock()
	if n = copy(data, s.head[min(offset, s.size):]); n < len(data) {
		err = io.EOF
	}
	return n, err
}

// Size counts the bytes.
func (s *Spool) Size() int64 {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.size
}

// Open reads all that has been written so far.
func (s *Spool) Open() *io.SectionReader { return io.NewSectionReader(s, 0, s.Size()) }

// Add appends what write writes, and returns that part. Calls take turns.
func (s *Spool) Add(write func(io.Writer) error) (*io.SectionReader, error) {
	s.adding.Lock()
	defer s.adding.Unlock()
	start := s.Size()
	err := write(s)
	return io.NewSectionReader(s, start, s.Size()-start), err
}

// Close frees the file, if there is one.
func (s *Spool) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.file != nil {
		_ = s.file.Close()
	}
}

// Reread returns a new reader of the same part, from its start.
func Reread(part *io.SectionReader) *io.SectionReader { return io.NewSectionReader(part.Outer()) }

// ReadAll returns a whole part, and allocates no more than that.
func ReadAll(part *io.SectionReader) ([]byte, error) {
	data := make([]byte, part.Size())
	_, err := io.ReadFull(Reread(part), data)
	return data, err
}
