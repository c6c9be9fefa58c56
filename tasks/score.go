package tasks

import (
	"slices"
	"time"
)

// The scorer types.
const (
	ScoreFunction = "function"
	ScoreStdio    = "stdio"
	ScoreAnswer   = "answer"
	ScoreScript   = "script"
	ScoreSuite    = "suite"
	// ScoreList is a weighted list of scorers, which are its Parts.
	ScoreList = "list"
)

// Where script and suite grade.
const (
	// SandboxClean, also spelled "", is a second fork that receives only the agent's changes.
	SandboxClean = "clean"
	// SandboxSame is the agent's own fork, with what it installed and left running.
	SandboxSame = "same"
)

// Score says how a task is graded. Defaults are filled in when the job is read.
type Score struct {
	Type     string        `json:"type"`
	CPUTime  time.Duration `json:"cpu_time"`
	WallTime time.Duration `json:"wall_time"`
	// Partial gives the share of tests that pass, in place of all or nothing.
	Partial bool `json:"partial,omitempty"`

	// Name and Weight belong to a part of a list.
	Parts  []Score `json:"parts,omitempty"`
	Name   string  `json:"name,omitempty"`
	Weight float64 `json:"weight,omitempty"`

	// EntryPoint names the function under test; Tests is Python that calls it.
	EntryPoint string `json:"entry_point,omitempty"`
	Tests      string `json:"tests,omitempty"`
	// Prelude is Python that comes before the completion (HumanEval's prompt).
	// The tests may use the helpers that it defines.
	Prelude string `json:"prelude,omitempty"`

	// Language is empty when the completion's fence, or else Python, decides.
	Language string `json:"language,omitempty"`
	Cases    []Case `json:"cases,omitempty"`
	Compare  string `json:"compare,omitempty"`
	Checker  string `json:"checker,omitempty"`
	// Tolerance is for stdio and answer.
	Tolerance float64 `json:"tolerance,omitempty"`

	Expected string `json:"expected,omitempty"`
	Extract  string `json:"extract,omitempty"`

	// Run is a shell command; Files are laid over the workdir just before it.
	Run        string `json:"run,omitempty"`
	Files      []File `json:"files,omitempty"`
	RewardFile string `json:"reward_file,omitempty"`
	Sandbox    string `json:"sandbox,omitempty"`
	// Paths are where the agent's changes are carried from; empty means the workdir.
	Paths   []string `json:"paths,omitempty"`
	Network Network  `json:"network,omitzero"`

	// User and Env are the grader's, over the environment's.
	User string            `json:"user,omitempty"`
	Env  map[string]string `json:"env,omitempty"`
	// Logs asks for Harbor's folders: /logs/agent, /logs/artifacts and /logs/verifier
	// exist and are open to all. The reward is /logs/verifier/reward.json, or else
	// reward.txt there, whatever the exit status. It replaces RewardFile.
	Logs bool `json:"logs,omitempty"`
	// Environment, if set, is a separate grader's own machine, complete with limits.
	// It receives neither the task's files nor the workdir: only all that is at
	// Paths, changed or not, and with Logs /logs/artifacts. Sandbox is not used.
	Environment *Environment `json:"environment,omitempty"`
	// Exclude leaves out of those what matches a pattern, by name or by path.
	Exclude []string `json:"exclude,omitempty"`
	// Collect runs in the agent's sandbox once the agent has ended. Failures are ignored.
	Collect []Hook `json:"collect,omitempty"`

	// Patch is a diff that adds the hidden tests. Parser names the runner whose log is read.
	Patch      string   `json:"patch,omitempty"`
	Parser     string   `json:"parser,omitempty"`
	FailToPass []string `json:"fail_to_pass,omitempty"`
	PassToPass []string `json:"pass_to_pass,omitempty"`
}

// Hook is a shell command. A zero WallTime means a minute.
type Hook struct {
	Command  string        `json:"command"`
	User     string        `json:"user,omitempty"`
	WallTime time.Duration `json:"wall_time,omitempty"`
}

// Case is one run of a program.
type Case struct {
	Input  string `json:"input"`
	Output string `json:"output"`
}

// HasSuite reports whether s or one of its parts is a suite, which takes a completion for a diff.
func (s Score) HasSuite() bool {
	return s.Type == ScoreSuite || slices.ContainsFunc(s.Parts, Score.HasSuite)
}

// InPlace reports whether the score is graded in the agent's own sandbox.
func (s Score) InPlace() bool { return s.Sandbox == SandboxSame && s.Environment == nil }
