package main

import (
	"fmt"
	"io"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
)

// printCells lines up what a server said in columns.
func printCells(w io.Writer, rows [][]string) error {
	var text strings.Builder
	columns := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		for i, cell := range row {
			row[i] = strings.ReplaceAll(oneLine(cell), "\t", `\t`)
		}
		_, _ = fmt.Fprintln(columns, strings.Join(row, "\t"))
	}
	_ = columns.Flush()
	for line := range strings.Lines(text.String()) {
		if _, err := fmt.Fprintln(w, strings.TrimRight(line, " \n")); err != nil {
			return err
		}
	}
	return nil
}

func localTime(t time.Time) string {
	if t.IsZero() {
		return "-"
	}
	return t.Local().Format(time.DateTime)
}

func meanSoFar(job orchestrator.Status) string {
	if job.Scored == 0 {
		return "-"
	}
	return fmt.Sprintf("%.4f", job.RewardSum/float64(job.Scored))
}

func printJobs(w io.Writer, jobs []orchestrator.Status) error {
	rows := [][]string{{"ID", "NAME", "OWNER", "STATE", "DONE", "UNSCORED", "RUNNING", "REWARD", "SUBMITTED"}}
	for _, job := range jobs {
		rows = append(rows, []string{
			job.ID, job.Name, job.Owner, job.State, fmt.Sprintf("%d/%d", job.Rows, job.Rollouts),
			fmt.Sprint(job.Rows - job.Scored), strconv.Itoa(job.Running), meanSoFar(job), localTime(job.Submitted), job.Reason,
		})
	}
	return printCells(w, rows)
}

func printJob(w io.Writer, job orchestrator.Status) error {
	var text strings.Builder
	field := func(name string, shown bool, format string, args ...any) {
		if shown {
			fmt.Fprintf(&text, "%-12s %s\n", name, oneLine(fmt.Sprintf(format, args...)))
		}
	}
	running := job.Summary == nil
	if running {
		field("Job", true, "%s (%s)", job.Name, job.ID)
		field("Rollouts", true, "%d of %d done, %d of them unscored; %d running", job.Rows, job.Rollouts, job.Rows-job.Scored, job.Running)
		field("Mean reward", job.Scored > 0, "%s so far (%d of %d passed)", meanSoFar(job), job.Passed, job.Scored)
		field("Results", true, "%s", job.Results)
	} else if err := printSummary(&text, *job.Summary, job.Results, 0, false); err != nil {
		return err
	}
	field("State", true, "%s", job.State)
	field("Waiting", job.Reason != "", "%s", job.Reason)
	field("Submitted", true, "%s by %s", localTime(job.Submitted), job.Owner)
	field("Priority", job.Priority != 0, "%d", job.Priority)
	field("Concurrency", job.Concurrency != 0, "%d", job.Concurrency)
	field("Retries", job.Generation != 0, "%d", job.Generation)
	_, err := io.WriteString(w, text.String())
	return err
}

func printWorkers(w io.Writer, workers []schedule.WorkerStatus) error {
	rows := [][]string{{"NAME", "STATE", "RUNNING", "RUNTIMES", "JOINED"}}
	for _, worker := range workers {
		var runtimes []string
		for _, runtime := range worker.Runtimes {
			if runtime.Emulated {
				runtime.Name += " (emulated)"
			}
			runtimes = append(runtimes, runtime.Name)
		}
		rows = append(rows, []string{
			worker.Name, worker.State, fmt.Sprintf("%d/%d", worker.Running, worker.Slots), strings.Join(runtimes, ", "), localTime(worker.Joined), worker.LastFault,
		})
	}
	return printCells(w, rows)
}
