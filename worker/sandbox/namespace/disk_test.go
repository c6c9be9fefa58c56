package namespace_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// The limit is a disk's size, a tmpfs's or a poll's, by host and user.
func TestDiskLimit(t *testing.T) {
	env := workertest.Environment()
	env.Limits.Disk = 16 << 20
	snapshot, release, err := workertest.SnapshotsOn(t, workertest.Host(t), "namespace").Acquire(t.Context(), env)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(release)
	fork := func(t *testing.T) sandbox.Sandbox {
		box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{OnDemand: true})
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = box.Destroy() })
		return box
	}
	succeeds := func(t *testing.T, box sandbox.Sandbox, script string) bool {
		exit, err := box.Exec(t.Context(), process.Command{Argv: []string{"sh", "-ec", script}})
		if err != nil {
			t.Fatal(err)
		}
		return exit.Status == process.Exited && exit.Code == 0
	}

	for name, script := range map[string]string{
		"one file":            "head -c 20M /dev/zero >/tmp/a",
		"several files":       "for name in a b c d e; do head -c 4M /dev/zero >/tmp/$name; done",
		"empty files":         "cd /tmp; seq 5000 | xargs touch",
		"a preallocation":     "fallocate -l 20M /tmp/a",
		"a file with no name": "exec 3>/tmp/a; rm /tmp/a; head -c 20M /dev/zero >&3; sleep 60",
	} {
		t.Run(name, func(t *testing.T) {
			box := fork(t)
			if succeeds(t, box, script) {
				t.Error("it passed the limit")
			}
			if !succeeds(t, box, "find /tmp -type f -delete; head -c 8M /dev/zero >/tmp/a") {
				t.Error("removing it made no room")
			}
		})
	}
	t.Run("holes and links are free", func(t *testing.T) {
		if !succeeds(t, fork(t), "cd /tmp; truncate -s 1G a; head -c 8M /dev/zero >b; ln b c; ln b d; ln b e") {
			t.Error("it met the limit")
		}
	})
	t.Run("an upload", func(t *testing.T) {
		var archive bytes.Buffer
		w, content := tar.NewWriter(&archive), bytes.Repeat([]byte{1}, 20<<20)
		_ = w.WriteHeader(&tar.Header{Name: "tmp/a", Mode: 0o644, Size: int64(len(content))})
		_, _ = w.Write(content)
		if err := errors.Join(w.Close(), fork(t).Put(t.Context(), &archive)); !errors.Is(err, process.ErrRefused) {
			t.Errorf("got %v", err)
		}
	})
}
