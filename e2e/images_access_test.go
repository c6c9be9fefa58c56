package e2e

import (
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/crane"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const adminVariable = "ROLLFARM_ADMIN_TOKEN=a-word-of-sixteen-or-more"

// asUser returns the farm as a new plain user has it.
func (f *farm) asUser(user string) *farm {
	other := *f
	other.token = f.expect(0, "token", "create", user)
	return &other
}

// privateImage starts a registry that wants a login, and returns an image in it and the DOCKER_CONFIG variable
// with that login.
func privateImage(t *testing.T) (ref name.Digest, login string) {
	images := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	address := serve(t, func(w http.ResponseWriter, r *http.Request) {
		if _, password, _ := r.BasicAuth(); password != "secret" {
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			w.WriteHeader(http.StatusUnauthorized)
			return
		}
		images.ServeHTTP(w, r)
	}).Listener.Addr().String()
	content, err := crane.Image(map[string][]byte{"marker": []byte("42")})
	if err != nil {
		t.Fatal(err)
	}
	digest, _ := content.Digest()
	if ref, err = name.NewDigest(address + "/team/app@" + digest.String()); err == nil {
		err = remote.Write(ref, content, remote.WithAuth(&authn.Basic{Username: "me", Password: "secret"}))
	}
	if err != nil {
		t.Fatal(err)
	}
	config := fmt.Sprintf(`{"auths": {%q: {"username": "me", "password": "secret"}}}`, address)
	return ref, "DOCKER_CONFIG=" + filepath.Dir(writeJob(t, "", "config.json", config))
}

// markerJob earns 1 if it gets the image.
func markerJob(t *testing.T, image string, files ...string) string {
	return writeJob(t, fmt.Sprintf(`
agent: {image: %s, command: cat /agent/marker}
tasks: [{id: t, prompt: p, score: {type: answer, expected: "42"}}]
`, image), files...)
}

// outcomeOf runs a job of one rollout, and returns its error or its verdict.
func (f *farm) outcomeOf(job string) string {
	id := f.submit(job)
	await(f.t, "the job", func() bool { return f.status(id).State == "finished" })
	row := f.rows(id)[0]
	return row.Error + row.Verdict
}

// pullEachWay returns what a job, a live sandbox and a call to /v1/score are told of an image.
func (f *farm) pullEachWay(t *testing.T, ref string) map[string]string {
	_, created := f.visitor(t).try("POST /v1/sandboxes", object{"environment": object{"image": ref}})
	task := addTask(nil)
	task["environment"] = object{"image": ref}
	_, scored := f.visitor(t).try("POST /v1/score", object{"items": []object{{"task": task, "completion": rightAdd}}})
	return map[string]string{"job": f.outcomeOf(markerJob(t, ref)), "sandbox": string(created),
		"score": string(scored)}
}

func TestAUsersPullCannotReachTheWorkersLoopback(t *testing.T) {
	var reached atomic.Int32
	ref := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		reached.Add(1)
		http.Error(w, "the host's own secret", http.StatusBadRequest)
	}).Listener.Addr().String() + "/x:y"
	ann := startLiveFarm(t, workertest.RuntimeName(), []string{adminVariable}).asUser("ann")
	told := ann.pullEachWay(t, ref)
	told["FROM"] = ann.outcomeOf(markerJob(t, "{dockerfile: Dockerfile}", "Dockerfile", "FROM "+ref))
	for way, text := range told {
		if !strings.Contains(text, "--allow-private") || strings.Contains(text, "own secret") {
			t.Errorf("%s: %s", way, text)
		}
	}
	if n := reached.Load(); n > 0 {
		t.Errorf("%d requests reached the worker's loopback", n)
	}
}

func TestAWorkerLendsItsLoginOnlyToWhomItIsTold(t *testing.T) {
	ref, login := privateImage(t)
	runtime := needRuntime(t, workertest.RuntimeName())
	run, output := rollfarm(t, "run", markerJob(t, ref.String()), "--out", t.TempDir(), "--runtime", runtime)
	if run.Env = append(run.Env, login); run.Run() != nil { // it leaves the image in the worker's cache
		t.Fatalf("the operator's own job: %s", output)
	}
	f := startLiveFarm(t, runtime, []string{adminVariable, login},
		"--allow-private", ref.RegistryStr(), "--lend-login", ref.RegistryStr()+"/team=ann")
	told := f.asUser("ann").pullEachWay(t, ref.String())
	if told["job"] != "passed" || !strings.Contains(told["sandbox"], `"id"`) ||
		strings.Contains(told["score"], "denied") {
		t.Errorf("ann was told %v", told)
	}
	for way, text := range f.asUser("bob").pullEachWay(t, ref.String()) { // its snapshots are warm by now
		if !strings.Contains(text, "--lend-login "+ref.Context().Name()) {
			t.Errorf("bob's %s: %s", way, text)
		}
	}
}

func TestRunTakesItsJobsWordForARegistry(t *testing.T) {
	var reached atomic.Int32
	address := serve(t, func(w http.ResponseWriter, _ *http.Request) {
		reached.Add(1)
		w.WriteHeader(http.StatusNotFound)
	}).Listener.Addr().String()
	for _, c := range []struct {
		image   string
		flags   []string
		trusted bool
	}{
		{address + "/{id}:1", nil, true},
		{"{registry}/{id}:1", nil, true},
		{address + "/{id}:1", []string{"--distrust-job"}, false},
	} {
		reached.Store(0)
		const text = "agent: nop\nscore: {type: script, run: 'true'}\ntasks: {from: rows.jsonl, image: %q}\n"
		job := writeJob(t, fmt.Sprintf(text, c.image),
			"rows.jsonl", fmt.Sprintf(`{"id": "t", "prompt": "p", "registry": %q}`, address))
		rows, _, _ := runWithErrors(t, job, c.flags...)
		if refused := strings.Contains(rows["t"].Error, "--allow-private"); refused == c.trusted ||
			reached.Load() > 0 != c.trusted {
			t.Errorf("%+v: after %d requests, %s", c, reached.Load(), rows["t"].Error)
		}
	}
}

func TestAUsersDebianPackagesAreInstalledInASandbox(t *testing.T) {
	installer, err := host.FindMmdebstrap()
	if err != nil {
		t.Skip(err)
	}
	calls := filepath.Join(t.TempDir(), "calls")
	spy := filepath.Dir(writeJob(t, "", "mmdebstrap",
		fmt.Sprintf("#!/bin/sh\necho \"$@\" >> %s\nexec %s \"$@\"\n", calls, installer)))
	if err := os.Chmod(filepath.Join(spy, "mmdebstrap"), 0o755); err != nil {
		t.Fatal(err)
	}
	ann := startLiveFarm(t, workertest.RuntimeName(),
		[]string{adminVariable, "PATH=" + spy + ":" + os.Getenv("PATH")}).asUser("ann")
	job := func(packages string) string {
		return writeJob(t, `
environment: {image: {debian: bookworm, packages: [`+packages+`]}}
agent: {command: echo 6*7 | bc}
tasks: [{id: t, prompt: p, score: {type: answer, expected: "42"}}]`)
	}
	if got := ann.outcomeOf(job("bc")); got != "passed" {
		t.Errorf("got %q", got)
	}
	got := ann.outcomeOf(job("no-such-package"))
	if !strings.Contains(got, "Unable to locate package no-such-package; check") {
		t.Errorf("got %q", got)
	}
	if called, _ := os.ReadFile(calls); strings.Contains(string(called), "no-such-package") ||
		strings.Contains(string(called), "bc,") {
		t.Errorf("the host ran mmdebstrap %s", called)
	}
}
