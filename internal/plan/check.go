package plan

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"hash/maphash"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/tasks"
)

// ErrInvalid marks a plan that is at fault, where other errors are the store's.
var ErrInvalid = errors.New("invalid plan")

// Bounds on a plan that a server takes.
const (
	maxRollouts = 1_000_000_000
	maxTasks    = 1 << 24
	maxBlobs    = 1 << 20
	maxName     = 4096
)

func invalid(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrInvalid, fmt.Sprintf(format, args...))
}

// Check holds a plan that anyone may have written to the rules of a job file, one chunk at a
// time. It returns every blob that the plan needs, once each, with the plan's own last.
func Check(ctx context.Context, source blob.Source, digest string) (blobs []string, err error) {
	c := &check{source: source, sizes: map[string]int64{}, seed: maphash.MakeSeed()}
	c.values.Blob = c.need
	if err := c.load(ctx, digest, &c.manifest, c.checkManifest); err != nil {
		return nil, err
	}
	m := &c.manifest
	var environments []tasks.Environment
	if err := c.load(ctx, m.Environments, &environments, func() error { return c.checkEnvironments(environments) }); err != nil {
		return nil, err
	}
	for _, chunk := range m.Chunks {
		if chunk.First != c.rollouts {
			return nil, invalid("a chunk starts at rollout %d, where %d is next", chunk.First, c.rollouts)
		}
		var body chunkBody
		if err := c.load(ctx, chunk.Blob, &body, func() error { return c.checkChunk(&body) }); err != nil {
			return nil, err
		}
	}
	if err := c.checkTotals(); err != nil {
		return nil, err
	}
	if err := c.findFiles(ctx); err != nil {
		return nil, err
	}
	for _, chunk := range m.Chunks {
		c.need(chunk.Blob, anySize)
	}
	c.need(m.Environments, anySize)
	c.need(digest, anySize)
	if c.blobFault != nil {
		return nil, c.blobFault
	}
	return c.blobs, nil
}

type check struct {
	source   blob.Source
	values   tasks.Checker
	manifest Manifest

	blobs     []string
	sizes     map[string]int64
	blobFault error

	// environments says of each one that is listed whether a task has used it.
	environments map[[sha256.Size]byte]bool
	seed         maphash.Seed
	ids          []uint64

	rollouts   int64
	nextSample int64
	// carried is the last task of the chunk before, which the next may go on with.
	carried [sha256.Size]byte
}

func fingerprint(value any) (sum [sha256.Size]byte) {
	hash := sha256.New()
	_ = jsonio.Encode(hash, value) // it came from JSON
	hash.Sum(sum[:0])
	return sum
}

func (c *check) checkManifest() error {
	switch m := &c.manifest; {
	case m.Version != version:
		return invalid("it has version %d and this rollfarm reads %d; submit with the server's version of rollfarm", m.Version, version)
	case strings.TrimSpace(m.Name) == "" || strings.ContainsRune(m.Name, 0) || len(m.Name) > maxName:
		return invalid("the name is empty, has a NUL character or is longer than %d bytes", maxName)
	case m.Rollouts < 1 || m.Rollouts > maxRollouts:
		return invalid("it has %d rollouts; a job has from 1 to %d", m.Rollouts, maxRollouts)
	case m.Tasks < 1 || m.Tasks > maxTasks:
		return invalid("it has %d tasks; a job has from 1 to %d", m.Tasks, maxTasks)
	case !slices.Contains([]tasks.Isolation{tasks.IsolationNamespace, tasks.IsolationGVisor, tasks.IsolationMicroVM}, m.Isolation):
		return invalid("unknown isolation %.40q", m.Isolation)
	}
	if err := c.values.Agent(&c.manifest.Agent); err != nil {
		return invalid("%v", err)
	}
	return nil
}

func (c *check) checkEnvironments(all []tasks.Environment) error {
	c.environments = map[[sha256.Size]byte]bool{}
	for i := range all {
		if err := c.values.Environment(&all[i]); err != nil {
			return invalid("%v", err)
		}
		c.environments[fingerprint(&all[i])] = false
	}
	if len(c.environments) < len(all) {
		return invalid("an environment is listed twice")
	}
	return nil
}

func (c *check) checkChunk(body *chunkBody) error {
	if len(body.Rows) == 0 || len(body.Rows) > maxChunkRows || body.Rows[len(body.Rows)-1].Task != len(body.Tasks)-1 {
		return invalid("a chunk has no rows, more than %d, or a task without one", maxChunkRows)
	}
	current := -1
	for _, r := range body.Rows {
		switch {
		case r.First != c.rollouts:
			return invalid("a row starts at rollout %d, where %d is next", r.First, c.rollouts)
		case r.Task < 0 || r.Task >= len(body.Tasks) || r.Task != current && r.Task != current+1:
			return invalid("rollout %d names its task out of turn", r.First)
		case r.Task == current:
		case current < 0 && r.Sample > 0:
			if fingerprint(&body.Tasks[0]) != c.carried {
				return invalid("task %.100q does not start at sample 0, or changes between chunks", body.Tasks[0].ID)
			}
		default:
			if err := c.checkTask(&body.Tasks[r.Task]); err != nil {
				return err
			}
			c.nextSample = 0
		}
		switch {
		case r.Sample != c.nextSample:
			return invalid("rollout %d is sample %d, where %d is next", r.First, r.Sample, c.nextSample)
		case r.Count < 1 || r.Count > MaxSamples-r.Sample || r.Count > c.manifest.Rollouts-r.First:
			return invalid("the row at rollout %d counts %d, which is out of range", r.First, r.Count)
		case !tasks.IsMetadata(r.Metadata):
			return invalid("the metadata of rollout %d is not a JSON object", r.First)
		}
		current, c.rollouts, c.nextSample = r.Task, c.rollouts+r.Count, c.nextSample+r.Count
	}
	c.carried = fingerprint(&body.Tasks[current])
	return nil
}

func (c *check) checkTask(task *tasks.Task) error {
	if err := c.values.Task(task); err != nil {
		return invalid("task %.100q: %v", task.ID, err)
	}
	environment := fingerprint(&task.Environment)
	switch _, listed := c.environments[environment]; {
	case !listed:
		return invalid("task %.100q has an environment that the plan does not list", task.ID)
	case !c.manifest.Isolation.Satisfies(task.Environment.Isolation):
		return invalid("task %.100q needs isolation %s, and the plan says %s", task.ID, task.Environment.Isolation, c.manifest.Isolation)
	case c.manifest.Agent.Kind == tasks.AgentOracle && strings.TrimSpace(task.Solution) == "":
		return invalid("task %.100q has no solution for the oracle agent", task.ID)
	case int64(len(c.ids)) == c.manifest.Tasks:
		return invalid("it has more than the %d tasks that it counts", c.manifest.Tasks)
	}
	c.environments[environment] = true
	c.ids = append(c.ids, maphash.String(c.seed, task.ID))
	return nil
}

func (c *check) checkTotals() error {
	if m := &c.manifest; c.rollouts != m.Rollouts || int64(len(c.ids)) != m.Tasks {
		return invalid("it counts %d rollouts of %d tasks, but holds %d of %d", m.Rollouts, m.Tasks, c.rollouts, len(c.ids))
	}
	slices.Sort(c.ids)
	if int64(len(slices.Compact(c.ids))) < c.manifest.Tasks {
		return invalid("two tasks have the same id")
	}
	for _, used := range c.environments {
		if !used {
			return invalid("it lists an environment that no task has")
		}
	}
	return nil
}
