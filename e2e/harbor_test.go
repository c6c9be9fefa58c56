package e2e

import (
	"bytes"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// publishDefaultImage serves the default image from a registry on the loopback, and returns its reference.
func publishDefaultImage(t *testing.T) string {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	root, err := (&image.Store{Host: workertest.Host(t)}).Open(t.Context(), tasks.Image{})
	must(err)
	defer func() { _ = root.Close() }()
	var files bytes.Buffer
	must(root.WriteTar(t.Context(), &files))
	built, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: runtime.GOARCH})
	must(err)
	built, err = mutate.AppendLayers(built, static.NewLayer(files.Bytes(), types.DockerUncompressedLayer))
	must(err)
	server := serve(t, registry.New(registry.Logger(log.New(io.Discard, "", 0))).ServeHTTP)
	reference, err := name.ParseReference(strings.TrimPrefix(server.URL, "http://") + "/base:1")
	must(err)
	must(remote.Write(reference, built))
	return reference.String()
}

func TestHarborTaskGivesOneForOracleAndZeroForNop(t *testing.T) {
	needRuntime(t, workertest.RuntimeName())
	var downloads atomic.Int64
	names := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		downloads.Add(1)
		_, _ = io.WriteString(w, "east west\n")
	})
	job := writeJob(t, "tasks: {from: greeter}\nagent: oracle\n")
	task := filepath.Join(filepath.Dir(job), "greeter")
	if err := os.CopyFS(task, os.DirFS("../examples/harbor/tasks/greeter")); err != nil {
		t.Fatal(err)
	}
	dockerfile, _ := os.ReadFile(task + "/environment/Dockerfile")
	rewrite(t, task+"/environment/Dockerfile", strings.Replace(string(dockerfile), "python:3.12-slim", publishDefaultImage(t), 1))

	out := filepath.Join(t.TempDir(), "out")
	if said := expectExit(t, 2, "run", job, "--out", out); !strings.Contains(said, `environment: {network: {allow: ["*"]}}`) {
		t.Errorf("a task without its network was refused with:\n%s", said)
	}
	for agent, want := range map[string]float64{"oracle": 1, "nop": 0} {
		rewrite(t, job, fmt.Sprintf("tasks: {from: greeter}\nagent: %s\nenvironment: {network: none, env: {NAMES_URL: %q}}\nscore: {network: {allow: [%q]}}\n",
			agent, names.URL, strings.TrimPrefix(names.URL, "http://")))
		before := downloads.Load()
		rows, _ := runJob(t, workertest.RuntimeName(), job)
		if len(rows) != 1 || *rows[0].Reward != want || downloads.Load() == before {
			t.Errorf("%s: want reward %g after a download, got %d downloads and %+v", agent, want, downloads.Load()-before, rows)
		}
	}
}
