package plan

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

// draft is a plan before it is stored, for a test to spoil.
type draft struct {
	Manifest
	task *tasks.Task // the first
	body chunkBody
	// listed replaces the tasks' own environments, and raw the chunk.
	listed []tasks.Environment
	raw    string
}

// shelf keeps blobs in a folder without the cost of syncing them.
type shelf struct {
	blob.Dir
	t     *testing.T
	added []string
}

func (s *shelf) add(text string) string {
	digest := blob.Digest([]byte(text))
	must(s.t, os.WriteFile(string(s.Dir)+"/"+strings.TrimPrefix(digest, "sha256:"), []byte(text), 0o600))
	s.added = append(s.added, digest)
	return digest
}

func (s *shelf) addJSON(value any) string {
	text, err := json.Marshal(value)
	must(s.t, err)
	return s.add(string(text))
}

// checkDraft names a blob in each place where a plan can.
func checkDraft(t *testing.T, spoil func(*draft)) (got, stored []string, err error) {
	s := &shelf{Dir: blob.Dir(t.TempDir()), t: t}
	file := func(text string) []tasks.File {
		return []tasks.File{{Path: "f", Mode: 0o644, Blob: s.add(text), Size: int64(len(text))}}
	}
	on := func(image tasks.Image) tasks.Environment {
		return tasks.Environment{Image: image, Isolation: tasks.IsolationNamespace, Limits: tasks.DefaultLimits()}
	}
	script := func(name string) tasks.Score {
		return tasks.Score{
			Type: tasks.ScoreScript, Run: "true", CPUTime: time.Second, WallTime: time.Second, Name: name, Weight: 1,
			Files: file(name + " tests"), Environment: new(on(tasks.Image{Dir: s.add(name + " image")})),
		}
	}
	d := &draft{Manifest: Manifest{
		Version: version, Name: "job", Tasks: 2, Rollouts: 10_000_000, Isolation: tasks.IsolationNamespace,
		Agent: tasks.Agent{
			Kind: tasks.AgentCommand, Command: "true", WallTime: time.Minute, Files: file("agent"), Image: &tasks.Image{Archive: s.add("harness")},
			Endpoints: map[string]tasks.Endpoint{"llm": {URL: "https://example.org/v1", Secret: "KEY"}}, EndpointTime: time.Hour,
		},
	}}
	d.body.Rows = []row{{Count: 1}, {First: 1, Count: 4_999_999, Sample: 1}, {First: 5_000_000, Count: 5_000_000, Task: 1}}
	d.body.Tasks = []tasks.Task{{
		ID: "a", Files: file("visible"), SolutionFiles: file("solution"), Score: script("own"), Environment: on(tasks.Image{}),
		Steps: []tasks.Step{{Name: "one", Files: file("step"), SolutionFiles: file("step's solution"), Score: script("step")}},
	}, {
		ID: "b", Environment: on(tasks.Image{Dockerfile: "FROM scratch", Context: s.add("context")}),
		Score: tasks.Score{Type: tasks.ScoreList, Parts: []tasks.Score{script("part")}, CPUTime: time.Second, WallTime: time.Second},
	}}
	d.task = &d.body.Tasks[0]
	spoil(d)
	if d.listed == nil {
		d.listed = []tasks.Environment{d.body.Tasks[0].Environment, d.body.Tasks[1].Environment}
	}
	chunk := s.addJSON(d.body)
	if d.raw != "" {
		chunk = s.add(d.raw)
	}
	d.Environments, d.Chunks = s.addJSON(d.listed), append([]Chunk{{Blob: chunk}}, d.Chunks...)
	got, err = Check(t.Context(), s, s.addJSON(d.Manifest))
	return got, s.added, err
}

func TestCheckFindsEveryBlob(t *testing.T) {
	got, stored, err := checkDraft(t, func(*draft) {})
	must(t, err)
	if got[len(got)-1] != stored[len(stored)-1] || !slices.Equal(slices.Sorted(slices.Values(got)), slices.Sorted(slices.Values(stored))) {
		t.Errorf("found %q\nwant %q", got, stored)
	}
}

func TestCheckRefuses(t *testing.T) {
	absent := blob.Digest([]byte("absent"))
	for want, spoil := range map[string]func(*draft){
		"version 2":                    func(d *draft) { d.Version = 2 },
		"name is empty":                func(d *draft) { d.Name = "" },
		"a job has from 1":             func(d *draft) { d.Rollouts = 1 << 62 },
		"but holds 10000000":           func(d *draft) { d.Rollouts++ },
		"more than the 1 tasks":        func(d *draft) { d.Tasks = 1 },
		"unknown isolation":            func(d *draft) { d.Isolation = "" },
		"needs isolation microvm":      func(d *draft) { d.task.Environment.Isolation = tasks.IsolationMicroVM },
		"above the task's":             func(d *draft) { d.task.Score.Environment.Isolation = tasks.IsolationGVisor },
		"environment.isolation: unkno": func(d *draft) { d.task.Environment.Isolation = "none" },
		"a chunk starts at":            func(d *draft) { d.Chunks = []Chunk{{First: 3}} },
		"a row starts at":              func(d *draft) { d.body.Rows[1].First++ },
		"counts -1":                    func(d *draft) { d.body.Rows[0].Count = -1 },
		"is sample 0, where 1":         func(d *draft) { d.body.Rows[1].Sample = 0 },
		"does not start at sample 0":   func(d *draft) { d.body.Rows[0].Sample = 1 },
		"out of turn":                  func(d *draft) { d.body.Rows[0].Task = -1 },
		"metadata of rollout 0":        func(d *draft) { d.body.Rows[0].Metadata = "[]" },
		"metadata: it is not":          func(d *draft) { d.task.Metadata = "{" },
		"same id":                      func(d *draft) { d.task.ID = "b" },
		"does not list":                func(d *draft) { d.listed = []tasks.Environment{} },
		"not a Debian suite":           func(d *draft) { d.task.Environment.Image.Debian = "--help" },
		"not one Debian package":       func(d *draft) { d.task.Environment.Image.Packages = []string{"gcc,make"} },
		"not an image reference":       func(d *draft) { d.task.Steps[0].Score.Environment.Image = tasks.Image{Ref: "a b"} },
		"several sources":              func(d *draft) { d.Agent.Image.Ref = "debian" },
		"not a digest":                 func(d *draft) { d.Agent.Image.Archive = "image.tar" },
		absent + " is missing":         func(d *draft) { d.task.Steps[0].SolutionFiles[0].Blob = absent },
		"has 7 bytes, not 8":           func(d *draft) { d.task.Files[0].Size++ },
		"climbs out":                   func(d *draft) { d.task.Score.Files[0].Path = "../f" },
		"is stored as":                 func(d *draft) { d.Agent.Files[0].Path = "a//b" },
		"not a folder":                 func(d *draft) { d.task.Files = []tasks.File{{Path: "a", Link: "b"}, {Path: "a/c"}} },
		"more than permissions":        func(d *draft) { d.task.Files[0].Mode = 0o4755 },
		"not an absolute path":         func(d *draft) { d.task.Environment.Workdir = "here" },
		"not a user":                   func(d *draft) { d.task.Agent.User = "a b" },
		"a Python module":              func(d *draft) { d.task.Environment.Preload = []string{"os, sys"} },
		"cannot be set as a variable":  func(d *draft) { d.Agent.Env = map[string]string{"A=B": ""} },
		"limits.memory":                func(d *draft) { d.task.Environment.Limits.Memory = 0 },
		"limits.disk_rate":             func(d *draft) { d.task.Environment.Limits.DiskRate = -1 },
		"limits.cpus":                  func(d *draft) { d.task.Environment.Limits.CPUs = 1e9 },
		"agent.wall_time":              func(d *draft) { d.Agent.WallTime = 0 },
		"score.cpu_time":               func(d *draft) { d.task.Score.CPUTime = -1 },
		"healthcheck":                  func(d *draft) { d.task.Healthcheck = &tasks.Healthcheck{Command: "true", Interval: -1} },
		"only a worker sets it":        func(d *draft) { d.task.Environment.Harness = &tasks.Image{} },
		"not a destination":            func(d *draft) { d.task.Score.Network.Allow = []string{"http://example.org"} },
		"not an http or https URL":     func(d *draft) { d.Agent.Endpoints["llm"] = tasks.Endpoint{URL: "ftp://example.org"} },
		"cannot name an endpoint":      func(d *draft) { d.Agent.Endpoints["a/b"] = d.Agent.Endpoints["llm"] },
		`agent: unknown value "robot"`: func(d *draft) { d.Agent.Kind = "robot" },
		"a model agent has no model":   func(d *draft) { d.Agent.Kind = tasks.AgentModel },
		"only a command agent":         func(d *draft) { d.Agent.Kind = tasks.AgentNop },
		`type: unknown value "judge"`:  func(d *draft) { d.task.Score.Type = "judge" },
		"scorer needs it":              func(d *draft) { d.task.Score.Run = "" },
		`unknown value "list"`:         func(d *draft) { d.body.Tasks[1].Score.Parts[0].Type = tasks.ScoreList },
		"every weight is 0":            func(d *draft) { d.body.Tasks[1].Score.Parts[0].Weight = 0 },
		"unknown field":                func(d *draft) { d.raw = `{"newer": 1}` },
		"goes on after":                func(d *draft) { d.raw = `{}{}` },
		"has no rows":                  func(d *draft) { d.raw = `null` },
		"nests them too deeply":        func(d *draft) { d.raw = strings.Repeat("[", 100) },
		"too many values":              func(d *draft) { d.raw = `{"tasks":[` + strings.Repeat("{},", 200_000) + `{}]}` },
	} {
		if _, _, err := checkDraft(t, spoil); !errors.Is(err, ErrInvalid) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want ErrInvalid with %q", err, want)
		}
	}
}

type unreachable struct{}

func (unreachable) Open(context.Context, string) (*os.File, error) { return nil, errors.New("down") }

func TestCheckBlamesTheRightParty(t *testing.T) {
	if _, err := Check(t.Context(), unreachable{}, blob.Digest(nil)); err == nil || errors.Is(err, ErrInvalid) {
		t.Errorf("a store that is down gave %v", err)
	}
	s := &shelf{Dir: blob.Dir(t.TempDir()), t: t}
	huge := s.add("huge")
	must(t, os.Truncate(string(s.Dir)+"/"+strings.TrimPrefix(huge, "sha256:"), maxJSON+1))
	for _, digest := range []string{"plan.json", blob.Digest(nil), huge} {
		if _, err := Check(t.Context(), s, digest); !errors.Is(err, ErrInvalid) {
			t.Errorf("%s gave %v", digest, err)
		}
	}
}
