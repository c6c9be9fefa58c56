package tasks

// Isolation is a rung of the ladder.
type Isolation string

// The rungs, weakest first.
const (
	IsolationNamespace Isolation = "namespace"
	IsolationGVisor    Isolation = "gvisor"
	IsolationMicroVM   Isolation = "microvm"
)

var rung = map[Isolation]int{IsolationNamespace: 1, IsolationGVisor: 2, IsolationMicroVM: 3}

// Satisfies reports whether i is at least as strong as floor.
func (i Isolation) Satisfies(floor Isolation) bool { return rung[i] >= rung[floor] }

// Environment is the machine that a task runs on.
type Environment struct {
	Image   Image    `json:"image,omitzero"`
	Setup   []string `json:"setup,omitempty"`
	Preload []string `json:"preload,omitempty"`
	// Workdir and User are empty when the image's apply; Env adds to the image's.
	Workdir   string            `json:"workdir,omitempty"`
	User      string            `json:"user,omitempty"`
	Env       map[string]string `json:"env,omitempty"`
	Isolation Isolation         `json:"isolation"`
	Limits    Limits            `json:"limits"`
	Network   Network           `json:"network,omitzero"`
	// Harness is the agent's image, to be placed at /agent. A worker sets it
	// for the agent's fork alone.
	Harness *Image `json:"harness,omitempty"`
}

// Image names a root filesystem. At most one source is set; none means the
// default Debian image. Local sources are stored when the job is read, so a
// worker needs only their digests.
type Image struct {
	// Ref is a registry reference, such as python:3.12-slim.
	Ref string `json:"ref,omitempty"`
	// Debian is a suite; Packages come on top of the default image's.
	Debian   string   `json:"debian,omitempty"`
	Packages []string `json:"packages,omitempty"`
	// Archive is the blob of a `docker save` or OCI archive.
	Archive string `json:"archive,omitempty"`
	// Dir is the blob of a tar of a root directory.
	Dir string `json:"dir,omitempty"`
	// Dockerfile is the file's text; Context is the blob of a tar of its folder.
	Dockerfile string            `json:"dockerfile,omitempty"`
	Context    string            `json:"context,omitempty"`
	Args       map[string]string `json:"args,omitempty"`
	Target     string            `json:"target,omitempty"`
}

// Limits bound one sandbox. Sizes are in bytes.
type Limits struct {
	CPUs      float64 `json:"cpus"`
	Memory    int64   `json:"memory"`
	Disk      int64   `json:"disk"`
	DiskRate  int64   `json:"disk_rate,omitempty"` // per second; zero: no limit
	Processes int64   `json:"processes"`
	Output    int64   `json:"output"`  // per stream
	Changes   int64   `json:"changes"` // what may be carried to the grading fork
}

// DefaultLimits returns the limits of a job that names none.
func DefaultLimits() Limits {
	return Limits{CPUs: 1, Memory: 1 << 30, Disk: 4 << 30, Processes: 512, Output: 1 << 20, Changes: 256 << 20}
}

// Network lists the destinations that a sandbox may reach. Empty means none.
type Network struct {
	Allow []string `json:"allow,omitempty"`
}
