package datasets

import (
	"bytes"
	"encoding/json"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

// row is the Parquet schema of a result. An optional field is null at its zero
// value, so those whose zero means something are pointers.
type row struct {
	JobID     string `parquet:"job_id,dict"`
	RolloutID string `parquet:"rollout_id"`
	TaskID    string `parquet:"task_id"`
	Sample    int64  `parquet:"sample"`
	Attempt   int64  `parquet:"attempt"`
	Seed      int64  `parquet:"seed"`

	Status      string   `parquet:"status,dict"`
	Reward      *float64 `parquet:"reward,optional"`
	Passed      *bool    `parquet:"passed,optional"`
	Verdict     string   `parquet:"verdict,optional"`
	AgentStatus string   `parquet:"agent_status,optional"`
	Error       string   `parquet:"error,optional"`

	Completion string `parquet:"completion"`
	Stdout     string `parquet:"stdout"`
	Stderr     string `parquet:"stderr"`
	Truncated  bool   `parquet:"truncated"`
	ExitCode   *int64 `parquet:"exit_code,optional"`

	Patch        []byte        `parquet:"patch,optional"`
	Artifacts    []artifactRow `parquet:"artifacts,list"`
	GraderOutput string        `parquet:"grader_output"`
	Metadata     string        `parquet:"metadata"`
	Tests        []testRow     `parquet:"tests,list"`
	Metrics      []metricRow   `parquet:"metrics,list"`

	Runtime  string  `parquet:"runtime,dict"`
	Emulated bool    `parquet:"emulated"`
	CPUScale float64 `parquet:"cpu_scale"`
	Snapshot string  `parquet:"snapshot,dict"`
	Worker   string  `parquet:"worker,dict"`

	StartedAt  int64   `parquet:"started_at,optional,timestamp(microsecond)"`
	QueueMS    float64 `parquet:"queue_ms"`
	ForkMS     float64 `parquet:"fork_ms"`
	AgentMS    float64 `parquet:"agent_ms"`
	ScoreMS    float64 `parquet:"score_ms"`
	CPUMS      float64 `parquet:"cpu_ms"`
	PeakMemory int64   `parquet:"peak_memory"`

	Turns            *int64 `parquet:"turns,optional"`
	PromptTokens     *int64 `parquet:"prompt_tokens,optional"`
	CompletionTokens *int64 `parquet:"completion_tokens,optional"`

	Flags []string `parquet:"flags,list"`
}

// rewardRow is the part of row that statistics need.
type rewardRow struct {
	JobID       string      `parquet:"job_id,dict"`
	RolloutID   string      `parquet:"rollout_id"`
	TaskID      string      `parquet:"task_id"`
	Sample      int64       `parquet:"sample"`
	Status      string      `parquet:"status,dict"`
	Reward      *float64    `parquet:"reward,optional"`
	Passed      *bool       `parquet:"passed,optional"`
	Verdict     string      `parquet:"verdict,optional"`
	AgentStatus string      `parquet:"agent_status,optional"`
	Error       string      `parquet:"error,optional"`
	Metrics     []metricRow `parquet:"metrics,list"`
	Worker      string      `parquet:"worker,dict"`
}

func (r *rewardRow) result() tasks.Result {
	out := tasks.Result{
		JobID: r.JobID, RolloutID: r.RolloutID, TaskID: r.TaskID, Sample: r.Sample, Status: r.Status,
		Reward: r.Reward, Passed: r.Passed, Verdict: r.Verdict, AgentStatus: r.AgentStatus, Error: r.Error, Worker: r.Worker,
	}
	for _, m := range r.Metrics {
		out.Metrics = append(out.Metrics, tasks.Metric(m))
	}
	return out
}

type artifactRow struct {
	Path string `parquet:"path"`
	Data []byte `parquet:"data"`
}

type testRow struct {
	Name    string `parquet:"name"`
	Status  string `parquet:"status"`
	Message string `parquet:"message"`
}

type metricRow struct {
	Name  string  `parquet:"name"`
	Value float64 `parquet:"value"`
}

// toRow also returns roughly how many bytes the row takes before compression.
func toRow(r tasks.Result) (row, int) {
	size := 256 + len(r.Patch)
	text := func(s string) string {
		size += len(s)
		return validText(s)
	}
	out := row{
		JobID: text(r.JobID), RolloutID: text(r.RolloutID), TaskID: text(r.TaskID),
		Sample: r.Sample, Attempt: r.Attempt, Seed: r.Seed,
		Status: text(r.Status), Reward: r.Reward, Passed: r.Passed,
		Verdict: text(r.Verdict), AgentStatus: text(r.AgentStatus), Error: text(r.Error),
		Completion: text(r.Completion), Stdout: text(r.Stdout), Stderr: text(r.Stderr),
		Truncated: r.Truncated, ExitCode: r.ExitCode,
		Patch: r.Patch, GraderOutput: text(r.GraderOutput), Metadata: validJSON(text(r.Metadata)),
		Runtime: text(r.Runtime), Emulated: r.Emulated, CPUScale: r.CPUScale,
		Snapshot: text(r.Snapshot), Worker: text(r.Worker),
		QueueMS: r.QueueMS, ForkMS: r.ForkMS, AgentMS: r.AgentMS, ScoreMS: r.ScoreMS,
		CPUMS: r.CPUMS, PeakMemory: r.PeakMemory,
		Turns: r.Turns, PromptTokens: r.PromptTokens, CompletionTokens: r.CompletionTokens,
	}
	if !r.StartedAt.IsZero() {
		out.StartedAt = r.StartedAt.UnixMicro()
	}
	for _, a := range r.Artifacts {
		size += len(a.Data)
		out.Artifacts = append(out.Artifacts, artifactRow{text(a.Path), a.Data})
	}
	for _, t := range r.Tests {
		out.Tests = append(out.Tests, testRow{text(t.Name), text(t.Status), text(t.Message)})
	}
	for _, m := range r.Metrics {
		out.Metrics = append(out.Metrics, metricRow{text(m.Name), m.Value})
	}
	for _, flag := range r.Flags {
		out.Flags = append(out.Flags, text(flag))
	}
	return out, size
}

// result copies the byte slices, which the Parquet reader may use again.
func (r *row) result() tasks.Result {
	out := tasks.Result{
		JobID: r.JobID, RolloutID: r.RolloutID, TaskID: r.TaskID,
		Sample: r.Sample, Attempt: r.Attempt, Seed: r.Seed,
		Status: r.Status, Reward: r.Reward, Passed: r.Passed,
		Verdict: r.Verdict, AgentStatus: r.AgentStatus, Error: r.Error,
		Completion: r.Completion, Stdout: r.Stdout, Stderr: r.Stderr,
		Truncated: r.Truncated, ExitCode: r.ExitCode,
		Patch: bytes.Clone(r.Patch), GraderOutput: r.GraderOutput, Metadata: r.Metadata,
		Runtime: r.Runtime, Emulated: r.Emulated, CPUScale: r.CPUScale,
		Snapshot: r.Snapshot, Worker: r.Worker,
		QueueMS: r.QueueMS, ForkMS: r.ForkMS, AgentMS: r.AgentMS, ScoreMS: r.ScoreMS,
		CPUMS: r.CPUMS, PeakMemory: r.PeakMemory,
		Turns: r.Turns, PromptTokens: r.PromptTokens, CompletionTokens: r.CompletionTokens,
	}
	out.Flags = append(out.Flags, r.Flags...)
	if r.StartedAt != 0 {
		out.StartedAt = time.UnixMicro(r.StartedAt).UTC()
	}
	for _, a := range r.Artifacts {
		out.Artifacts = append(out.Artifacts, tasks.Artifact{Path: a.Path, Data: bytes.Clone(a.Data)})
	}
	for _, t := range r.Tests {
		out.Tests = append(out.Tests, tasks.Test(t))
	}
	for _, m := range r.Metrics {
		out.Metrics = append(out.Metrics, tasks.Metric(m))
	}
	return out
}

// validText is needed because DuckDB refuses a whole file for one bad byte.
func validText(s string) string { return strings.ToValidUTF8(s, "\uFFFD") }

// validJSON keeps text that is not JSON under the key "raw".
func validJSON(s string) string {
	if s == "" {
		return "{}"
	}
	if json.Valid([]byte(s)) {
		return s
	}
	wrapped, _ := json.Marshal(map[string]string{"raw": s}) // a map of strings always encodes
	return string(wrapped)
}
