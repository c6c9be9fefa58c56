package image_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/compression"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"

	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

var must, pack = image.Must, image.Pack

// bench is a store on an empty cache.
type bench struct {
	*testing.T
	store   *image.Store
	dir     home.Dir
	mu      sync.Mutex
	notices string
}

func newBench(t *testing.T) *bench {
	b := &bench{T: t, dir: home.Dir(t.TempDir())}
	h, err := host.Open(b.dir, func(line string) {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.notices += line + "\n"
	})
	must(t, err)
	t.Cleanup(func() { must(t, h.Close()) })
	b.store = &image.Store{Host: h, Blobs: b.dir.Blobs()}
	return b
}

func (b *bench) put(content []byte) string {
	digest, _, err := b.dir.Blobs().Put(b.Context(), bytes.NewReader(content))
	must(b, err)
	return digest
}

type built struct {
	image.Config
	entries []string
	headers map[string]*tar.Header
}

func (b *bench) build(env tasks.Environment) built {
	b.Helper()
	root, err := b.store.PrepareFor(b.Context(), image.Job{}, env, nil)
	must(b, err)
	var flat bytes.Buffer
	must(b, errors.Join(root.WriteTar(b.Context(), &flat), root.Close()))
	entries, headers := image.Unpack(b, flat.Bytes())
	return built{root.Config, entries, headers}
}

func (b *bench) expect(source tasks.Image, want string) built {
	b.Helper()
	got := b.build(tasks.Environment{Image: source})
	if strings.Join(got.entries, " ") != want {
		b.Errorf("got %q, want %q", got.entries, want)
	}
	return got
}

func (b *bench) refused(env tasks.Environment, want ...string) {
	b.Helper()
	_, err := b.store.PrepareFor(b.Context(), image.Job{}, env, nil)
	failure, ok := errors.AsType[*sandbox.BuildError](err)
	for _, words := range want {
		if !ok || !strings.Contains(failure.Reason, words) {
			b.Errorf("got %v, want a BuildError with %q", err, words)
		}
	}
}

// ociImage has a gzip layer, and a zstd layer that holds the version.
func ociImage(t *testing.T, arch, version string) v1.Image {
	img, err := mutate.ConfigFile(empty.Image, &v1.ConfigFile{OS: "linux", Architecture: arch, Config: v1.Config{Env: []string{"A=b=c"}, WorkingDir: "/app", User: "7"}})
	must(t, err)
	for i, content := range [][]byte{pack(t, "gone=1", "kept=2"), pack(t, ".wh.gone", "version="+version)} {
		layer, err := tarball.LayerFromOpener(func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(content)), nil },
			tarball.WithCompression([]compression.Compression{compression.GZip, compression.ZStd}[i]))
		must(t, err)
		img, err = mutate.AppendLayers(img, layer)
		must(t, err)
	}
	return img
}

func ociIndex(t *testing.T, version string) v1.ImageIndex {
	return mutate.AppendManifests(empty.Index,
		mutate.IndexAddendum{Add: ociImage(t, "arm64", "arm"), Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: "arm64"}}},
		mutate.IndexAddendum{Add: ociImage(t, "amd64", version), Descriptor: v1.Descriptor{Platform: &v1.Platform{OS: "linux", Architecture: "amd64"}}})
}

func TestRegistry(t *testing.T) {
	var down atomic.Bool
	var blobsSent atomic.Int32
	serve := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if user, password, _ := r.BasicAuth(); down.Load() {
			w.WriteHeader(http.StatusServiceUnavailable)
		} else if user != "me" || password != "secret" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		} else {
			if r.Method == http.MethodGet && strings.Contains(r.URL.Path, "/blobs/") {
				blobsSent.Add(1)
			}
			serve.ServeHTTP(w, r)
		}
	}))
	defer server.Close()
	address, auth := server.Listener.Addr().String(), remote.WithAuth(&authn.Basic{Username: "me", Password: "secret"})
	tag, err := name.NewTag(address + "/app:1")
	must(t, err)
	must(t, errors.Join(remote.WriteIndex(tag, ociIndex(t, "one"), auth), remote.Write(tag.Tag("arm"), ociImage(t, "arm64", "arm"), auth)))

	b, source, config := newBench(t), tasks.Image{Ref: tag.String()}, t.TempDir()
	job := func(pins string) {
		b.store = &image.Store{Host: b.store.Host, Blobs: b.store.Blobs, PinDir: b.dir.Path(pins)}
	}
	t.Setenv("HOME", config)
	t.Setenv("DOCKER_CONFIG", config)
	job("first")
	b.refused(tasks.Environment{Image: source}, "denied", "docker login")
	must(t, os.WriteFile(filepath.Join(config, "config.json"), fmt.Appendf(nil, `{"auths": {%q: {"username": "me", "password": "secret"}}}`, address), 0o600))
	if got := b.expect(source, "kept=2 version=one"); got.Env["A"] != "b=c" || got.Workdir != "/app" || got.User != "7" {
		t.Errorf("got %+v", got.Config)
	}
	b.expect(tasks.Image{Dockerfile: fmt.Sprintf("FROM %s\nCOPY --from=%[1]s /kept /again", tag)}, "again=2 kept=2 version=one")
	b.refused(tasks.Environment{Image: tasks.Image{Ref: address + "/app:2"}}, "app:2", "does not have it")
	b.refused(tasks.Environment{Image: tasks.Image{Ref: address + "/app:arm"}}, "linux/arm64")

	must(t, remote.WriteIndex(tag, ociIndex(t, "two"), auth))
	blobsSent.Store(0)
	job("first")
	b.expect(source, "kept=2 version=one")
	job("second")
	b.expect(source, "kept=2 version=two")
	if sent := blobsSent.Load(); sent != 2 {
		t.Errorf("%d blobs were fetched, want only the new config and the new layer", sent)
	}

	down.Store(true)
	job("third")
	if b.expect(source, "kept=2 version=two"); !strings.Contains(b.notices, "pulled before") {
		t.Errorf("no notice in %q", b.notices)
	}
	if _, err := b.store.Open(t.Context(), tasks.Image{Ref: address + "/new"}); err == nil || errors.As(err, new(*sandbox.BuildError)) {
		t.Errorf("got %v, want an error that is retried", err)
	}
}

func TestArchives(t *testing.T) {
	b, dir := newBench(t), t.TempDir()
	var saved, oci bytes.Buffer
	must(t, tarball.Write(name.MustParseReference("app:1"), ociImage(t, "amd64", "saved"), &saved))
	b.expect(tasks.Image{Archive: b.put(saved.Bytes())}, "kept=2 version=saved")

	_, err := layout.Write(dir, mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: ociIndex(t, "oci")}))
	w := tar.NewWriter(&oci)
	must(t, errors.Join(err, w.AddFS(os.DirFS(dir)), w.Close()))
	b.expect(tasks.Image{Archive: b.put(oci.Bytes())}, "kept=2 version=oci")

	b.refused(tasks.Environment{Image: tasks.Image{Archive: b.put(pack(t, "bin/sh=x"))}}, "docker export")
	for _, layer := range []string{"\x1f\x8b\x08 cut short", string(pack(t, "file="+strings.Repeat("x", 900))[:1000])} {
		broken := pack(t, `manifest.json=[{"Config": "c", "Layers": ["l"]}]`, "c={}", "l="+layer)
		b.refused(tasks.Environment{Image: tasks.Image{Archive: b.put(broken)}}, "damaged")
	}
}
