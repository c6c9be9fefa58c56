// Package plan stores a job's rollouts as content-addressed blobs, so that a
// digest and an index name any one of them.
package plan

import "github.com/rollfarm/rollfarm/tasks"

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
	Chunks    []Chunk         `json:"chunks"`
}

// Chunk is a blob that describes the rollouts from First up to the next chunk's.
type Chunk struct {
	First int64  `json:"first"`
	Blob  string `json:"blob"`
}
