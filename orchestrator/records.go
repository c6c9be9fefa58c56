package orchestrator

import (
	"context"
	"errors"
	"io/fs"
	"sync"

	"github.com/rollfarm/rollfarm/internal/bus"
)

const recordVersion = 1

// record is what a farm stores of a job.
type record struct {
	Version int `json:"version"`
	Job     Job `json:"job"`
	// Cancelled and Summary are of the job's present generation. It has a Summary once it is sealed.
	Cancelled bool     `json:"cancelled,omitempty"`
	Summary   *Summary `json:"summary,omitempty"`

	revision bus.Revision
}

// standing is what has become of a generation of a job.
type standing int

const (
	active standing = iota
	cancelled
	superseded
)

// records is the table of jobs, with a copy in memory that may lag by a moment.
type records struct {
	table bus.Table[record]

	mu     sync.Mutex
	copies map[string]record
}

// watchRecords keeps the copy current until ctx ends.
func watchRecords(ctx context.Context, b *bus.Bus) (*records, error) {
	r := &records{table: bus.NewDurableTable[record](b, "jobs"), copies: map[string]record{}}
	err := r.table.Watch(ctx, func(_ string, value record, revision bus.Revision) { r.note(value, revision) })
	for _, value := range r.where(func(value record) bool { return value.Version > recordVersion }) {
		return nil, otherVersion("job "+value.Job.ID, value.Version, recordVersion)
	}
	return r, err
}

func (r *records) note(value record, revision bus.Revision) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if value.revision = revision; revision > r.copies[value.Job.ID].revision {
		r.copies[value.Job.ID] = value
	}
}

func (r *records) get(ctx context.Context, id string) (record, error) {
	value, revision, err := r.table.Get(ctx, id)
	if err == nil {
		r.note(value, revision)
	}
	return value, err
}

// errUnchanged tells update that there is nothing to write.
var errUnchanged = errors.New("unchanged")

func (r *records) update(ctx context.Context, id string, change func(*record) error) (record, error) {
	if _, err := r.table.Update(ctx, id, change); err != nil && !errors.Is(err, errUnchanged) {
		return record{}, err
	}
	return r.get(ctx, id)
}

func (r *records) where(wanted func(record) bool) (found []record) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, value := range r.copies {
		if wanted(value) {
			found = append(found, value)
		}
	}
	return found
}

func (r *records) standing(job Job) standing {
	r.mu.Lock()
	defer r.mu.Unlock()
	switch value := r.copies[job.ID]; {
	case value.Job.Generation > job.Generation:
		return superseded
	case value.Job.Generation == job.Generation && value.Cancelled:
		return cancelled
	}
	return active
}

func (r *records) seal(ctx context.Context, summary Summary) error {
	_, err := r.update(ctx, summary.JobID, func(value *record) error {
		if value.Job.Generation != summary.Generation {
			return errUnchanged
		}
		value.Summary = &summary
		return nil
	})
	if errors.Is(err, fs.ErrNotExist) { // NATS lost the record; the results are whole all the same
		return nil
	}
	return err
}
