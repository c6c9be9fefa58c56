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

func completionWallTime(cpu time.Duration) time.Duration { return max(30*time.Second, 10*cpu) }
func commandWallTime(cpu time.Duration) time.Duration    { return max(10*time.Minute, cpu) }

var scorers = map[string]scorer{
	ScoreFunction: {
		required: []string{"entry_point", "tests"},
		optional: []string{"prelude", "partial"},
		cpuTime:  10 * time.Second, wallTime: completionWallTime,
	},
	ScoreStdio: {
		required: []string{"cases"},
		optional: []string{"language", "compare", "tolerance", "checker", "files", "entry_point", "partial"},
		cpuTime:  10 * time.Second, wallTime: completionWallTime,
	},
	ScoreAnswer: {
		required: []string{"expected"},
		optional: []string{"extract", "tolerance"},
		cpuTime:  10 * time.Second, wallTime: completionWallTime,
	},
	ScoreScript: {
		required: []string{"run"},
		optional: []string{"files", "reward_file", "paths", "network", "sandbox"},
		cpuTime:  10 * time.Minute, wallTime: commandWallTime,
	},
	ScoreSuite: {
		optional: []string{"run", "files", "patch", "parser", "fail_to_pass", "pass_to_pass", "paths", "network", "sandbox", "partial"},
		cpuTime:  10 * time.Minute, wallTime: commandWallTime,
	},
}

var (
	commonScoreKeys = []string{"type", "cpu_time", "wall_time"}
	entryPoint      = matching(pythonName, "the name of a Python function", "add, without brackets")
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
	"sandbox":     replacing(gradingSandbox, func(s *Score) *string { return &s.Sandbox }),
	"partial":     replacing(yesOrNo, func(s *Score) *bool { return &s.Partial }),

	"language":  replacing(language, func(s *Score) *string { return &s.Language }),
	"cases":     replacing(cases, func(s *Score) *[]Case { return &s.Cases }),
	"compare":   replacing(choiceOf("exact", "tokens", "tolerance", "lenient"), func(s *Score) *string { return &s.Compare }),
	"checker":   replacing(argument, func(s *Score) *string { return &s.Checker }),
	"tolerance": replacing(nonNegative, func(s *Score) *float64 { return &s.Tolerance }),
	"expected":  replacing(argument, func(s *Score) *string { return &s.Expected }),
	"extract":   replacing(extraction, func(s *Score) *string { return &s.Extract }),

	"patch":        replacing(textOrFile, func(s *Score) *string { return &s.Patch }),
	"parser":       replacing(choiceOf("pytest", "django", "sympy", "unittest", "junit"), func(s *Score) *string { return &s.Parser }),
	"fail_to_pass": replacing(listOf(argument), func(s *Score) *[]string { return &s.FailToPass }),
	"pass_to_pass": replacing(listOf(argument), func(s *Score) *[]string { return &s.PassToPass }),
}

func score(v value) layer[Score] {
	if v.isMapping() || v.isScalar() {
		return readLayer(v, scoreFields)
	}
	return scoreList(v)
}

func scorerType(v value) string { return v.oneOf(slices.Sorted(maps.Keys(scorers))) }

func (s scorer) takes(key string) bool {
	return slices.Contains(commonScoreKeys, key) || slices.Contains(s.required, key) || slices.Contains(s.optional, key)
}

// resolveScore merges a task's layer between the job's and the overrides, and fills in defaults.
func (j *Job) resolveScore(d *decoder, task Draft, own layer[Score]) Score {
	layers := []layer[Score]{j.score, own, j.overrides.score}
	if types, _ := typesOf(layers, task.At); types[len(types)-1] == ScoreList {
		return j.resolveList(d, task, layers)
	}
	return j.mergeScore(d, task, own, layers)
}

// typesOf returns the type in force at each layer, and where the last was set.
func typesOf(layers []layer[Score], at Position) ([]string, Position) {
	types, current := make([]string, len(layers)), ""
	for i, l := range layers {
		if s := l.find("type"); s != nil {
			current, at = (layer[Score]{s}).over(Score{}).Type, s.at
		}
		types[i] = current
	}
	return types, at
}

// mergeScore makes one scorer of layers, of which the first is the job's.
func (j *Job) mergeScore(d *decoder, task Draft, own layer[Score], layers []layer[Score]) Score {
	types, at := typesOf(layers, task.At)
	final := types[len(types)-1]
	kind, known := scorers[final]
	if !known {
		d.fail(at, "task %q has no score.type; give it, or the job, a score such as {type: script, run: COMMAND}; for a row with an answer, add columns: {expected: COLUMN}", task.ID)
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
	checkScore(d, task, merged, inForce)
	merged.CPUTime = cmp.Or(merged.CPUTime, task.CPUTime, kind.cpuTime)
	merged.WallTime = cmp.Or(merged.WallTime, kind.wallTime(merged.CPUTime))
	return merged
}

// checkScore refuses keys that contradict each other.
func checkScore(d *decoder, task Draft, s Score, set map[string]*setting[Score]) {
	switch {
	case s.Type == ScoreSuite && s.Run == "" && s.Parser != "" && s.Parser != "pytest" && s.Parser != "junit":
		d.fail(set["parser"].at, "task %q has no score.run, and only pytest has a default; add the command that runs its tests", task.ID)
	case s.Type != ScoreStdio:
	case s.Checker == "" && len(s.Files) > 0:
		d.fail(set["files"].at, "these files are for a checker, and there is none; add checker, or move them to the task's files")
	case s.Checker == "" && s.Tolerance > 0 && (s.Compare == "exact" || s.Compare == "tokens"):
		d.fail(set["tolerance"].at, "compare: %s takes no tolerance; remove one of the two", s.Compare)
	case s.EntryPoint != "" && s.Language != "" && s.Language != "python":
		d.fail(set["entry_point"].at, "only Python can be called by entry_point; remove it, or language")
	}
}
