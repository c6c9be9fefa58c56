package wire

// The descriptors that a namespace template starts with.
const (
	TemplateStreamFD = 3
	// TemplateForksFD takes one Fork in each packet.
	TemplateForksFD = 4
	// TemplateBareFD is the door of bare.py. It sends its interpreter's path if that is ready, and else is closed.
	TemplateBareFD = 5
)

// Fork asks a template for a sandbox. Files names the descriptors that come with it, in order.
type Fork struct {
	Files []Role `json:"files"`
	// Survey asks, in place of a sandbox, for a process.Report of a completion's
	// files. The descriptors are a stream for it, and a bare sandbox's scratch mount.
	Survey bool `json:"survey,omitempty"`
	// SyncWrites keeps fsync working on the scratch disk, so that its rate limit is felt.
	SyncWrites bool `json:"sync_writes,omitempty"`
}

// Role is what a descriptor is for.
type Role string

// The first two roles are required.
const (
	// RoleLifeline stays with the template. It kills the sandbox when the host
	// stops writing, and answers with one byte: the guest agent's exit status.
	RoleLifeline Role = "lifeline"
	RoleStream   Role = "stream"
	// RoleScratch is a detached mount for the writable layer; without one it is kept in memory.
	RoleScratch       Role = "scratch"
	RoleCgroup        Role = "cgroup"
	RoleThreadGroup   Role = "thread-group"
	RoleMemoryEvents  Role = "memory-events"
	RoleMemoryPeak    Role = "memory-peak"
	RoleProcessEvents Role = "process-events"
)
