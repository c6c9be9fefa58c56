package namespace

import (
	"os"
	"strings"
)

// gates are the settings by which a host forbids user namespaces.
var gates = []struct{ name, shut, open string }{
	{"kernel.apparmor_restrict_unprivileged_userns", "1", "0"},
	{"kernel.unprivileged_userns_clone", "0", "1"},
	{"user.max_user_namespaces", "0", "65536"},
}

func sysctl(name string) string {
	value, _ := os.ReadFile("/proc/sys/" + strings.ReplaceAll(name, ".", "/"))
	return strings.TrimSpace(string(value))
}

// fix is advice for a host whose trial sandbox failed.
func fix() string {
	for _, gate := range gates {
		if sysctl(gate.name) == gate.shut {
			return "sudo sysctl " + gate.name + "=" + gate.open
		}
	}
	return "use Linux 5.14 or later; in a container, run it with --privileged and put ROLLFARM_HOME on a volume"
}

// standing lists what decides whether this process may make sandboxes, so that a passed trial can be remembered.
func standing() []string {
	facts := []string{sysctl("kernel.random.boot_id")}
	for _, gate := range gates {
		facts = append(facts, sysctl(gate.name))
	}
	for _, link := range []string{"ns/user", "ns/mnt"} {
		target, _ := os.Readlink("/proc/self/" + link)
		facts = append(facts, target)
	}
	label, _ := os.ReadFile("/proc/self/attr/current")
	status, _ := os.ReadFile("/proc/self/status")
	for line := range strings.Lines(string(status)) {
		for _, prefix := range []string{"Uid", "Cap", "Seccomp", "NoNewPrivs"} {
			if strings.HasPrefix(line, prefix) {
				facts = append(facts, line)
			}
		}
	}
	// Under chroot the kernel refuses new user namespaces.
	mounts, _ := os.ReadFile("/proc/self/mountinfo")
	firstMount, _, _ := strings.Cut(string(mounts), "\n")
	return append(facts, string(label), firstMount)
}
