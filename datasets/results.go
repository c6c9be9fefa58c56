package datasets

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"iter"
	"os"
	"path/filepath"
	"strconv"
	"strings"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/tasks"
)

const summaryFile = "_summary.json"

// Results is a job's folder, with the parts that it had when it was opened.
type Results struct {
	Dir   string
	Parts []string
	// Finished is false while rollouts are still to come, and if rows are Missing.
	Finished bool
	// Missing counts the rows that the job had when it finished, out of Rollouts, and that no part has now.
	Missing, Rollouts int64
}

// OpenResults lists the parts in dir. The job may be running.
func OpenResults(dir string) (Results, error) {
	entries, err := os.ReadDir(dir)
	if pathErr, ok := errors.AsType[*fs.PathError](err); ok {
		return Results{}, fmt.Errorf("cannot read the results in %s: %w; name the folder that was given to --out", dir, pathErr.Err)
	} else if err != nil {
		return Results{}, err
	}
	r, isJob := Results{Dir: dir}, false
	for _, entry := range entries {
		name := entry.Name()
		if strings.HasPrefix(name, "part-") && strings.HasSuffix(name, ".parquet") {
			r.Parts = append(r.Parts, filepath.Join(dir, name))
		}
		r.Finished = r.Finished || name == summaryFile
		isJob = isJob || name == "_job.yaml" || name == "_rollfarm"
	}
	if len(r.Parts) == 0 && !isJob {
		return Results{}, fmt.Errorf("%s holds no results; name the folder that was given to --out", dir)
	}
	if r.Finished {
		r.countMissing()
	}
	return r, nil
}

// countMissing holds the parts' footers against the summary.
func (r *Results) countMissing() {
	var summary struct{ Rollouts int64 }
	data, _ := os.ReadFile(filepath.Join(r.Dir, summaryFile)) // a retry may just have removed it
	if json.Unmarshal(data, &summary) != nil {
		r.Finished = false
		return
	}
	var rows int64
	for _, part := range r.Parts {
		if withPart(part, func(file *parquet.File) error { rows += file.NumRows(); return nil }) != nil {
			return // whoever reads its rows is told
		}
	}
	r.Rollouts, r.Missing = summary.Rollouts, max(0, summary.Rollouts-rows)
	r.Finished = r.Missing == 0
}

// Rows yields every row. An error ends the sequence.
func (r Results) Rows() iter.Seq2[tasks.Result, error] { return r.each(ReadPart) }

// Rewards is Rows, with only the columns of ReadPartRewards.
func (r Results) Rewards() iter.Seq2[tasks.Result, error] { return r.each(ReadPartRewards) }

// each refuses a stray or copied part, which would count rollouts twice.
func (r Results) each(read func(string) iter.Seq2[tasks.Result, error]) iter.Seq2[tasks.Result, error] {
	return func(yield func(tasks.Result, error) bool) {
		job, seen := "", rolloutSet{}
		for _, part := range r.Parts {
			for row, err := range read(part) {
				if job == "" {
					job = row.JobID
				}
				if err != nil && !errors.As(err, new(*fs.PathError)) && !errors.Is(err, ErrOtherSchema) {
					err = fmt.Errorf("%w; the part is damaged, and `rollfarm run` with this --out replaces it", err)
				} else if err == nil && row.JobID != job {
					err = fmt.Errorf("%s and %s belong to different jobs; give each job its own folder", r.Parts[0], part)
				} else if err == nil && !seen.add(row.RolloutID) {
					err = fmt.Errorf("%s repeats rollout %s of another part; move the copy away", part, row.RolloutID)
				}
				if !yield(row, err) || err != nil {
					return
				}
			}
		}
	}
}

// rolloutSet needs about a bit for each id, since those end in a dense number.
type rolloutSet map[rolloutBlock]uint64

type rolloutBlock struct {
	prefix string
	block  uint64
}

// add reports whether id is new.
func (s rolloutSet) add(id string) bool {
	cut := strings.LastIndexByte(id, '-') + 1
	index, err := strconv.ParseUint(id[cut:], 10, 64)
	if err != nil {
		cut, index = len(id), 0
	}
	key, bit := rolloutBlock{id[:cut], index / 64}, uint64(1)<<(index%64)
	fresh := s[key]&bit == 0
	s[key] |= bit
	return fresh
}
