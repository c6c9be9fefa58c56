package tasks

import (
	"encoding/json"
	"fmt"
	"maps"
	"reflect"
	"slices"
	"strings"
	"time"

	"go.yaml.in/yaml/v3"
)

const (
	maxPath  = 4096
	maxSteps = 1000
	// maxWait is the longest time that is worked out from others, such as a grader's from its CPUs.
	maxWait = 100 * maxDuration
)

// Checker holds values that came from elsewhere, such as JSON, to the rules of
// a job file. It gives each field to the reader of its key, so the two cannot
// disagree. The zero value is ready for use, by one goroutine.
type Checker struct {
	// Blob, if set, is told of each digest that a value names, with the size claimed for it or -1.
	Blob func(digest string, size int64)

	d    decoder
	node yaml.Node
	// passed is the latest task's environment, which the next is likely to share.
	passed *Environment
}

var digestForm = matching(`sha256:[0-9a-f]{64}`, "a digest", "sha256: and 64 hex digits")

// Task returns the first fault of t, as "key: what is wrong".
func (c *Checker) Task(t *Task) error {
	c.read("id", t.ID, argument)
	c.files("files", t.Files)
	c.files("solution_files", t.SolutionFiles)
	c.variables("solution_env", t.SolutionEnv)
	c.terms("agent", &t.Agent)
	c.healthcheck("healthcheck", t.Healthcheck)
	c.score("score", &t.Score, t.Environment.Isolation)
	if !IsMetadata(t.Metadata) {
		c.fail("metadata", "it is not a JSON object")
	}
	c.optional("step_reward", t.StepReward, choiceOf(StepsMean, StepsFinal))
	if len(t.Steps) > maxSteps {
		c.fail("steps", "there are more than %d", maxSteps)
	}
	for i := range t.Steps {
		step := &t.Steps[i]
		c.read("steps.name", step.Name, argument)
		c.optional("steps.setup", step.Setup, argument)
		c.files("steps.files", step.Files)
		c.files("steps.solution_files", step.SolutionFiles)
		c.healthcheck("steps.healthcheck", step.Healthcheck)
		c.terms("steps.agent", &step.Agent)
		c.score("steps.score", &step.Score, t.Environment.Isolation)
	}
	if !reflect.DeepEqual(c.passed, &t.Environment) {
		if c.environment("environment", &t.Environment); c.d.faults == 0 {
			c.passed = new(t.Environment)
		}
	}
	return c.verdict()
}

// Environment returns the first fault of e.
func (c *Checker) Environment(e *Environment) error {
	c.environment("environment", e)
	return c.verdict()
}

// Agent returns the first fault of a.
func (c *Checker) Agent(a *Agent) error {
	c.read("agent", a.Kind, choiceOf(AgentCommand, AgentModel, AgentSamples, AgentOracle, AgentNop))
	c.time("agent.wall_time", a.WallTime, maxDuration)
	c.optionalTime("agent.cpu_time", a.CPUTime)
	switch {
	case a.Kind == AgentModel:
		c.model("agent.model", a.Model)
		if a.Command != "" || a.Image != nil || len(a.Endpoints) > 0 {
			c.fail("agent", "only a command agent takes command, image and endpoints")
		}
	case a.Model != nil:
		c.fail("agent", "only a model agent takes model")
	case a.Kind == AgentCommand:
		c.read("agent.command", a.Command, argument)
	case !reflect.DeepEqual(*a, Agent{Kind: a.Kind, WallTime: a.WallTime, CPUTime: a.CPUTime, Untraced: a.Untraced}):
		c.fail("agent", "only a command agent or a model takes more than wall_time and cpu_time")
	}
	c.programs(a)
	c.files("agent.files", a.Files)
	c.variables("agent.env", a.Env)
	c.each("agent.artifacts", a.Artifacts, boundedPath)
	if a.Image != nil {
		c.image("agent.image", a.Image)
	}
	if len(a.Servers()) > 0 || a.EndpointTime != 0 {
		c.time("agent.endpoint_time", a.EndpointTime, maxDuration)
	}
	if len(a.Endpoints) > 0 {
		text, _ := json.Marshal(a.Endpoints) // their JSON has the keys of the job file
		endpoints(value{&c.d, jsonNode(text, Position{}), Position{Key: "agent.endpoints"}})
	}
	return c.verdict()
}

// IsMetadata reports whether text is empty or a JSON object.
func IsMetadata(text string) bool { return text == "" || text[0] == '{' && json.Valid([]byte(text)) }

func (c *Checker) verdict() error {
	found := c.d.errors
	if c.d = (decoder{}); len(found) > 0 {
		return fmt.Errorf("%s: %.500s", found[0].Key, found[0].Message)
	}
	return nil
}

func (c *Checker) fail(key, format string, args ...any) {
	c.d.fail(Position{Key: key}, format, args...)
}

// value is text as if a job file had it at key. It lasts until the next call.
func (c *Checker) value(key, text string) value {
	c.node = yaml.Node{Kind: yaml.ScalarNode, Tag: "!!str", Value: text}
	return value{&c.d, &c.node, Position{Key: key}}
}

func (c *Checker) read(key, text string, reader func(value) string) string {
	if c.d.faults > 0 { // only the first is told
		return text
	}
	return reader(c.value(key, text))
}

func (c *Checker) optional(key, text string, reader func(value) string) {
	if text != "" {
		c.read(key, text, reader)
	}
}

func (c *Checker) each(key string, list []string, reader func(value) string) {
	for _, text := range list {
		c.read(key, text, reader)
	}
}

// settled also refuses the spellings that the reader would have changed.
func (c *Checker) settled(key, text string, reader func(value) string) {
	if usual := c.read(key, text, reader); usual != text {
		c.fail(key, "%.60q is stored as %.60q", text, usual)
	}
}

func (c *Checker) time(key string, t, most time.Duration) {
	if t < time.Millisecond || t > most {
		c.fail(key, "%v is out of range; write a time from 1ms to 365d", t)
	}
}

func (c *Checker) optionalTime(key string, t time.Duration) {
	if t != 0 {
		c.time(key, t, maxWait)
	}
}

func (c *Checker) blob(key, digest string, size int64) {
	if c.read(key, digest, digestForm); c.d.faults == 0 && c.Blob != nil {
		c.Blob(digest, size)
	}
}

// variables is as lenient as the most lenient reader, Harbor's.
func (c *Checker) variables(key string, all map[string]string) {
	for _, name := range slices.Sorted(maps.Keys(all)) {
		if name == "" || strings.ContainsAny(name, "=\x00") || strings.ContainsRune(all[name], 0) {
			c.fail(key, "%.40q cannot be set as a variable; remove it", name)
		}
	}
}

func boundedPath(v value) string {
	if len(v.node.Value) > maxPath {
		v.fail("%s is longer than %d bytes; shorten it", v.found(), maxPath)
	}
	return guestPath(v)
}

// filePath allows a name of spaces alone, which a folder may hold.
func filePath(v value) string {
	if name := v.node.Value; name != "" && strings.TrimSpace(name) == "" && len(name) <= 255 {
		return name
	}
	return boundedPath(v)
}

func (c *Checker) files(key string, files []File) {
	seen := map[string]bool{}
	for _, f := range files {
		c.settled(key, f.Path, filePath)
		kinds := 0
		for _, is := range []bool{f.Dir, f.Link != "", f.Blob != "", f.Text != ""} {
			if is {
				kinds++
			}
		}
		switch {
		case f.Path == "." || f.Path == "/" || seen[f.Path]:
			c.fail(key, "%.100q is the root, or is named twice", f.Path)
		case kinds > 1 || f.Size < 0 || f.Size > 0 && f.Blob == "":
			c.fail(key, "%.100q is not just one of a folder, a link, a blob and text", f.Path)
		case f.Mode > 0o777:
			c.fail(key, "%.100q has the mode %#o, with more than permissions in it", f.Path, f.Mode)
		case len(f.Link) > maxPath || strings.ContainsRune(f.Link, 0):
			c.fail(key, "%.100q is a link to something that is not a path", f.Path)
		case f.Blob != "":
			c.blob(key, f.Blob, f.Size)
		}
		seen[f.Path] = true
	}
	if len(files) > 1 && c.d.faults == 0 {
		checkTree(&c.d, Position{Key: key}, files)
	}
}

func (c *Checker) terms(key string, t *AgentTerms) {
	c.optional(key+".user", t.User, userName)
	c.optionalTime(key+".wall_time", t.WallTime)
	c.variables(key+".env", t.Env)
	c.each(key+".artifacts", t.Artifacts, boundedPath)
}

func (c *Checker) healthcheck(key string, h *Healthcheck) {
	if h == nil {
		return
	}
	c.read(key, h.Command, argument)
	for _, t := range []time.Duration{h.Interval, h.Timeout, h.StartPeriod, h.StartInterval} {
		c.optionalTime(key, t)
	}
	if h.Retries < 0 {
		c.fail(key, "retries is negative")
	}
}
