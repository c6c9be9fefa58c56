package datasets

import (
	"cmp"
	"encoding/json"
	"errors"
	"maps"
	"math"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/tasks"
)

const harborVerifierTime = 600 * time.Second

// harborReader reads one task. It goes on past a fault, so that all are told at once.
type harborReader struct {
	*taskFolder
	config harborConfig
	faults []error
	// ungranted keeps one missing line of the job from being reported for each party and step.
	ungranted bool
}

func (h *harborReader) add(fault error) {
	if fault != nil && !slices.ContainsFunc(h.faults, func(e error) bool { return e.Error() == fault.Error() }) {
		h.faults = append(h.faults, fault)
	}
}

func (h *harborReader) at(key string) tasks.Position {
	return tasks.Position{File: h.path + "/task.toml", Key: key}
}

func (h *harborReader) fail(key, format string, args ...any) {
	h.add(h.at(key).Errorf(format, args...))
}

func (h *harborReader) failAt(file, format string, args ...any) {
	h.add(tasks.Position{File: h.path + "/" + file}.Errorf(format, args...))
}

func (h *harborReader) unsupported(key, whatIs string) {
	h.fail(key, "%s not supported; leave this task out", whatIs)
}

func readHarbor(folder *taskFolder) (task tasks.Task, err error) {
	h := &harborReader{taskFolder: folder}
	if h.config, err = readHarborConfig(h.path + "/task.toml"); err != nil {
		return task, err
	}
	if h.has(".harborignore") {
		h.warnOfIgnoreFile()
	}
	c := &h.config
	environment := h.environment("environment", &c.Environment, h.agentImage())
	environment.Network = h.agentNetwork(harborStep{})
	if len(c.Steps) == 0 {
		turn := h.turn(harborStep{}, "", environment)
		task = tasks.Task{Prompt: turn.Prompt, Agent: turn.Agent, Solution: turn.Solution, SolutionFiles: turn.SolutionFiles, Score: turn.Score}
	} else {
		task = h.steps(&environment)
	}
	task.ID, task.Environment, task.Metadata = h.id, environment, h.metadata()
	task.Healthcheck = h.healthcheck("environment.healthcheck", c.Environment.Healthcheck)
	if c.Environment.DockerImage != "" && !h.has("environment/Dockerfile") {
		task.Files = h.files(".", true, "environment")
	}
	if task.Solution != "" {
		task.SolutionEnv = h.solutionVariables()
	}
	return task, errors.Join(h.faults...)
}

// solutionVariables does not hold up other agents for a value that only the oracle needs.
func (h *harborReader) solutionVariables() map[string]string {
	before := h.faults
	env := h.variables("solution.env", map[string]string{"DEBIAN_FRONTEND": "noninteractive"}, h.config.Solution.Env)
	if h.job.Agent.Kind != tasks.AgentOracle {
		h.faults = before
	}
	return env
}

func (h *harborReader) agentImage() tasks.Image {
	image, ok := h.image(h.config.Environment.DockerImage, "environment")
	if !ok {
		h.fail("environment", "the task has no image; add environment/Dockerfile, or set docker_image")
	}
	return image
}

func (h *harborReader) agentNetwork(step harborStep) tasks.Network {
	grant, _ := h.job.Grants()
	return h.network("agent", "environment", grant, step.Agent.harborNetwork, h.config.Agent.harborNetwork, h.config.Environment.baseline())
}

func (h *harborReader) metadata() string {
	all := map[string]any{}
	for key, value := range map[string]string{"name": h.config.Task.Name, "source": h.config.Source} {
		if value != "" {
			all[key] = value
		}
	}
	maps.Copy(all, h.config.Metadata)
	maps.DeleteFunc(all, func(_ string, value any) bool {
		_, err := json.Marshal(value) // JSON has no nan or inf
		return err != nil
	})
	text, _ := json.Marshal(all)
	return string(text)
}

// environment merges a table over the job's environment. Its network is left to the caller.
func (h *harborReader) environment(key string, e *harborEnvironment, image tasks.Image) tasks.Environment {
	for _, feature := range []struct {
		used      bool
		key, name string
	}{
		{e.GPUs.value > 0, "gpus", "GPUs are"},
		{e.TPU != nil, "tpu", "TPUs are"},
		{e.OS != "" && !strings.EqualFold(e.OS, "linux"), "os", "Windows, and any other system but Linux, is"},
		{len(e.MCPServers) > 0, "mcp_servers", "MCP servers are"},
		{e.SkillsDir != "", "skills_dir", "skills are"},
	} {
		if feature.used {
			h.unsupported(key+"."+feature.key, feature.name)
		}
	}
	if e.Workdir != "" && !path.IsAbs(e.Workdir) {
		h.fail(key+".workdir", "%.100q is not an absolute path; write it like /app", e.Workdir)
	}
	own := tasks.Environment{Image: image, Env: h.variables(key+".env", e.Env), Limits: tasks.Limits{
		CPUs: e.CPUs.value, Memory: h.megabytes(key+".memory", e.MemoryMB, e.Memory), Disk: h.megabytes(key+".storage", e.StorageMB, e.Storage),
	}}
	if e.Workdir != "" {
		own.Workdir = path.Clean(e.Workdir)
	}
	return h.resolve(tasks.Draft{Task: tasks.Task{Environment: own, Score: tasks.Score{Run: "true"}}}).Environment
}

// resolve merges the job's defaults and overrides into a part of the task.
func (h *harborReader) resolve(draft tasks.Draft) tasks.Task {
	// The stand-in solution leaves it to turn to say which file the oracle lacks.
	draft.ID, draft.At, draft.Solution, draft.Score.Type = h.id, h.at(""), "true", tasks.ScoreScript
	task, err := h.job.Resolve(draft)
	h.add(err)
	return task
}

func (h *harborReader) steps(environment *tasks.Environment) tasks.Task {
	task := tasks.Task{StepReward: h.config.Strategy}
	if !slices.Contains([]string{"", tasks.StepsMean, tasks.StepsFinal}, task.StepReward) {
		h.fail("multi_step_reward_strategy", "%.40q is no strategy; use mean or final", task.StepReward)
	}
	seen := map[string]bool{}
	for i, step := range h.config.Steps {
		name := strings.ToLower(step.Name)
		if name == "" || name == "." || name == ".." || strings.ContainsAny(name, `/\`) || seen[name] {
			h.fail("steps.name", "%.100q cannot name a step; give each the name of its own folder in steps/", step.Name)
			continue
		}
		seen[name] = true
		if network := h.agentNetwork(step); i == 0 {
			environment.Network = network
		} else if !slices.Equal(network.Allow, environment.Network.Allow) {
			h.unsupported("steps.agent.network_mode", "an agent's network that changes between steps is")
		}
		folder := "steps/" + step.Name + "/"
		turn := h.turn(step, folder, *environment)
		turn.Name, turn.MinReward = step.Name, h.minReward("steps.min_reward", step.MinReward)
		turn.Files, turn.Healthcheck = h.files(".", true, folder+"workdir"), h.healthcheck("steps.healthcheck", step.Healthcheck)
		if h.has(folder + "workdir/setup.sh") {
			turn.Setup = "bash ./setup.sh"
		}
		task.Steps = append(task.Steps, turn)
	}
	// The runner reads the steps alone. Other readers of a task find the first.
	if len(task.Steps) > 0 {
		first := task.Steps[0]
		task.Prompt, task.Score, task.Agent = first.Prompt, first.Score, tasks.AgentTerms{User: h.user("agent.user", h.config.Agent.User)}
		if !slices.ContainsFunc(task.Steps, func(s tasks.Step) bool { return s.Solution == "" }) {
			task.Solution = first.Solution
		}
	}
	return task
}

// turn reads what lies in folder: a step's, or with none the whole task's.
func (h *harborReader) turn(step harborStep, folder string, environment tasks.Environment) tasks.Step {
	c := &h.config
	artifacts, exclude := h.artifacts(slices.Concat(c.Artifacts, step.Artifacts))
	turn := tasks.Step{Prompt: h.instruction(folder + "instruction.md"), Agent: tasks.AgentTerms{
		User: h.user("agent.user", step.Agent.User, c.Agent.User), WallTime: cmp.Or(step.Agent.Timeout, c.Agent.Timeout).duration(),
		Artifacts: append(slices.Clone(artifacts), "/logs/artifacts"),
	}}
	solution := folder + "solution"
	if !h.has(solution) {
		solution = "solution"
	}
	if turn.Solution = h.command("/solution/solve.sh", solution+"/solve.sh"); turn.Solution != "" {
		turn.SolutionFiles = h.files("/solution", false, solution)
	} else if h.job.Agent.Kind == tasks.AgentOracle {
		h.failAt(folder+"solution/solve.sh", "it is missing, so the oracle agent has nothing to run; add it, or choose another agent")
	}
	turn.Score = h.verifier(&step.Verifier, folder, environment, artifacts, exclude)
	return turn
}

// verifier lays a step's table, which may be empty, over the task's.
func (h *harborReader) verifier(step *harborVerifier, folder string, environment tasks.Environment, artifacts, exclude []string) tasks.Score {
	whole := &h.config.Verifier
	own := tasks.Score{Sandbox: tasks.SandboxSame, Run: h.command("/tests/test.sh", "tests/test.sh", folder+"tests/test.sh")}
	table := &h.config.Environment
	var separate *tasks.Environment
	bundled := false
	if cmp.Or(h.placement(step), h.placement(whole)) == "separate" {
		table = cmp.Or(step.Environment, whole.Environment, table)
		var image tasks.Image
		image, bundled = h.verifierImage(step, folder)
		environment = h.environment("verifier.environment", table, image)
		separate, own.Sandbox, own.Paths = &environment, "", artifacts
		if table != &h.config.Environment && table.Healthcheck != nil {
			h.unsupported("verifier.environment.healthcheck", "a healthcheck of the verifier's own is")
		}
	}
	switch {
	case bundled:
		own.Run = "chmod +x /tests/test.sh 2>/dev/null; " + cmp.Or(own.Run, "/tests/test.sh")
	case own.Run == "":
		h.failAt(folder+"tests/test.sh", "it is missing; add the script that writes /logs/verifier/reward.txt")
		own.Run = "true"
	default:
		own.Files = h.files("/tests", false, "tests", folder+"tests")
	}
	// Harbor's timeout is wall time, so CPU time must not run out first.
	own.WallTime = cmp.Or(cmp.Or(step.Timeout, whole.Timeout).duration(), harborVerifierTime)
	cpuTime := min(own.WallTime.Seconds()*math.Ceil(environment.Limits.CPUs), 1e9)
	score := h.resolve(tasks.Draft{Task: tasks.Task{Score: own}, CPUTime: time.Duration(cpuTime * float64(time.Second))}).Score
	if score.Type != tasks.ScoreScript {
		return score // the job's overrides have put another scorer in its place
	}
	score.Logs, score.Environment = score.RewardFile == "", separate
	if separate != nil {
		score.Exclude, separate.Network = exclude, tasks.Network{}
	}
	score.User, score.Env = h.user("verifier.user", step.User, whole.User), h.variables("verifier.env", whole.Env, step.Env)
	for _, hook := range slices.Concat(whole.Collect, step.Collect) {
		h.onlyMain("verifier.collect.service", hook.Service)
		score.Collect = append(score.Collect, tasks.Hook{Command: hook.Command, User: h.user("verifier.collect.user", hook.User), WallTime: hook.Timeout.duration()})
	}
	agentGrant, grant := h.job.Grants()
	jobKey := "score"
	if !grant.Given { // as in Harbor, the verifier then shares the environment's
		grant, jobKey = agentGrant, "environment"
	}
	score.Network = h.network("verifier", jobKey, grant, step.harborNetwork, whole.harborNetwork, table.baseline())
	return score
}

func (h *harborReader) placement(v *harborVerifier) string {
	switch {
	case v.Placement != "" && v.Placement != "shared" && v.Placement != "separate":
		h.fail("verifier.environment_mode", "%.40q is no mode; use shared or separate", v.Placement)
	case v.Environment != nil && v.Placement == "shared":
		h.fail("verifier.environment_mode", "a shared verifier has no [verifier.environment]; remove one of the two")
	case v.Environment != nil:
		return "separate"
	}
	return v.Placement
}

// verifierImage prefers the step's own image, then the task's verifier's, which both hold the tests, and then the agent's.
func (h *harborReader) verifierImage(step *harborVerifier, folder string) (image tasks.Image, holdsTests bool) {
	if folder != "" {
		if image, ok := h.image(cmp.Or(step.Environment, &harborEnvironment{}).DockerImage, folder+"tests"); ok {
			return image, true
		}
	}
	if image, ok := h.image(cmp.Or(h.config.Verifier.Environment, &harborEnvironment{}).DockerImage, "tests"); ok {
		return image, true
	}
	return h.agentImage(), false
}
