package tasks

import (
	"cmp"
	"maps"
	"slices"
	"time"
)

// scorer is what the job file knows of a scorer type.
type scorer struct {
	required, optional []string // keys, besides commonScoreKeys
	cpuTime            time.Duration
	wallTime           func(cpuTime time.Duration) time.Duration
}

var scorers = map[string]scorer{
	ScoreFunction: {
		required: []string{"entry_point", "tests"},
		optional: []string{"prelude"},
		cpuTime:  10 * time.Second,
		wallTime: func(cpu time.Duration) time.Duration { return max(30*time.Second, 10*cpu) },
	},
	ScoreScript: {
		required: []string{"run"},
		optional: []string{"files", "reward_file", "paths", "network", "sandbox"},
		cpuTime:  10 * time.Minute,
		wallTime: func(cpu time.Duration) time.Duration { return max(10*time.Minute, cpu) },
	},
}

var (
	commonScoreKeys    = []string{"type", "cpu_time", "wall_time"}
	unsupportedScorers = []string{"stdio", "answer", "suite"}
	entryPoint         = matching(pythonName, "the name of a Python function", "add, without brackets")
)

var scoreFields = map[string]field[Score]{
	"type":        replacing(scorerType, func(s *Score) *string { return &s.Type }),
	"cpu_time":    replacing(duration, func(s *Score) *time.Duration { return &s.CPUTime }),
	"wall_time":   replacing(duration, func(s *Score) *time.Duration { return &s.WallTime }),
	"entry_point": replacing(entryPoint, func(s *Score) *string { return &s.EntryPoint }),
	"tests":       replacing(argument, func(s *Score) *string { return &s.Tests }),
	"prelude":     replacing(text, func(s *Score) *string { return &s.Prelude }),
	"run":         replacing(argument, func(s *Score) *string { return &s.Run }),
	"files":       merging(hiddenFiles, func(s *Score) *[]File { return &s.Files }, mergeFiles),
	"reward_file": replacing(guestPath, func(s *Score) *string { return &s.RewardFile }),
	"paths":       replacing(listOf(guestPath), func(s *Score) *[]string { return &s.Paths }),
	"network":     replacing(network, func(s *Score) *Network { return &s.Network }),
	"sandbox": {read: func(v value) func(*Score) {
		v.oneOf([]string{"clean"}, "same")
		return func(*Score) {}
	}},

	// The keys of unsupportedScorers.
	"language": {}, "cases": {}, "compare": {}, "checker": {}, "expected": {}, "extract": {}, "tolerance": {},
	"patch": {}, "parser": {}, "fail_to_pass": {}, "pass_to_pass": {},
}

func score(v value) layer[Score] { return readLayer(v, scoreFields) }

func scorerType(v value) string {
	return v.oneOf(slices.Sorted(maps.Keys(scorers)), unsupportedScorers...)
}

func (s scorer) takes(key string) bool {
	return slices.Contains(commonScoreKeys, key) || slices.Contains(s.required, key) || slices.Contains(s.optional, key)
}

// resolveScore merges a task's layer between the job's and the overrides, and fills in defaults.
func (j *Job) resolveScore(d *decoder, task Draft, own layer[Score]) Score {
	layers := []layer[Score]{j.score, own, j.overrides.score}
	types := make([]string, len(layers)) // in force at each layer
	final, at := "", task.At
	for i, l := range layers {
		if s := l.find("type"); s != nil {
			final, at = (layer[Score]{s}).over(Score{}).Type, s.at
		}
		types[i] = final
	}
	kind, known := scorers[final]
	if !known {
		d.fail(at, "task %q has no score.type; give it, or the job, a score such as {type: script, run: COMMAND}", task.ID)
		return Score{}
	}

	var merged Score
	inForce := map[string]*setting[Score]{}
	for i, l := range layers {
		for _, s := range l {
			switch {
			case kind.takes(s.key):
				s.apply(&merged)
				inForce[s.key] = s
				if i == 0 && (s.key == "type" && types[0] == final || scoreFields[s.key].adds) {
					j.usedScoreKeys[s.key] = true
				}
			case types[i] == "" || types[i] == final: // otherwise it was meant for a type that is replaced
				d.fail(s.at, "the %s scorer has no %s; remove it or change the type", final, s.key)
			}
		}
	}
	for _, s := range j.score {
		if inForce[s.key] == s {
			j.usedScoreKeys[s.key] = true
		}
	}
	for _, key := range kind.required {
		if inForce[key] == nil {
			d.fail(task.At, "task %q has no score.%s, which the %s scorer needs; add it", task.ID, key, final)
		}
	}
	if s := own.find("network"); s != nil && inForce["network"] == s && j.score.find("network") != nil {
		checkNarrower(d, s.at, merged.Network, j.score.over(Score{}).Network, "score.network.allow")
	}
	if s := inForce["files"]; s != nil {
		checkTree(d, s.at, merged.Files)
	}
	merged.CPUTime = cmp.Or(merged.CPUTime, task.CPUTime, kind.cpuTime)
	merged.WallTime = cmp.Or(merged.WallTime, kind.wallTime(merged.CPUTime))
	return merged
}
