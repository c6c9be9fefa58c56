package gvisor

import (
	"errors"
	"os"
	"path/filepath"
	"strconv"

	specs "github.com/opencontainers/runtime-spec/specs-go"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
)

// agentCapabilities hold inside gVisor's kernel only. The agent hands commands fewer.
var agentCapabilities = []string{
	"CAP_CHOWN", "CAP_DAC_OVERRIDE", "CAP_FOWNER", "CAP_FSETID", "CAP_KILL", "CAP_SETGID", "CAP_SETUID", "CAP_SETPCAP",
	"CAP_NET_BIND_SERVICE", "CAP_NET_RAW", "CAP_SYS_CHROOT", "CAP_AUDIT_WRITE", "CAP_SETFCAP",
	"CAP_SYS_ADMIN", "CAP_NET_ADMIN", "CAP_SYS_RESOURCE", "CAP_SYS_PTRACE", "CAP_MKNOD", "CAP_WAKE_ALARM",
}

// writeBundle describes a container whose root holds only the guest program and, read-only, the image.
func writeBundle(dir string, guest host.Program, image string, limits tasks.Limits) error {
	program, err := os.ReadFile(guest.Path)
	for _, folder := range []string{"image", "scratch", "merged", "dev", "proc", "sys", "tmp"} {
		err = errors.Join(err, os.MkdirAll(filepath.Join(dir, "rootfs", folder), 0o755))
	}
	return errors.Join(err, os.WriteFile(filepath.Join(dir, "rootfs/init"), program, 0o755), cache.WriteJSON(dir, "config.json", specs.Spec{
		Version: "1.0.0",
		Root:    &specs.Root{Path: "rootfs", Readonly: true},
		Process: &specs.Process{
			Args: []string{"/init", "gvisor", strconv.FormatInt(limits.Disk, 10)}, Cwd: "/",
			Env:          []string{"GOMAXPROCS=1", "GODEBUG=asyncpreemptoff=1"},
			Capabilities: &specs.LinuxCapabilities{Bounding: agentCapabilities, Effective: agentCapabilities, Permitted: agentCapabilities},
		},
		Mounts: []specs.Mount{
			{Type: "bind", Source: image, Destination: "/image", Options: []string{"rbind", "ro"}},
			// The agent mounts its own. runsc would add a second pair, for every fork to restore.
			{Type: "tmpfs", Destination: "/proc"}, {Type: "tmpfs", Destination: "/sys"},
		},
		Linux: &specs.Linux{},
	}))
}
