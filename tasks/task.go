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

	// Agent is how any agent runs on this task.
	Agent AgentTerms `json:"agent,omitzero"`
	// SolutionFiles are laid, and SolutionEnv is set, for the oracle alone. Solution
	// is then a script that calls them, such as "bash /solution/solve.sh".
	SolutionFiles []File            `json:"solution_files,omitempty"`
	SolutionEnv   map[string]string `json:"solution_env,omitempty"`
	// Healthcheck must pass, after Files are laid, before the agent starts.
	Healthcheck *Healthcheck `json:"healthcheck,omitempty"`
	// Steps, if any, are attempted and graded in turn, in one sandbox. The task's own
	// Prompt, Solution and Score are then not used.
	Steps []Step `json:"steps,omitempty"`
	// StepReward is StepsMean, also spelled "", or StepsFinal.
	StepReward string `json:"step_reward,omitempty"`
}

// AgentTerms are a task's own conditions for the agent. Zero values leave the job's.
type AgentTerms struct {
	// User is a name or a uid.
	User string `json:"user,omitempty"`
	// WallTime replaces the job's.
	WallTime time.Duration `json:"wall_time,omitempty"`
	// Env lies under the job's agent.env.
	Env map[string]string `json:"env,omitempty"`
	// Artifacts are kept in the row, along with the job's.
	Artifacts []string `json:"artifacts,omitempty"`
}

// Healthcheck is a shell command that is tried until it exits with 0, as in Docker.
// Zero values mean Harbor's defaults: 5 s, 30 s, no start period, 5 s and 3.
type Healthcheck struct {
	Command  string        `json:"command"`
	Interval time.Duration `json:"interval,omitempty"`
	Timeout  time.Duration `json:"timeout,omitempty"`
	// Failures within StartPeriod do not count, and are StartInterval apart.
	StartPeriod   time.Duration `json:"start_period,omitempty"`
	StartInterval time.Duration `json:"start_interval,omitempty"`
	Retries       int           `json:"retries,omitempty"`
}

// How the rewards of steps become the task's.
const (
	// StepsMean averages each named reward over the steps that were reached.
	StepsMean = "mean"
	// StepsFinal takes the last step that was reached.
	StepsFinal = "final"
)

// Step is one turn of a task that has several.
type Step struct {
	Name   string `json:"name"`
	Prompt string `json:"prompt,omitempty"`
	// Before the agent's turn, Files are laid, Setup (a shell command) runs in the
	// workdir as the agent's user, and Healthcheck must pass.
	Files       []File       `json:"files,omitempty"`
	Setup       string       `json:"setup,omitempty"`
	Healthcheck *Healthcheck `json:"healthcheck,omitempty"`
	// Agent lies over the task's.
	Agent         AgentTerms `json:"agent,omitzero"`
	Solution      string     `json:"solution,omitempty"`
	SolutionFiles []File     `json:"solution_files,omitempty"`
	// Score is complete in itself, with its limits and any of the task's tests.
	Score Score `json:"score"`
	// MinReward skips the later steps unless each named reward reaches its number.
	// The main one is named "reward".
	MinReward map[string]float64 `json:"min_reward,omitempty"`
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
	AgentModel   = "model"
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
	Model        *Model        `json:"model,omitempty"`
	// Untraced is the job's `trace: false`.
	Untraced bool          `json:"untraced,omitempty"`
	Programs *ProgramRules `json:"programs,omitempty"`
}

// Rollout is one attempt by the agent at one task.
type Rollout struct {
	JobID   string
	Index   int64 // dense within the job
	ID      string
	Attempt int64 // counts from 1; rises only after a farm fault
	// Generation counts the job's retries.
	Generation int64
	// Owner is the user of a farm who asked for it.
	Owner  string `json:"-"`
	Sample int64
	Seed   int64
	// GraderSeed is the same for all of a task's rollouts, and cannot be worked
	// out from anything that the agent sees.
	GraderSeed int64
	Task       *Task
	Agent      *Agent
	Completion string // the row's, when the agent is samples
	// Stored, if set, is graded in place of running Agent.
	Stored *StoredWork
	// TrustSolution lets a failure earn 0 even if the task's own solution fails too.
	TrustSolution bool `json:"-"`
}

// StoredWork is what an earlier rollout left, as its row has it. It is screened
// like any agent's work. A row that has an ExitCode but no Patch, from a scorer
// of files, did not keep enough to be graded again; nor does one of a task with Steps.
type StoredWork struct {
	Completion string
	// Patch is as in Result; empty means no changes.
	Patch []byte
}
