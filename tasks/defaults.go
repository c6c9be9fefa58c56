package tasks

import (
	"encoding/json"
	"math"

	"go.yaml.in/yaml/v3"
)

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
		"overrides": func(v value) {
			v.object(keys{"environment": into(&j.overrides.environment, environment), "score": into(&j.overrides.score, score)})
		},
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

// AsJSON rewrites YAML that came from elsewhere. Keys keep their order, and each scalar its spelling.
func AsJSON(file string, text []byte) ([]byte, error) {
	root, err := parseDocument(file, text)
	if err != nil {
		return nil, err
	}
	v := value{d: new(decoder), at: Position{File: file}}.child(root, "")
	var total cost
	if total.add(root, ""); total.tooMuch() {
		return nil, v.at.Errorf("with its aliases written out, it passes %d values or %s; send it as JSON", maxSentNodes, formatSize(maxSentBytes))
	}
	return appendJSON(nil, v), v.d.err()
}

func appendJSON(out []byte, v value) []byte {
	quote := func(text string) {
		quoted, _ := json.Marshal(text) // any string can be
		out = append(out, quoted...)
	}
	switch {
	case v.isMapping():
		out = append(out, '{')
		for i, e := range v.entries() {
			out = append(out, ","[:min(i, 1)]...)
			quote(e.name)
			out = appendJSON(append(out, ':'), e.value)
		}
		return append(out, '}')
	case v.node.Kind == yaml.SequenceNode:
		out = append(out, '[')
		for i, item := range v.items() {
			out = appendJSON(append(out, ","[:min(i, 1)]...), item)
		}
		return append(out, ']')
	case isNull(v.node):
		return append(out, "null"...)
	}
	if tag := v.node.ShortTag(); (tag == "!!bool" || tag == "!!int" || tag == "!!float") && json.Valid([]byte(v.node.Value)) {
		return append(out, v.node.Value...)
	}
	quote(text(v))
	return out
}

// TopKeys lists the keys of a job file, or none if it cannot be read.
func TopKeys(text []byte) (names []string) {
	if root, err := parseDocument("", text); err == nil {
		for _, e := range (value{d: new(decoder)}).child(root, "").entries() {
			names = append(names, e.name)
		}
	}
	return names
}
