package host

import (
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/home"
)

func TestOrdinarySandboxesYieldButAreNotStarved(t *testing.T) {
	h, err := Open(home.Dir(t.TempDir()), func(string) {})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = h.Close() }()
	// A small share of one core counts as fed, however busy this host is.
	ranks := h.Cgroups().Rank(h.RunDir, 1)
	if ranks == nil {
		t.Skip("needs a cgroup with the cpu controller")
	}
	idleFile := filepath.Join(ranks.ordinary.folders["cpu"], "cpu.idle")
	if _, measured := ranks.used(); !measured || exec.Command("test", "-e", idleFile).Run() != nil {
		t.Skip("needs cpu.idle, and cgroup v2's count of CPU time")
	}
	awaitIdle := func(want, why string) {
		t.Helper()
		for began := time.Now(); ; time.Sleep(time.Millisecond) {
			if text, _ := os.ReadFile(idleFile); strings.TrimSpace(string(text)) == want {
				return
			} else if time.Since(began) > time.Minute {
				t.Fatal(why)
			}
		}
	}
	spin := func(cgroups *Cgroups) {
		group, err := cgroups.NewGroup(GroupLimits{})
		if err != nil {
			t.Fatal(err)
		}
		if _, err := h.StartIn(group, exec.Command("sh", "-c", "while :; do :; done")); err != nil {
			t.Fatal(err)
		}
	}
	for range runtime.NumCPU() {
		spin(h.Cgroups().For(t.Context()))
		spin(h.Cgroups().For(Urgently(t.Context())))
	}
	awaitIdle("0", "they yield with no caller waiting")
	release := ranks.Favour()
	for range 2 {
		awaitIdle("1", "they do not yield")
		awaitIdle("0", "they starve")
	}
	release()
	for watching := true; watching; time.Sleep(10 * time.Millisecond) {
		ranks.mu.Lock()
		watching = ranks.watching
		ranks.mu.Unlock()
	}
	awaitIdle("0", "they yield for ever")
}
