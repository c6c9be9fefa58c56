// Package process describes a command to run in a sandbox and how it ended.
// Scorers, agents and runtimes all speak in these terms.
package process

import (
	"errors"
	"io"
	"time"
)

// ErrBroken means that the inside of a sandbox died, hung or broke the
// protocol, which the code in it may have caused. A failure that such code
// cannot cause, like a VMM killed from outside, never wraps it.
var ErrBroken = errors.New("the sandbox broke down")

// ErrRefused means that a live sandbox could not do as asked because of the
// state of its files: a full disk, say, or a loop of links.
var ErrRefused = errors.New("the sandbox refused")

// ErrTooLarge means that files coming out of a sandbox passed the caller's bound.
var ErrTooLarge = errors.New("too large to carry out of the sandbox")

// MaxArgument is the most bytes that Linux allows in one argument or variable.
const MaxArgument = 128<<10 - 1

// Command is a program to run. It has the environment's user, workdir and
// variables unless it says otherwise.
type Command struct {
	// Argv is looked up on PATH. A missing program exits with 127 and one that
	// cannot be run with 126, as in a shell. The script of `sh -c` may be longer than MaxArgument.
	Argv []string
	// Python runs in a fork of the warm interpreter instead. Where there is no
	// warm interpreter, Argv runs, and without Argv the command exits with 127.
	Python *Python
	Env    map[string]string
	Dir    string
	User   string // name or uid, with an optional ":group"

	// Stdin may be nil. Exec does not wait for it to be read to its end.
	Stdin io.Reader
	// Stdout and Stderr may be nil, or the same writer. They are written from
	// one goroutine, and never after Exec returns.
	Stdout, Stderr io.Writer
	// Terminal gives the command a pseudo-terminal, whose output goes to Stdout.
	Terminal *Terminal

	// CPUTime counts the whole process tree. WallTime leaves out time spent
	// waiting for a host CPU. Both are in the seconds of a native machine:
	// the sandbox allows for emulation. Zero means no limit.
	CPUTime, WallTime time.Duration
	// Paused, if set, is asked now and then; while it says true, WallTime stands still.
	Paused func() bool
	// Output bounds each stream, in bytes. Zero means no limit.
	Output int64
	// KeepBackground lets processes that the command started outlive it,
	// unless a limit or the context ended it.
	KeepBackground bool
	// Trace may be nil.
	Trace *Trace
}

// Python is work for the warm interpreter.
type Python struct {
	// Program names a module that was loaded before the snapshot. Its
	// main(leave, fork) is called with Args in sys.argv[1:], calls leave(status) to end,
	// and may use fork for os.fork. Its prepare(), if any, may be called before. Run as user "0" with no Args, Env or Dir, it may have been started
	// before the snapshot too: until it has read its input it must change
	// nothing and draw nothing at random, and Seed does not apply. Meanwhile
	// a SIGWINCH says that the input may come soon.
	// When it is empty, Args are python's own: a script, "-c" or "-m", and the rest.
	Program string `json:"program,omitempty"`
	// Interpreter is how the caller would have named python, for example
	// "python3". If that is not the warm interpreter, Argv runs instead.
	Interpreter string   `json:"interpreter,omitempty"`
	Args        []string `json:"args,omitempty"`
	// Seed seeds random, and numpy and torch where they are preloaded.
	Seed int64 `json:"seed"`
}

// Terminal is a pseudo-terminal's first size, and its later ones.
type Terminal struct {
	Size   Size
	Resize <-chan Size
}

// Size is measured in characters.
type Size struct {
	Rows uint16 `json:"rows"`
	Cols uint16 `json:"cols"`
}

// Status is how a command ended. The values appear in results.
type Status string

// Memory, processes and disk give their status only to a command that failed
// after meeting the limit; one that recovers and exits with 0 has Exited.
const (
	Exited       Status = "exited"
	Timeout      Status = "timeout"
	MemoryLimit  Status = "memory_limit"
	OutputLimit  Status = "output_limit"
	ProcessLimit Status = "process_limit"
	DiskLimit    Status = "disk_limit"
)

// Exit is the end of a command.
type Exit struct {
	Status Status
	// Code is the exit status, or 128 plus the signal.
	Code int
	// CPU is as measured, so it includes the cost of emulation.
	CPU        time.Duration
	PeakMemory int64
	// Wall is what counted toward WallTime.
	Wall time.Duration
	// Report answers a Trace. It is nil if the sandbox gave none that can be read.
	Report *Report
}
