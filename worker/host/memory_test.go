package host

import (
	"os"
	"path/filepath"
	"testing"
)

func TestMemoryGauge(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  Memory
	}{
		"no limit": {map[string]string{"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"}, Memory{6000 << 10, 8000 << 10}},
		"v2, limited above": {map[string]string{
			"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/memory.max": "1000\n", "sys/fs/cgroup/a/memory.current": "900\n",
			"sys/fs/cgroup/a/memory.stat": "anon 600\ninactive_file 200\nactive_file 100\n",
		}, Memory{400, 1000}},
		"v1, in a container": {map[string]string{
			"proc/self/cgroup": "3:cpu:/x\n2:memory:/docker/x\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n", "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
		}, Memory{150, 1000}},
	} {
		root := t.TempDir()
		c.files["proc/meminfo"] = "MemTotal:   8000 kB\nMemFree:  1 kB\nMemAvailable:   6000 kB\n"
		for path, text := range c.files {
			_ = os.MkdirAll(filepath.Dir(filepath.Join(root, path)), 0o755)
			if err := os.WriteFile(filepath.Join(root, path), []byte(text), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		if got := newMemoryGauge(root).read(); got != c.want {
			t.Errorf("%s: got %v, want %v", name, got, c.want)
		}
	}
}
