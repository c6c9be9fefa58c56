//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"text/tabwriter"
	"time"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/audit"
)

const maxRepeats = 10_000

func newCheckCommand(open executorOpener) *cobra.Command {
	var auditor audit.Auditor
	var flags hostFlags
	var asJSON bool
	cmd := &cobra.Command{
		Use:   "check JOB",
		Short: "Try a job's tasks with their solutions, with nothing and with cheats, to see if its rewards can be trusted",
		Args:  takes(1, "one job file"),
		RunE: func(cmd *cobra.Command, args []string) error {
			if auditor.Repeats < 1 || auditor.Repeats > maxRepeats {
				return usagef("--repeats must be from 1 to %d, not %d", maxRepeats, auditor.Repeats)
			}
			if cmd.Flags().Changed("concurrency") && auditor.Slots < 1 {
				return usagef("--concurrency must be at least 1, not %d", auditor.Slots)
			}
			for _, name := range auditor.Skip {
				if !slices.Contains(audit.Checks, name) {
					return usagef("--skip: there is no check %q; %s", name, tasks.Advise(name, audit.Checks))
				}
			}
			report, err := check(cmd.Context(), open, flags, &auditor, args[0], newProgress(cmd.ErrOrStderr()).notice)
			switch {
			case cmd.Context().Err() != nil:
				return errors.New("interrupted")
			case err != nil:
			case asJSON:
				err = printJSON(cmd.OutOrStdout(), report)
			default:
				err = printAudit(cmd.OutOrStdout(), report)
			}
			if err == nil && !report.OK {
				return exitStatus(1)
			}
			return err
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the report as JSON")
	cmd.Flags().IntVar(&auditor.Repeats, "repeats", audit.DefaultRepeats, "grade each solution `N` times, to find flaky tests")
	cmd.Flags().IntVar(&auditor.Slots, "concurrency", 0, "run up to `N` sandboxes at once (default: 3 per core)")
	cmd.Flags().StringSliceVar(&auditor.Skip, "skip", nil, "leave out `CHECK`: "+strings.Join(audit.Checks, ", ")+" (repeatable)")
	flags.register(cmd)
	return cmd
}

func check(ctx context.Context, open executorOpener, flags hostFlags, auditor *audit.Auditor, jobPath string, notice func(string)) (audit.Report, error) {
	dir, err := home.Open()
	if err != nil {
		return audit.Report{}, err
	}
	compiled, err := datasets.Compile(ctx, jobPath, dir.Blobs())
	if err != nil {
		return audit.Report{}, err
	}
	for _, warning := range compiled.Warnings {
		notice("warning: " + warning)
	}
	host, err := open(ctx, dir, flags, withAgent(compiled, compiled.Manifest.Agent.Kind), "", notice)
	if err != nil {
		return audit.Report{}, err
	}
	defer func() {
		if err := host.close(); err != nil {
			notice("warning: clean up the host: " + err.Error())
		}
	}()
	auditor.Runner, auditor.Snapshots, auditor.Blobs, auditor.TempDir = host.runner, host.snapshots, dir.Blobs(), string(dir)
	auditor.Slots = cmp.Or(auditor.Slots, host.concurrency)

	var mu sync.Mutex
	done, told := 0, time.Now()
	auditor.OnTask = func() {
		mu.Lock()
		defer mu.Unlock()
		if done++; time.Since(told) > 5*time.Second {
			told = time.Now()
			notice(fmt.Sprintf("Checked %d of %d tasks.", done, compiled.Manifest.Tasks))
		}
	}
	return auditor.Run(ctx, firstRollouts(ctx, dir, compiled.Digest))
}

func printAudit(w io.Writer, report audit.Report) error {
	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)
	_, _ = fmt.Fprintln(table, "task\t"+strings.Join(audit.Checks, "\t"))
	marks := map[string]string{audit.Passed: "ok", audit.Failed: "FAIL", audit.Skipped: "-"}
	faulty := 0
	var notes []audit.Finding
	noted := map[audit.Finding][]string{}
	var findings strings.Builder
	for _, task := range report.Tasks {
		cells := []string{strings.ReplaceAll(oneLine(task.TaskID), "\t", " ")}
		for _, check := range audit.Checks {
			cells = append(cells, marks[task.Checks[check]])
		}
		_, _ = fmt.Fprintln(table, strings.Join(cells, "\t"))
		faulty += min(1, len(task.Findings))
		for _, f := range task.Findings {
			fmt.Fprintf(&findings, "\n%s: %s: %s\n    %s\n", cells[0], f.Check, oneLine(f.Detail), f.Advice)
		}
		for _, note := range task.Notes {
			if noted[note] == nil {
				notes = append(notes, note)
			}
			noted[note] = append(noted[note], task.TaskID)
		}
	}
	_ = table.Flush() // a strings.Builder does not fail
	text.WriteString(findings.String())
	for _, note := range notes {
		fmt.Fprintf(&text, "\nNote on %s: %s\n    %s\n", oneLine(someOf(noted[note])), oneLine(note.Detail), note.Advice)
	}
	if report.OK {
		fmt.Fprintf(&text, "\nNo findings in %s.\n", counted(len(report.Tasks), "task"))
	} else {
		fmt.Fprintf(&text, "\n%s in %d of %s.\n", counted(report.Findings, "finding"), faulty, counted(len(report.Tasks), "task"))
	}
	_, err := io.WriteString(w, text.String())
	return err
}
