// Package lanewire is what a server asks of a worker for a caller who is waiting.
// A worker answers 200, or else with a line of text that says why not.
package lanewire

import (
	"net/http"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// The paths carry the version of the messages.
const (
	// ScorePath takes an Item on one line, its completion, and its task as JSON. It answers with a tasks.Result.
	ScorePath = "/lane/v1/score"
	// RunPath takes a Program, and answers with an Outcome.
	RunPath = "/lane/v1/run"
)

// Any other failure is a fault of the farm.
const (
	// StatusNeedsTask asks for a task that was left out.
	StatusNeedsTask = http.StatusPreconditionFailed
	// StatusDraining says that nothing was tried.
	StatusDraining = http.StatusServiceUnavailable
)

// Depth is how many items a worker runs at once for each of its slots, when most are slow.
// With three slots a core, the CPU time that each gets stays well within what a sandbox's clock allows for.
const Depth = 5

// Scope is for whom images are resolved and built, as if it were a job.
type Scope struct {
	ID         string `json:"id"`
	Generation int64  `json:"generation"`
	Owner      string `json:"owner,omitempty"`
}

// Item is one completion to grade.
type Item struct {
	Scope      Scope `json:"scope"`
	Sample     int64 `json:"sample"`
	Seed       int64 `json:"seed"`
	GraderSeed int64 `json:"grader_seed"`
	// Completion counts its bytes.
	Completion int64 `json:"completion"`
	// Task is a digest. The task itself may be left out, in case the worker remembers it.
	Task string `json:"task"`
}

// Program is code to run once.
type Program struct {
	Scope       Scope             `json:"scope"`
	Environment tasks.Environment `json:"environment"`
	Language    string            `json:"language"`
	Code        string            `json:"code"`
	Stdin       string            `json:"stdin,omitempty"`
	Files       map[string][]byte `json:"files,omitempty"`
	Fetch       []string          `json:"fetch,omitempty"`
	CompileTime time.Duration     `json:"compile_time"`
	RunTime     time.Duration     `json:"run_time"`
	// Memory is in bytes. Zero leaves only the environment's limit.
	Memory int64 `json:"memory,omitempty"`
}

// Languages are SandboxFusion's names.
var Languages = []string{
	"python", "python2", "python_gpu", "pytest", "bash", "cpp", "gtest", "cuda", "go", "go_test", "java", "junit", "nodejs", "js",
	"typescript", "ts", "jest", "react", "php", "csharp", "sql", "rust", "lua", "R", "perl", "D_ut", "ruby", "scala", "julia",
	"kotlin_script", "verilog", "lean", "swift", "racket",
}

// The values of Outcome.Status.
const (
	Success      = "Success"
	Failed       = "Failed"
	SandboxError = "SandboxError"
)

// The values of Stage.Status.
const (
	Finished          = "Finished"
	TimeLimitExceeded = "TimeLimitExceeded"
)

// Outcome is how a Program ended, in SandboxFusion's form.
type Outcome struct {
	Status  string            `json:"status" enum:"Success,Failed,SandboxError"`
	Message string            `json:"message"`
	Compile *Stage            `json:"compile_result"`
	Run     *Stage            `json:"run_result"`
	Worker  string            `json:"executor_pod_name"`
	Files   map[string][]byte `json:"files"`
}

// Stage is the compiler's run, or the program's.
type Stage struct {
	Status  string  `json:"status" enum:"Finished,TimeLimitExceeded"`
	Seconds float64 `json:"execution_time"`
	Code    *int    `json:"return_code"`
	Stdout  string  `json:"stdout"`
	Stderr  string  `json:"stderr"`
}
