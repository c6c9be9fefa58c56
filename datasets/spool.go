package datasets

import (
	"bufio"
	"encoding/binary"
	"fmt"
	"os"
	"slices"

	"github.com/rollfarm/rollfarm/internal/scratch"
)

// sampleSpool groups samples by task on disk, so that a file in any order needs
// memory for its ids only. Each sample points back to its task's previous one.
type sampleSpool struct {
	file   *os.File
	writer *bufio.Writer
	size   int64
}

type spooledSample struct {
	taskID, completion, metadata string
	file, line                   uint32
}

// A sample is stored as its three texts, then a trailer: their lengths, its file
// and line, and where the previous one ends. It is known by where it ends itself.
const sampleTrailer = 5*4 + 8

func newSampleSpool() (*sampleSpool, error) {
	f, err := scratch.File("")
	if err != nil {
		return nil, spoolError(err)
	}
	return &sampleSpool{file: f, writer: bufio.NewWriterSize(f, 64<<10)}, nil
}

func spoolError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sort the samples by task: %w; point TMPDIR at a folder with room for them", err)
}

func (s *sampleSpool) close() { _ = s.file.Close() }

// add stores a sample after the one that ends at previous, or 0, and returns its own end.
func (s *sampleSpool) add(sample spooledSample, previous int64) (int64, error) {
	data := append(append(append(s.writer.AvailableBuffer(), sample.taskID...), sample.completion...), sample.metadata...)
	for _, n := range []int{len(sample.taskID), len(sample.completion), len(sample.metadata), int(sample.file), int(sample.line)} {
		data = binary.LittleEndian.AppendUint32(data, uint32(n))
	}
	data = binary.LittleEndian.AppendUint64(data, uint64(previous))
	s.size += int64(len(data))
	_, err := s.writer.Write(data)
	return s.size, spoolError(err)
}

// chain returns the ends of a task's samples in file order, given the last.
func (s *sampleSpool) chain(last int64) (ends []int64, err error) {
	if err := s.writer.Flush(); err != nil {
		return nil, spoolError(err)
	}
	previous := make([]byte, 8)
	for end := last; end > 0; end = int64(binary.LittleEndian.Uint64(previous)) {
		ends = append(ends, end)
		if _, err := s.file.ReadAt(previous, end-8); err != nil {
			return nil, spoolError(err)
		}
	}
	slices.Reverse(ends)
	return ends, nil
}

func (s *sampleSpool) read(end int64) (spooledSample, error) {
	trailer := make([]byte, sampleTrailer)
	if _, err := s.file.ReadAt(trailer, end-sampleTrailer); err != nil {
		return spooledSample{}, spoolError(err)
	}
	field := func(i int) uint32 { return binary.LittleEndian.Uint32(trailer[4*i:]) }
	id, completion := int64(field(0)), int64(field(0))+int64(field(1))
	texts := make([]byte, completion+int64(field(2)))
	_, err := s.file.ReadAt(texts, end-sampleTrailer-int64(len(texts)))
	return spooledSample{string(texts[:id]), string(texts[id:completion]), string(texts[completion:]), field(3), field(4)}, spoolError(err)
}
