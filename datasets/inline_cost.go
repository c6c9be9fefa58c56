package datasets

import (
	"encoding/json"
	"errors"
	"iter"
	"slices"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// What comes from elsewhere must not take a server far more memory than its size.
const (
	// A list of more than fewScorers may copy the keys around it, once for each, up to maxCopiedBytes in all.
	fewScorers     = 4
	maxCopiedBytes = 4 << 20
	maxScorers     = 1000

	// A set may have freeTasks, and one more for each bytesPerTask of its size.
	freeTasks    = 100_000
	bytesPerTask = 24
	// spareEnvironmentBytes is by how much a set's distinct environments may pass its size.
	spareEnvironmentBytes = 6 << 20
)

func checkValues(at tasks.Position, values int64, size int) error {
	if err := budget.CheckValues(values, int64(size)); err != nil {
		return at.Errorf("%v; send it in a set with `rollfarm taskset`", err)
	}
	return nil
}

// appendSent is appendCanonical, which writes six bytes for the two of \b and \f.
func appendSent(out []byte, value json.RawMessage) ([]byte, error) {
	limit := len(out) + len(value) + len(value)/4 + 1<<20
	out, err := appendCanonical(out, value)
	if err == nil && len(out) > limit {
		err = errors.New("it has too many backspaces and form feeds; send binary data in base64")
	}
	return out, err
}

// bulk is the measure of a task's keys.
type bulk struct {
	values int64
	// scorers is the length of its longest list of them, which takes up these values and bytes.
	scorers, listValues, listBytes int64
	// lentBytes are those of the score's other keys.
	lentBytes int64
}

func (b *bulk) addKeys(object json.RawMessage) {
	if object[0] == '{' {
		for name, value := range members(object) {
			b.add(name, value)
		}
	}
}

func (b *bulk) add(key string, value json.RawMessage) {
	if key == "overrides" {
		b.addKeys(value)
		return
	}
	values := jsonio.CountValues(value)
	if b.values += values; key == "score" && value[0] == '[' {
		scorers := int64(0)
		for range elements(value) {
			scorers++
		}
		b.scorers = max(b.scorers, scorers)
		b.listValues, b.listBytes = b.listValues+values, b.listBytes+int64(len(value))
	} else if key == "score" {
		b.lentBytes += int64(len(value))
	}
}

// resolve is tasks.Job.Resolve for a draft that was read from size bytes.
func (in *Inline) resolve(draft tasks.Draft, size int) (tasks.Task, error) {
	// Resolve makes a tree of each cell. Metadata needs none, and so may have any number of values.
	isMetadata := func(c tasks.Cell) bool { return c.Key == "metadata" && c.Value[0] == '{' }
	if i := slices.IndexFunc(draft.Cells, isMetadata); i >= 0 {
		text, err := appendSent(nil, draft.Cells[i].Value)
		if err != nil {
			return tasks.Task{}, tasks.Position{File: draft.At.File, Key: draft.Cells[i].Column}.Errorf("%v", err)
		}
		draft.Metadata, draft.Cells = string(text), slices.Delete(draft.Cells, i, i+1)
	}
	var own bulk
	for _, cell := range draft.Cells {
		own.add(cell.Key, cell.Value)
	}
	if err := checkValues(draft.At, own.values, size); err != nil {
		return tasks.Task{}, err
	}
	if scorers := max(own.scorers, in.defaults.scorers); scorers > fewScorers {
		bytes := in.defaults.lentBytes + int64(size-len(draft.Metadata)-len(draft.Prompt)) - own.listBytes
		values := own.values - own.listValues + in.defaults.values - in.defaults.listValues
		if scorers > maxScorers || scorers*bytes > maxCopiedBytes || scorers*values > budget.MaxValues(int64(size)) {
			return tasks.Task{}, draft.At.Errorf("its %d scorers are too many, since each gets a copy of "+
				"the keys around the list; give each only its own keys, or use `rollfarm taskset`", scorers)
		}
	}
	return in.job.Resolve(draft)
}

// checkCount refuses too many rows for a set of size bytes, before any is read.
func checkCount(at tasks.Position, rows iter.Seq[json.RawMessage], size int) error {
	room := freeTasks + size/bytesPerTask
	for range rows {
		if room--; room < 0 {
			return at.Errorf("it has more than %d tasks, and one more for each %d bytes; send it with `rollfarm taskset`",
				freeTasks, bytesPerTask)
		}
	}
	return nil
}

// checkEnvironments refuses a set of size bytes whose environments have grown too large.
func (c *compiler) checkEnvironments(at tasks.Position, size int) error {
	if c.plan.EnvironmentBytes() <= size+spareEnvironmentBytes {
		return nil
	}
	return at.Errorf("written out, its distinct environments are over %d MiB larger than it is; "+
		"send it with `rollfarm taskset`", spareEnvironmentBytes>>20)
}
