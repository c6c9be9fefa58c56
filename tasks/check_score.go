package tasks

import (
	"reflect"
	"slices"
	"strconv"
)

// score checks a task's or a step's scorer. floor is the task's isolation.
func (c *Checker) score(key string, s *Score, floor Isolation) {
	if s.Type != ScoreList {
		c.scorer(key, s, floor)
		return
	}
	// The rest of a list is lifted from its parts.
	lifted := Score{Type: ScoreList, Parts: s.Parts}
	for i := range s.Parts {
		c.read(key+".name", s.Parts[i].Name, argument)
		c.scorer(key, &s.Parts[i], floor)
	}
	checkList(&c.d, Position{Key: key}, &lifted)
	if lifted.CPUTime <= 0 || lifted.WallTime <= 0 || !reflect.DeepEqual(s, &lifted) {
		c.fail(key, "the list has keys of its own, or times other than the sums of its parts'")
	}
}

func (c *Checker) scorer(key string, s *Score, floor Isolation) {
	kind, known := scorers[s.Type]
	if !known {
		c.read(key+".type", s.Type, scorerType)
		return
	}
	if len(s.Parts) > 0 {
		c.fail(key, "only a list has parts, and no part is a list")
	}
	c.time(key+".cpu_time", s.CPUTime, maxWait)
	c.time(key+".wall_time", s.WallTime, maxWait)
	for _, f := range []struct {
		name string
		text string // given to the key's reader, unless it is empty
		set  bool
	}{
		{"entry_point", s.EntryPoint, false}, {"compare", s.Compare, false}, {"parser", s.Parser, false},
		{"language", s.Language, false}, {"extract", s.Extract, false}, {"sandbox", s.Sandbox, false},
		{"run", s.Run, false}, {"checker", s.Checker, false}, {"reward_file", s.RewardFile, false},
		{"tests", "", s.Tests != ""}, {"expected", "", s.Expected != ""}, {"cases", "", len(s.Cases) > 0},
		{"prelude", "", s.Prelude != ""}, {"patch", "", s.Patch != ""}, {"files", "", len(s.Files) > 0},
		{"paths", "", len(s.Paths) > 0}, {"network", "", len(s.Network.Allow) > 0},
		{"fail_to_pass", "", len(s.FailToPass) > 0}, {"pass_to_pass", "", len(s.PassToPass) > 0},
	} {
		switch set := f.set || f.text != ""; {
		case !set && slices.Contains(kind.required, f.name):
			c.fail(key+"."+f.name, "the %s scorer needs it", s.Type)
		case set && !kind.takes(f.name):
			c.fail(key+"."+f.name, "the %s scorer has none", s.Type)
		case f.text != "":
			scoreFields[f.name].read(c.value(key+"."+f.name, f.text))
		}
	}
	if s.Language != "" {
		c.settled(key+".language", s.Language, language)
	}
	for _, n := range []float64{s.Tolerance, s.Weight} {
		if n != 0 {
			nonNegative(c.value(key, strconv.FormatFloat(n, 'g', -1, 64)))
		}
	}
	if s.Type == ScoreScript || s.Type == ScoreSuite {
		c.grader(key, s, floor)
	} else if s.User != "" || len(s.Env) > 0 || s.Logs || s.Environment != nil || len(s.Exclude) > 0 || len(s.Collect) > 0 {
		c.fail(key, "the %s scorer runs no command, but has the keys of one", s.Type)
	}
	c.files(key+".files", s.Files)
}

// grader checks what only the scorers that run a command have.
func (c *Checker) grader(key string, s *Score, floor Isolation) {
	c.each(key+".paths", s.Paths, boundedPath)
	c.network(key+".network", s.Network)
	c.optional(key+".user", s.User, userName)
	c.variables(key+".env", s.Env)
	for _, hook := range s.Collect {
		c.read(key+".collect", hook.Command, argument)
		c.optional(key+".collect.user", hook.User, userName)
		c.optionalTime(key+".collect.wall_time", hook.WallTime)
	}
	if s.Environment != nil {
		c.environment(key+".environment", s.Environment)
		if !floor.Satisfies(s.Environment.Isolation) {
			c.fail(key+".environment.isolation", "it is above the task's, by which a worker is chosen")
		}
	}
}
