package namespace_test

import (
	"os"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// The conformance suite cannot tell which tracer served it. TestRootless runs it on the other.
func TestRootTracesFromTheKernel(t *testing.T) {
	h := workertest.Host(t)
	if _, err := os.Stat("/sys/kernel/btf/vmlinux"); err != nil || os.Geteuid() != 0 || h.Cgroups().Unified == "" {
		t.Skip("eBPF takes root, cgroup v2 and a kernel with BTF")
	}
	snapshot, release, err := workertest.SnapshotsOn(t, h, "namespace").Acquire(t.Context(), tasks.Environment{Limits: tasks.DefaultLimits()})
	if err != nil {
		t.Fatal(err)
	}
	defer release()
	box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{Light: true})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = box.Destroy() }()
	var status strings.Builder
	exit, err := box.Exec(t.Context(), process.Command{Argv: []string{"grep", "TracerPid", "/proc/self/status"}, Stdout: &status, Trace: &process.Trace{}})
	if err != nil || status.String() != "TracerPid:\t0\n" || len(exit.Report.Runs) != 1 || exit.Report.Runs[0].Program != "/usr/bin/grep" {
		t.Errorf("%v: %q, %+v", err, status.String(), exit.Report)
	}
}
