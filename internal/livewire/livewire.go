// Package livewire has the messages about live sandboxes. A worker serves the same
// routes as a server does, so a server passes most calls on without reading them.
package livewire

import (
	"crypto/rand"
	"encoding/json"
	"fmt"
	"regexp"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// Prefix comes before each path at a worker.
const Prefix = "/sandboxes"

// The headers by which a server tells a worker who calls, and a worker tells that it hid something.
const (
	UserHeader      = "Rollfarm-User"
	SeesAllHeader   = "Rollfarm-Sees-All"
	ConcealedHeader = "Rollfarm-Concealed"
)

// The limits of requests. Sizes are in bytes.
const (
	MaxForks   = 64
	MaxCommand = 1 << 20
	MaxStream  = 64 << 20
	MaxFile    = 1 << 30
	// MaxJSON holds the most input in base64, and a command.
	MaxJSON = 128 << 20
)

// What a snapshot or a fork carries.
const (
	CarriesMemory = "memory"
	CarriesFiles  = "files"
)

// NewID names a sandbox. The name holds its worker's, so no server need remember where it is.
func NewID(worker string) string {
	var random [8]byte
	_, _ = rand.Read(random[:])
	return fmt.Sprintf("%s.%x", worker, random)
}

var idPattern = regexp.MustCompile(`^([\w-]{1,128})\.[0-9a-f]{16}$`)

// WorkerOf is empty if id is no sandbox's.
func WorkerOf(id string) string {
	if match := idPattern.FindStringSubmatch(id); match != nil {
		return match[1]
	}
	return ""
}

// Seconds is a duration, as JSON has it.
type Seconds float64

const longest Seconds = 86400

// Or returns the duration, or fallback in place of zero.
func (s Seconds) Or(fallback time.Duration) time.Duration {
	if s == 0 {
		return fallback
	}
	return time.Duration(float64(s) * float64(time.Second))
}

// Check refuses what is no time to wait. name is the field's.
func (s Seconds) Check(name string) error {
	if s >= 0 && s <= longest {
		return nil
	}
	return Invalid.Errorf("%s is %v; give up to %v seconds", name, s, longest)
}

// SandboxTerms say how long a sandbox lasts.
type SandboxTerms struct {
	Lifetime    Seconds           `json:"lifetime,omitempty"`
	IdleTimeout Seconds           `json:"idle_timeout,omitempty"`
	Labels      map[string]string `json:"labels,omitempty"`
}

// Check refuses terms that no sandbox may have.
func (t SandboxTerms) Check() error {
	for name, value := range t.Labels {
		if len(t.Labels) > 16 || len(name) > 256 || len(value) > 256 {
			return Invalid.Errorf("labels is too large; give up to 16, with names and values of up to 256 bytes")
		}
	}
	if err := t.Lifetime.Check("lifetime"); err != nil {
		return err
	}
	return t.IdleTimeout.Check("idle_timeout")
}

// SandboxRequest asks for a sandbox, from at most one source.
type SandboxRequest struct {
	Environment json.RawMessage `json:"environment,omitempty" doc:"In a job file's keys."`
	Task        json.RawMessage `json:"task,omitempty" doc:"In a job file's keys."`
	Taskset     string          `json:"taskset,omitempty"`
	TaskID      string          `json:"task_id,omitempty"`
	Snapshot    string          `json:"snapshot,omitempty"`
	SandboxTerms
}

// Order is a SandboxRequest as a worker gets it. A server has read its source into Rollout, unless that is a snapshot.
type Order struct {
	SandboxRequest
	ID      string         `json:"id,omitempty"`
	Rollout *tasks.Rollout `json:"rollout,omitempty"`
}

// Sandbox describes one that is alive.
type Sandbox struct {
	ID          string            `json:"id"`
	Owner       string            `json:"owner"`
	Worker      string            `json:"worker"`
	Runtime     string            `json:"runtime"`
	Carries     string            `json:"carries" enum:"memory,files"`
	Workdir     string            `json:"workdir"`
	TaskID      string            `json:"task_id"`
	Prompt      string            `json:"prompt" doc:"Lists leave it empty."`
	Labels      map[string]string `json:"labels"`
	CreatedAt   time.Time         `json:"created_at"`
	ExpiresAt   time.Time         `json:"expires_at"`
	IdleTimeout Seconds           `json:"idle_timeout"`
}

// SandboxList names the workers that did not answer, whose sandboxes it lacks.
type SandboxList struct {
	Sandboxes   []Sandbox `json:"sandboxes"`
	Unreachable []string  `json:"unreachable,omitempty"`
}

// LifetimeRequest asks for a snapshot, or keeps a sandbox alive.
type LifetimeRequest struct {
	Lifetime Seconds `json:"lifetime,omitempty"`
}

// SandboxSnapshot describes a saved state.
type SandboxSnapshot struct {
	ID        string    `json:"id"`
	Owner     string    `json:"owner"`
	Sandbox   string    `json:"sandbox"`
	Worker    string    `json:"worker"`
	Carries   string    `json:"carries" enum:"memory,files"`
	Size      int64     `json:"size"`
	CreatedAt time.Time `json:"created_at"`
	ExpiresAt time.Time `json:"expires_at"`
}

// SnapshotList is like SandboxList.
type SnapshotList struct {
	Snapshots   []SandboxSnapshot `json:"snapshots"`
	Unreachable []string          `json:"unreachable,omitempty"`
}

// RestoreRequest takes a sandbox back.
type RestoreRequest struct {
	Snapshot string `json:"snapshot"`
}

// ForkRequest asks for copies: one, without Count.
type ForkRequest struct {
	Count *int `json:"count,omitempty"`
	SandboxTerms
}

// Copies returns how many are asked for.
func (r ForkRequest) Copies() (int, error) {
	if r.Count == nil {
		return 1, r.Check()
	} else if *r.Count < 1 || *r.Count > MaxForks {
		return 0, Invalid.Errorf("count is %d; ask for 1 to %d copies", *r.Count, MaxForks)
	}
	return *r.Count, r.Check()
}

// ForkOrder is a ForkRequest as a worker gets it.
type ForkOrder struct {
	ForkRequest
	IDs []string `json:"ids,omitempty"`
}

// Forks are the copies of a sandbox.
type Forks struct {
	Carries   string    `json:"carries" enum:"memory,files"`
	Sandboxes []Sandbox `json:"sandboxes"`
}

// GradeRequest asks for a sandbox's reward.
type GradeRequest struct {
	Completion json.RawMessage `json:"completion,omitempty" doc:"Text, or chat messages."`
}

// SandboxGrade has the columns of a row that concern grading.
type SandboxGrade struct {
	TaskID       string         `json:"task_id"`
	Status       string         `json:"status" enum:"scored,error"`
	Reward       *float64       `json:"reward"`
	Passed       *bool          `json:"passed"`
	Verdict      string         `json:"verdict"`
	Error        string         `json:"error"`
	GraderOutput string         `json:"grader_output"`
	Tests        []tasks.Test   `json:"tests"`
	Metrics      []tasks.Metric `json:"metrics"`
	ScoreMS      float64        `json:"score_ms"`
	// Ended says that grading used the sandbox up.
	Ended bool `json:"ended"`
}

// CensusPath takes a list of ids at a worker, and answers with a map that says of each
// that it knows whether it is alive. With no ids, it shows that the worker is there.
const CensusPath = "/census"
