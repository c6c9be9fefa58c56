//go:build linux

package main

import (
	"context"
	"fmt"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/rescore"
)

func newRescoreCommand(open executorOpener) *cobra.Command {
	r := &runCommand{open: open}
	var jobPath string
	cmd := &cobra.Command{
		Use:   "rescore DIR --out NEW",
		Short: "Grade a job's stored completions and patches again, without running its agent",
		Args:  takes(1, "one folder of results"),
		RunE: func(cmd *cobra.Command, args []string) error {
			results, err := datasets.OpenResults(args[0])
			if err != nil {
				return usageError{err}
			}
			if r.out != "" && isInside(r.out, results.Dir) {
				return usagef("--out must lie outside %s, which rescore never changes", results.Dir)
			}
			if jobPath == "" {
				if jobPath = recordedJobPath(results.Dir); jobPath == "" || isMissing(jobPath) {
					return usagef("the job file of %s is not where it was; name it with --job JOB (%s is a copy, but its paths are relative to where it lay)",
						results.Dir, filepath.Join(results.Dir, jobFile))
				}
			}
			r.old = &results
			return r.start(cmd, jobPath)
		},
	}
	cmd.Flags().StringVar(&jobPath, "job", "", "grade as `JOB` says (default: the job file that made DIR, as it is now)")
	r.register(cmd)
	return cmd
}

// openRescore returns the job that grades old again, and what the folder of its results belongs to.
func openRescore(ctx context.Context, dir home.Dir, compiled datasets.Compiled, old datasets.Results, notice func(string)) (*rescore.Job, datasets.Compiled, error) {
	job, err := rescore.Open(ctx, old, plan.NewReader(dir.Blobs()), compiled.Digest)
	switch {
	case err != nil && ctx.Err() == nil:
		return nil, compiled, usageError{err}
	case err != nil:
		return nil, compiled, err
	case job.Rollouts == 0:
		return nil, compiled, usagef("%s has no rows yet", old.Dir)
	case job.Ungradable == job.Rollouts:
		return nil, compiled, usagef("no row of %s can be graded again: %s. Use rollfarm run instead", old.Dir, job.Reason)
	case job.Ungradable > 0:
		notice(fmt.Sprintf("warning: %d of %d rows cannot be graded again, and will be errors. For one, %s", job.Ungradable, job.Rollouts, oneLine(job.Reason)))
	}
	if old.Missing > 0 {
		notice(missingRows(old, "the job in "+old.Dir))
	} else if !old.Finished {
		notice(fmt.Sprintf("note: the job in %s has not finished; grading the %d rows that it has", old.Dir, job.Rollouts))
	}
	manifest := *compiled.Manifest
	manifest.Rollouts = job.Rollouts
	compiled.Digest, compiled.Manifest = job.Digest, &manifest
	return job, compiled, nil
}

// withAgent opens the host for an agent of that kind, and so asks for none of the job's secrets.
func withAgent(compiled datasets.Compiled, kind string) datasets.Compiled {
	manifest := *compiled.Manifest
	manifest.Agent = tasks.Agent{Kind: kind}
	compiled.Manifest = &manifest
	return compiled
}
