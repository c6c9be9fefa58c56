package main

import (
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"time"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/tasks"
)

// reasonDelay keeps quiet about the short waits that every job has.
const reasonDelay = time.Second

func newWatchCommand() *cobra.Command {
	var flags remoteFlags
	ending := endingFlags{wait: true}
	cmd := &cobra.Command{
		Use:   "watch ID",
		Short: "Follow a farm's job to its end, and print its summary",
		Args:  takesJobID,
		RunE: func(cmd *cobra.Command, args []string) error {
			farm, job, err := flags.job(cmd, args[0])
			if err != nil {
				return err
			}
			return ending.follow(cmd, farm, job)
		},
	}
	cmd.Flags().BoolVar(&ending.json, "json", false, "print the summary as JSON")
	flags.register(cmd)
	return cmd
}

// endingFlags say what a command does once it has set a job going.
type endingFlags struct{ wait, json bool }

func (f *endingFlags) register(cmd *cobra.Command) {
	cmd.Flags().BoolVar(&f.wait, "wait", false, "follow the job to its end, as watch does")
	cmd.Flags().BoolVar(&f.wait, "watch", false, "the same as --wait")
	cmd.Flags().BoolVar(&f.json, "json", false, "print the job as JSON, or with --wait its summary")
}

func (f endingFlags) follow(cmd *cobra.Command, farm *remote, job orchestrator.Status) error {
	if !f.wait && f.json {
		return printJSON(cmd.OutOrStdout(), job)
	} else if !f.wait {
		return nil
	}
	job, err := farm.await(cmd.Context(), job)
	if errors.Is(err, errInterrupted) {
		return fmt.Errorf("interrupted. The job goes on: see `rollfarm watch %s`, or `rollfarm cancel %[1]s`", oneLine(job.ID))
	} else if err != nil {
		return err
	}
	summary := *job.Summary
	if f.json {
		err = printJSON(cmd.OutOrStdout(), summary)
	} else {
		err = printSummary(cmd.OutOrStdout(), summary, job.Results, 0, false)
	}
	if err == nil && summary.Scored < summary.Rollouts {
		return exitStatus(1)
	}
	return err
}

// await shows a job's progress until it has a summary, however long the farm is away.
func (r *remote) await(ctx context.Context, job orchestrator.Status) (orchestrator.Status, error) {
	if job.Summary != nil {
		return job, nil
	}
	r.patience = math.MaxInt64
	defer r.display.show(job.Rollouts, map[int64]tasks.Counts{0: job.Counts})()
	said, waitingSince := "", time.Now()
	for pause := 20 * time.Millisecond; job.Summary == nil; pause = min(pause*5/4, time.Second) {
		if job.Reason == "" {
			said, waitingSince = "", time.Now()
		} else if job.Reason != said && time.Since(waitingSince) >= reasonDelay {
			said = job.Reason
			r.display.notice("Waiting: " + oneLine(job.Reason))
		}
		select {
		case <-time.After(pause):
		case <-ctx.Done():
			return job, errInterrupted
		}
		var latest orchestrator.Status
		if err := r.call(ctx, http.MethodGet, jobURL(job.ID), nil, &latest); err != nil {
			return job, err
		}
		// A server that has just started has yet to count the rows.
		if latest.Generation == job.Generation && latest.Rows < job.Rows {
			latest.Counts = job.Counts
		}
		job = latest
		r.display.update(0, job.Counts)
	}
	return job, nil
}
