package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

const (
	insideVariable = "ROLLFARM_TEST_INSIDE"
	nearAddress    = "10.77.0.1"
)

// inOwnNetwork runs the test again in a new network namespace, and reports whether this is that run.
// There it adopts orphans, so that whatever is leaked stays below it.
func inOwnNetwork(t *testing.T) bool {
	if os.Getenv(insideVariable) != "" {
		shell(t, "ip link set lo up")
		if err := unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0); err != nil {
			t.Fatal(err)
		}
		return true
	}
	if _, err := exec.LookPath("ip"); err != nil || os.Geteuid() != 0 {
		t.Skip("needs root and iproute2, to make network namespaces")
	}
	// The image is built while there is a network.
	runJob(t, workertest.RuntimeName(), writeJob(t, "tasks: [{score: {type: script, run: 'true'}}]\nagent: nop\n"))
	cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.v", "-test.run", "^"+t.Name()+"$", "-test.timeout", "2h")
	cmd.Env, cmd.SysProcAttr = append(os.Environ(), insideVariable+"=1"), &syscall.SysProcAttr{Cloneflags: syscall.CLONE_NEWNET}
	output, err := cmd.CombinedOutput()
	if t.Log(string(output)); err != nil || !strings.Contains(string(output), "--- PASS: "+t.Name()) {
		t.Fatal(err)
	}
	return false
}

func shell(t *testing.T, script string) {
	t.Helper()
	if output, err := exec.Command("sh", "-ec", script).CombinedOutput(); err != nil {
		t.Fatalf("%s: %v: %s", script, err, output)
	}
}

// farNetwork makes a namespace that reaches nearAddress over the link "near". It returns
// the process that holds it, and the words that run a command there.
func farNetwork(t *testing.T) (holder *daemon, enter []string) {
	holder = startDaemon(t, nil, "unshare", "--net", "sh", "-c", "echo made; exec sleep infinity")
	holder.awaitLog("made")
	enter = []string{"nsenter", "--net", "--target", fmt.Sprint(holder.cmd.Process.Pid)}
	shell(t, fmt.Sprintf(`ip link add near type veth peer name far netns %d; ip address add %s/24 dev near; ip link set near up
		%s sh -ec 'ip address add 10.77.0.2/24 dev far; ip link set far up; ip link set lo up'`, holder.cmd.Process.Pid, nearAddress, strings.Join(enter, " ")))
	return holder, enter
}

// natsProgram builds the NATS server that go.mod names.
func natsProgram(t *testing.T) string {
	program := workertest.Home(t).Path("nats-server")
	if os.Getenv(insideVariable) == "" {
		build := exec.Command("go", "build", "-ldflags=-s -w", "-o", program, "github.com/nats-io/nats-server/v2")
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if output, err := build.CombinedOutput(); err != nil {
			t.Fatalf("build nats-server: %v\n%s", err, output)
		}
	}
	return program
}

// startNATSCluster starts three nodes on fixed ports, so it is for a namespace of the test's own.
func startNATSCluster(t *testing.T) (nodes []*daemon, urls string) {
	const routes = "nats://127.0.0.1:6221,nats://127.0.0.1:6222,nats://127.0.0.1:6223"
	for n := 1; n <= 3; n++ {
		nodes = append(nodes, startDaemon(t, nil, natsProgram(t), "--jetstream", "--store_dir", t.TempDir(), "--name", fmt.Sprint("n", n),
			"--addr", "127.0.0.1", "--port", fmt.Sprint(4220+n), "--cluster_name", "farm", "--cluster", fmt.Sprint("nats://127.0.0.1:", 6220+n), "--routes", routes))
	}
	return nodes, strings.ReplaceAll(routes, ":622", ":422")
}

func startTemporal(t *testing.T) (server *daemon, address string) {
	dir := t.TempDir()
	return startDaemon(t, []string{"HOME=" + dir}, serverProgram(t, "temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", "7233",
		"--db-filename", filepath.Join(dir, "temporal.db"), "--sqlite-pragma", "journal_mode=WAL", "--log-level", "error",
		"--dynamic-config-value", "frontend.enableServerVersionCheck=false"), "127.0.0.1:7233"
}
