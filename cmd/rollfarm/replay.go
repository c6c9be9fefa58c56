//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/replay"
)

type replayCommand struct {
	jobPath                           string
	concurrency                       int
	json, shell, network, anySnapshot bool
	host                              hostFlags
}

func newReplayCommand() *cobra.Command {
	r := &replayCommand{}
	cmd := &cobra.Command{
		Use:   "replay DIR [ROLLOUT...]",
		Short: "Run rollouts again from their snapshot, seed and recorded replies, and say whether they match",
		Long: "Run rollouts again from their snapshot, seed and recorded replies, and say whether reward, output and files match.\n" +
			"ROLLOUT is an id, an index or a task; the default is all. Nothing in DIR changes.",
		Args: func(_ *cobra.Command, args []string) error {
			if len(args) == 0 {
				return errors.New("replay takes a folder of results, and then any rollouts")
			}
			return nil
		},
		RunE: func(cmd *cobra.Command, args []string) error {
			if cmd.Flags().Changed("concurrency") && r.concurrency < 1 {
				return usagef("--concurrency must be at least 1, not %d", r.concurrency)
			} else if r.shell && r.json {
				return usagef("--shell and --json both need the standard output; leave one out")
			}
			err := r.run(cmd.Context(), args[0], args[1:], cmd.OutOrStdout())
			if cmd.Context().Err() != nil {
				return errors.New("interrupted")
			}
			return err
		},
	}
	flags := cmd.Flags()
	flags.StringVar(&r.jobPath, "job", "", "take the inputs from `JOB`, which must be the job that made DIR")
	flags.IntVar(&r.concurrency, "concurrency", 0, "replay up to `N` rollouts at once, as memory allows (default: 3 per core)")
	flags.BoolVar(&r.json, "json", false, "print the report as JSON")
	flags.BoolVar(&r.shell, "shell", false, "open a shell in the sandbox as the agent of one rollout leaves it")
	flags.BoolVar(&r.network, "network", false, "let requests that have no recording go to the network")
	flags.BoolVar(&r.anySnapshot, "any-snapshot", false, "replay on a snapshot that is not the recorded one, and say so")
	r.host.register(cmd)
	flags.Lookup("runtime").Usage = "`NAME` of the sandbox runtime; auto is the recorded one, and another needs --any-snapshot"
	return cmd
}

func (r *replayCommand) run(ctx context.Context, folder string, names []string, stdout io.Writer) error {
	if err := r.host.check(); err != nil {
		return err
	}
	results, err := datasets.OpenResults(folder)
	if err != nil {
		return usageError{err}
	}
	selection, err := replay.Select(results, names)
	if err != nil {
		return usageError{err}
	} else if r.shell && selection.Count > 1 {
		return usagef("--shell opens one rollout, and this names %d; give its id or its index", selection.Count)
	}
	dir, err := home.Open()
	if err != nil {
		return err
	}
	compiled, err := r.findPlan(ctx, dir, folder)
	if err != nil {
		return err
	}
	var user console
	hosts, err := openReplayHosts(dir, r.host, compiled, folder, r.network, user.notice)
	if err != nil {
		return err
	}
	defer hosts.close()
	replayer := &replay.Replayer{
		Plans: plan.NewReader(dir.Blobs()), Plan: compiled.Digest, Runner: hosts.runner, Network: r.network, AnySnapshot: r.anySnapshot,
	}
	if r.shell {
		return replayShell(ctx, replayer, selection, &user)
	}
	report := &replayReport{out: stdout, json: r.json}
	err = replayer.All(ctx, selection, cmp.Or(r.concurrency, worker.DefaultSlots(tasks.Agent{})), report.add)
	if err = cmp.Or(err, ctx.Err()); err == nil {
		err = report.finish()
	}
	if err == nil && report.Matched < report.Rollouts {
		return exitStatus(1)
	}
	return err
}

// findPlan returns the plan that the folder's parts name, with all of it in the home's blobs.
func (r *replayCommand) findPlan(ctx context.Context, dir home.Dir, folder string) (datasets.Compiled, error) {
	owner, err := orchestrator.Identify(ctx, store.Dir(folder))
	if err != nil {
		return datasets.Compiled{}, usageError{err}
	} else if owner == nil {
		return datasets.Compiled{}, usagef("the parts in %s do not have the names that rollfarm gave them", folder)
	}
	compile := func(jobPath string) (datasets.Compiled, error) {
		compiled, err := datasets.Compile(ctx, jobPath, dir.Blobs())
		if err == nil && compiled.Digest != owner.Plan {
			err = usagef("%s is not the job that made %s: it, or a file that it names, has changed", jobPath, folder)
		}
		return compiled, err
	}
	if r.jobPath != "" {
		return compile(r.jobPath)
	}
	stored := datasets.Compiled{Digest: owner.Plan}
	if _, err := plan.Check(ctx, dir.Blobs(), owner.Plan); err == nil {
		stored.Manifest, _ = plan.NewReader(dir.Blobs()).Manifest(ctx, owner.Plan)
	}
	// Only the job file tells which private addresses it names itself.
	if stored.Manifest != nil && !r.network {
		return stored, nil
	}
	var why error
	for _, jobPath := range []string{recordedJobPath(folder), filepath.Join(folder, jobFile)} {
		if jobPath == "" || isMissing(jobPath) {
			continue
		}
		compiled, err := compile(jobPath)
		if err == nil {
			return compiled, nil
		}
		why = cmp.Or(why, err)
	}
	if stored.Manifest != nil {
		return stored, nil
	}
	return stored, usagef("this machine does not have the inputs of %s; name the job file, as it was, with --job JOB\n%v", folder, cmp.Or(why, errors.New("its job file is gone")))
}

// replayShell exits as the shell does.
func replayShell(ctx context.Context, replayer *replay.Replayer, selection *replay.Selection, user *console) error {
	defer user.restore()
	attached, detach := context.WithCancel(ctx)
	defer detach()
	for row, err := range selection.Rows() {
		if err != nil {
			return err
		} else if row.Runtime == replay.NoSandbox {
			return usagef("%s needed no sandbox, so there is none to open", row.RolloutID)
		}
		var exit process.Exit
		visited := false
		report := replayer.One(ctx, row, func(report replay.Report, again *worker.Replay) {
			for _, line := range describeReplay(report) {
				user.notice(line)
			}
			visited = true
			exit, err = again.Shell(ctx, func(command *process.Command) error { return user.attach(attached, command) })
		})
		switch {
		case !visited:
			return fmt.Errorf("%s cannot be replayed: %s", row.RolloutID, oneLine(report.Reason))
		case err != nil:
			return fmt.Errorf("open a shell in %s: %w", row.RolloutID, err)
		case exit.Status != process.Exited:
			user.notice("note: the sandbox met its " + string(exit.Status))
		}
		return exitStatus(exit.Code)
	}
	return errors.New("the rollout's part was replaced while it was read; try again")
}
