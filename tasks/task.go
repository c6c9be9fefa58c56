// Package tasks is rollfarm's domain: jobs, tasks, rollouts and results, and
// the YAML that describes them. It imports nothing else of ours.
package tasks

import "time"

// Task is one problem, with the job's defaults and overrides already merged in.
type Task struct {
	ID          string      `json:"id"`
	Prompt      string      `json:"prompt,omitempty"`
	Files       []File      `json:"files,omitempty"`
	Solution    string      `json:"solution,omitempty"`
	Score       Score       `json:"score"`
	Environment Environment `json:"environment"`
	// Metadata is a JSON object of the dataset's other columns, or empty.
	Metadata string `json:"metadata,omitempty"`
}

// File is one entry to lay into a sandbox. A relative Path starts at the workdir.
// It is a directory, a link, stored content, or else Text.
type File struct {
	Path string `json:"path"`
	Mode uint32 `json:"mode"`
	Dir  bool   `json:"dir,omitempty"`
	Link string `json:"link,omitempty"`
	Blob string `json:"blob,omitempty"`
	Size int64  `json:"size,omitempty"` // of Blob
	Text string `json:"text,omitempty"`
}

// The agent kinds.
const (
	AgentCommand = "command"
	AgentSamples = "samples"
	AgentOracle  = "oracle"
	AgentNop     = "nop"
)

// Agent is what attempts each task.
type Agent struct {
	Kind      string            `json:"kind"`
	Command   string            `json:"command,omitempty"`
	Files     []File            `json:"files,omitempty"`
	Env       map[string]string `json:"env,omitempty"`
	Artifacts []string          `json:"artifacts,omitempty"`
	WallTime  time.Duration     `json:"wall_time,omitempty"`
	CPUTime   time.Duration     `json:"cpu_time,omitempty"` // zero: no limit
	// Image, if set, is placed at /agent in the agent's fork.
	Image     *Image              `json:"image,omitempty"`
	Endpoints map[string]Endpoint `json:"endpoints,omitempty"`
	// EndpointTime is how long one rollout may wait on its endpoints, in all.
	EndpointTime time.Duration `json:"endpoint_time,omitempty"`
}

// Rollout is one attempt by the agent at one task.
type Rollout struct {
	JobID   string
	Index   int64 // dense within the job
	ID      string
	Attempt int64 // counts from 1; rises only after a farm fault
	Sample  int64
	Seed    int64
	// GraderSeed is the same for all of a task's rollouts, and cannot be worked
	// out from anything that the agent sees.
	GraderSeed int64
	Task       *Task
	Agent      *Agent
	Completion string // the row's, when the agent is samples
}
