package tasks

import "time"

const (
	defaultAgentWallTime = 30 * time.Minute
	defaultEndpointTime  = 2 * time.Hour
)

func (j *Job) readAgent(v value) {
	a := &j.Agent
	a.WallTime = defaultAgentWallTime
	if !v.isMapping() {
		named := []string{AgentOracle, AgentNop}
		if name := v.node.Value; Nearest(name, named) != "" {
			a.Kind = v.oneOf(named)
		} else {
			v.fail("%s is not an agent; write {command: COMMAND}, {samples: PATH}, oracle or nop", v.found())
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
		"model":         nil,
	})
	if len(a.Endpoints) > 0 && a.EndpointTime == 0 {
		a.EndpointTime = defaultEndpointTime
	}
	switch {
	case v.d.faults > faults:
	case (a.Command != "") == (j.Samples != nil):
		v.fail("an agent needs exactly one of command and samples; write {command: COMMAND}, {samples: PATH}, oracle or nop")
	case j.Samples == nil:
		a.Kind = AgentCommand
	default:
		a.Kind = AgentSamples
		for _, name := range []string{"files", "env", "artifacts", "image", "endpoints", "endpoint_time"} {
			if key, ok := set[name]; ok {
				key.fail("only a command agent takes %s; remove it", name)
			}
		}
	}
}
