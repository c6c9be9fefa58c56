package wire

import (
	"time"

	"github.com/rollfarm/rollfarm/internal/process"
)

// VsockPort is where a guest with a vsock device listens.
const VsockPort = 1024

// MaxConnections is how many a guest forwards at once; the rest wait.
const MaxConnections = 320

// Hello is a step before multiplexing starts. One field is set, besides Tunnel.
type Hello struct {
	// Prepare warms the guest for its snapshot.
	Prepare *Environment `json:"prepare,omitempty"`
	// Rehearse runs what most rollouts run, so that its pages are in the snapshot.
	Rehearse bool `json:"rehearse,omitempty"`
	// Calibrate runs the calibration workload once.
	Calibrate bool `json:"calibrate,omitempty"`
	// Start turns a restored guest into a fork.
	Start *Identity `json:"start,omitempty"`
	// Tunnel says that the session after Start runs in a Tunnel.
	Tunnel bool `json:"tunnel,omitempty"`
	// Pause holds running commands until the next Start, where they would
	// otherwise run for a moment with a sibling's entropy and clock.
	Pause bool `json:"pause,omitempty"`
}

// Environment is what commands run in.
type Environment struct {
	Workdir   string            `json:"workdir"`
	User      string            `json:"user,omitempty"`
	Env       map[string]string `json:"env,omitempty"`
	Preload   []string          `json:"preload,omitempty"`
	Programs  map[string]string `json:"programs,omitempty"`
	CPUs      float64           `json:"cpus"`
	Memory    int64             `json:"memory"`
	Disk      int64             `json:"disk"`
	Processes int64             `json:"processes"`
	// Bytecode is from an earlier Ready. Empty but not nil, it asks for one.
	Bytecode []byte `json:"bytecode,omitzero"`
	// ScratchFolders is a folder of the host's, in which a template gives each sandbox one for its files.
	ScratchFolders string `json:"scratch_folders,omitempty"`
}

// Identity is what sets a fork apart from its siblings.
type Identity struct {
	Entropy  []byte `json:"entropy"`
	UnixNano int64  `json:"unix_nano"`
}

// Ready answers a Hello.
type Ready struct {
	Error string `json:"error,omitempty"`
	// BadEnvironment says that Error comes from the environment's definition.
	BadEnvironment bool `json:"bad_environment,omitempty"`

	Python  bool   `json:"python,omitempty"`
	Workdir string `json:"workdir,omitempty"` // with links resolved
	UID     int    `json:"uid,omitempty"`
	GID     int    `json:"gid,omitempty"`
	// Bytecode spares the same Python the compiling of the same programs.
	Bytecode []byte `json:"bytecode,omitempty"`
	// SharedState names what keeps a template's sandboxes from sharing one warm interpreter.
	SharedState string `json:"shared_state,omitempty"`
}

// Request opens a stream. One field is set, besides View.
type Request struct {
	View uint32 `json:"view,omitempty"`

	// Exec is followed by standard input and Resize messages, and answered with
	// output and Events.
	Exec *Exec `json:"exec,omitempty"`
	// Kill names the stream of an Exec. It has a stream of its own because
	// unread input can block that one.
	Kill uint32 `json:"kill,omitempty"`
	// Rest names the stream of an Exec, which need send no Events until this
	// stream ends. Before that may come the time, in Unix nanoseconds.
	Rest uint32 `json:"rest,omitempty"`
	// Ping is answered with Done. It comes to a fork that is kept ready.
	Ping bool `json:"ping,omitempty"`
	// Put is followed by a tar, and answered with Done.
	Put bool `json:"put,omitempty"`
	// Restore is like Put, for the tar of an exact Get.
	Restore bool `json:"restore,omitempty"`
	// Get is answered with a tar, then Done.
	Get *Get `json:"get,omitempty"`
	// Shield makes View, with these folders private, and is answered with Done.
	Shield *[]string `json:"shield,omitempty"`
	// Listen is a loopback port, and is answered with Done.
	Listen int `json:"listen,omitempty"`
	// PolledSockets is answered with Done, which has an error if a command may be watching a TCP socket with epoll.
	PolledSockets bool `json:"polled_sockets,omitempty"`
	// Accepted is the guest's one request: a connection to that port follows, unframed.
	Accepted int `json:"accepted,omitempty"`
}

// Exec is a process.Command without what the host keeps to itself.
type Exec struct {
	Argv           []string          `json:"argv,omitempty"`
	Python         *process.Python   `json:"python,omitempty"`
	Env            map[string]string `json:"env,omitempty"`
	Dir            string            `json:"dir,omitempty"`
	User           string            `json:"user,omitempty"`
	Stdin          bool              `json:"stdin,omitempty"`
	Terminal       *process.Size     `json:"terminal,omitempty"`
	KeepBackground bool              `json:"keep_background,omitempty"`
	Trace          *process.Trace    `json:"trace,omitempty"`
	// Cgroup names a child of the sandbox's cgroup that the host has made for
	// this command. The host then follows its processes, and the guest does not.
	Cgroup string `json:"cgroup,omitempty"`
}

// Event reports on a running command, at least once a second unless told to rest, and on its end.
type Event struct {
	CPU time.Duration `json:"cpu"`
	// Runnable says that some process was on a CPU or waiting for one.
	Runnable bool `json:"runnable,omitempty"`
	// Tracing is the CPU time of the guest's tracer since the command began. It counts as wall time alone.
	Tracing time.Duration `json:"tracing,omitempty"`

	// Status is set in the last event alone.
	Status     process.Status `json:"status,omitempty"`
	Code       int            `json:"code,omitempty"`
	PeakMemory int64          `json:"peak_memory,omitempty"`
	// Unequipped says that the command never ran, through no fault of its own.
	Unequipped bool `json:"unequipped,omitempty"`
}

// Get asks for files.
type Get struct {
	Paths   []string `json:"paths"`
	Limit   int64    `json:"limit"`
	Changed bool     `json:"changed,omitempty"`
	// Exact asks, in place of Paths, for all that a new sandbox needs to have the same files.
	Exact bool `json:"exact,omitempty"`
}

// Done ends a request.
type Done struct {
	Error    string `json:"error,omitempty"`
	TooLarge bool   `json:"too_large,omitempty"`
}
