package figure

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"strings"
)

const manual = "docs/performance.md"

var (
	write   = flag.Bool("write", false, "put the figures in "+manual)
	verbose = flag.Bool("v", false, "print each sample as it is taken")
)

// Table is one benchmark's result. Its targets go to the summary, so its rows need not repeat them.
type Table struct {
	Name    string
	Header  []string
	Rows    [][]string
	Targets []Target
}

// Publish prints the tables and their targets. With -write it also puts each between its
// markers in the manual, and brings the summary and its chart up to date.
func Publish(tables ...Table) error {
	for _, table := range tables {
		fmt.Printf("%s\n\n%s\n", table.Name, markdown(table.Header, table.Rows))
		if len(table.Targets) > 0 {
			fmt.Println(markdown(summaryHeader, cellsOf(table.standings())))
		}
	}
	if !*write {
		return nil
	}
	return update(manual, tables)
}

func update(path string, tables []Table) error {
	data, err := os.ReadFile(path)
	if err != nil {
		return fmt.Errorf("%w; run benchmarks from the repository's root", err)
	}
	page := string(data)
	for _, table := range tables {
		if page, err = replace(page, table.Name, markdown(table.Header, table.Rows)); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	standings, err := merge(page, tables)
	if err == nil {
		page, err = replace(page, summaryName, summary(standings))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return errors.Join(os.WriteFile(path, []byte(page), 0o644), os.WriteFile(strings.TrimSuffix(path, ".md")+".svg", chart(standings), 0o644))
}

const endMarker = "<!-- end -->"

func marker(name string) string { return "<!-- table: " + name + " -->" }

// cut splits the page around what lies between a table's markers.
func cut(page, name string) (before, inside, after string, err error) {
	before, rest, opened := strings.Cut(page, marker(name))
	inside, after, closed := strings.Cut(rest, endMarker)
	if !opened || !closed || strings.Contains(inside, "<!-- table:") {
		return "", "", "", fmt.Errorf("there is no place for the table; add the lines %s and %s", marker(name), endMarker)
	}
	return before + marker(name), inside, endMarker + after, nil
}

func replace(page, name, text string) (string, error) {
	before, _, after, err := cut(page, name)
	return before + "\n\n" + text + "\n" + after, err
}

func markdown(header []string, rows [][]string) string {
	line := func(cells []string) string { return "| " + strings.Join(cells, " | ") + " |\n" }
	var text strings.Builder
	text.WriteString(line(header) + strings.Repeat("|---", len(header)) + "|\n")
	for _, row := range rows {
		text.WriteString(line(row))
	}
	return text.String()
}
