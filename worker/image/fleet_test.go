package image_test

import (
	"cmp"
	"context"
	"errors"
	"io"
	"log"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/remote"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator/fleet"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/egress"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/uplink"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// farm is a server, as far as images need one.
type farm struct {
	*testing.T
	fleet    *fleet.Fleet
	shelfDir string
}

func newFarm(t *testing.T) *farm {
	b := bustest.Open(t)
	var err error
	f := &farm{T: t, shelfDir: t.TempDir()}
	f.fleet, err = fleet.New(fleet.Config{Bus: b, Blobs: blob.NewShelf(store.Dir(f.shelfDir), "")})
	must(t, err)
	t.Cleanup(f.fleet.Close)
	return f
}

func (f *farm) enrol(b *bench) *bench {
	c, err := fleet.Local(f.Context(), f.fleet)
	must(f, err)
	b.store.Fleet = uplink.NewSupply(c, b.dir.Blobs(), 1<<30, nil)
	return b
}

func (b *bench) digest(job string, env tasks.Environment) string {
	root, err := b.store.PrepareFor(b.Context(), image.Job{ID: job}, env, nil)
	if err != nil {
		b.Error(err)
		return ""
	}
	defer func() { _ = root.Close() }()
	return root.Digest()
}

func (b *bench) builds() int { return strings.Count(b.notices, "building: ") }

func TestAFleetBuildsEachLayerOnce(t *testing.T) {
	f, h := newFarm(t), workertest.Host(t)
	root, runtime := smallRoot(t, h), workertest.Runtime(t, h, workertest.RuntimeName())
	env := workertest.Environment()
	env.Setup = []string{"cat /proc/sys/kernel/random/uuid > a", "cat a /proc/sys/kernel/random/uuid > b"}
	newHost := func() *bench {
		b := newBench(t)
		b.store.Runtime, env.Image = runtime, tasks.Image{Dir: b.put(root)}
		return b
	}
	first, second, loner := f.enrol(newHost()), f.enrol(newHost()), newHost()
	own := loner.digest("", env)

	var fleets, seconds string
	var building sync.WaitGroup
	building.Go(func() { fleets = first.digest("one", env) })
	building.Go(func() { seconds = second.digest("one", env) })
	building.Wait()
	if builds := first.builds() + second.builds(); fleets != seconds || fleets == own || builds != 2 {
		t.Errorf("%d builds gave %s and %s, and a host alone has %s", builds, fleets, seconds, own)
	}
	if got := f.enrol(loner).digest("two", env); got != fleets || loner.builds() != 2 {
		t.Errorf("a host with its own build uses %s, after %d builds", got, loner.builds())
	}

	must(t, os.RemoveAll(f.shelfDir))
	if again := f.enrol(newHost()).digest("three", env); again == fleets || first.digest("three", env) != again {
		t.Error("the hosts do not agree on a new build of what the farm has lost")
	}
}

func TestAJobsTagsMeanTheSameOnEveryHost(t *testing.T) {
	f, web := newFarm(t), httptest.NewServer(registry.New(registry.Logger(log.New(io.Discard, "", 0))))
	defer web.Close()
	tag, err := name.NewTag(web.Listener.Addr().String() + "/app:1")
	must(t, err)
	first, second, env := f.enrol(newBench(t)), f.enrol(newBench(t)), tasks.Environment{Image: tasks.Image{Ref: tag.String()}}
	must(t, remote.WriteIndex(tag, ociIndex(t, "one"), remote.WithContext(t.Context())))
	old, err := first.store.PrepareFor(t.Context(), image.Job{ID: "early"}, env, nil)
	must(t, errors.Join(err, old.Close()))
	if !first.store.Suits(t.Context(), image.Job{ID: "next"}, old.Origins) {
		t.Error("an image does not suit the next job, though its tag has not moved")
	}
	must(t, remote.WriteIndex(tag, ociIndex(t, "two"), remote.WithContext(t.Context())))
	if second.digest("early", env) != old.Digest() || second.digest("late", env) == old.Digest() {
		t.Error("a tag moved under a job, or not for a new one")
	}
	if first.store.Suits(t.Context(), image.Job{ID: "late"}, old.Origins) {
		t.Error("an image suits a job for which its tag has moved")
	}
}

// counted counts the snapshots that are asked of a runtime.
type counted struct {
	sandbox.Runtime
	snapshots atomic.Int32
}

func (c *counted) Snapshot(ctx context.Context, spec sandbox.Spec) (sandbox.Snapshot, error) {
	c.snapshots.Add(1)
	return c.Runtime.Snapshot(ctx, spec)
}

func TestAHostServesManyJobs(t *testing.T) {
	f, h := newFarm(t), workertest.Host(t)
	b, runtime := f.enrol(newBench(t)), workertest.Runtime(t, h, workertest.RuntimeName())
	mirror := "down"
	b.store.Network = func(context.Context, sandbox.Sandbox) (map[string]string, func(), error) {
		return map[string]string{"MIRROR": mirror}, func() {}, nil
	}
	weak, strong := &counted{Runtime: runtime}, &counted{Runtime: runtime}
	pool := worker.NewFarmPool([]worker.OfferedRuntime{{Runtime: weak, Isolation: tasks.IsolationNamespace}, {Runtime: strong, Isolation: tasks.IsolationGVisor}}, b.store)
	defer func() { must(t, pool.Close()) }()
	runner := &worker.Runner{Snapshots: pool, Blobs: b.dir.Blobs(), Egress: egress.New(egress.Policy{}, nil)}
	task := &tasks.Task{ID: "t", Environment: workertest.Environment(), Score: tasks.Score{Type: tasks.ScoreAnswer, Expected: "42"}}
	task.Environment.Image, task.Environment.Setup = tasks.Image{Dir: b.put(smallRoot(t, h))}, []string{`test "$MIRROR" = up`}
	agent := &tasks.Agent{Kind: tasks.AgentCommand, Command: "echo 42", WallTime: time.Minute, EndpointTime: time.Minute}
	expect := func(job string, generation int64, want string, builds int) {
		t.Helper()
		var got string
		err := runner.Run(t.Context(), tasks.Rollout{JobID: job, Generation: generation, Task: task, Agent: agent}, func(row tasks.Result) error {
			got = cmp.Or(row.Error, row.Verdict)
			return nil
		})
		if err != nil {
			got = "fault: " + err.Error()
		}
		if !strings.Contains(got, want) || b.builds() != builds {
			t.Fatalf("got %q after %d builds, want %q after %d", got, b.builds(), want, builds)
		}
	}
	expect("one", 0, "exit status 1", 1)
	expect("one", 0, "exit status 1", 1)
	expect("two", 0, "exit status 1", 2)
	mirror = "up"
	expect("one", 1, "passed", 3)
	made := weak.snapshots.Load()
	expect("three", 0, "passed", 3)
	if weak.snapshots.Load() != made || strong.snapshots.Load() != 0 {
		t.Error("a new job did not take over the warm snapshot")
	}

	task.Environment.Isolation = tasks.IsolationGVisor
	if expect("four", 0, "passed", 3); strong.snapshots.Load() != 1 {
		t.Error("a rollout ran below its floor")
	}
	task.Environment.Isolation = tasks.IsolationMicroVM
	expect("five", 0, "fault: this worker has no runtime with microvm", 3)

	task.Environment.Isolation = tasks.IsolationNamespace
	own := httptest.NewServer(nil)
	defer own.Close()
	agent.Endpoints = map[string]tasks.Endpoint{"llm": {URL: own.URL}}
	expect("six", 0, "--allow-private "+own.Listener.Addr().String(), 3)
	agent.Endpoints = map[string]tasks.Endpoint{"llm": {URL: own.URL, Secret: "KEY"}}
	expect("seven", 0, "has not permitted this: the endpoint llm needs the secret KEY", 3)
}
