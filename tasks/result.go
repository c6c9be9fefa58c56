package tasks

import "time"

// The values of Result.Status.
const (
	StatusScored    = "scored"
	StatusError     = "error"
	StatusCancelled = "cancelled"
)

// The verdicts of a grader that ran to its end. A grader that a limit ended
// gives that limit's name instead, such as "timeout".
const (
	VerdictPassed = "passed"
	VerdictFailed = "failed"
)

// Result is a rollout's one row. Reward and Passed are nil unless it was scored.
type Result struct {
	JobID     string `json:"job_id"`
	RolloutID string `json:"rollout_id"`
	TaskID    string `json:"task_id"`
	Sample    int64  `json:"sample"`
	Attempt   int64  `json:"attempt"`
	Seed      int64  `json:"seed"`

	Status      string   `json:"status"`
	Reward      *float64 `json:"reward"`
	Passed      *bool    `json:"passed"`
	Verdict     string   `json:"verdict"`
	AgentStatus string   `json:"agent_status"`
	Error       string   `json:"error"`

	Completion string `json:"completion"`
	Stdout     string `json:"stdout"`
	Stderr     string `json:"stderr"`
	Truncated  bool   `json:"truncated"`
	ExitCode   *int64 `json:"exit_code"` // nil when the agent ran no process

	// Patch is a tar of the agent's changes, with OCI whiteouts for deletions.
	// It is nil when the scorer needs none or it was too large to keep.
	Patch        []byte     `json:"patch"`
	Artifacts    []Artifact `json:"artifacts"`
	GraderOutput string     `json:"grader_output"`
	Metadata     string     `json:"metadata"`
	Tests        []Test     `json:"tests"`
	Metrics      []Metric   `json:"metrics"`

	Runtime  string  `json:"runtime"`
	Emulated bool    `json:"emulated"`
	CPUScale float64 `json:"cpu_scale"`
	Snapshot string  `json:"snapshot"`
	Worker   string  `json:"worker"`

	StartedAt  time.Time `json:"started_at"`
	QueueMS    float64   `json:"queue_ms"`
	ForkMS     float64   `json:"fork_ms"`
	AgentMS    float64   `json:"agent_ms"`
	ScoreMS    float64   `json:"score_ms"`
	CPUMS      float64   `json:"cpu_ms"`
	PeakMemory int64     `json:"peak_memory"`

	// These count a model's replies, and the tokens of all its requests where the server tells.
	Turns            *int64 `json:"turns"`
	PromptTokens     *int64 `json:"prompt_tokens"`
	CompletionTokens *int64 `json:"completion_tokens"`

	// Flags are drawn from the trace, and sorted.
	Flags []string `json:"flags"`

	// What follows is no column, but goes to a side table.
	Transcript *Transcript `json:"transcript,omitempty" table:"_transcripts"`
	Trace      *Trace      `json:"trace,omitempty" table:"_traces"`
	Recording  *Recording  `json:"recording,omitempty" table:"_replies"`
}

// Artifact is a file that the job asked to keep.
type Artifact struct {
	Path string `json:"path"`
	Data []byte `json:"data"`
}

// Test is the outcome of one test.
type Test struct {
	Name    string `json:"name"`
	Status  string `json:"status"` // passed, failed, error or skipped
	Message string `json:"message"`
}

// Metric is a named sub-reward.
type Metric struct {
	Name  string  `json:"name"`
	Value float64 `json:"value"`
}

// NewResult returns a row that holds only what identifies r. Every row of a model has a transcript, if only an empty one.
func NewResult(r Rollout) Result {
	row := Result{
		JobID: r.JobID, RolloutID: r.ID, TaskID: r.Task.ID, Metadata: r.Task.Metadata,
		Sample: r.Sample, Attempt: r.Attempt, Seed: r.Seed,
	}
	if r.Agent != nil && r.Agent.Model != nil {
		row.Transcript = &Transcript{Model: r.Agent.Model.Name}
	}
	return row
}
