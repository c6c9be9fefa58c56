package figure

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Target is a figure and what it is held to.
type Target struct {
	// Measure is a line of at most 90 characters, which makes sense away from its table.
	Measure string
	// An Aim of 0 is none.
	Got, Must, Aim float64
	LowerIsBetter  bool
	// Unit is "×", "%", a word such as "MiB", or empty for a count.
	Unit     string
	Emulated bool
}

func (t Target) reaches(goal float64) bool {
	if t.LowerIsBetter {
		return t.Got <= goal
	}
	return t.Got >= goal
}

func (t Target) amount(value float64) string {
	if unit := strings.TrimSpace(t.Unit); unit != "" && unit != "×" && unit != "%" {
		return Number(value) + " " + unit
	}
	return Number(value) + t.Unit
}

func (t Target) bound(goal float64) string {
	if t.LowerIsBetter {
		return "≤ " + t.amount(goal)
	}
	return "≥ " + t.amount(goal)
}

const (
	summaryName = "summary"

	missed = "**missed**"
	met    = "met"
	metAim = "met, aim too"
)

var summaryHeader = []string{"Measure", "Measured", "Must", "Aim", "Result", "Emulated"}

// standing is a row of the summary. The manual is the only record of earlier
// benchmarks, so rows are read back from it. A result is kept, since Got is rounded there.
type standing struct {
	Target
	table, result string
}

func (t Table) standings() (all []standing) {
	for _, target := range t.Targets {
		s := standing{target, t.Name, met}
		if !target.reaches(target.Must) {
			s.result = missed
		} else if target.Aim != 0 && target.reaches(target.Aim) {
			s.result = metAim
		}
		all = append(all, s)
	}
	return all
}

func cellsOf(standings []standing) (rows [][]string) {
	for _, s := range standings {
		aim, emulated := "", "no"
		if s.Aim != 0 {
			aim = s.bound(s.Aim)
		}
		if s.Emulated {
			emulated = "yes"
		}
		rows = append(rows, []string{s.Measure, s.amount(s.Got), s.bound(s.Must), aim, s.result, emulated})
	}
	return rows
}

func summary(standings []standing) string {
	rows := cellsOf(standings)
	for i, s := range standings {
		rows[i][0] += " <!-- " + s.table + " -->"
	}
	return markdown(summaryHeader, rows)
}

const numberPattern = `(-?[\d,]+(?:\.\d+)?)`

var summaryRow = regexp.MustCompile(`^\| (.+) <!-- (.+) --> \| ` + numberPattern + ` ?([^|]*) \| ([≤≥]) ` + numberPattern +
	`[^|]* \| (?:[≤≥] ` + numberPattern + `[^|]*)? \| ([^|]+) \| (yes|no) \|$`)

func parseStanding(line string) (standing, error) {
	cells := summaryRow.FindStringSubmatch(line)
	if cells == nil {
		return standing{}, fmt.Errorf("cannot read this row of the summary; remove it and run its benchmark again: %s", line)
	}
	number := func(text string) float64 {
		value, _ := strconv.ParseFloat(strings.ReplaceAll(text, ",", ""), 64) // a missing aim is 0
		return value
	}
	return standing{table: cells[2], result: cells[8], Target: Target{
		Measure: cells[1], Got: number(cells[3]), Unit: cells[4], LowerIsBetter: cells[5] == "≤",
		Must: number(cells[6]), Aim: number(cells[7]), Emulated: cells[9] == "yes",
	}}, nil
}

// merge returns the standings of these tables and of the page's others, in the page's order.
func merge(page string, tables []Table) (all []standing, err error) {
	_, old, _, err := cut(page, summaryName)
	if err != nil {
		return nil, err
	}
	lines := strings.Split(strings.TrimSpace(old), "\n")
	for _, line := range lines[min(2, len(lines)):] {
		s, err := parseStanding(line)
		if err != nil {
			return nil, err
		}
		if strings.Contains(page, marker(s.table)) && !slices.ContainsFunc(tables, func(t Table) bool { return t.Name == s.table }) {
			all = append(all, s)
		}
	}
	for _, table := range tables {
		for i, row := range strings.Split(strings.TrimSpace(summary(table.standings())), "\n")[2:] {
			s, err := parseStanding(row)
			if err != nil {
				return nil, fmt.Errorf("the summary cannot hold the target %+v", table.Targets[i])
			}
			all = append(all, s)
		}
	}
	slices.SortStableFunc(all, func(a, b standing) int {
		return strings.Index(page, marker(a.table)) - strings.Index(page, marker(b.table))
	})
	return all, nil
}
