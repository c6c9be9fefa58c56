package livewire

// The statuses of a background process, beside those of a command.
const (
	Running = "running"
	Killed  = "killed"
)

// Base64 is the Encoding of output that may not be text.
const Base64 = "base64"

// ExecRequest is a command, given as Command or as Argv.
type ExecRequest struct {
	Command     string            `json:"command,omitempty"`
	Argv        []string          `json:"argv,omitempty"`
	Stdin       string            `json:"stdin,omitempty"`
	StdinBase64 []byte            `json:"stdin_base64,omitempty"`
	Cwd         string            `json:"cwd,omitempty"`
	Env         map[string]string `json:"env,omitempty"`
	User        string            `json:"user,omitempty"`
	Timeout     Seconds           `json:"timeout,omitempty"`
	Encoding    string            `json:"encoding,omitempty" enum:"text,base64"`
	MaxOutput   int64             `json:"max_output,omitempty"`
}

// ExecOutcome is how a command ended.
type ExecOutcome struct {
	Status    string  `json:"status"`
	ExitCode  int     `json:"exit_code"`
	Stdout    string  `json:"stdout"`
	Stderr    string  `json:"stderr"`
	Truncated bool    `json:"truncated"`
	WallMS    float64 `json:"wall_ms"`
	CPUMS     float64 `json:"cpu_ms"`
}

// ExecEvent is a line of a stream. At most one field is set.
type ExecEvent struct {
	Stdout string       `json:"stdout,omitempty"`
	Stderr string       `json:"stderr,omitempty"`
	Exit   *ExecOutcome `json:"exit,omitempty"`
	Error  *Failure     `json:"error,omitempty"`
}

// Process is a command in the background, with its output from some offsets on.
type Process struct {
	ID           string `json:"id"`
	Status       string `json:"status" enum:"running,exited,timeout,killed"`
	ExitCode     *int   `json:"exit_code"`
	Stdout       string `json:"stdout"`
	Stderr       string `json:"stderr"`
	StdoutOffset int64  `json:"stdout_offset"`
	StderrOffset int64  `json:"stderr_offset"`
}

// Directory lists one in a sandbox.
type Directory struct {
	Entries   []DirectoryEntry `json:"entries"`
	Truncated bool             `json:"truncated"`
}

// DirectoryEntry is a name in a Directory.
type DirectoryEntry struct {
	Name string `json:"name"`
	Type string `json:"type" enum:"file,directory,link,other"`
}
