package worker

import (
	"context"
	"os"
	"path/filepath"
	"testing"
	"time"
)

const mib, gib = 1 << 20, 1 << 30

// room is a host of 8 GiB whose figures and clock the test moves.
type room struct {
	*Admission
	available int64
	clock     time.Time
	readings  int
}

func newRoom(available int64) *room {
	r := &room{available: available, clock: time.Now()}
	r.Admission = newAdmission(func() memory { r.readings++; return memory{r.available, 8 * gib} }, func() time.Time { return r.clock })
	return r
}

// fill admits rollouts with a limit of 1 GiB until one does not fit.
func (r *room) fill() (admitted []*ticket) {
	for t := (&ticket{limit: gib}); r.enter(t); t = (&ticket{limit: gib}) {
		admitted = append(admitted, t)
	}
	return admitted
}

func TestAdmissionFollowsMemoryInUse(t *testing.T) {
	r := newRoom(7 * gib)
	expect := func(why string, least, most int) []*ticket {
		t.Helper()
		admitted := r.fill()
		if n := len(admitted); n < least || n > most {
			t.Fatalf("%s: admitted %d, want %d to %d", why, n, least, most)
		}
		return admitted
	}
	running := expect("new forks may take their limit", 6, 6)
	r.clock = r.clock.Add(rampUp)
	running = append(running, expect("they turned out small", 6, 6)...)
	r.clock, r.available = r.clock.Add(rampUp), gib
	expect("they grew", 0, 0)

	for _, done := range running {
		r.leave(done, 100*mib)
	}
	r.clock, r.available, r.readings = r.clock.Add(rampUp), 7*gib, 0
	expect("their peak is known", 45, 55)
	if r.readings != 1 {
		t.Errorf("one instant took %d readings", r.readings)
	}
	r.clock = r.clock.Add(rampUp)
	expect("they have yet to reach it", 0, 0)
}

func TestAdmissionAlwaysAdmitsOne(t *testing.T) {
	r := newRoom(0)
	leave, err := r.admit(t.Context(), "a", 100*gib)
	if err != nil {
		t.Fatal(err)
	}
	brief, cancel := context.WithTimeout(t.Context(), 2*resample)
	defer cancel()
	if _, err := r.admit(brief, "a", gib); err == nil {
		t.Fatal("a full host admitted a second")
	}
	go leave(gib)
	if _, err := r.admit(t.Context(), "a", gib); err != nil {
		t.Fatal(err)
	}
}

func TestMemoryGauge(t *testing.T) {
	for name, c := range map[string]struct {
		files map[string]string
		want  memory
	}{
		"no limit": {map[string]string{"proc/self/cgroup": "0::/a\n", "sys/fs/cgroup/a/memory.max": "max\n"}, memory{6000 << 10, 8000 << 10}},
		"v2, limited above": {map[string]string{
			"proc/self/cgroup": "0::/a/b\n", "sys/fs/cgroup/a/memory.max": "1000\n", "sys/fs/cgroup/a/memory.current": "900\n",
			"sys/fs/cgroup/a/memory.stat": "anon 600\ninactive_file 200\nactive_file 100\n",
		}, memory{400, 1000}},
		"v1, in a container": {map[string]string{
			"proc/self/cgroup": "3:cpu:/x\n2:memory:/docker/x\n", "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000\n",
			"sys/fs/cgroup/memory/memory.usage_in_bytes": "900\n", "sys/fs/cgroup/memory/memory.stat": "inactive_file 1\ntotal_inactive_file 50\n",
		}, memory{150, 1000}},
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

func BenchmarkAdmission(b *testing.B) {
	a := NewAdmission()
	for b.Loop() {
		leave, _ := a.admit(b.Context(), "a", gib)
		leave(mib)
	}
}
