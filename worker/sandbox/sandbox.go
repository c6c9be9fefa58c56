// Package sandbox is the contract between a worker and the runtimes that
// isolate untrusted code. Every runtime passes the suite in sandboxtest.
package sandbox

import (
	"context"
	"fmt"
	"io"
	"net"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

// Runtime makes snapshots. It is safe for concurrent use.
type Runtime interface {
	// Probe says whether the runtime works on this host. It needs no snapshot.
	Probe(ctx context.Context) Health
	// Snapshot returns the warm snapshot of spec, from the cache or newly built.
	// Two calls at once, from any processes, build it once.
	Snapshot(ctx context.Context, spec Spec) (Snapshot, error)
}

// Health is what Probe found.
type Health struct {
	Runtime   string          `json:"runtime"`
	Isolation tasks.Isolation `json:"isolation"`
	Emulated  bool            `json:"emulated"`
	// Problem is empty when the runtime works. Fix is a command that mends it.
	Problem string `json:"problem,omitempty"`
	Fix     string `json:"fix,omitempty"`
	// Notes name what is weaker here than the runtime can be elsewhere.
	Notes []string `json:"notes,omitempty"`
}

// Err returns the problem and its fix as an error, or nil.
func (h Health) Err() error {
	switch {
	case h.Problem == "":
		return nil
	case h.Fix == "":
		return fmt.Errorf("the %s runtime does not work here: %s", h.Runtime, h.Problem)
	}
	return fmt.Errorf("the %s runtime does not work here: %s; to mend it: %s", h.Runtime, h.Problem, h.Fix)
}

// Spec is everything that a snapshot depends on.
type Spec struct {
	Root    Root `json:"-"`
	Workdir string
	User    string
	Env     map[string]string
	Limits  tasks.Limits
	// Preload names Python modules to import before the snapshot.
	Preload []string
	// Programs maps a name to Python source; see process.Python.
	Programs map[string]string
}

// Root is a root filesystem.
type Root interface {
	// Digest identifies the content.
	Digest() string
	// WriteTar writes it as one tar: no whiteouts, each path once, parents first.
	WriteTar(ctx context.Context, w io.Writer) error
}

// BuildError is a failure that the environment's own definition causes, such
// as a preload that does not import. Trying again will not help.
type BuildError struct {
	Reason string
	// OnThisHost says that a host with other credentials might succeed.
	OnThisHost bool
}

func (e *BuildError) Error() string { return e.Reason }

// Snapshot is a warm sandbox, frozen. It is safe for concurrent use.
type Snapshot interface {
	Info() Info
	// Fork starts a sandbox that shares nothing writable with any other.
	// The context bounds only the start.
	Fork(ctx context.Context, options ForkOptions) (Sandbox, error)
	// Close lets the cache evict the snapshot, or removes a capture.
	// Destroy its forks first.
	Close() error
}

// Info describes a snapshot.
type Info struct {
	Digest   string
	Runtime  string
	Emulated bool
	// CPUScale is how many times slower than the host a fork computes.
	CPUScale float64
	// Python reports whether the snapshot holds a warm interpreter.
	Python  bool
	Workdir string
	// UID and GID are those of the environment's user.
	UID, GID int
	// SingleUser says that the host can map no user but root into a fork.
	SingleUser bool
	// FilesInMemory says that what a fork writes is held in memory.
	FilesInMemory bool
	// CapturesMemory says that a capture carries memory and running processes
	// as well as files.
	CapturesMemory bool
	// Size is the number of bytes that a capture holds on the host's disk.
	// It is 0 for a snapshot that is no capture.
	Size int64
}

// ForkOptions tune one fork.
type ForkOptions struct {
	// Light says that the fork will write few files, so a runtime may keep
	// them in memory where that is faster.
	Light bool
	// Bare says that the fork's only use is one Exec of a warm program that could have been started
	// ahead (see process.Python), with KeepBackground and an input that can be read to its end.
	Bare bool
	// OnDemand passes over a fork that was started ahead, and starts none.
	OnDemand bool
	// Live says that the fork may be captured. Forks of a capture always may.
	Live bool
}

// Sandbox is one running fork. It is safe for concurrent use. Whatever it
// returns is hostile. Its errors wrap process.ErrBroken or process.ErrRefused
// when the code inside may be to blame; any other error is the farm's.
type Sandbox interface {
	// Exec runs a command to its end. A command that fails is no error.
	// Ending the context kills the command's whole process tree.
	Exec(ctx context.Context, command process.Command) (process.Exit, error)
	// Put unpacks a tar at the root, with its owners, modes and OCI whiteouts.
	// Each entry replaces what is at its path, a link included, except that a
	// directory is merged into a directory or a link to one. Missing parents
	// are made, with the entry's owner.
	Put(ctx context.Context, tar io.Reader) error
	// Get writes a tar of the absolute paths, recursively, leaving out missing
	// ones. It follows no link at or below a path. Names have no leading slash.
	// Past limit bytes it fails with process.ErrTooLarge.
	Get(ctx context.Context, paths []string, limit int64, tar io.Writer) error
	// Changes is like Get, but writes only what differs from the snapshot,
	// including what Put wrote, with OCI whiteouts for what was deleted.
	Changes(ctx context.Context, paths []string, limit int64, tar io.Writer) error
	// Shield returns a view of the sandbox in which the absolute dirs are new,
	// empty and open to all. Processes that were not started through the view
	// can neither see those folders nor look into the view's processes. All else
	// is shared. The view runs no warm Python, and ends with the sandbox.
	Shield(ctx context.Context, dirs []string) (Sandbox, error)
	// Listen returns the connections that programs inside make to a port on
	// their loopback. The listener ends with the sandbox.
	Listen(ctx context.Context, port int) (net.Listener, error)
	// Destroy ends every process and frees all that the sandbox held. It may be
	// called again, and while other calls are under way.
	Destroy() error
}
