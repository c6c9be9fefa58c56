package livewire

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"slices"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

// CheckSource refuses a request with two sources, or with bad terms.
func (r SandboxRequest) CheckSource() error {
	inline := given(r.Environment) || given(r.Task)
	switch {
	case (r.Taskset == "") != (r.TaskID == ""):
		return Invalid.Errorf("taskset and task_id go together; give both")
	case inline && r.Taskset+r.Snapshot != "", r.Taskset != "" && r.Snapshot != "":
		return Invalid.Errorf("the request has several sources; give an environment or a task, a taskset, or a snapshot")
	}
	return r.Check()
}

func given(value json.RawMessage) bool { return len(value) > 0 && string(value) != "null" }

// Inline reads the request's environment and task. A task without a Score stands for a bare environment.
func (r SandboxRequest) Inline(ctx context.Context) (*tasks.Rollout, error) {
	var task tasks.Task
	environment, image, err := takeDockerfile(r.Environment)
	if err == nil && given(r.Task) {
		var defaults []byte
		if given(environment) {
			defaults = slices.Concat([]byte(`{"environment":`), environment, []byte("}"))
		}
		task, image, err = inlineTask(ctx, r.Task, defaults, image)
	} else if err == nil {
		task.Environment, err = datasets.InlineEnvironment("the request", environment)
	}
	if errors.As(err, new(*tasks.InputError)) {
		return nil, Invalid.Errorf("%v", err)
	} else if err != nil {
		return nil, err
	}
	if image != nil {
		task.Environment.Image = *image
	}
	rollout := &tasks.Rollout{Task: &task, Seed: plan.RolloutSeed(0, task.ID, 0)}
	rollout.GraderSeed, err = plan.GraderSeed(0, &task)
	return rollout, err
}

// inlineTask also returns the image that has yet to be put in the task, if any.
func inlineTask(ctx context.Context, text, defaults json.RawMessage, image *tasks.Image) (task tasks.Task, _ *tasks.Image, err error) {
	var fields map[string]json.RawMessage
	if json.Unmarshal(text, &fields) == nil && given(keyOf(fields["environment"], "image")) {
		if fields["environment"], image, err = takeDockerfile(fields["environment"]); image != nil {
			text, err = jsonio.Marshal(fields)
		}
	}
	if err == nil {
		task, err = datasets.InlineTask(ctx, text, defaults)
	}
	return task, image, err
}

func keyOf(object json.RawMessage, key string) json.RawMessage {
	var fields map[string]json.RawMessage
	_ = json.Unmarshal(object, &fields)
	return fields[key]
}

// takeDockerfile takes out an image that is a Dockerfile's text, where a job file would have its path.
func takeDockerfile(environment json.RawMessage) (rest json.RawMessage, _ *tasks.Image, err error) {
	var fields map[string]json.RawMessage
	if !given(environment) {
		return nil, nil, nil
	} else if json.Unmarshal(environment, &fields) != nil || !given(keyOf(fields["image"], "dockerfile")) {
		return environment, nil, nil
	}
	var source struct {
		Dockerfile, Context, Target string
		Args                        map[string]string
	}
	switch err := Decode(bytes.NewReader(fields["image"]), &source); {
	case err != nil || source.Dockerfile == "" || len(source.Dockerfile) > MaxCommand:
		return nil, nil, Invalid.Errorf(`the image is not valid; write it like {"dockerfile": TEXT, "context": DIGEST, "args": {NAME: TEXT}, "target": STAGE}, with up to 1 MiB of text`)
	case source.Context != "" && !blob.Valid(source.Context):
		return nil, nil, Invalid.Errorf("image.context is no digest; upload a tar of the folder with PUT /v1/blobs/{digest}, and give that digest")
	}
	delete(fields, "image")
	rest, err = jsonio.Marshal(fields)
	return rest, &tasks.Image{Dockerfile: source.Dockerfile, Context: source.Context, Target: source.Target, Args: source.Args}, err
}
