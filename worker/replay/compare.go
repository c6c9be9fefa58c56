package replay

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/tasks"
)

// Comparison says which parts of a replay match its row. Each is nil if it was not compared.
type Comparison struct {
	Reward     *bool       `json:"reward"`
	Output     *bool       `json:"output"`
	Files      *bool       `json:"files"`
	Difference *Difference `json:"first_difference"`
}

// Difference is one place where a replay departs from its row, with what each has there.
type Difference struct {
	Where    string `json:"where"`
	Recorded string `json:"recorded"`
	Replayed string `json:"replayed"`
}

// An excerpt shows so many bytes before a difference, and in all.
const (
	excerptLead = 40
	excerptSize = 160
	absent      = "(absent)"
)

// compareRows looks for the first difference in the order of cause: output, then files, then reward.
func compareRows(old, again *tasks.Result) (c Comparison) {
	output, reward := compareOutput(old, again), compareReward(old, again)
	files, compared := compareFiles(old, again)
	if c.Output, c.Reward = new(output == nil), new(reward == nil); compared {
		c.Files = new(files == nil)
	}
	c.Difference = cmp.Or(output, files, reward)
	return c
}

func compareOutput(old, again *tasks.Result) *Difference {
	var said *Difference
	if old.Transcript != nil && again.Transcript != nil {
		said = compareMessages(old.Transcript.Messages, again.Transcript.Messages) // a model's stderr is our own notes on its server
	} else {
		said = cmp.Or(compareText("stdout", old.Stdout, again.Stdout), compareText("stderr", old.Stderr, again.Stderr))
	}
	return cmp.Or(said, compareText("completion", old.Completion, again.Completion),
		compareValue("agent_status", old.AgentStatus, again.AgentStatus), compareValue("exit_code", shown(old.ExitCode), shown(again.ExitCode)))
}

func compareMessages(old, again []tasks.ChatMessage) *Difference {
	for i := range min(len(old), len(again)) {
		where := fmt.Sprintf("message %d (%.20s)", i+1, old[i].Role)
		if d := cmp.Or(compareValue(where, old[i].Role, again[i].Role), compareText(where, old[i].Content, again[i].Content)); d != nil {
			return d
		}
	}
	return compareValue("number of messages", fmt.Sprint(len(old)), fmt.Sprint(len(again)))
}

// compareReward leaves out what a grader prints, which is full of timings.
func compareReward(old, again *tasks.Result) *Difference {
	if old.Status != again.Status {
		status := func(row *tasks.Result) string { return strings.TrimSuffix(row.Status+": "+row.Error, ": ") }
		return compareValue("status", status(old), status(again))
	}
	grades := func(row *tasks.Result) map[string]string {
		named := map[string]string{}
		for _, metric := range row.Metrics {
			named["metric "+metric.Name] = fmt.Sprint(metric.Value)
		}
		for _, test := range row.Tests {
			named["test "+test.Name] = test.Status
		}
		return named
	}
	return cmp.Or(compareValue("reward", shown(old.Reward), shown(again.Reward)), compareValue("verdict", old.Verdict, again.Verdict),
		firstOf(grades(old), grades(again), func(name string, a, b string) *Difference {
			return compareValue(name, cmp.Or(a, absent), cmp.Or(b, absent))
		}))
}

// firstOf compares two maps key by key, in order. One that lacks a key gives the zero value.
func firstOf[V any](old, again map[string]V, compare func(key string, a, b V) *Difference) *Difference {
	keys := slices.AppendSeq(slices.Collect(maps.Keys(old)), maps.Keys(again))
	slices.Sort(keys)
	for _, key := range slices.Compact(keys) {
		if d := compare(key, old[key], again[key]); d != nil {
			return d
		}
	}
	return nil
}

func shown[T any](value *T) string {
	if value == nil {
		return "null"
	}
	return fmt.Sprint(*value)
}

func compareValue(where, old, again string) *Difference {
	if old == again {
		return nil
	}
	return &Difference{shorten(where, 2*excerptSize), shorten(old, excerptSize), shorten(again, excerptSize)}
}

// compareText shows the first line that differs, from a little before the byte that does.
func compareText(where, old, again string) *Difference {
	if old == again {
		return nil
	}
	at := 0
	for at < min(len(old), len(again)) && old[at] == again[at] {
		at++
	}
	line := strings.LastIndexByte(old[:at], '\n') + 1
	from := max(line, at-excerptLead)
	for from > line && from < len(old) && from > at-excerptSize/2 && !utf8.RuneStart(old[from]) {
		from--
	}
	excerpt := func(text string) string {
		text = text[from:]
		if end := strings.IndexByte(text, '\n'); end >= 0 {
			text = text[:end+1]
		}
		if from > line {
			text = "…" + text
		}
		return shorten(text, excerptSize)
	}
	return &Difference{fmt.Sprintf("%s, line %d", shorten(where, 2*excerptSize), 1+strings.Count(old[:at], "\n")), excerpt(old), excerpt(again)}
}

// shorten copies, so that a report does not hold a whole output.
func shorten(text string, size int) string {
	if len(text) > size {
		text = text[:size] + "…"
	}
	return strings.Clone(strings.ToValidUTF8(text, "\uFFFD"))
}
