package datasets

import (
	"bufio"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/rollfarm/rollfarm/internal/plan"
)

// sampleSpool groups samples by task on disk, so that a file in any order
// needs memory for its tasks only. Each sample points back to its task's last.
type sampleSpool struct {
	file   *os.File
	writer *bufio.Writer
	size   int64
	groups map[string]sampleGroup
}

type sampleGroup struct {
	firstLine int
	count     int64
	last      extent
}

type extent struct{ offset, size int64 }

// A sample is stored as the previous one's extent, the completion's length, the completion and the metadata.
const sampleHeader = 3 * 8

func newSampleSpool() (*sampleSpool, error) {
	f, err := os.CreateTemp("", "rollfarm-samples-")
	if err != nil {
		return nil, spoolError(err)
	}
	// Without a name, the file cannot outlive the process.
	if err := os.Remove(f.Name()); err != nil {
		return nil, spoolError(errors.Join(err, f.Close()))
	}
	return &sampleSpool{file: f, writer: bufio.NewWriter(f), groups: map[string]sampleGroup{}}, nil
}

func spoolError(err error) error {
	if err == nil {
		return nil
	}
	return fmt.Errorf("sort the samples by task: %w; point TMPDIR at a folder with room for them", err)
}

func (s *sampleSpool) close() { _ = s.file.Close() }

func (s *sampleSpool) add(taskID string, line int, completion, metadata string) error {
	group, ok := s.groups[taskID]
	if !ok {
		group.firstLine = line
	}
	data := make([]byte, 0, sampleHeader+len(completion)+len(metadata))
	for _, n := range []int64{group.last.offset, group.last.size, int64(len(completion))} {
		data = binary.LittleEndian.AppendUint64(data, uint64(n))
	}
	data = append(append(data, completion...), metadata...)
	group.last = extent{s.size, int64(len(data))}
	group.count++
	s.groups[taskID] = group
	s.size += int64(len(data))
	_, err := s.writer.Write(data)
	return spoolError(err)
}

// take calls use for a task's samples in file order, and forgets the task.
func (s *sampleSpool) take(taskID string, use func(plan.Span) error) error {
	if err := s.writer.Flush(); err != nil {
		return spoolError(err)
	}
	group := s.groups[taskID]
	delete(s.groups, taskID)
	extents := make([]extent, 0, group.count)
	header := make([]byte, sampleHeader)
	for e := group.last; e.size > 0; {
		extents = append(extents, e)
		if _, err := s.file.ReadAt(header, e.offset); err != nil {
			return spoolError(err)
		}
		e = extent{int64(binary.LittleEndian.Uint64(header)), int64(binary.LittleEndian.Uint64(header[8:]))}
	}
	for _, e := range slices.Backward(extents) {
		data := make([]byte, e.size)
		if _, err := s.file.ReadAt(data, e.offset); err != nil {
			return spoolError(err)
		}
		split := sampleHeader + binary.LittleEndian.Uint64(data[16:])
		if err := use(plan.Span{Completion: string(data[sampleHeader:split]), Metadata: string(data[split:])}); err != nil {
			return err
		}
	}
	return nil
}
