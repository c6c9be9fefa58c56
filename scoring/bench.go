package scoring

import (
	"cmp"
	"context"
	"errors"
	"io"
	"maps"
	"strconv"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/scoring/complaint"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	ownFolder      = "/tmp/.rollfarm"
	completionFile = ownFolder + "/completion"
	// A grader may print this many times limits.output before it counts as a flood.
	floodFactor = 64

	// Harbor's places.
	testsFolder  = "/tests"
	verifierLogs = "/logs/verifier"
	artifactLogs = "/logs/artifacts"
)

// LogFolders returns the folders that a score with Logs expects in every sandbox.
func LogFolders() (folders []tasks.File) {
	for _, name := range []string{"/logs", "/logs/agent", artifactLogs, verifierLogs} {
		folders = append(folders, tasks.File{Path: name, Dir: true, Mode: 0o777})
	}
	return folders
}

// Carried returns the paths of the agent's sandbox that a grader with its own Environment receives.
func Carried(site layer.Site, score tasks.Score) (paths []string) {
	for _, name := range score.Paths {
		paths = append(paths, site.Abs(name))
	}
	if score.Logs && !layer.Within(artifactLogs, paths...) {
		paths = append(paths, artifactLogs)
	}
	return paths
}

// gradeFiles grades the work of a script or a suite.
func gradeFiles(ctx context.Context, r Request, score tasks.Score, try trial) (Grade, error) {
	q := inquiry{Request: r, score: score, try: try}
	if score.Environment == nil {
		q.stripped = newLayout(r, score).stripped()
	}
	return q.grade(ctx)
}

// bench is a sandbox in which a script or a suite is ready to run.
type bench struct {
	*layout
	box   Sandbox
	notes []string
	// The rest is for the agent's own sandbox.
	// rewardTarget is where a link in the reward file's place leads, if there is one.
	rewardTarget string
	watched      []watch
}

// openBench readies work for grading. Its error may be a *death.
func openBench(ctx context.Context, r Request, score tasks.Score, work Work, tools []tasks.File, gone []string) (b *bench, err error) {
	separate, inPlace := score.Environment != nil, score.InPlace()
	if separate && work.Changes == nil || inPlace && work.Place == nil {
		edits, completion := work.Changes, work.Completion
		if work, err = r.Untouched(ctx); err != nil {
			return nil, err
		}
		defer work.Changes.Close()
		if work.Completion = completion; edits != nil {
			if err := Lay(ctx, work.Place, edits.Part); err != nil {
				return nil, err
			}
		}
	}
	fork := score
	if inPlace {
		fork.Network = tasks.Network{} // this fork is only looked at
	}
	box, site, err := r.ForkFor(ctx, fork)
	if err != nil {
		return nil, err
	}
	if separate {
		task := *r.Task
		if task.Files, task.Environment = nil, *score.Environment; score.Logs {
			task.Files = LogFolders()
		}
		score.Paths = Carried(r.Site, score)
		r.Task, r.Site = &task, site
	}
	b = &bench{layout: newLayout(r, score, tools...), box: box}
	if b.gone = gone; inPlace {
		err = b.moveIn(ctx, box, work)
	} else {
		b.notes, err = b.stage(ctx, box, work)
	}
	if err != nil {
		return nil, deathOf(process.Exit{}, err, "")
	}
	return b, nil
}

// run runs the grader's command. All that it prints also goes to log, which may be nil.
func (b *bench) run(ctx context.Context, r Request, command string, log io.Writer) (code int, output string, err error) {
	env := map[string]string{}
	maps.Copy(env, b.score.Env)
	env["ROLLFARM_COMPLETION_FILE"], env["ROLLFARM_TASK_ID"] = completionFile, r.Task.ID
	env["ROLLFARM_SEED"] = strconv.FormatInt(r.GraderSeed, 10)
	limit := b.task.Environment.Limits.Output
	excerpt := newExcerpt(limit)
	var printed io.Writer = excerpt
	if log != nil {
		printed = io.MultiWriter(excerpt, log)
	}
	exit, err := b.box.Exec(ctx, process.Command{
		Argv: []string{"sh", "-c", command}, Env: env, User: b.score.User, Stdout: printed, Stderr: printed,
		CPUTime: b.score.CPUTime, WallTime: b.score.WallTime, Output: limit * floodFactor,
	})
	output = excerpt.String()
	return exit.Code, output, deathOf(exit, err, output)
}

// conclude adds what stopped a grader that gave no reward, and any sign that a reward was tampered with.
func (b *bench) conclude(ctx context.Context, r Request, o result, err error, output string) (result, error) {
	d, died := errors.AsType[*death](err)
	o.Output = withNotes(output, b.notes...)
	if died && !d.violent || err == nil && o.Reward == 0 {
		o.obstacle = b.obstacleOf(output, o.code, died)
		if r.Unreachable != nil && r.Unreachable() != "" {
			o.obstacle = obstacle{problem: "its download failed: " + r.Unreachable(), kind: complaint.NoNetwork}
		}
	}
	if err != nil || o.troubled() {
		return o, err
	}
	tampered, err := b.tampered(ctx)
	o.doubts = append(o.doubts, tampered...)
	return o, deathOf(process.Exit{Status: process.Exited}, err, output)
}

// unfold reads the small files whose words tell what a task is about: its own, its solution's and its grader's.
func unfold(ctx context.Context, r Request, score tasks.Score) (Request, tasks.Score, error) {
	var failed error
	read := func(files []tasks.File) []tasks.File {
		files, err := r.Site.WithText(ctx, files)
		failed = cmp.Or(failed, err)
		return files
	}
	task := *r.Task
	task.Files, score.Files = read(task.Files), read(score.Files)
	for _, f := range read(task.SolutionFiles) {
		task.Solution += "\n" + f.Text
	}
	r.Task = &task
	return r, score, failed
}
