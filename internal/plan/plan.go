// Package plan stores a job's rollouts as content-addressed blobs, so that a
// digest and an index name any one of them.
package plan

import (
	"sync/atomic"

	"github.com/rollfarm/rollfarm/tasks"
)

// version is that of the manifest and of every blob that it names.
const version = 1

// Manifest is the root of a stored plan. Its digest changes whenever the job,
// or any file that the job names, means something else.
type Manifest struct {
	Version int         `json:"version"`
	Name    string      `json:"name"`
	Seed    int64       `json:"seed"`
	Agent   tasks.Agent `json:"agent"`
	Tasks   int64       `json:"tasks"`
	// Rollouts is the total; indexes run from 0.
	Rollouts int64 `json:"rollouts"`
	// Isolation is the highest floor of any task.
	Isolation tasks.Isolation `json:"isolation"`
	// Environments is the blob that lists the tasks' distinct environments.
	Environments string  `json:"environments"`
	Chunks       []Chunk `json:"chunks"`
}

// Chunk is a blob that describes the rollouts from First up to the next chunk's.
type Chunk struct {
	First int64  `json:"first"`
	Blob  string `json:"blob"`
}

// chunkBody is what a chunk's blob holds. It needs no other chunk.
type chunkBody struct {
	Tasks []tasks.Task `json:"tasks"`
	Rows  []row        `json:"rows"`

	// seeds has each task's latest GraderSeed, which costs a pass over all of its tests.
	seeds []atomic.Pointer[seedPair]
}

// row is a Span as stored: Task is a position in the chunk, First a rollout's index.
type row struct {
	First      int64  `json:"first"`
	Count      int64  `json:"count"`
	Task       int    `json:"task"`
	Sample     int64  `json:"sample,omitempty"`
	Completion string `json:"completion,omitempty"`
	Metadata   string `json:"metadata,omitempty"`
}
