package qemu

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/vm"
)

// The bits of an entry of /proc/PID/pagemap.
const (
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
)

const pageSize = 4096

// mapping is a range of a process's addresses that shows a file from offset on.
type mapping struct{ start, end, offset int64 }

// saveWrittenPages brings a copy of the memory file up to date with a stopped
// QEMU that maps it privately. QEMU's own migration would read every page, even
// those never touched, and write a stream that forks cannot map.
func saveWrittenPages(ctx context.Context, pid int, path string, size int64) error {
	to, err := os.OpenFile(path, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer host.CloseFiles(to)
	return copyWrittenPages(ctx, pid, to, size)
}

// moveWrittenPages gives a QEMU that has not yet run the pages that a stopped one has written.
func moveWrittenPages(ctx context.Context, fromPID, toPID int, size int64) error {
	proc := fmt.Sprint("/proc/", toPID)
	mappings, err := guestMappings(proc, size)
	if err != nil {
		return err
	}
	to, err := os.OpenFile(proc+"/mem", os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer host.CloseFiles(to)
	return copyWrittenPages(ctx, fromPID, io.NewOffsetWriter(to, mappings[0].start-mappings[0].offset), size)
}

func copyWrittenPages(ctx context.Context, pid int, to io.WriterAt, size int64) error {
	proc := fmt.Sprint("/proc/", pid)
	mappings, err := guestMappings(proc, size)
	if err != nil {
		return err
	}
	pagemap, errMap := os.Open(proc + "/pagemap")
	memory, errMemory := os.Open(proc + "/mem")
	defer host.CloseFiles(pagemap, memory)
	if err := errors.Join(errMap, errMemory); err != nil {
		return err
	}
	const batch = 512 // pages
	entries, pages := make([]byte, 8*batch), make([]byte, pageSize*batch)
	written := func(page int64) bool {
		entry := binary.NativeEndian.Uint64(entries[8*page:])
		return entry&pageSwapped != 0 || entry&(pagePresent|pageOfFile) == pagePresent
	}
	for _, m := range mappings {
		for at := m.start; at < m.end && ctx.Err() == nil; at += pageSize * batch {
			count := min(batch, (m.end-at)/pageSize)
			if _, err := pagemap.ReadAt(entries[:8*count], at/pageSize*8); err != nil {
				return err
			}
			for page := int64(0); page < count; page++ {
				first := page
				for page < count && written(page) {
					page++
				}
				address := at + first*pageSize
				if err := copyAt(to, address-m.start+m.offset, memory, address, pages[:(page-first)*pageSize]); err != nil {
					return err
				}
			}
		}
	}
	return ctx.Err()
}

func copyAt(to io.WriterAt, toOffset int64, from io.ReaderAt, fromOffset int64, buffer []byte) error {
	if _, err := from.ReadAt(buffer, fromOffset); err != nil {
		return err
	}
	_, err := to.WriteAt(buffer, toOffset)
	return err
}

func guestMappings(proc string, size int64) ([]mapping, error) {
	maps, err := os.ReadFile(proc + "/maps")
	if err != nil {
		return nil, err
	}
	var mappings []mapping
	var found int64
	for line := range strings.SplitSeq(string(maps), "\n") {
		if !strings.HasSuffix(strings.TrimSuffix(line, " (deleted)"), "/"+vm.MemoryFile) {
			continue
		}
		var m mapping
		if _, err := fmt.Sscanf(line, "%x-%x rw-p %x", &m.start, &m.end, &m.offset); err == nil {
			mappings, found = append(mappings, m), found+m.end-m.start
		}
	}
	if found != size {
		return nil, fmt.Errorf("%s/maps shows %d bytes of the guest's memory, and it has %d", proc, found, size)
	}
	return mappings, nil
}
