package namespace_test

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// asNobody runs the suite as an ordinary user.
const asNobody = `
mkdir -p home/cache; cp -r "$IMAGE0" "$IMAGE1" home/cache/; cp "$TEST" test; cp "$ROLLFARM_GUEST" guest
chown -R nobody .; chmod 755 . .. test guest
if [ -n "$CGROUP" ]; then
	mkdir $CGROUP/user; chown -R nobody $CGROUP; echo $$ >$CGROUP/user/cgroup.procs
fi
exec setpriv --reuid nobody --regid nogroup --clear-groups env ROLLFARM_TEST_HOME="$PWD/home" ROLLFARM_GUEST="$PWD/guest" \
	ROLLFARM_TEST_RUNTIME=namespace ./test -test.run 'TestConformance|TestDiskLimit|Preloaded' -test.v -test.short`

func TestRootless(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("TestConformance has just run without root")
	}
	h := workertest.Host(t)
	workertest.Runtime(t, h, "namespace")
	env := os.Environ()
	for i, source := range []tasks.Image{{}, workertest.FullImage()} {
		root, err := (&image.Store{Host: h}).Open(t.Context(), source)
		if err != nil {
			t.Fatal(err)
		}
		defer func() { _ = root.Close() }()
		env = append(env, fmt.Sprintf("IMAGE%d=%s", i, root.CacheDir()))
	}
	self, _ := os.Executable()

	for _, c := range []struct{ name, subIDs string }{{"one user and no cgroups", ""}, {"subordinate users", "nobody:1400000000:65536"}} {
		t.Run(c.name, func(t *testing.T) {
			cgroup := ""
			if c.subIDs != "" {
				if _, err := exec.LookPath("newuidmap"); err != nil {
					t.Skip("uidmap is not installed")
				}
				cgroup = delegated(t, h)
			}
			cmd := exec.Command("sh", "-ec", asNobody)
			cmd.Dir = t.TempDir()
			cmd.Env = append(env, "TEST="+self, "CGROUP="+cgroup, "TMPDIR="+cmd.Dir)
			useSubIDs(t, c.subIDs)
			output, err := cmd.CombinedOutput()
			t.Logf("%s", output)
			if single := strings.Contains(string(output), "--- SKIP: TestConformance/Forks/Users"); err != nil || single != (c.subIDs == "") {
				t.Errorf("%v; had only one user: %v", err, single)
			}
		})
	}
}

// useSubIDs gives the test's own thread, which ends with it, an /etc/subuid and /etc/subgid.
func useSubIDs(t *testing.T, line string) {
	runtime.LockOSThread()
	file := filepath.Join(t.TempDir(), "subids")
	err := errors.Join(os.WriteFile(file, []byte(line+"\n"), 0o644), os.Chmod(file, 0o644), unix.Unshare(unix.CLONE_NEWNS))
	if err == nil {
		err = unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "")
	}
	for _, target := range []string{"/etc/subuid", "/etc/subgid"} {
		if _, missing := os.Stat(target); err == nil && missing == nil {
			err = unix.Mount(file, target, "", unix.MS_BIND, "")
		}
	}
	if err != nil {
		t.Fatal(err)
	}
}

// delegated returns a cgroup to hand to the user as systemd would, where the controllers are in v2.
func delegated(t *testing.T, h *host.Host) string {
	cgroups := h.Cgroups()
	if !cgroups.Controls("memory") || cgroups.Legacy("memory") {
		return ""
	}
	dir := filepath.Join(cgroups.Unified, "delegated")
	if err := os.Mkdir(dir, 0o755); err != nil {
		t.Fatal(err)
	}
	return dir
}
