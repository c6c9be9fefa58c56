package image_test

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

// hub is a registry that notes its requests.
type hub struct {
	*testing.T
	address string

	mu       sync.Mutex
	requests []string
	// first may answer a request in the registry's place.
	first func(w http.ResponseWriter, r *http.Request) (answered bool)
}

func newHub(t *testing.T) *hub {
	h, images := &hub{T: t}, registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		h.mu.Lock()
		h.requests = append(h.requests, r.Method+" "+r.URL.Path)
		answered := h.first != nil && h.first(w, r)
		h.mu.Unlock()
		if !answered {
			images.ServeHTTP(w, r)
		}
	}))
	t.Cleanup(server.Close)
	h.address = server.Listener.Addr().String()
	return h
}

func (h *hub) push(path string, content v1.Image) tasks.Image {
	ref, err := name.ParseReference(h.address + "/" + path)
	must(h, err)
	must(h, remote.Write(ref, content, remote.WithAuth(&authn.Basic{Username: "me", Password: "secret"})))
	return tasks.Image{Ref: ref.String()}
}

// intercept also forgets the requests so far.
func (h *hub) intercept(first func(http.ResponseWriter, *http.Request) bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.first, h.requests = first, nil
}

func (h *hub) count(prefix string) (n int) {
	h.mu.Lock()
	defer h.mu.Unlock()
	return len(slices.DeleteFunc(slices.Clone(h.requests), func(r string) bool {
		return !strings.HasPrefix(r, prefix)
	}))
}

// guard makes the store a worker's, which may reach the hubs.
func (b *bench) guard(hubs ...*hub) *bench {
	var network egress.Policy
	for _, h := range hubs {
		must(b, network.AllowPrivate(h.address))
	}
	b.store.Policy = &image.Policy{Gateway: egress.New(network, nil)}
	return b
}

// pullAs returns why the user cannot have the image.
func (b *bench) pullAs(user string, source tasks.Image) (image.Origins, error) {
	root, err := b.store.PrepareFor(b.Context(), image.Job{ID: user, Owner: user}, tasks.Environment{Image: source},
		nil)
	if err != nil {
		return image.Origins{}, err
	}
	return root.Origins, root.Close()
}

func TestNoPullLeadsToAPrivateAddress(t *testing.T) {
	permitted, private := newHub(t), newHub(t)
	ref := permitted.push("app:1", ociImage(t, "amd64", "one"))
	hidden := private.push("app:1", ociImage(t, "amd64", "one")).Ref
	private.intercept(nil)
	_, port, _ := strings.Cut(private.address, ":")
	for _, source := range []tasks.Image{
		{Ref: hidden},
		{Ref: "localhost:" + port + "/app:1"},
		{Ref: "[::ffff:127.0.0.1]:" + port + "/app:1"},
		{Dockerfile: "ARG BASE\nFROM $BASE", Args: map[string]string{"BASE": hidden}},
		{Dockerfile: "FROM scratch\nCOPY --from=" + hidden + " / /"},
		{Dockerfile: "FROM scratch\nRUN --mount=from=" + hidden + ",target=/m true"},
	} {
		newBench(t).guard(permitted).refused(tasks.Environment{Image: source}, "--allow-private")
	}
	newBench(t).guard(permitted).refused(tasks.Environment{Image: ref, Harness: &tasks.Image{Ref: hidden}},
		"--allow-private")
	remoteAdd := tasks.Image{Dockerfile: "FROM scratch\nADD http://" + hidden + " /"}
	newBench(t).guard(permitted).refused(tasks.Environment{Image: remoteAdd}, "not supported")

	for _, part := range []string{"/v2/", "/manifests/", "/blobs/"} {
		permitted.intercept(func(w http.ResponseWriter, r *http.Request) bool {
			if strings.Contains(r.URL.Path, part) {
				http.Redirect(w, r, "http://"+private.address+r.URL.Path, http.StatusTemporaryRedirect)
			}
			return strings.Contains(r.URL.Path, part)
		})
		newBench(t).guard(permitted).refused(tasks.Environment{Image: ref}, "--allow-private "+private.address)
	}
	permitted.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("WWW-Authenticate", `Bearer realm="http://localhost:`+port+`/token"`)
		w.WriteHeader(http.StatusUnauthorized)
		return true
	})
	if _, err := newBench(t).guard(permitted).pullAs("ann", ref); err == nil {
		t.Error("the pull got a token")
	}
	// A foreign layer is one that the registry lacks, with URLs to get it from.
	permitted.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if !strings.Contains(r.URL.Path, "/foreign/manifests/") {
			return false
		}
		listed, _ := ociImage(t, "amd64", "one").Manifest()
		w.Header().Set("Content-Type", string(listed.MediaType))
		_, _ = fmt.Fprintf(w, `{"schemaVersion": 2, "config": {"mediaType": %q, "digest": %q, "size": %d},
			"layers": [{"mediaType": "application/vnd.docker.image.rootfs.foreign.diff.tar.gzip",
			"digest": "sha256:%064d", "urls": ["http://%s/layer"]}]}`,
			listed.Config.MediaType, listed.Config.Digest, listed.Config.Size, 0, private.address)
		return true
	})
	newBench(t).guard(permitted).refused(tasks.Environment{Image: tasks.Image{Ref: permitted.address + "/foreign:1"}},
		"does not have it")
	if n := private.count(""); n > 0 {
		t.Errorf("%d requests reached the private address", n)
	}
}

func TestAPrivateImageStaysWithThoseWhoHaveItsLogin(t *testing.T) {
	shared, bobs, config := newHub(t), newHub(t), t.TempDir()
	t.Setenv("HOME", config)
	t.Setenv("DOCKER_CONFIG", config)
	login := fmt.Sprintf(`{"auths": {%q: {"username": "me", "password": "secret"}}}`, shared.address)
	must(t, os.WriteFile(filepath.Join(config, "config.json"), []byte(login), 0o600))
	content := ociImage(t, "amd64", "private")
	digest, err := content.Digest()
	must(t, err)
	layers, err := content.Layers()
	must(t, err)
	secretLayer, err := layers[1].Digest()
	must(t, err)
	byTag, outside := shared.push("team/app:1", content), shared.push("team-two/app:1", content)
	byDigest := tasks.Image{Ref: shared.address + "/team/app@" + digest.String()}
	// Bob knows the manifest, and publishes it without the layer.
	besideIt, elsewhere := shared.push("bob/copy:1", content), bobs.push("copy:1", content)
	shared.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		if _, password, _ := r.BasicAuth(); password != "secret" && !strings.HasPrefix(r.URL.Path, "/v2/bob/") {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
		} else if r.URL.Path == "/v2/bob/copy/blobs/"+secretLayer.String() {
			w.WriteHeader(http.StatusNotFound)
		} else {
			return false
		}
		return true
	})
	bobs.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		return strings.HasSuffix(r.URL.Path, secretLayer.Hex) // with a 200, and nothing in it
	})

	b := newBench(t).guard(shared, bobs)
	must(t, b.store.Policy.LendLogin(shared.address+"/team=ann,carol"))
	for _, source := range []tasks.Image{byTag, byDigest} {
		origins, err := b.pullAs("ann", source)
		must(t, err)
		suits := func(user string) bool {
			return b.store.Suits(t.Context(), image.Job{ID: user, Owner: user}, origins)
		}
		if suits("bob") || !suits("carol") {
			t.Errorf("ann's snapshot of %s suits bob: %v, and carol: %v", source.Ref, suits("bob"), suits("carol"))
		}
	}
	for _, source := range []tasks.Image{byTag, byDigest, besideIt, elsewhere,
		{Ref: bobs.address + "/other@" + digest.String()}} {
		if _, err := b.pullAs("bob", source); err == nil {
			t.Errorf("bob got %s", source.Ref)
		}
	}
	for _, source := range []tasks.Image{outside, {Dockerfile: "FROM " + shared.address + "/team/../team-two/app:1"}} {
		if _, err := b.pullAs("ann", source); !errors.As(err, new(*sandbox.BuildError)) {
			t.Errorf("beyond her loan, ann got %v for %+v", err, source)
		}
	}
	shared.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		w.WriteHeader(http.StatusBadGateway)
		return true
	})
	if _, err := b.pullAs("dave", byTag); err == nil {
		t.Error("while the registry was down, dave got the image pulled before")
	}
}

func TestLendLoginTakesARegistryOrAPath(t *testing.T) {
	for entry, valid := range map[string]bool{
		"docker.io": true, "docker.io/library/": true, "localhost:5000/a/b=ann,bob": true, "[::1]:5000": true,
		"": false, "acme/app": false, "https://ghcr.io": false, "ghcr.io/app:1": false,
		"*.io": false, "ghcr.io/a/..": false, "ghcr.io=": false,
	} {
		if err := new(image.Policy).LendLogin(entry); (err == nil) != valid {
			t.Errorf("%q: %v", entry, err)
		}
	}
}

func TestATagIsResolvedByHEAD(t *testing.T) {
	h, b := newHub(t), newBench(t)
	source := h.push("app:1", ociImage(t, "amd64", "one"))
	h.intercept(nil)
	for _, job := range []string{"first", "second"} {
		b.digest(job, tasks.Environment{Image: source})
	}
	if heads, gets := h.count("HEAD /v2/app/manifests/1"), h.count("GET /v2/app/manifests/"); heads != 2 || gets != 1 {
		t.Errorf("two jobs sent %d HEADs and %d GETs for manifests", heads, gets)
	}
	// The last answer has no digest.
	for _, status := range []int{http.StatusMethodNotAllowed, http.StatusNotFound, http.StatusOK} {
		h.intercept(func(w http.ResponseWriter, r *http.Request) bool {
			if r.Method == http.MethodHead {
				w.WriteHeader(status)
			}
			return r.Method == http.MethodHead
		})
		newBench(t).expect(source, "kept=2 version=one")
	}
}

func TestABusyRegistryIsLeftAloneForAsLongAsItAsks(t *testing.T) {
	h := newHub(t)
	source := h.push("app:1", ociImage(t, "amd64", "one"))
	busyUntil := map[string]time.Time{}
	h.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		kind := r.Method + " " + filepath.Base(filepath.Dir(r.URL.Path))
		until, refused := busyUntil[kind+r.URL.Path]
		if refused && time.Now().Before(until) {
			t.Errorf("%s came %s early", kind, time.Until(until))
		} else if refused || kind != "HEAD manifests" && kind != "GET manifests" {
			return false
		}
		busyUntil[kind+r.URL.Path] = time.Now().Add(time.Second)
		w.Header().Set("Retry-After", "1")
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	b := newBench(t)
	b.expect(source, "kept=2 version=one")

	other := h.push("other:1", ociImage(t, "amd64", "two"))
	h.intercept(func(w http.ResponseWriter, _ *http.Request) bool {
		w.Header().Set("Retry-After", time.Now().Add(time.Hour).UTC().Format(http.TimeFormat))
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	_, first := b.pullAs("ann", other)
	_, second := b.pullAs("bob", other)
	if first == nil || errors.As(cmp.Or(first, second), new(*sandbox.BuildError)) ||
		!strings.Contains(fmt.Sprint(second), "takes none for") || h.count("") != 1 {
		t.Errorf("after %d requests: %v, and then %v", h.count(""), first, second)
	}
}

func TestTheHostInstallsOnlyTheDebianPackagesThatItsOperatorChose(t *testing.T) {
	tools := t.TempDir()
	must(t, os.WriteFile(filepath.Join(tools, "mmdebstrap"), []byte("#!/bin/sh\necho \"$@\" >&2; exit 1"), 0o755))
	t.Setenv("PATH", tools)
	asked := func(b *bench, suite string) string {
		_, err := b.pullAs("ann", tasks.Image{Debian: suite, Packages: []string{"chosen"}})
		return fmt.Sprint(err)
	}
	if got := asked(newBench(t), "trixie"); !strings.Contains(got, "--variant=apt") ||
		!strings.Contains(got, "chosen") {
		t.Errorf("for the operator: %s", got)
	}
	// To extract is to run no script.
	for suite, variant := range map[string]string{"bookworm": "apt", "trixie": "extract"} {
		if got := asked(newBench(t).guard(), suite); !strings.Contains(got, "--variant="+variant) ||
			strings.Contains(got, "chosen") {
			t.Errorf("for a user's %s: %s", suite, got)
		}
	}
}
