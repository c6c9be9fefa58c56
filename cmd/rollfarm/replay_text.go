//go:build linux

package main

import (
	"fmt"
	"io"
	"strings"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/worker/replay"
)

const replayVersion = 1

type replaySummary struct {
	Rollouts      int64 `json:"rollouts"`
	Matched       int64 `json:"matched"`
	Differed      int64 `json:"differed"`
	Unreplayable  int64 `json:"unreplayable"`
	OtherSnapshot int64 `json:"other_snapshot"`
}

// replayReport prints each rollout as it comes, and keeps only counts.
type replayReport struct {
	replaySummary
	out  io.Writer
	json bool
}

func (p *replayReport) add(r replay.Report) error {
	switch p.Rollouts++; r.Outcome {
	case replay.Match:
		p.Matched++
	case replay.Differs:
		p.Differed++
	default:
		p.Unreplayable++
	}
	if r.OtherSnapshot != "" {
		p.OtherSnapshot++
	}
	if !p.json {
		_, err := fmt.Fprintln(p.out, strings.Join(describeReplay(r), "\n"))
		return err
	} else if p.Rollouts == 1 {
		return p.printJSON(fmt.Sprintf("{\"version\": %d, \"rollouts\": [\n", replayVersion), r, "")
	}
	return p.printJSON(",\n", r, "")
}

func (p *replayReport) printJSON(before string, value any, after string) error {
	text, err := datasets.PrintableJSON(value, "")
	if err == nil {
		_, err = fmt.Fprintf(p.out, "%s%s%s", before, text, after)
	}
	return err
}

func (p *replayReport) finish() error {
	if p.Rollouts == 0 {
		return usagef("the parts were replaced while they were read; try again")
	} else if p.json {
		return p.printJSON("\n], \"summary\": ", p.replaySummary, "}\n")
	}
	text := fmt.Sprintf("\nMatched: %d of %d. Differed: %d. Could not be replayed: %d.\n", p.Matched, p.Rollouts, p.Differed, p.Unreplayable)
	if p.OtherSnapshot > 0 {
		text += fmt.Sprintf("Ran on a snapshot that is not the recorded one: %d.\n", p.OtherSnapshot)
	}
	_, err := io.WriteString(p.out, text)
	return err
}

// describeReplay returns harmless lines.
func describeReplay(r replay.Report) []string {
	verdict := "cannot be replayed: " + r.Reason
	if r.Outcome != replay.Unreplayable {
		word := func(same *bool) string {
			if same == nil {
				return "not recorded"
			} else if *same {
				return "same"
			}
			return "DIFFERENT"
		}
		verdict = fmt.Sprintf("%s: reward %s, output %s, files %s", r.Outcome, word(r.Reward), word(r.Output), word(r.Files))
	}
	lines := []string{oneLine(fmt.Sprintf("%s  %s #%d  %s", r.RolloutID, r.TaskID, r.Sample, verdict))}
	detail := func(format string, args ...any) { lines = append(lines, "    "+oneLine(fmt.Sprintf(format, args...))) }
	if r.OtherSnapshot != "" {
		detail("ran on %.19s, which is not the recorded snapshot", r.OtherSnapshot)
	}
	for _, request := range r.Unrecorded {
		detail("no recording: %s", request)
	}
	if d := r.Difference; d != nil {
		detail("first difference: %s", d.Where)
		detail("recorded: %q", d.Recorded)
		detail("replayed: %q", d.Replayed)
	}
	return lines
}
