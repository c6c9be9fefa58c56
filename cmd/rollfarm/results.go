package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"iter"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/scoring/stats"
	"github.com/rollfarm/rollfarm/tasks"
)

type resultRows = iter.Seq2[tasks.Result, error]

var exporters = map[string]func(io.Writer, resultRows) error{"jsonl": datasets.ExportJSONL, "csv": datasets.ExportCSV}

// takes checks the number of arguments, and says in words what they are.
func takes(n int, what string) cobra.PositionalArgs {
	return func(cmd *cobra.Command, args []string) error {
		if len(args) != n {
			return fmt.Errorf("%s takes %s, and got %d", cmd.Name(), what, len(args))
		}
		return nil
	}
}

func newResultsCommand() *cobra.Command {
	var asJSON, force bool
	var format, file string
	var ks []int64
	var source resultsSource
	cmd := &cobra.Command{
		Use:   "results DIR|ID",
		Short: "Summarise or export a job's results, even while it runs",
		Args:  takes(1, "one folder of results, or the id of a farm's job"),
		RunE: func(cmd *cobra.Command, args []string) error {
			exporting := format != "" || file != ""
			if exporting && (asJSON || len(ks) > 0) {
				return usagef("--json and --k are for the summary, and --format and --export for the rows; choose one of the two")
			}
			results, release, err := source.open(cmd, args[0])
			if err != nil {
				return err
			}
			defer release()
			if exporting {
				return export(cmd, results, format, file, force)
			}
			tally, err := tallyResults(cmd.Context(), results)
			if err != nil {
				return err
			}
			report := tally.Report(ks...)
			if i := slices.IndexFunc(ks, func(k int64) bool { return k < 1 || k > report.MaxK }); i >= 0 {
				return usagef("there is no pass@%d: k runs from 1 to the fewest scored rollouts of any task, which is %d", ks[i], report.MaxK)
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), struct {
					stats.Report
					Finished bool  `json:"finished"`
					Missing  int64 `json:"missing"`
				}{report, results.Finished, results.Missing})
			}
			if err := printReport(cmd.OutOrStdout(), report, results.Missing); err != nil ||
				report.Passed == report.Rollouts {
				return err
			}
			cmd.PrintErrf("To read the rollouts that did not pass, add --format jsonl, or open the page that `rollfarm report %s` writes.\n", oneLine(args[0]))
			return nil
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the summary as JSON")
	cmd.Flags().Int64SliceVar(&ks, "k", nil, "give pass@k for these `K,K` (default: the usual ones that every task has samples for)")
	cmd.Flags().StringVar(&format, "format", "", "print the rows as `jsonl|csv`, in place of the summary")
	cmd.Flags().StringVar(&file, "export", "", "write the rows to `FILE`, which ends in .jsonl or .csv")
	cmd.Flags().BoolVar(&force, "force", false, "let --export replace a file")
	cmd.Flags().StringVar(&source.out, "out", "", "keep a copy of a farm's results in `DIR`; the same command again brings it up to date")
	source.remote.register(cmd)
	return cmd
}

func newCompareCommand() *cobra.Command {
	var asJSON bool
	var source resultsSource
	cmd := &cobra.Command{
		Use:   "compare A B",
		Short: "Compare two jobs' results, task by task",
		Args:  takes(2, "two folders of results, or ids of a farm's jobs"),
		RunE: func(cmd *cobra.Command, args []string) error {
			var sides [2]*stats.Tally
			for i, dir := range args {
				results, release, err := source.open(cmd, dir)
				if err == nil {
					sides[i], err = tallyResults(cmd.Context(), results)
					release()
				}
				if err != nil {
					return err
				}
			}
			c := stats.Compare(sides[0], sides[1])
			if c.Tasks == 0 {
				return usagef("no task is scored in both %s and %s (%d only in the first, %d only in the second, %d unscored); compare runs of the same tasks",
					args[0], args[1], len(c.OnlyInA), len(c.OnlyInB), len(c.UnscoredTasks))
			}
			if asJSON {
				return printJSON(cmd.OutOrStdout(), c)
			}
			return printComparison(cmd.OutOrStdout(), c, args[0], args[1])
		},
	}
	cmd.Flags().BoolVar(&asJSON, "json", false, "print the comparison as JSON")
	source.remote.register(cmd)
	return cmd
}

func openResults(cmd *cobra.Command, dir string) (datasets.Results, error) {
	results, err := datasets.OpenResults(dir)
	if err != nil {
		return results, usageError{err}
	}
	if !isMissing(filepath.Join(dir, jobFile)) { // a trainer's run has none, and no end
		noteUnfinished(cmd, results, "the job in "+dir)
	}
	return results, nil
}

func noteUnfinished(cmd *cobra.Command, results datasets.Results, job string) {
	if results.Missing > 0 {
		cmd.PrintErrln(missingRows(results, job))
	} else if !results.Finished {
		cmd.PrintErrf("note: %s has not finished. Quick rollouts come first, so its rows so far are no fair sample.\n", oneLine(job))
	}
}

func missingRows(results datasets.Results, job string) string {
	return fmt.Sprintf("warning: %s finished, but %d of its %d rows are missing: a part has gone. "+
		"Put it back, or for a folder that `rollfarm run` wrote, run the same command again.",
		oneLine(job), results.Missing, results.Rollouts)
}

// watched ends rows when ctx does, and marks a part that cannot be read as bad input.
func watched(ctx context.Context, rows resultRows) resultRows {
	return func(yield func(tasks.Result, error) bool) {
		for row, err := range rows {
			if err != nil {
				err = usageError{err}
			}
			if err = cmp.Or(err, ctx.Err()); !yield(row, err) || err != nil {
				return
			}
		}
	}
}

func tallyResults(ctx context.Context, results datasets.Results) (*stats.Tally, error) {
	tally := new(stats.Tally)
	for row, err := range watched(ctx, results.Rewards()) {
		if err != nil {
			return nil, err
		}
		tally.Add(row)
	}
	return tally, nil
}

func export(cmd *cobra.Command, results datasets.Results, format, file string, force bool) error {
	write := exporters[strings.ToLower(cmp.Or(format, strings.TrimPrefix(filepath.Ext(file), ".")))]
	if write == nil {
		return usagef("rows are exported as jsonl or csv: use --export FILE.jsonl, --export FILE.csv, or --format with one of the two")
	}
	rows := watched(cmd.Context(), results.Rows())
	if file == "" || file == "-" {
		return write(cmd.OutOrStdout(), rows)
	}
	if isInside(file, results.Dir) && !strings.HasPrefix(filepath.Base(file), "_") {
		return usagef("%s would keep Parquet readers from opening %s; put it elsewhere, or start its name with _", file, results.Dir)
	}
	if info, err := os.Lstat(file); err == nil && !info.Mode().IsRegular() {
		return usagef("cannot export to %s, which is not a plain file; use --format to write to standard output", file)
	} else if err == nil && !force {
		return usagef("%s exists; name another file, or pass --force to replace it", file)
	}
	if isMissing(filepath.Dir(file)) {
		return usagef("cannot export to %s: its folder does not exist", file)
	}
	return atomicfile.Write(file, 0o644, func(w io.Writer) error { return write(w, rows) })
}

// isInside reports whether path, which need not exist, is dir or lies below it.
func isInside(path, dir string) bool {
	folder, err := os.Stat(dir)
	path, _ = filepath.Abs(path)
	for ; err == nil; path = filepath.Dir(path) {
		if resolved, err := filepath.EvalSymlinks(path); err == nil {
			path = resolved
		}
		if info, err := os.Stat(path); err == nil && os.SameFile(info, folder) {
			return true
		}
		if path == filepath.Dir(path) {
			break
		}
	}
	return false
}

func printJSON(w io.Writer, value any) error {
	text, err := datasets.PrintableJSON(value, "  ")
	if err == nil {
		_, err = w.Write(append(text, '\n'))
	}
	return err
}
