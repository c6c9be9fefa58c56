package process

import "time"

// Trace asks a sandbox to follow a command and all that it starts. A command
// that has a Trace, but neither Argv nor Python, runs nothing and only reports.
type Trace struct {
	// Completion says that the command runs a completion for a grader. Of the
	// files, only those of the user nobody are then reported.
	Completion bool `json:"completion,omitempty"`
	// FirstChild follows only the first process that the command forks, and what that starts.
	FirstChild bool `json:"first_child,omitempty"`
	// Files reports what has changed since the first traced command after the last such report.
	Files bool `json:"files,omitempty"`
	// Allow and Deny hold SHA-256 digests of executables, in hex. With either, no warm Python is used.
	Allow []string `json:"allow,omitempty"`
	Deny  []string `json:"deny,omitempty"`
}

// HasRules reports whether some program may be denied. It accepts nil.
func (t *Trace) HasRules() bool { return t != nil && len(t.Allow)+len(t.Deny) > 0 }

// Report is what a sandbox has seen since its last report. It is hostile.
type Report struct {
	// Now is the time of the report, on the clock of the Runs.
	Now       time.Duration `json:"now"`
	Runs      []Run         `json:"runs,omitempty"`
	Files     []Change      `json:"files,omitempty"`
	Truncated bool          `json:"truncated,omitempty"`
	// Unfollowed says that the kernel would not let the command be followed.
	// One with rules has then not run.
	Unfollowed bool `json:"unfollowed,omitempty"`
	// Outside is set for a command that the host has followed.
	Outside Outside `json:"outside,omitzero"`
}

// Outside is what a tracer on the host cannot see of a command.
type Outside struct {
	// Python is the warm interpreter's path, if the command began as a fork of it.
	Python string `json:"python,omitempty"`
	// Ended is when the command ended, by CLOCK_MONOTONIC. It is zero if it was killed.
	Ended time.Duration `json:"ended,omitempty"`
}

// Run is one program in one process. It is reported again whenever more is known.
type Run struct {
	ID      int           `json:"id"`
	Parent  int           `json:"parent,omitempty"`
	Argv    []string      `json:"argv,omitempty"`
	Program string        `json:"program,omitempty"`
	Start   time.Duration `json:"start"`
	// End is zero until it is seen. Code counts only if the process has Exited.
	End    time.Duration `json:"end,omitempty"`
	Exited bool          `json:"exited,omitempty"`
	Code   int           `json:"code,omitempty"`
	Denied bool          `json:"denied,omitempty"`
	// Left says that it outlived its command.
	Left bool `json:"left,omitempty"`
}

// Change is a file or link that is not as it was.
type Change struct {
	Path    string `json:"path"`
	Existed bool   `json:"existed,omitempty"`
	Exists  bool   `json:"exists,omitempty"`
	Size    int64  `json:"size,omitempty"`
	SHA256  string `json:"sha256,omitempty"`
	// Before and After are both empty unless both are small texts.
	Before string `json:"before,omitempty"`
	After  string `json:"after,omitempty"`
}
