package mcp

import (
	"cmp"
	"context"
	"fmt"
	"net/url"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/livewire"
)

const (
	// maxOutput bounds each stream of a command, in bytes, so that one call cannot fill a model's context.
	maxOutput      = 16 << 10
	maxListed      = 100
	defaultTimeout = 120
)

// Target is the argument that most tools have.
type Target struct {
	EnvironmentID string `json:"environment_id" jsonschema:"The id from environment_create or environment_fork."`
}

// call is session.call on a path below the environment's.
func (t Target) call(ctx context.Context, s *session, method, below string, in, out any) error {
	if err := t.check(); err != nil {
		return err
	}
	return s.call(ctx, method+" "+t.path()+below, in, out)
}

func (t Target) check() error {
	if livewire.WorkerOf(t.EnvironmentID) == "" {
		return fmt.Errorf("%.200q is no environment's id; environment_list shows yours, and environment_create makes one", t.EnvironmentID)
	}
	return nil
}

func (t Target) path() string { return "/v1/sandboxes/" + url.PathEscape(t.EnvironmentID) }

type createArguments struct {
	Image      string   `json:"image,omitempty" jsonschema:"A container image, such as python:3.12-slim."`
	Setup      []string `json:"setup,omitempty" jsonschema:"Shell commands that prepare the image, such as pip install numpy. They have the network, and their result is cached."`
	Network    []string `json:"network,omitempty" jsonschema:"The hosts that commands may reach, such as example.org."`
	Memory     string   `json:"memory,omitempty" jsonschema:"The limit on memory. The default is 1GiB."`
	SnapshotID string   `json:"snapshot_id,omitempty" jsonschema:"Start from this snapshot, in place of all other arguments."`
	Taskset    string   `json:"taskset,omitempty" jsonschema:"With task_id: start from a task that is registered on the farm, and return its prompt."`
	TaskID     string   `json:"task_id,omitempty" jsonschema:"The task's id within the taskset."`
}

type environment struct {
	Target
	Workdir string `json:"workdir"`
	Carries string `json:"carries"`
	Prompt  string `json:"prompt,omitempty"`
}

func environmentOf(box livewire.Sandbox) environment {
	return environment{Target{box.ID}, box.Workdir, box.Carries, box.Prompt}
}

func (s *session) create(ctx context.Context, in createArguments) (_ environment, err error) {
	asked := livewire.SandboxRequest{Snapshot: in.SnapshotID, Taskset: in.Taskset, TaskID: in.TaskID, SandboxTerms: s.terms}
	keys := map[string]any{}
	if in.Image != "" {
		keys["image"] = in.Image
	}
	if len(in.Setup) > 0 {
		keys["setup"] = in.Setup
	}
	if len(in.Network) > 0 {
		keys["network"] = map[string]any{"allow": in.Network}
	}
	if in.Memory != "" {
		keys["limits"] = map[string]any{"memory": in.Memory}
	}
	if len(keys) > 0 {
		if asked.Environment, err = jsonio.Marshal(keys); err != nil {
			return environment{}, err
		}
	}
	var box livewire.Sandbox
	if err = s.call(ctx, "POST /v1/sandboxes", asked, &box); err == nil {
		s.remember(Target{box.ID}.path())
	}
	return environmentOf(box), err
}

type executeArguments struct {
	Target
	Command string  `json:"command" jsonschema:"A bash command or script."`
	Stdin   string  `json:"stdin,omitempty" jsonschema:"The command's input."`
	Cwd     string  `json:"cwd,omitempty" jsonschema:"Where it runs. The default is the environment's workdir."`
	User    string  `json:"user,omitempty" jsonschema:"A name or uid. The default is the environment's user."`
	Timeout float64 `json:"timeout,omitempty" jsonschema:"Seconds after which it is killed. The default is 120."`
}

type execution struct {
	Status    string `json:"status" jsonschema:"exited, or the limit that ended it: timeout, memory_limit, process_limit or disk_limit."`
	ExitCode  int    `json:"exit_code"`
	Stdout    string `json:"stdout"`
	Stderr    string `json:"stderr"`
	Truncated bool   `json:"truncated,omitempty"`
}

func (s *session) execute(ctx context.Context, in executeArguments) (execution, error) {
	var out livewire.ExecOutcome
	err := in.call(ctx, s, "POST", "/exec", livewire.ExecRequest{
		Command: cmp.Or(in.Command, ":"), Stdin: in.Stdin, Cwd: in.Cwd, User: in.User, Timeout: livewire.Seconds(cmp.Or(in.Timeout, defaultTimeout)), MaxOutput: maxOutput,
	}, &out)
	return execution{out.Status, out.ExitCode, out.Stdout, out.Stderr, out.Truncated}, err
}

type saved struct {
	SnapshotID string `json:"snapshot_id"`
	Carries    string `json:"carries"`
}

func (s *session) snapshot(ctx context.Context, in Target) (saved, error) {
	var out livewire.SandboxSnapshot
	err := in.call(ctx, s, "POST", "/snapshot", livewire.LifetimeRequest{Lifetime: s.terms.Lifetime}, &out)
	if err == nil {
		s.remember("/v1/snapshots/" + out.ID)
	}
	return saved{out.ID, out.Carries}, err
}

type restoreArguments struct {
	Target
	SnapshotID string `json:"snapshot_id" jsonschema:"The id from environment_snapshot."`
}

func (s *session) restore(ctx context.Context, in restoreArguments) (environment, error) {
	var box livewire.Sandbox
	err := in.call(ctx, s, "POST", "/restore", livewire.RestoreRequest{Snapshot: in.SnapshotID}, &box)
	return environmentOf(box), err
}

type forkArguments struct {
	Target
	Count int `json:"count,omitempty" jsonschema:"How many copies to make, from 1 (the default) to 64."`
}

type copies struct {
	EnvironmentIDs []string `json:"environment_ids"`
	Carries        string   `json:"carries"`
}

func (s *session) fork(ctx context.Context, in forkArguments) (copies, error) {
	var forks livewire.Forks
	err := in.call(ctx, s, "POST", "/fork", livewire.ForkRequest{Count: new(cmp.Or(in.Count, 1))}, &forks)
	out := copies{Carries: forks.Carries}
	for _, box := range forks.Sandboxes {
		out.EnvironmentIDs = append(out.EnvironmentIDs, box.ID)
		s.remember(Target{box.ID}.path())
	}
	return out, err
}

type destroyed struct {
	Destroyed bool `json:"destroyed"`
}

func (s *session) destroy(ctx context.Context, in Target) (destroyed, error) {
	err := in.call(ctx, s, "DELETE", "", nil, nil)
	if err == nil {
		s.forget(in.path())
	}
	return destroyed{err == nil}, err
}

type environments struct {
	Environments []environment `json:"environments"`
	Truncated    bool          `json:"truncated,omitempty"`
}

func (s *session) list(ctx context.Context, _ struct{}) (environments, error) {
	var all livewire.SandboxList
	err := s.call(ctx, "GET /v1/sandboxes", nil, &all)
	out := environments{[]environment{}, len(all.Sandboxes) > maxListed}
	for _, box := range all.Sandboxes[max(0, len(all.Sandboxes)-maxListed):] {
		out.Environments = append(out.Environments, environmentOf(box))
	}
	return out, err
}
