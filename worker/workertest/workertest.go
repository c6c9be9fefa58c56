// Package workertest gives tests real sandboxes.
//
// Images and snapshots are kept between runs in $ROLLFARM_TEST_HOME, by default
// rollfarm-test in the user's cache. $ROLLFARM_TEST_RUNTIME picks the runtime
// for tests that need only one.
package workertest

import (
	"cmp"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"sync"
	"testing"

	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
)

// Home returns the tests' ROLLFARM_HOME, and sees that ROLLFARM_GUEST names a current guest program.
func Home(t testing.TB) home.Dir {
	t.Helper()
	dir, err := PrepareHome()
	if err != nil {
		t.Fatal(err)
	}
	return dir
}

// PrepareHome is Home for a program that is not a test.
var PrepareHome = sync.OnceValues(func() (home.Dir, error) {
	cache, _ := os.UserCacheDir()
	dir := home.Dir(cmp.Or(os.Getenv("ROLLFARM_TEST_HOME"), filepath.Join(cache, "rollfarm-test")))
	if err := os.MkdirAll(string(dir), 0o700); err != nil || os.Getenv("ROLLFARM_GUEST") != "" {
		return dir, err
	}
	built := dir.Path("guest-" + host.NewID())
	build := exec.Command("go", "build", "-buildvcs=false", "-ldflags=-s -w", "-o", built, "github.com/rollfarm/rollfarm/cmd/rollfarm-guest")
	build.Env = append(os.Environ(), "CGO_ENABLED=0")
	if output, err := build.CombinedOutput(); err != nil {
		return dir, fmt.Errorf("build the guest: %w\n%s", err, output)
	}
	// Named by content, since other packages' tests may be using theirs.
	digest, err := host.FileDigest(built)
	if err != nil {
		return dir, err
	}
	guest := dir.Path("guest-" + digest)
	_ = os.Link(built, guest)
	_ = os.Remove(built)
	return dir, os.Setenv("ROLLFARM_GUEST", guest)
})

// Host opens the tests' home until the test ends.
func Host(t testing.TB) *host.Host {
	t.Helper()
	h, err := host.Open(Home(t), func(line string) { t.Log(line) })
	if err != nil {
		t.Fatal(err)
	}
	closeAfter(t, h.Close)
	return h
}

// RuntimeName is the runtime for tests that need only one.
func RuntimeName() string { return cmp.Or(os.Getenv("ROLLFARM_TEST_RUNTIME"), "namespace") }

// RuntimeNames are the runtimes for tests that cover each.
func RuntimeNames() []string {
	if only := os.Getenv("ROLLFARM_TEST_RUNTIME"); only != "" {
		return []string{only}
	}
	var names []string
	for _, runtime := range runtimes.All(nil, kernel.Source{}) {
		names = append(names, runtime.Name)
	}
	return names
}

// Runtime returns the named runtime. It skips the test if that does not work
// here, unless $ROLLFARM_TEST_RUNTIME asked for it.
func Runtime(t testing.TB, h *host.Host, name string) runtimes.Named {
	t.Helper()
	runtime, err := runtimes.Choose(t.Context(), runtimes.All(h, kernel.Source{}), runtimes.Wish{Name: name})
	if err != nil && os.Getenv("ROLLFARM_TEST_RUNTIME") == name {
		t.Fatal(err)
	} else if err != nil {
		t.Skip(err)
	}
	return runtime
}

// Snapshots returns a pool on the runtime that RuntimeName names.
func Snapshots(t testing.TB) worker.Snapshots {
	t.Helper()
	return SnapshotsOn(t, Host(t), RuntimeName())
}

// SnapshotsOn returns a pool on the named runtime.
func SnapshotsOn(t testing.TB, h *host.Host, name string) *worker.SnapshotPool {
	t.Helper()
	pool := worker.NewSnapshotPool(Runtime(t, h, name), &image.Store{Host: h})
	closeAfter(t, pool.Close)
	return pool
}

// Environment is the default one, so that tests share its snapshot.
func Environment() tasks.Environment {
	return tasks.Environment{Isolation: tasks.IsolationNamespace, Limits: tasks.DefaultLimits()}
}

// FullImage is the tests' one other Debian image. It has NumPy, and what the lab needs of its own root.
func FullImage() tasks.Image {
	return tasks.Image{Packages: []string{"e2fsprogs", "python3-numpy", "uidmap"}}
}

func closeAfter(t testing.TB, release func() error) {
	t.Cleanup(func() {
		if err := release(); err != nil {
			t.Errorf("clean up: %v", err)
		}
	})
}
