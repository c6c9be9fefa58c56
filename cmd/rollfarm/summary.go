package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"slices"
	"strconv"
	"strings"
	"time"
	"unicode"

	"github.com/rollfarm/rollfarm/orchestrator"
)

// printSummary leaves out the time if took is zero.
func printSummary(w io.Writer, s orchestrator.Summary, dir string, took time.Duration, asJSON bool) error {
	if s = s.WithMeans(); asJSON {
		encoder := json.NewEncoder(w)
		encoder.SetIndent("", "  ")
		return encoder.Encode(s)
	}
	var text strings.Builder
	field := func(name, value string) {
		if value != "" {
			fmt.Fprintf(&text, "%-12s %s\n", name, oneLine(value))
		}
	}
	field("Job", strings.TrimSpace(s.Name+" ("+s.JobID+")"))
	field("Rollouts", fmt.Sprintf("%d: %s", s.Rollouts, listCounts(s.Statuses)))
	field("Verdicts", listCounts(s.Verdicts))
	field("Agents", listCounts(s.AgentFailures))
	if s.MeanReward != nil {
		field("Mean reward", fmt.Sprintf("%.4f (%d of %d passed)", *s.MeanReward, s.Passed, s.Scored))
	} else {
		field("Mean reward", "none: no rollout was scored")
	}
	if s.Scored < s.Rollouts {
		field("Mean of all", fmt.Sprintf("%.4f (%d of %d passed), with unscored rows as 0",
			*s.MeanRewardUnscoredAsZero, s.Passed, s.Rollouts))
	}
	for _, message := range s.Errors {
		field("Error", message)
	}
	runtimes := strings.Join(slices.Sorted(maps.Keys(s.Runtimes)), ", ")
	if s.Emulated > 0 {
		runtimes += fmt.Sprintf(" (%d rollouts emulated)", s.Emulated)
	}
	field("Runtime", runtimes)
	if took > 0 {
		field("Time", took.Round(100*time.Millisecond).String())
	}
	field("Results", dir)
	_, err := io.WriteString(w, text.String())
	return err
}

// listCounts puts the commonest first.
func listCounts(counts map[string]int64) string {
	names := slices.SortedFunc(maps.Keys(counts), func(a, b string) int {
		return cmp.Or(cmp.Compare(counts[b], counts[a]), cmp.Compare(a, b))
	})
	for i, name := range names {
		names[i] = fmt.Sprintf("%d %s", counts[name], name)
	}
	return strings.Join(names, ", ")
}

// harmless spells out every character that could drive a terminal, since text
// may come from a guest. Newlines and tabs are kept.
func harmless(text string) string {
	var out strings.Builder
	for _, r := range text {
		if unicode.IsGraphic(r) || r == '\n' || r == '\t' {
			out.WriteRune(r)
		} else {
			out.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return out.String()
}

// oneLine is harmless text that cannot pass for a line of ours either.
func oneLine(text string) string {
	return strings.ReplaceAll(harmless(strings.TrimSpace(text)), "\n", `\n`)
}
