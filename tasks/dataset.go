package tasks

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"math"
	"regexp"
	"slices"
	"strings"

	"go.yaml.in/yaml/v3"
)

// Dataset is a file, a folder or a pattern of files that holds tasks.
type Dataset struct {
	DataFile
	Format string // empty: to be detected
	Limit  int64  // zero: every task
	// Columns maps keys, such as prompt or score.expected, to the columns that hold them.
	Columns map[string]string

	image *value // with placeholders
}

// Cell is a row's value for one of Dataset.Columns.
type Cell struct {
	Key, Column string
	// Value is JSON, and is read as if the job file had it.
	Value []byte
}

// MapsScore reports whether Columns names a part of the score.
func (d *Dataset) MapsScore() bool {
	for key := range d.Columns {
		if strings.HasPrefix(key, "score") {
			return true
		}
	}
	return false
}

// TakesScoreKey reports whether a task may have the key, given the scorer that the job names, if any.
func (j *Job) TakesScoreKey(key string) bool {
	kind, named := scorers[j.scoreType()]
	return !named || kind.takes(key)
}

func (j *Job) scoreType() string { return j.overrides.score.over(j.score.over(Score{})).Type }

func dataset(v value) *Dataset {
	var ds Dataset
	entries := v.entries()
	for _, e := range entries {
		if e.name == "id" || e.name == "prompt" {
			v.fail(`expected a list of tasks, found one task; start each task with "- "`)
			return nil
		}
	}
	faults := v.d.faults
	set := v.readEntries(entries, keys{
		"from":    func(v value) { ds.DataFile = *dataFile(v) },
		"format":  func(v value) { ds.Format = formatName(v) },
		"limit":   into(&ds.Limit, integer(1, math.MaxInt64)),
		"columns": into(&ds.Columns, columns),
		"image": func(v value) {
			ds.image = &v // read for each task, once its placeholders are filled
			if v.d.probe != nil {
				image(v)
			}
		},
	})
	if _, ok := set["from"]; !ok && v.d.faults == faults {
		v.fail("it names no file; add from: PATH")
	}
	return &ds
}

// formatName takes a format as its authors spell it too: SWE-bench, CodeContests.
func formatName(v value) string {
	bare := strings.NewReplacer("-", "", "_", "", " ", "").Replace
	for _, name := range v.d.store.Formats() {
		if strings.EqualFold(bare(name), bare(v.node.Value)) {
			return name
		}
	}
	return v.oneOfUsual(v.d.store.Formats())
}

// columnKeys maps each way to write a key in columns to the key in full.
func columnKeys() map[string]string {
	full := map[string]string{"task_id": "id"}
	add := func(prefix string, names []string) {
		for _, name := range names {
			full[name], full[prefix+name] = prefix+name, prefix+name
		}
	}
	add("environment.limits.", slices.Collect(maps.Keys(limitFields)))
	add("environment.", slices.Collect(maps.Keys(environmentFields)))
	add("score.", slices.Collect(maps.Keys(scoreFields)))
	add("", []string{"id", "prompt", "files", "solution", "metadata", "score", "environment"})
	delete(full, "network") // the agent's or the grader's?
	delete(full, "output")  // more likely a slip for expected than a limit
	return full
}

func columns(v value) map[string]string {
	full, mapped := columnKeys(), map[string]string{}
	var read func(v value, prefix string)
	read = func(v value, prefix string) {
		for _, e := range v.entries() {
			switch key := full[prefix+e.name]; {
			case key == "":
				advice := "write KEY: COLUMN, with a key of a task, its score or its environment, such as prompt, expected or score.network"
				if nearest := Nearest(prefix+e.name, slices.Sorted(maps.Keys(full))); nearest != "" {
					advice = fmt.Sprintf("did you mean %q?", nearest)
				}
				e.key.fail("unknown key %.80q; %s", e.name, advice)
			case e.value.isMapping():
				read(e.value, key+".")
			case mapped[key] != "":
				e.key.fail("%s already has a column; remove one of the two", key)
			default:
				mapped[key] = argument(e.value)
			}
		}
	}
	read(v, "")
	return mapped
}

// rowStore keeps a dataset, which may be a stranger's, from naming this host's files.
type rowStore struct{}

var errRowPath = errors.New("a dataset cannot name files of this host; put the content in the column, or the path in the job file")

func (rowStore) Files(string, bool) ([]File, error) { return nil, errRowPath }
func (rowStore) Image(LocalImage) (Image, error)    { return Image{}, errRowPath }
func (rowStore) Formats() []string                  { return nil }

// impliedScorers give the scorer of a table whose job names none.
var impliedScorers = [][2]string{
	{"expected", ScoreAnswer}, {"cases", ScoreStdio}, {"tests", ScoreFunction},
	{"fail_to_pass", ScoreSuite}, {"pass_to_pass", ScoreSuite}, {"patch", ScoreSuite}, {"run", ScoreScript},
}

// readCells lays a row's cells over the draft and its layers.
func (j *Job) readCells(d *decoder, draft *Draft, own *layers) {
	for _, cell := range draft.Cells {
		at := draft.At
		at.Key = cell.Column
		v := value{d, jsonNode(cell.Value, at), at}
		group, key, _ := strings.Cut(cell.Key, ".")
		if key != "" {
			for _, name := range slices.Backward(strings.Split(key, ".")[1:]) {
				v.node = &yaml.Node{Kind: yaml.MappingNode, Line: at.Line, Content: []*yaml.Node{textNode(name, at), v.node}}
			}
			key, _, _ = strings.Cut(key, ".")
		}
		switch {
		case group == "prompt":
			draft.Prompt = text(v)
		case group == "solution":
			draft.Solution = text(v)
		case group == "files":
			draft.Files = visibleFiles(v)
		case group == "metadata":
			draft.Metadata = metadata(v)
		case cell.Key == "score":
			own.score = own.score.with(scoreFields, score(v)...)
		case cell.Key == "environment":
			own.environment = own.environment.with(environmentFields, environment(v)...)
		case group == "score":
			own.score = own.score.with(scoreFields, &setting[Score]{key, at, scoreFields[key].read(v)})
		default:
			own.environment = own.environment.with(environmentFields, &setting[Environment]{key, at, environmentFields[key].read(v)})
		}
	}
	if len(draft.Cells) == 0 || own.score.find("type") != nil || j.score.find("type") != nil {
		return
	}
	for _, implied := range impliedScorers {
		if own.score.find(implied[0]) != nil {
			own.score = append(own.score, &setting[Score]{"type", draft.At, func(s *Score) { s.Type = implied[1] }})
			return
		}
	}
}

var imagePlaceholder = regexp.MustCompile(`\{(\w+)\}`)

// patternImage fills in the dataset's image for one task.
func (j *Job) patternImage(d *decoder, draft *Draft) Image {
	v := *j.Dataset.image
	store := d.store
	d.store, v.d = v.d.store, d // the job file names these paths
	defer func() { d.store = store }()
	var fill func(node *yaml.Node, isRef bool) *yaml.Node
	fill = func(node *yaml.Node, isRef bool) *yaml.Node {
		filled := *cmp.Or(node.Alias, node)
		filled.Value = imagePlaceholder.ReplaceAllStringFunc(filled.Value, func(match string) string {
			name := match[1 : len(match)-1]
			text, found := draft.ID, name == "id"
			if draft.Placeholder != nil {
				text, found = draft.Placeholder(name)
			}
			if !found {
				d.fail(draft.At, "the row has no %s for tasks.image; add that column, or mend the pattern", name)
			} else if strings.Contains(text, "..") || strings.HasPrefix(text, "/") {
				d.fail(draft.At, "%s is %.60q, which could lead out of tasks.image's folder; rename it", name, text)
				return name
			} else if isRef {
				return strings.ToLower(text)
			}
			return text
		})
		filled.Content = slices.Clone(filled.Content)
		for i, child := range filled.Content {
			filled.Content[i] = fill(child, i%2 == 1 && filled.Content[i-1].Value == "ref")
		}
		return &filled
	}
	if v.node = fill(v.node, true); d.faults > 0 {
		return Image{}
	}
	return image(v)
}
