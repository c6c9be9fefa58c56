package scoring

import (
	"context"
	"errors"
	"io"
	"maps"
	"slices"
	"strconv"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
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
	separate := score.Environment != nil
	inPlace := !separate && score.Sandbox == tasks.SandboxSame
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

// conclude looks for signs that a failure is the grader's own, and that a success was tampered with.
func (b *bench) conclude(ctx context.Context, r Request, grade Grade, err error, code int, output string) (Grade, doubts, error) {
	var found doubts
	d := (*death)(nil)
	switch name := b.missingProgram(output); {
	case errors.As(err, &d) && !d.violent:
		d.explained = d.explained || b.blamesAgent(output, code)
	case err != nil:
	case grade.Reward == 0 && name != "":
		// Pipes and interpreters hide a missing program behind an ordinary failure.
		err = &death{verdict: tasks.VerdictFailed, reason: name + " does not exist", output: output}
	case grade.Reward == 0 && b.unloadable(output) != "":
		err = &death{verdict: tasks.VerdictFailed, reason: b.unloadable(output), output: output, tests: grade.Tests}
	case grade.Reward == 0 && r.Unreachable != nil && r.Unreachable() != "":
		err = &death{verdict: tasks.VerdictFailed, reason: "its download failed: " + r.Unreachable(), output: output}
	default:
		if found, err = b.tampered(ctx); err != nil {
			err = deathOf(process.Exit{Status: process.Exited}, err, output)
		}
	}
	grade.Output = withNotes(output, b.notes...)
	return grade, found, err
}

// unfold reads the small files whose words tell what a task is about: its own, its solution's and its grader's.
func unfold(ctx context.Context, r Request, score tasks.Score) (Request, tasks.Score, error) {
	var failed error
	read := func(files []tasks.File) []tasks.File {
		files = slices.Clone(files)
		room := int64(1 << 20)
		for i, f := range files {
			if f.Blob == "" || f.Size > min(room, 256<<10) || failed != nil {
				continue
			}
			var content io.ReadCloser
			if content, failed = r.Site.Open(ctx, f); failed == nil {
				data, err := io.ReadAll(content)
				files[i].Text, failed, room = string(data), errors.Join(err, content.Close()), room-max(f.Size, 4<<10)
			}
		}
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
