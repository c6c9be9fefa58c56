package tasks

import (
	"cmp"
	"maps"
	"slices"
	"strings"
)

// A list's layer is its type and then, for each part, a setting named
// partPrefix followed by the part's own, whose keys have that prefix.
const partPrefix = "part."

func scoreList(v value) layer[Score] {
	fields := maps.Clone(scoreFields)
	fields["name"] = replacing(argument, func(s *Score) *string { return &s.Name })
	fields["weight"] = replacing(nonNegative, func(s *Score) *float64 { return &s.Weight })
	list := layer[Score]{{"type", v.at, func(s *Score) { s.Type = ScoreList }}}
	for _, item := range v.items() {
		list = append(list, &setting[Score]{partPrefix, item.at, func(*Score) {}})
		faults := v.d.faults
		part := readLayer(item, fields)
		if part.find("type") == nil && v.d.faults == faults {
			item.fail("this part has no type; add one")
		}
		for _, s := range part {
			list = append(list, &setting[Score]{partPrefix + s.key, s.at, s.apply})
		}
	}
	if len(list) == 1 {
		v.fail("the list has no scorers; add at least one")
	}
	return list
}

// partsOf returns a layer for each part of a list, which a dataset may have made.
func partsOf(list layer[Score], task Draft) (parts []layer[Score]) {
	for _, s := range list {
		if key, ok := strings.CutPrefix(s.key, partPrefix); ok && key == "" {
			parts = append(parts, nil)
		} else if ok {
			parts[len(parts)-1] = append(parts[len(parts)-1], &setting[Score]{key, s.at, s.apply})
		}
	}
	if parts != nil {
		return parts
	}
	for _, part := range task.Score.Parts {
		label := &setting[Score]{"name", task.At, func(s *Score) { s.Name, s.Weight = part.Name, part.Weight }}
		parts = append(parts, append(takeLayer(&part, scoreFields, task.At), label))
	}
	return parts
}

// resolveList gives each part the list's place among the layers. The others
// lend it the keys that it takes, unless they are of another type.
func (j *Job) resolveList(d *decoder, task Draft, layers []layer[Score]) Score {
	types, at := typesOf(layers, task.At)
	home := len(layers) - 1
	for layers[home].find("type") == nil {
		home--
	}
	list := Score{Type: ScoreList}
	taken := map[*setting[Score]]bool{}
	for _, part := range partsOf(layers[home], task) {
		label := part.over(Score{Weight: 1})
		lent := make([]layer[Score], len(layers))
		for i, l := range layers {
			if i == home {
				l = part
			} else if types[i] != "" && types[i] != ScoreList && types[i] != label.Type {
				continue
			}
			for _, s := range l {
				if i == home && s.key != "name" && s.key != "weight" || i != home && s.key != "type" && scorers[label.Type].takes(s.key) {
					lent[i], taken[s] = append(lent[i], s), true
				}
			}
		}
		merged := j.mergeScore(d, task, lent[1], lent)
		merged.Name, merged.Weight = cmp.Or(label.Name, label.Type), label.Weight
		list.Parts = append(list.Parts, merged)
	}
	for i, l := range layers {
		for _, s := range l {
			if i == 0 && (home == 0 || s.key == "type" && slices.ContainsFunc(list.Parts, func(p Score) bool { return p.Type == types[0] })) {
				j.usedScoreKeys[s.key] = true
			}
			if i != home && !taken[s] && (types[i] == "" || i > home) {
				d.fail(s.at, "no scorer of the list has %s; remove it", s.key)
			}
		}
	}
	checkList(d, at, &list)
	return list
}

// checkList also lifts to the list what a worker must know before it grades.
func checkList(d *decoder, at Position, list *Score) {
	names, weight := map[string]bool{}, 0.0
	var first *Score
	for i, part := range list.Parts {
		if names[part.Name] {
			d.fail(at, "two parts are named %q; give each its own name", part.Name)
		}
		names[part.Name], weight = true, weight+part.Weight
		list.CPUTime, list.WallTime = list.CPUTime+part.CPUTime, list.WallTime+part.WallTime
		if part.Type != ScoreScript && part.Type != ScoreSuite {
			continue
		}
		if first == nil {
			first = &list.Parts[i]
			list.Paths, list.Sandbox = part.Paths, part.Sandbox
		} else if !slices.Equal(part.Paths, first.Paths) || part.Sandbox != first.Sandbox {
			d.fail(at, "%q and %q differ in paths or sandbox, but the agent's work is taken once; make them the same", first.Name, part.Name)
		}
	}
	if weight == 0 {
		d.fail(at, "every weight is 0; give one part a weight")
	}
}
