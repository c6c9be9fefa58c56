package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/browse"
	"github.com/rollfarm/rollfarm/orchestrator/web"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	reportVersion = 1
	reportFile    = "_report.html"
)

// reportBounds keep a report small enough to send by mail.
var reportBounds = browse.Bounds{Cells: 20_000, Details: 2_000, DetailBytes: 16 << 20, ColumnBytes: 64 << 10}

// reportData is what a report's page reads. It names no folder, since reports are passed on.
type reportData struct {
	Version int       `json:"version"`
	Job     reportJob `json:"job"`
	browse.Excerpt
}

type reportJob struct {
	ID       string `json:"id"`
	Name     string `json:"name"`
	State    string `json:"state"`
	Rollouts int64  `json:"rollouts"`
}

func newReportCommand() *cobra.Command {
	var source resultsSource
	var out string
	cmd := &cobra.Command{
		Use:   "report DIR|ID",
		Short: "Write a job's dashboard as one HTML file",
		Args:  takes(1, "one folder of results, or the id of a farm's job"),
		RunE: func(cmd *cobra.Command, args []string) error {
			file := filepath.Join(args[0], reportFile)
			if source.onFarm(args[0]) {
				file = args[0] + ".html"
			}
			file = cmp.Or(out, file)
			results, release, err := source.open(cmd, args[0])
			if err != nil {
				return err
			}
			defer release()
			if err := checkReportFile(file, results.Dir); err != nil {
				return err
			}
			data, err := gatherReport(cmd.Context(), results)
			if err != nil {
				return err
			}
			if rows := data.Overview.Rows; int64(len(data.Details)) < rows {
				cmd.PrintErrf("note: the charts cover all %d rollouts. The grid has %d of them, and %d can be opened.\n", rows, data.Cells, len(data.Details))
			}
			if file == "-" {
				return web.WriteReport(cmd.OutOrStdout(), data)
			}
			if err := atomicfile.Write(file, 0o644, func(w io.Writer) error { return web.WriteReport(w, data) }); err != nil {
				return fmt.Errorf("write the report: %w; name another place with --out", err)
			}
			_, err = fmt.Fprintln(cmd.OutOrStdout(), file)
			return err
		},
	}
	cmd.Flags().StringVar(&out, "out", "", "the `FILE` to write, or - for standard output (default DIR/"+reportFile+", or ID.html)")
	source.remote.register(cmd)
	return cmd
}

// checkReportFile lets a report replace nothing but HTML, and keeps it out of the way of Parquet readers.
func checkReportFile(file, dir string) error {
	info, err := os.Lstat(file)
	switch extension := strings.ToLower(filepath.Ext(file)); {
	case file == "-":
	case isInside(file, dir) && !strings.HasPrefix(filepath.Base(file), "_"):
		return usagef("%s would keep Parquet readers from opening %s; put it elsewhere, or start its name with _", file, dir)
	case err == nil && (!info.Mode().IsRegular() || extension != ".html" && extension != ".htm"):
		return usagef("%s exists and is not an HTML file; name another with --out", file)
	case isMissing(filepath.Dir(file)):
		return usagef("cannot write %s: its folder does not exist", file)
	}
	return nil
}

func gatherReport(ctx context.Context, results datasets.Results) (reportData, error) {
	data := reportData{Version: reportVersion, Job: reportJob{ID: "job", State: "unfinished"}}
	// This pass refuses a stray or copied part, which the index would count.
	for row, err := range watched(ctx, results.Rewards()) {
		if err != nil {
			return data, err
		}
		data.Job.ID = row.JobID
	}
	folder := store.Dir(results.Dir)
	if summary, err := orchestrator.ReadSummary(ctx, folder); err == nil {
		data.Job = reportJob{ID: summary.JobID, Name: summary.Name, State: orchestrator.StateFinished, Rollouts: summary.Rollouts}
		if summary.Statuses[tasks.StatusCancelled] > 0 {
			data.Job.State = orchestrator.StateCancelled
		}
	} else if !errors.Is(err, fs.ErrNotExist) {
		return data, usageError{err}
	}
	index, err := browse.Open(ctx, folder)
	if err == nil {
		data.Excerpt, err = index.Excerpt(ctx, reportBounds)
	}
	return data, err
}
