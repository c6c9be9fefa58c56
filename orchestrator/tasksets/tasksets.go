// Package tasksets gives each user's names to plans, whose tasks are then found by id.
package tasksets

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/lru"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

// These are the caller's faults.
var (
	ErrNoSet  = errors.New("you have no task set")
	ErrNoTask = errors.New("no task has the id")
)

// NamePattern is how a set's name is spelled.
const NamePattern = `^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$`

// indexedTasks bounds the ids that are kept in memory, at about 80 bytes each.
const indexedTasks = 2_000_000

var namePattern = regexp.MustCompile(NamePattern)

// Taskset is one version of a set.
type Taskset struct {
	Name      string    `json:"name"`
	Digest    string    `json:"digest"`
	Ref       string    `json:"ref" doc:"NAME@DIGEST, which stands for this version for ever."`
	Tasks     int       `json:"tasks"`
	CreatedAt time.Time `json:"created_at"`
}

type record struct {
	Taskset
	Owner string `json:"owner"`
}

// Sets is safe for concurrent use. All servers of a farm see the same sets.
type Sets struct {
	blobs blob.Source
	// latest is keyed by name, and versions by NAME@DIGEST.
	latest, versions bus.Table[record]
	indexes          *lru.Cache[*plan.Index]
	indexing         singleflight.Group
}

// New returns the sets whose names are on b and whose plans are in blobs.
func New(b *bus.Bus, blobs blob.Source) *Sets {
	return &Sets{
		blobs: blobs, indexes: lru.New[*plan.Index](indexedTasks),
		latest: bus.NewDurableTable[record](b, "tasksets"), versions: bus.NewDurableTable[record](b, "taskset-versions"),
	}
}

func keyOf(owner, name string) string {
	return fmt.Sprintf("%x", sha256.Sum256([]byte(owner+"\x00"+name)))
}

// Put makes name stand for a plan that has been checked. changed is false if it already did.
func (s *Sets) Put(ctx context.Context, owner, name, digest string) (set Taskset, changed bool, err error) {
	if !namePattern.MatchString(name) {
		return set, false, fmt.Errorf("%.100q cannot be a set's name", name)
	}
	index, err := s.index(ctx, digest)
	if err != nil {
		return set, false, err
	}
	r := record{Taskset{name, digest, name + "@" + digest, index.Len(), time.Now().UTC().Truncate(time.Millisecond)}, owner}
	if _, err = s.versions.Swap(ctx, keyOf(owner, r.Ref), r, 0); errors.Is(err, bus.ErrConflict) {
		r, _, err = s.versions.Get(ctx, keyOf(owner, r.Ref))
	}
	if err != nil {
		return set, false, err
	}
	for {
		old, revision, err := s.latest.Get(ctx, keyOf(owner, name))
		if old.Digest != digest && (err == nil || errors.Is(err, fs.ErrNotExist)) {
			_, err = s.latest.Swap(ctx, keyOf(owner, name), r, revision)
		}
		if !errors.Is(err, bus.ErrConflict) {
			return r.Taskset, old.Digest != digest, err
		}
	}
}

// Get takes NAME or NAME@DIGEST.
func (s *Sets) Get(ctx context.Context, owner, ref string) (Taskset, error) {
	table := s.latest
	if name, digest, pinned := strings.Cut(ref, "@"); pinned {
		table, ref = s.versions, name+"@sha256:"+strings.TrimPrefix(digest, "sha256:")
	}
	r, _, err := table.Get(ctx, keyOf(owner, ref))
	if errors.Is(err, fs.ErrNotExist) {
		err = fmt.Errorf("%w %.200q; register it with `rollfarm taskset` or PUT /v1/tasksets/NAME", ErrNoSet, ref)
	}
	return r.Taskset, err
}

// List returns the latest version of each of a user's sets, by name.
func (s *Sets) List(ctx context.Context, owner string) ([]Taskset, error) {
	sets := []Taskset{}
	err := s.latest.Each(ctx, func(_ string, r record, _ bus.Revision) {
		if r.Owner == owner {
			sets = append(sets, r.Taskset)
		}
	})
	slices.SortFunc(sets, func(a, b Taskset) int { return strings.Compare(a.Name, b.Name) })
	return sets, err
}

// Opened is a version whose tasks can be read.
type Opened struct {
	Taskset
	*plan.Index
}

// Open takes NAME or NAME@DIGEST.
func (s *Sets) Open(ctx context.Context, owner, ref string) (*Opened, error) {
	set, err := s.Get(ctx, owner, ref)
	if err != nil {
		return nil, err
	}
	index, err := s.index(ctx, set.Digest)
	return &Opened{set, index}, err
}

// Check says what is wrong with an id that no task has.
func (o *Opened) Check(id string) error {
	if o.Has(id) {
		return nil
	}
	some := o.SomeIDs(5000)
	slices.Sort(some)
	advice := fmt.Sprintf("use one such as %.100q", some[0])
	if nearest := tasks.Nearest(id, some); nearest != "" {
		advice = fmt.Sprintf("did you mean %q?", nearest)
	}
	return fmt.Errorf("%w %.100q in the set %s; %s", ErrNoTask, id, o.Name, advice)
}

// Rollout returns the first sample of a task, with its seeds, and with no id or completion.
func (s *Sets) Rollout(ctx context.Context, owner, taskset, taskID string) (tasks.Rollout, error) {
	set, err := s.Open(ctx, owner, taskset)
	if err == nil {
		err = set.Check(taskID)
	}
	if err != nil {
		return tasks.Rollout{}, err
	}
	task, err := set.Task(ctx, taskID)
	if err != nil {
		return tasks.Rollout{}, err
	}
	r := tasks.Rollout{Attempt: 1, Task: task, Agent: new(tasks.SamplesAgent()), Seed: plan.RolloutSeed(set.Seed, taskID, 0)}
	r.GraderSeed, err = plan.GraderSeed(set.Seed, task)
	return r, err
}

func (s *Sets) index(ctx context.Context, digest string) (*plan.Index, error) {
	if index, found := s.indexes.Get(digest); found {
		return index, nil
	}
	select {
	case <-ctx.Done():
		return nil, ctx.Err()
	case made := <-s.indexing.DoChan(digest, func() (any, error) {
		// Others may be waiting for it too.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 30*time.Minute)
		defer cancel()
		index, err := plan.NewIndex(ctx, s.blobs, digest)
		if err == nil {
			s.indexes.Add(digest, index, index.Len()+100)
		}
		return index, err
	}):
		return made.Val.(*plan.Index), made.Err
	}
}
