package tasks

import "math"

// ParseDefaults reads what tasks that come one at a time have in common, as a job whose tasks go through
// Resolve. It may name no file. object must be valid JSON. Every error holds an *InputError.
func ParseDefaults(at Position, object []byte, formats []string) (*Job, error) {
	d := &decoder{store: formatStore{formats: formats}}
	j := &Job{Name: "tasks", Rollouts: 1, Agent: SamplesAgent(), Dataset: &Dataset{DataFile: DataFile{Path: "the row", At: at}}, usedScoreKeys: map[string]bool{}}
	value{d, jsonNode(object, at), at}.object(keys{
		"environment": into(&j.environment, environment),
		"score":       into(&j.score, score),
		"seed":        into(&j.Seed, integer(math.MinInt64, math.MaxInt64)),
		"format":      into(&j.Dataset.Format, formatName),
		"columns":     into(&j.Dataset.Columns, columns),
		"overrides":   j.readOverrides,
	})
	return j, d.err()
}

// SamplesAgent is the agent of completions that were made elsewhere.
func SamplesAgent() Agent { return Agent{Kind: AgentSamples, WallTime: defaultAgentWallTime} }

// ResolveEnvironment returns the environment of a task that has none of its own.
func (j *Job) ResolveEnvironment() (Environment, error) {
	d := new(decoder)
	return j.resolveEnvironment(d, nil, nil), d.err()
}

type formatStore struct {
	rowStore
	formats []string
}

func (s formatStore) Formats() []string { return s.formats }
