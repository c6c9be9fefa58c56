package namespace_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestBytecodeServesOnlyTheProgramsAndPythonThatMadeIt(t *testing.T) {
	h := workertest.Host(t)
	runtime := workertest.Runtime(t, h, "namespace")
	root, err := (&image.Store{Host: h}).Open(t.Context(), tasks.Image{})
	if err != nil {
		t.Fatal(err)
	}
	says := func(word string, env map[string]string) string {
		t.Helper()
		spec := worker.Spec(root, workertest.Environment())
		spec.Env, spec.Programs = env, map[string]string{
			"say": fmt.Sprintf(`exec(compile("def main(leave, fork): print('%s', flush=True)", "<module>", "exec"))`, word),
		}
		snapshot, err := runtime.Snapshot(t.Context(), spec)
		if err != nil {
			t.Fatal(err)
		}
		box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{Light: true})
		if err != nil {
			t.Fatal(errors.Join(err, snapshot.Close()))
		}
		var said strings.Builder
		_, err = box.Exec(t.Context(), process.Command{Python: &process.Python{Program: "say"}, Stdout: &said})
		if err = errors.Join(err, box.Destroy(), snapshot.Close()); err != nil {
			t.Fatal(err)
		}
		return strings.TrimSpace(said.String())
	}

	// Only a changed copy can show that the copy is what runs.
	word, changed, other := host.NewID(), host.NewID(), host.NewID()
	says(word, nil)
	copies, _ := filepath.Glob(filepath.Join(h.Cache.Dir, "bytecode-*", "*"))
	for _, path := range copies {
		if code, _ := os.ReadFile(path); bytes.Contains(code, []byte(word)) {
			if err := os.WriteFile(path, bytes.ReplaceAll(code, []byte(word), []byte(changed)), 0o600); err != nil {
				t.Fatal(err)
			}
		}
	}
	if got := says(word, nil); got != changed {
		t.Errorf("the second template said %q, so it did not run the kept bytecode", got)
	}
	if got := says(word, map[string]string{"PYTHONOPTIMIZE": "1"}); got != word {
		t.Errorf("a Python with other settings said %q, want %q", got, word)
	}
	if got := says(other, nil); got != other {
		t.Errorf("another program said %q, want %q", got, other)
	}
}
