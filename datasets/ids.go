package datasets

import (
	"fmt"
	"hash/maphash"
	"strings"
	"syscall"
	"unsafe"

	"github.com/rollfarm/rollfarm/tasks"
)

// idTable is what is known of each task's id. It keeps 128-bit hashes in place of
// ids, in blocks that never move, at about 40 bytes an id.
type idTable struct {
	seeds  [2]maphash.Seed
	slots  unscanned[uint32] // an entry's number, from 1
	blocks []unscanned[idEntry]
	count  uint32
	files  []string
}

const idBlock = 1 << 14

// unscanned is an array outside Go's heap, where the collector would let as much again
// pile up in garbage. T must hold no pointer.
type unscanned[T any] struct {
	items  []T
	mapped []byte
}

func allocate[T any](n int) unscanned[T] {
	mapped, err := syscall.Mmap(-1, 0, n*int(unsafe.Sizeof(*new(T))), syscall.PROT_READ|syscall.PROT_WRITE, syscall.MAP_ANON|syscall.MAP_PRIVATE)
	if err != nil {
		return unscanned[T]{items: make([]T, n)}
	}
	return unscanned[T]{unsafe.Slice((*T)(unsafe.Pointer(&mapped[0])), n), mapped}
}

func (u unscanned[T]) free() {
	if u.mapped != nil {
		_ = syscall.Munmap(u.mapped) // it is a whole mapping
	}
}

// close frees every entry.
func (t *idTable) close() {
	t.slots.free()
	for _, block := range t.blocks {
		block.free()
	}
	*t = idTable{}
}

type idEntry struct {
	hash [2]uint64
	// lastSample is where the spool has the id's last sample, or 0 if it has none left.
	lastSample int64
	// file, from 1, and line are where the task was read; file is 0 until then.
	file, line uint32
}

func newIDTable() *idTable {
	return &idTable{seeds: [2]maphash.Seed{maphash.MakeSeed(), maphash.MakeSeed()}, slots: allocate[uint32](idBlock)}
}

// at returns an entry by its number. They are in order of first mention.
func (t *idTable) at(n uint32) *idEntry { return &t.blocks[n/idBlock].items[n%idBlock] }

func (t *idTable) slot(hash [2]uint64) *uint32 {
	for i := hash[0]; ; i++ {
		if s := &t.slots.items[i&uint64(len(t.slots.items)-1)]; *s == 0 || t.at(*s-1).hash == hash {
			return s
		}
	}
}

// entry adds the id if it is new. 1, "1" and "1.0" are the same id.
func (t *idTable) entry(id string) *idEntry {
	id = wholeNumber(trim(id))
	hash := [2]uint64{maphash.String(t.seeds[0], id), maphash.String(t.seeds[1], id)}
	if size := len(t.slots.items); int(t.count) > size/4*3 {
		t.slots.free()
		t.slots = allocate[uint32](2 * size)
		for n := range t.count {
			*t.slot(t.at(n).hash) = n + 1
		}
	}
	s := t.slot(hash)
	if *s == 0 {
		if t.count%idBlock == 0 {
			t.blocks = append(t.blocks, allocate[idEntry](idBlock))
		}
		t.at(t.count).hash = hash
		t.count++
		*s = t.count
	}
	return t.at(*s - 1)
}

// claim records that a task has the id, and fails if one had it before.
func (t *idTable) claim(id string, at tasks.Position) (*idEntry, error) {
	e := t.entry(id)
	if e.file != 0 {
		first := "in " + t.files[e.file-1]
		if e.line > 0 {
			first = strings.TrimSuffix(fmt.Sprintf("on line %d of %s", e.line, t.files[e.file-1]), " of "+at.File)
		}
		return nil, at.Errorf("duplicate id %.100q, first used %s; give each task its own", id, first)
	}
	e.file, e.line = t.fileNumber(at.File), uint32(at.Line)
	return e, nil
}

func (t *idTable) fileNumber(path string) uint32 {
	if len(t.files) == 0 || t.files[len(t.files)-1] != path {
		t.files = append(t.files, path)
	}
	return uint32(len(t.files))
}

// idList counts tasks and remembers the first few.
type idList struct {
	count int
	first []string
}

func (l *idList) add(id string) {
	if l.count++; l.count <= 5 {
		l.first = append(l.first, id)
	}
}

func (l *idList) tally() string {
	if l.count == 1 {
		return "1 task"
	}
	return fmt.Sprintf("%d tasks", l.count)
}

func (l *idList) examples() string {
	s := strings.Join(l.first, ", ")
	if more := l.count - len(l.first); more > 0 {
		s += fmt.Sprintf(" and %d more", more)
	}
	return s
}
