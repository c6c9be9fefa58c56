package host

import (
	"os"
	"path/filepath"
	"testing"
)

// The files are stand-ins, since a test cannot make the host run out of memory.
func TestOutOfMemoryTellsTheHostFromTheGroup(t *testing.T) {
	for name, c := range map[string]struct {
		events, peak      string
		killed, hostFault bool
	}{
		"no kill":       {"oom 0\noom_kill 0\n", "1000", false, false},
		"v2, its limit": {"oom 2\noom_kill 1\n", "1000", true, false},
		"v2, the host":  {"oom 0\noom_kill 1\n", "1000", true, true},
		"v1, its limit": {"under_oom 0\noom_kill 1\n", "1000\n", true, false},
		"v1, the host":  {"under_oom 0\noom_kill 1\n", "300\n", true, true},
	} {
		dir := t.TempDir()
		g := &Group{MemoryEvents: filepath.Join(dir, "events"), MemoryPeak: filepath.Join(dir, "peak"), memory: 1000}
		_, _ = os.WriteFile(g.MemoryEvents, []byte(c.events), 0o600), os.WriteFile(g.MemoryPeak, []byte(c.peak), 0o600)
		if killed, err := g.OutOfMemory(); killed != c.killed || (err != nil) != c.hostFault {
			t.Errorf("%s: got %v, %v", name, killed, err)
		}
	}
}
