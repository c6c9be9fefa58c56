//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"sync"
	"time"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/rescore"
)

// sandboxlessSlots hides the wait for each commit, which is most of such a rollout.
const sandboxlessSlots = 64

// executor is what the pipeline needs of a host.
type executor struct {
	runner      worker.RolloutRunner
	snapshots   worker.Snapshots // nil if the job needs no sandbox
	concurrency int
	close       func() error
}

type executorOpener func(ctx context.Context, dir home.Dir, flags hostFlags, compiled datasets.Compiled, stateDir string, notice func(string)) (executor, error)

func openExecutor(ctx context.Context, dir home.Dir, flags hostFlags, compiled datasets.Compiled, stateDir string, notice func(string)) (executor, error) {
	if !needsSandboxes(ctx, dir, compiled) {
		e := executor{concurrency: sandboxlessSlots, close: func() error { return nil }}
		if agent := compiled.Manifest.Agent; agent.Model != nil {
			e.concurrency = worker.DefaultSlots(agent)
		}
		gateway, err := flags.network.open(compiled, notice)
		e.runner = &worker.Runner{Blobs: dir.Blobs(), Egress: gateway}
		return e, cmp.Or(flags.check(), err)
	}
	h, err := openHost(ctx, dir, flags, compiled, stateDir, notice)
	if err != nil {
		return executor{}, err
	}
	return executor{runner: h.runner, snapshots: h.snapshots, concurrency: h.concurrency, close: h.Close}, nil
}

type runCommand struct {
	out         string
	concurrency int
	json        bool
	retry       bool
	metrics     string
	host        hostFlags
	open        executorOpener
	// old is set by rescore, and again is then the job that grades it.
	old   *datasets.Results
	again *rescore.Job
	// closing lets the host end while the folder is tidied.
	closing sync.WaitGroup
}

func newRunCommand(open executorOpener) *cobra.Command {
	r := &runCommand{open: open}
	cmd := &cobra.Command{
		Use:   "run JOB --out DIR",
		Short: "Run a job on this machine; the same command again resumes it",
		Args:  takes(1, "one job file"),
		RunE:  func(cmd *cobra.Command, args []string) error { return r.start(cmd, args[0]) },
	}
	r.register(cmd)
	return cmd
}

func (r *runCommand) start(cmd *cobra.Command, jobPath string) error {
	if r.out == "" {
		return usagef("say where the results go with --out DIR")
	}
	if cmd.Flags().Changed("concurrency") && r.concurrency < 1 {
		return usagef("--concurrency must be at least 1, not %d", r.concurrency)
	}
	err := r.run(cmd.Context(), jobPath, cmd.OutOrStdout(), cmd.ErrOrStderr())
	if errors.Is(err, context.Canceled) && cmd.Context().Err() != nil {
		return errors.New("interrupted; run the same command to resume")
	}
	return err
}

func (r *runCommand) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&r.out, "out", "", "write the results to `DIR` (required)")
	cmd.Flags().BoolVar(&r.json, "json", false, "print the summary as JSON")
	cmd.Flags().BoolVar(&r.retry, "retry", false, "if the job has finished, run again the rollouts that were not scored")
	cmd.Flags().StringVar(&r.metrics, "metrics", "", "serve Prometheus metrics at `HOST:PORT` while the job runs")
	r.registerHost(cmd)
}

func (r *runCommand) registerHost(cmd *cobra.Command) {
	cmd.Flags().IntVar(&r.concurrency, "concurrency", 0, "run up to `N` rollouts at once, as memory allows (default: 3 per core, or 64 for a model or an agent with endpoints)")
	r.host.register(cmd)
}

// newFolderRetrier adds the host's flags to cmd. Call it once RunE is set.
func newFolderRetrier(cmd *cobra.Command) folderRetrier {
	r := &runCommand{open: openExecutor, retry: true}
	r.registerHost(cmd)
	return func(dir string, asJSON bool) error {
		jobPath := recordedJobPath(dir)
		if jobPath == "" || isMissing(jobPath) {
			return usagef("the job file of %s is not where it was; use `rollfarm run JOB --out %[1]s --retry`", dir)
		}
		r.out, r.json = dir, asJSON
		return r.start(cmd, jobPath)
	}
}

func (r *runCommand) run(ctx context.Context, jobPath string, stdout, stderr io.Writer) error {
	began := time.Now()
	steadyHeap()
	dir, err := home.Open()
	if err != nil {
		return err
	}
	compiled, err := datasets.Compile(ctx, jobPath, dir.Blobs())
	if err != nil {
		return err
	}
	display := newProgress(stderr)
	for _, warning := range compiled.Warnings {
		display.notice("warning: " + warning)
	}
	owner := compiled
	if r.old != nil {
		if r.again, owner, err = openRescore(ctx, dir, compiled, *r.old, display.notice); err != nil {
			return err
		}
		compiled = withAgent(compiled, tasks.AgentNop)
	}
	out, err := openOutDir(ctx, r.out, owner)
	if err != nil {
		return err
	}
	out.jobPath = jobPath
	defer out.close()
	defer r.closing.Wait()
	for _, warning := range out.warnings {
		display.notice("warning: " + warning)
	}

	var took time.Duration
	if r.retry && out.sealed(ctx) && out.published.Scored < out.job.Rollouts {
		out.job.Generation++
		display.notice(fmt.Sprintf("Running again the %d rollouts that were not scored.", out.job.Rollouts-out.published.Scored))
	}
	if out.sealed(ctx) {
		display.notice("This job has already finished.")
		if out.published.Scored < out.job.Rollouts {
			display.notice("Add --retry to run again the rollouts that were not scored.")
		}
	} else {
		if err := r.finish(ctx, dir, compiled, out, display); err != nil {
			return err
		}
		took = time.Since(began)
	}
	if err := out.tidy(); err != nil {
		display.notice("warning: " + err.Error())
	}
	summary, err := orchestrator.ReadSummary(ctx, out.results())
	if err != nil {
		return err
	}
	r.closing.Wait()
	if err := printSummary(stdout, summary, r.out, took, r.json); err != nil {
		return err
	}
	if summary.Scored < summary.Rollouts {
		return exitStatus(1)
	}
	return nil
}

// finish runs what is left of the job, and returns nil once it is sealed.
func (r *runCommand) finish(ctx context.Context, dir home.Dir, compiled datasets.Compiled, out *outDir, display *progress) error {
	metrics, err := openMetrics(r.metrics, display.notice)
	if err != nil {
		return err
	}
	defer metrics.close()
	if err := out.prepare(); err != nil {
		return err
	}
	temporal := newLazyTemporal(ctx, out.serversDir(), dir.Cache())
	defer temporal.close()
	host, err := r.open(ctx, dir, r.host, compiled, out.hostDir(), display.notice)
	if err != nil {
		return cmp.Or(ctx.Err(), err)
	}
	release := sync.OnceFunc(func() {
		r.closing.Go(func() {
			if err := host.close(); err != nil {
				display.notice("warning: clean up the host: " + err.Error())
			}
		})
	})
	defer release()
	if err := out.claim(compiled.Source); err != nil {
		return err
	}
	if r.concurrency > 0 {
		host.concurrency = compiled.Manifest.Agent.Concurrency(r.concurrency)
	}
	plans := plan.NewReader(dir.Blobs())
	farm := &localFarm{
		job: out.job, results: out.results(), dir: out.serversDir(), display: display, metrics: metrics.registry,
		runner: host.runner, plans: plans, temporal: temporal,
		mend:  blobRestorer(dir, out.jobPath, compiled.Digest),
		slots: int(max(1, min(int64(host.concurrency), out.job.Rollouts))),
	}
	if r.again != nil {
		farm.runner, farm.plans = r.again.Runner(host.runner), r.again
	} else if pool, ok := host.snapshots.(*worker.SnapshotPool); ok && out.published.Rows == 0 {
		// The only snapshot is built while the servers start. Should the plan be unreadable, the worker will say so.
		if all, _ := plans.Environments(ctx, out.job.Plan); len(all) == 1 {
			pool.Warm(all[0])
		}
	}
	err = farm.run(ctx)
	release()
	if saveErr := metrics.save(filepath.Join(out.path, metricsFile)); saveErr != nil && err == nil {
		display.notice("warning: " + saveErr.Error())
	}
	if err == nil {
		return nil
	}
	saved := ""
	if published, err := orchestrator.Survey(context.WithoutCancel(ctx), out.results(), out.job); err == nil {
		saved = fmt.Sprintf("%d of %d rollouts are saved in %s. ", published.Rows, out.job.Rollouts, r.out)
	}
	if ctx.Err() != nil {
		return fmt.Errorf("interrupted. %sRun the same command to resume", saved)
	}
	return fmt.Errorf("%w\n%sMend that, then run the same command to resume", err, saved)
}
