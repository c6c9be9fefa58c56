package scoring

import (
	"context"
	_ "embed"
	"errors"
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/shell"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	suiteFolder  = ownFolder + "/suite"
	reportFolder = suiteFolder + "/report"
	reportFile   = reportFolder + "/report.xml"
	witnessFile  = reportFolder + "/witness"
)

//go:embed witness/sitecustomize.py
var witnessSource string

var (
	reportFlag = regexp.MustCompile(`--junit-?xml[= ]["']?([\w./-]+)["']?(?:$|[\s;&|)<>])`)
	collected  = regexp.MustCompile(`^(test_.*|.*_test)\.py$`)
)

// suite runs tests on what the agent left, and grades them one by one.
type suite struct {
	tasks.Score
	// gone is what the patch deletes.
	gone []string
}

func (suite) GradesFiles() bool  { return true }
func (suite) NeedsSandbox() bool { return true }

func (s suite) Grade(ctx context.Context, r Request) (grade Grade, err error) {
	if r, s.Score, err = unfold(ctx, r, s.Score); err != nil {
		return Grade{}, err
	}
	if strings.TrimSpace(s.Patch) != "" {
		if s, err = s.patched(ctx, r); err != nil {
			return Grade{}, err
		}
	}
	if s.Run == "" {
		s.Run = s.defaultRun(r.Site)
	}
	if s.Parser == "" && mentions(s.Run, "pytest") {
		s.Parser = "pytest"
	}
	if name := s.ownReport(); name != "" {
		s.gone = append(s.gone, r.Site.Abs(name))
	}
	return gradeFiles(ctx, r, s.Score, s.try)
}

// ownReport is where Run sends pytest's report, if it spells all of that out. The start of a path would name a folder.
func (s suite) ownReport() string {
	if match := reportFlag.FindStringSubmatch(s.Run); match != nil {
		return match[1]
	}
	return ""
}

// patched turns the patch into hidden files, by applying it where no agent has been.
func (s suite) patched(ctx context.Context, r Request) (suite, error) {
	box, site, err := r.ForkFor(ctx, tasks.Score{Environment: s.Environment})
	if err != nil {
		return s, err
	}
	if err := Lay(ctx, box, site.Files(r.Task.Files...), site.Files(s.Files...)); err != nil {
		return s, err
	}
	written, removed, err := site.Patch(ctx, box, s.Patch)
	if errors.Is(err, layer.ErrDiff) {
		return s, &TaskError{Reason: fmt.Sprintf("score.patch does not fit the task's own files: %v", err)}
	} else if err != nil {
		return s, fmt.Errorf("read what score.patch changes: %v", err)
	}
	s.Files, s.gone = slices.Concat(s.Files, written), removed
	return s, nil
}

// defaultRun is pytest: on the files of the listed tests, or else on the workdir and the hidden tests.
func (s suite) defaultRun(site layer.Site) string {
	var targets []string
	listed := slices.Concat(s.FailToPass, s.PassToPass)
	for _, id := range listed {
		if file, _, ok := strings.Cut(id, "::"); ok {
			targets = append(targets, file)
		}
	}
	if len(targets) == 0 {
		for _, f := range s.Files {
			name := site.Abs(f.Path)
			if base := path.Base(name); testFile.MatchString(base) && (!collected.MatchString(base) || !layer.Within(name, site.Abs("."))) {
				targets = append(targets, name, ".")
			}
		}
	}
	slices.Sort(targets)
	run := `"$(command -v python3 || command -v python || echo python3)" -m pytest -p no:cacheprovider`
	if len(listed) > 0 {
		run += " --continue-on-collection-errors"
	}
	for _, target := range slices.Compact(targets) {
		run += " " + shell.Quote(target)
	}
	return run
}

// command is Run, after what makes its runner report. It stays on Run's first line, for the shell's messages.
func (s suite) command() string {
	prefix := "exec 2>&1; export ROLLFARM_REPORT_DIR=" + reportFolder + "; "
	if s.Parser == "" || s.Parser == "pytest" {
		prefix += `export PYTEST_ADDOPTS="$PYTEST_ADDOPTS -rA --junitxml=` + reportFile + `"; `
	}
	if s.Parser != "pytest" && s.Parser != "junit" {
		prefix += `export PYTHONPATH="` + suiteFolder + `${PYTHONPATH:+:$PYTHONPATH}"; `
	}
	return prefix + s.Run
}

func (s suite) try(ctx context.Context, r Request, score tasks.Score, work Work) (result, error) {
	s.Score = score
	tools := []tasks.File{{Path: suiteFolder + "/sitecustomize.py", Text: witnessSource}, {Path: reportFolder, Dir: true, Mode: 0o777}}
	b, err := openBench(ctx, r, s.Score, work, tools, s.gone)
	if err != nil {
		return result{}, err
	}
	var log strings.Builder
	code, output, err := b.run(ctx, r, s.command(), &log)
	if err != nil {
		return result{}, err
	}
	grade, found, err := s.judge(ctx, b, work, ending{code, log.String(), output})
	return b.conclude(ctx, r, result{Grade: grade, doubts: found, code: code}, err, output)
}
