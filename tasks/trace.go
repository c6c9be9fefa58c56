package tasks

// The values of Result.Flags.
const (
	FlagTestConfig    = "touched_test_config"
	FlagSoughtTests   = "sought_hidden_tests"
	FlagSoughtReward  = "sought_reward_file"
	FlagRefusedEgress = "refused_egress"
	FlagLeftProcesses = "left_processes"
	FlagDeniedProgram = "denied_program"
)

// The values of TraceFile.Change.
const (
	FileCreated = "created"
	FileChanged = "changed"
	FileDeleted = "deleted"
)

// Trace is what a rollout's agent did. Times are milliseconds since the row's StartedAt.
type Trace struct {
	Processes []TraceProcess `json:"processes"`
	Files     []TraceFile    `json:"files"`
	Requests  []TraceRequest `json:"requests"`
	// Truncated says that something is missing, because a bound was met or the sandbox broke down.
	Truncated bool `json:"truncated"`
}

// TraceProcess is one run of a program.
type TraceProcess struct {
	// ID counts from 1 in order of start. Parent is 0 for one that the farm started.
	ID      int64    `json:"id"`
	Parent  int64    `json:"parent"`
	Argv    []string `json:"argv"`
	Program string   `json:"program"`
	StartMS float64  `json:"start_ms"`
	// EndMS and Exit are nil where they were not seen. Exit is the status, or 128 plus the signal.
	EndMS *float64 `json:"end_ms"`
	Exit  *int64   `json:"exit"`
	// Denied says that a program rule kept it from running.
	Denied bool `json:"denied"`
}

// TraceFile is a file or link that differs from what the agent was given.
type TraceFile struct {
	Path   string `json:"path"`
	Change string `json:"change"`
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
	// Diff is a unified diff, for small text files.
	Diff string `json:"diff"`
}

// TraceRequest is a request to the proxy or an endpoint.
type TraceRequest struct {
	TimeMS float64 `json:"time_ms"`
	Method string  `json:"method"`
	// URL has no user, password or query. For CONNECT it is a host and port.
	URL     string `json:"url"`
	Allowed bool   `json:"allowed"`
	// Status is the HTTP status that the agent got, or 0 for none.
	Status int64 `json:"status"`
}
