package orchestrator

import (
	"bufio"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	// partPattern takes a range's first index, and the part's number in that range.
	partPattern  = "part-%010d-%04d.parquet"
	labelKey     = "rollfarm.part"
	labelVersion = 1
)

// label is kept in a part's footer, so that resuming and sealing read no rows.
type label struct {
	Version int `json:"version"`
	Identity
	// Indexes are the part's rollouts, as runs from a first to a last.
	Indexes [][2]int64 `json:"indexes"`
	Tally   Tally      `json:"tally"`
}

// listParts returns the numbers of the parts in dir, by range.
func listParts(dir string) (map[int64][]int, error) {
	entries, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	parts := map[int64][]int{}
	for _, entry := range entries {
		var first int64
		var n int
		_, err := fmt.Sscanf(entry.Name(), "part-%d-%d.parquet", &first, &n)
		if err == nil && entry.Name() == fmt.Sprintf(partPattern, first, n) {
			parts[first] = append(parts[first], n)
		}
	}
	return parts, nil
}

func partPath(dir string, first int64, n int) string {
	return filepath.Join(dir, fmt.Sprintf(partPattern, first, n))
}

// Identify says which job the parts in dir belong to, or nil if there are none.
func Identify(dir string) (*Identity, error) {
	parts, err := listParts(dir)
	for first, numbers := range parts {
		l, err := readLabel(partPath(dir, first, numbers[0]))
		if err != nil {
			return nil, err
		}
		return &l.Identity, nil
	}
	return nil, err
}

func readLabel(path string) (label, error) {
	var l label
	metadata, err := datasets.PartMetadata(path)
	if err == nil {
		err = json.Unmarshal([]byte(metadata[labelKey]), &l)
	}
	if err != nil {
		return l, fmt.Errorf("%s is not a readable part (%w); move it away, and its rollouts will be run again", path, err)
	}
	if l.Version != labelVersion {
		return l, fmt.Errorf("%s has format version %d and this rollfarm reads %d; use the rollfarm that wrote it", path, l.Version, labelVersion)
	}
	return l, nil
}

// writePart publishes the range's nth part, unless there is one. That fences
// off a collector which was given up for dead: of two that write, one fails.
func writePart(job Job, first int64, n int, rows []tasks.Result, indexes []int64) error {
	l := label{Version: labelVersion, Identity: job.Identity, Indexes: runs(indexes)}
	for _, row := range rows {
		l.Tally.add(row)
	}
	if err := publishPart(partPath(job.Dir, first, n), l, rows); err != nil {
		return fmt.Errorf("%w to %s: %w", ErrPublish, job.Dir, err)
	}
	return nil
}

func publishPart(path string, l label, rows []tasks.Result) error {
	text, err := json.Marshal(l)
	if err != nil {
		return err
	}
	f, err := os.CreateTemp(filepath.Dir(path), atomicfile.TempPrefix)
	if err != nil {
		return err
	}
	defer atomicfile.Discard(f)
	buffer := bufio.NewWriterSize(f, 256<<10)
	w := datasets.NewPartWriter(buffer, map[string]string{labelKey: string(text)})
	for _, row := range rows {
		if err := w.Write(row); err != nil {
			return err
		}
	}
	for _, step := range []func() error{
		w.Close, buffer.Flush, func() error { return f.Chmod(0o644) }, f.Sync,
		func() error { return renameNew(f.Name(), path) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return atomicfile.Sync(filepath.Dir(path))
}

// renameNew gives a file a name that must be free, in the best way that the file system has.
func renameNew(from, to string) error {
	err := unix.Renameat2(unix.AT_FDCWD, from, unix.AT_FDCWD, to, unix.RENAME_NOREPLACE)
	if err != nil && !errors.Is(err, fs.ErrExist) {
		err = os.Link(from, to)
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		if _, statErr := os.Lstat(to); errors.Is(statErr, fs.ErrNotExist) {
			err = os.Rename(from, to)
		}
	}
	return err
}

func runs(indexes []int64) [][2]int64 {
	var out [][2]int64
	for _, index := range slices.Sorted(slices.Values(indexes)) {
		if last := len(out) - 1; last >= 0 && out[last][1] == index-1 {
			out[last][1] = index
		} else {
			out = append(out, [2]int64{index, index})
		}
	}
	return out
}
