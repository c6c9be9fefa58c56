package tasks

import (
	"fmt"
	"math"
	"slices"
	"strings"
	"time"
)

// Store gives the reader of a job file what lies outside it. Paths are as the
// user wrote them, and an error reads "what is wrong; what to do".
type Store interface {
	// Files stores a file, whose Path is then ".", or what a directory holds.
	// visible says that the agent will see them.
	Files(path string, visible bool) ([]File, error)
	// Image stores the sources of an image.
	Image(LocalImage) (Image, error)
	// Formats names the formats of dataset that can be read.
	Formats() []string
}

// LocalImage is the paths of an image's sources: Archive, Dir, or Dockerfile with an optional Context.
type LocalImage struct{ Archive, Dir, Dockerfile, Context string }

// DataFile is a file of rows, and the place in the job file that names it.
type DataFile struct {
	Path string
	At   Position
}

// Draft is a task as a dataset gives it: what it leaves zero comes from the job.
type Draft struct {
	Task
	At Position
	// CPUTime is the scorer's where neither the task nor the job sets one.
	CPUTime time.Duration
	// Defaults has an Environment and a Score that are the format's, not the row's: the job's keys beat them.
	Defaults Task
	// ImageEnv, if set, gives the variables that the task's final image needs. Any others beat them.
	ImageEnv func(Image) map[string]string
	// Cells beat the rest of the draft.
	Cells []Cell
	// Placeholder, if set, gives what {name} stands for in the dataset's image.
	Placeholder func(name string) (text string, found bool)
}

// Job is a job file that has been read. It is not safe for concurrent use.
type Job struct {
	Name     string
	Seed     int64
	Rollouts int64 // per task, or per row of Samples
	Agent    Agent
	Samples  *DataFile // set when the agent is samples

	// Either Tasks is set, or Dataset, whose tasks go through Resolve.
	Tasks   []Task
	Dataset *Dataset

	// Destinations are those that the job file itself allows anywhere, and no dataset.
	Destinations []Destination

	layers
	overrides     layers
	usedScoreKeys map[string]bool
	warnings      []string
}

type layers struct {
	environment layer[Environment]
	score       layer[Score]
}

// ParseJob reads the UTF-8 text of a job file. Every error holds an *InputError.
func ParseJob(file string, source []byte, store Store) (*Job, error) {
	root, err := parseDocument(file, source)
	if err != nil {
		return nil, err
	}
	d := &decoder{store: store}
	v := value{d: d, at: Position{File: file}}.child(root, "")
	j := &Job{Name: "job", Rollouts: 1, usedScoreKeys: map[string]bool{}}
	inline, set := j.read(v)
	// What is missing is often only misspelled, so it waits until the rest is right.
	if d.faults > 0 {
		return nil, d.err()
	}
	if _, ok := set["tasks"]; !ok {
		v.fail("the job has no tasks; add tasks, as a list or as {from: PATH}")
	}
	if _, ok := set["agent"]; !ok {
		v.fail("the job has no agent; add agent, as %s", agentForms)
	}
	j.Tasks = slices.Grow(j.Tasks, len(inline))
	for _, t := range inline {
		j.Tasks = append(j.Tasks, j.resolve(d, t.draft(), t.layers))
	}
	if d.faults > 0 {
		return nil, d.err()
	}
	j.Destinations = d.destinations
	return j, nil
}

// anchorPrefix starts the keys that are only a place to define anchors, as in Compose files.
const anchorPrefix = "x-"

// read reads the top level, and returns the keys that it sets.
func (j *Job) read(v value) (inline []inlineTask, set map[string]value) {
	entries := slices.DeleteFunc(v.entries(), func(e entry) bool { return strings.HasPrefix(e.name, anchorPrefix) })
	set = v.readEntries(entries, keys{
		"version":     checkVersion,
		"name":        into(&j.Name, argument),
		"environment": into(&j.environment, environment),
		"score":       into(&j.score, score),
		"tasks":       func(v value) { inline = j.readTasks(v) },
		"agent":       j.readAgent,
		"trace":       func(v value) { j.Agent.Untraced = !yesOrNo(v) },
		"rollouts":    into(&j.Rollouts, integer(1, math.MaxInt32)),
		"seed":        into(&j.Seed, integer(math.MinInt64, math.MaxInt64)),
		"overrides":   j.readOverrides,
	})
	return inline, set
}

func (j *Job) readOverrides(v value) {
	v.object(keys{"environment": into(&j.overrides.environment, environment), "score": into(&j.overrides.score, score)})
}

func checkVersion(v value) {
	if n, unit, _ := v.quantity(); n != 1 || unit != "" {
		v.fail("this rollfarm reads version 1, not %s; write 1 or upgrade rollfarm", v.found())
	}
}

// Resolve merges the job's defaults and overrides into a dataset's task.
func (j *Job) Resolve(draft Draft) (Task, error) {
	d := &decoder{store: rowStore{}}
	if j.Dataset != nil && j.Dataset.image != nil {
		draft.Environment.Image = j.patternImage(d, &draft)
	}
	own := layers{
		environment: takeLayer(&draft.Environment, environmentFields, draft.At),
		score:       takeLayer(&draft.Score, scoreFields, draft.At),
	}
	if j.readCells(d, &draft, &own); d.faults > 0 {
		return Task{}, d.err()
	}
	for _, s := range takeLayer(&draft.Defaults.Score, scoreFields, draft.At) {
		if j.score.find(s.key) == nil && own.score.find(s.key) == nil {
			own.score = append(own.score, s)
		}
	}
	task := j.resolve(d, draft, own)
	if draft.ImageEnv != nil {
		task.Environment.Env = mergeVariables(draft.ImageEnv(task.Environment.Image), task.Environment.Env)
	}
	return task, d.err()
}

func (j *Job) resolve(d *decoder, draft Draft, own layers) Task {
	task := draft.Task
	task.Environment = j.resolveEnvironment(d, takeLayer(&draft.Defaults.Environment, environmentFields, draft.At), own.environment)
	task.Score = j.resolveScore(d, draft, own.score)
	if j.Agent.Kind == AgentOracle && strings.TrimSpace(task.Solution) == "" {
		d.fail(draft.At, "task %q has no solution for the oracle agent to run; add one or choose another agent", task.ID)
	}
	return task
}

func (j *Job) warn(at Position, format string, args ...any) {
	if warning := at.String() + ": " + fmt.Sprintf(format, args...); !slices.Contains(j.warnings, warning) {
		j.warnings = append(j.warnings, warning)
	}
}

// Warnings lists what is allowed but may not be meant. Call it after the last Resolve.
func (j *Job) Warnings() []string {
	for _, s := range j.score {
		if !j.usedScoreKeys[s.key] && j.overrides.score.find(s.key) == nil {
			j.warn(s.at, "no task uses this default; to make it beat the tasks' own, move it under overrides")
		}
	}
	return j.warnings
}
