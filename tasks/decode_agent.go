package tasks

import (
	"slices"
	"time"
)

const (
	defaultAgentWallTime = 30 * time.Minute
	defaultEndpointTime  = 2 * time.Hour

	agentForms = "{command: COMMAND}, {model: {url: URL, name: NAME}}, {samples: PATH}, oracle or nop"
)

func (j *Job) readAgent(v value) {
	a := &j.Agent
	a.WallTime = defaultAgentWallTime
	if !v.isMapping() {
		named := []string{AgentOracle, AgentNop}
		if name := v.node.Value; Nearest(name, named) != "" {
			a.Kind = v.oneOf(named)
		} else {
			v.fail("%s is not an agent; write %s", v.found(), agentForms)
		}
		return
	}
	faults := v.d.faults
	set := v.object(keys{
		"command":       into(&a.Command, argument),
		"samples":       into(&j.Samples, dataFile),
		"files":         into(&a.Files, visibleFiles),
		"env":           into(&a.Env, variables),
		"artifacts":     into(&a.Artifacts, listOf(guestPath)),
		"wall_time":     into(&a.WallTime, duration),
		"cpu_time":      into(&a.CPUTime, duration),
		"image":         func(v value) { a.Image = new(image(v)) },
		"endpoints":     into(&a.Endpoints, endpoints),
		"endpoint_time": into(&a.EndpointTime, duration),
		"programs":      into(&a.Programs, programRules),
		"model":         into(&a.Model, model),
	})
	if len(a.Servers()) > 0 && a.EndpointTime == 0 {
		a.EndpointTime = defaultEndpointTime
	}
	if v.d.faults > faults {
		return
	}
	kinds := slices.DeleteFunc([]string{AgentCommand, AgentModel, AgentSamples}, func(kind string) bool { _, ok := set[kind]; return !ok })
	if len(kinds) != 1 {
		v.fail("an agent needs exactly one of command, model and samples; write %s", agentForms)
		return
	}
	a.Kind = kinds[0]
	refuse := func(takers string, names ...string) {
		for _, name := range names {
			if key, ok := set[name]; ok {
				key.fail("only %s takes %s; remove it", takers, name)
			}
		}
	}
	if a.Kind != AgentCommand {
		refuse("a command agent", "image", "endpoints")
	}
	if a.Kind == AgentSamples {
		refuse("a command or a model", "endpoint_time")
	}
	if a.Kind == AgentSamples || a.Kind == AgentModel && len(a.Model.ToolsFor(true)) == 0 {
		refuse("a command or a model with tools", "files", "env", "artifacts", "programs")
	}
}
