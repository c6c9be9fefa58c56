package lane

import (
	"archive/tar"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"math/rand/v2"
	"net/http"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/jsonio"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

const (
	programDir = "/tmp/run_code"
	// spareOutput is what a program may print, beyond what is kept, before it is ended.
	spareOutput = 256 << 20
	maxFetched  = 64 << 20
	killed      = 128 + 9
)

func (l *lane) run(w http.ResponseWriter, r *http.Request) {
	release, ok := l.hold(w, r, r.ContentLength)
	if !ok {
		return
	}
	defer release()
	p := &program{fetched: &scratch.Spool{Dir: l.runner.TempDir}}
	defer p.fetched.Close()
	body, err := readRest(r.Body, r.ContentLength)
	if err = cmp.Or(err, json.Unmarshal(body, &p.Program)); err != nil {
		http.Error(w, "read the program: "+err.Error(), http.StatusBadRequest)
		return
	}
	p.outcome = outcome{lanewire.Outcome{Status: lanewire.SandboxError, Worker: l.worker.Offer.Name},
		map[string]jsonio.Binary{}}
	l.serve(w, r, func(ctx context.Context, answer func(any)) error {
		var known bool
		if p.language, known = languages[cmp.Or(aliases[p.Language], p.Language)]; !known {
			p.outcome.Message = fmt.Sprintf("rollfarm does not run the language %s; it runs %s", p.Language, strings.Join(slices.Sorted(maps.Keys(languages)), ", "))
			answer(p.outcome)
			return nil
		}
		light := p.compile == "" && r.ContentLength < 1<<20 && len(p.Fetch) == 0
		err := l.runner.Borrow(ctx, rolloutFor(p.Scope, &tasks.Task{Environment: p.Environment}), light, func(box worker.Borrowed) error {
			p.box = box
			err := cmp.Or(p.play(ctx), ctx.Err())
			if err == nil {
				answer(p.outcome)
			}
			return err
		})
		if build, ok := errors.AsType[*sandbox.BuildError](err); ok {
			p.outcome.Message = "the environment of /run_code cannot be built: " + build.Reason
			answer(p.outcome)
		}
		return err
	})
}

// program is a Program on its way to its Outcome. Its methods fail only for a fault of the farm.
type program struct {
	lanewire.Program
	language
	class   string
	box     worker.Borrowed
	outcome outcome
	// fetched has the archive from the sandbox, and then the outcome's files.
	fetched *scratch.Spool
}

// outcome has its files on disk.
type outcome struct {
	lanewire.Outcome
	Files map[string]jsonio.Binary `json:"files"`
}

func (p *program) play(ctx context.Context) (err error) {
	out := &p.outcome
	if p.tool != "python3" || !p.box.WarmPython {
		exit, err := p.box.Exec(ctx, process.Command{Argv: []string{"sh", "-c", toolPath + `command -v "$0"`, p.tool}, WallTime: time.Minute})
		if err != nil || exit.Code != 0 {
			out.Message = fmt.Sprintf("the environment of /run_code has no %s, which the language %s needs; the farm's operator can name one that has with `rollfarm serve --run-code JOB`", p.tool, p.Language)
			return err
		}
	}
	if err := p.lay(ctx); errors.Is(err, process.ErrRefused) {
		out.Message = "the files cannot be written: " + err.Error()
		return nil
	} else if err != nil {
		return err
	}
	succeeded := func(s *lanewire.Stage) bool { return s == nil || s.Code != nil && *s.Code == 0 }
	if p.compile != "" {
		out.Compile, err = p.stage(ctx, process.Command{Argv: p.shell(p.compile), WallTime: p.CompileTime})
	}
	if err == nil && succeeded(out.Compile) {
		out.Run, err = p.stage(ctx, p.runCommand())
	}
	if out.Status = lanewire.Failed; succeeded(out.Compile) && succeeded(out.Run) {
		out.Status = lanewire.Success
	}
	if err != nil || len(p.Fetch) == 0 {
		return err
	}
	return p.fetch(ctx)
}

func within(name string) string {
	if path.IsAbs(name) {
		return path.Clean(name)
	}
	return path.Join(programDir, name)
}

func (p *program) lay(ctx context.Context) error {
	p.Code, p.class = p.fit(p.Code)
	files, taken := []tasks.File{{Path: programDir, Dir: true, Mode: 0o755}}, map[string]bool{}
	for _, name := range slices.Sorted(maps.Keys(p.Files)) {
		files = append(files, tasks.File{Path: within(name), Mode: 0o644, Text: string(p.Files[name])})
		taken[within(name)] = true
	}
	for taken[within(p.source)] && p.tool != "javac" {
		p.source = "x" + p.source
	}
	return layer.Put(ctx, p.box, p.box.Site.Files(files...), p.box.Site.Files(tasks.File{Path: within(p.source), Mode: 0o644, Text: p.Code}))
}

func (p *program) shell(command string) []string {
	return []string{"sh", "-c", toolPath + command, within(p.source), p.class}
}

// runCommand limits memory for each process, so that one snapshot serves every limit.
func (p *program) runCommand() process.Command {
	command := process.Command{Argv: p.shell("exec " + p.run), Stdin: strings.NewReader(p.Stdin), WallTime: p.RunTime}
	if p.Memory > 0 {
		command.Argv = p.shell(fmt.Sprintf("ulimit -d %d; exec %s", p.Memory>>10, p.run))
	}
	switch seed := rand.Int64N(1 << 31); {
	case p.tool == "python3" && p.Memory > 0:
		command.Python = &process.Python{Args: []string{"-c", pythonStarter, strconv.FormatInt(p.Memory, 10), within(p.source)}, Seed: seed}
	case p.tool == "python3":
		command.Python = &process.Python{Args: []string{within(p.source)}, Seed: seed}
	}
	return command
}

func (p *program) stage(ctx context.Context, command process.Command) (*lanewire.Stage, error) {
	kept := p.Environment.Limits.Output
	stdout, stderr := &head{name: "stdout", room: kept}, &head{name: "stderr", room: kept}
	command.Dir, command.Stdout, command.Stderr, command.Output = programDir, stdout, stderr, kept+spareOutput
	began := time.Now()
	exit, err := p.box.Exec(ctx, command)
	s := &lanewire.Stage{Status: lanewire.Finished, Seconds: time.Since(began).Seconds(), Code: &exit.Code, Stdout: stdout.String(), Stderr: stderr.String()}
	switch {
	case errors.Is(err, process.ErrBroken): // by the program, which must not earn another try
		s.Code, s.Stderr = new(killed), s.Stderr+"\nrollfarm: "+err.Error()+"\n"
	case err != nil:
		return nil, err
	case exit.Status == process.Timeout:
		s.Status, s.Code = lanewire.TimeLimitExceeded, nil
	case exit.Status != process.Exited:
		s.Code, s.Stderr = new(cmp.Or(exit.Code, killed)), s.Stderr+"\nrollfarm: the program met its "+strings.ReplaceAll(string(exit.Status), "_", " ")+"\n"
	}
	for _, stream := range []*head{stdout, stderr} {
		if stream.written > kept {
			note := fmt.Sprintf("%s was cut to its first %d of %d bytes; for more, the farm's operator can raise "+
				"limits.output with `rollfarm serve --run-code JOB`", stream.name, kept, stream.written)
			s.Stderr += "\nrollfarm: " + note + "\n"
			p.tell(note)
		}
	}
	return s, nil
}

// tell adds to the outcome's message.
func (p *program) tell(note string) {
	p.outcome.Message = strings.TrimPrefix(p.outcome.Message+"\n"+note, "\n")
}

// fetch leaves out what is missing, or is no plain file.
func (p *program) fetch(ctx context.Context) error {
	names := map[string][]string{}
	for _, name := range p.Fetch {
		names[within(name)] = append(names[within(name)], name)
	}
	err := p.box.Get(ctx, slices.Sorted(maps.Keys(names)), maxFetched, p.fetched)
	if errors.Is(err, process.ErrTooLarge) || errors.Is(err, process.ErrBroken) || errors.Is(err, process.ErrRefused) {
		p.tell(fmt.Sprintf("no file was fetched (up to %d MiB can be): %v", maxFetched>>20, err))
		return nil
	} else if err != nil {
		return err
	}
	room := int64(maxFetched) // a header may claim more than the archive holds
	for entries := tar.NewReader(p.fetched.Open()); ; {
		header, err := entries.Next()
		if err != nil {
			return nil
		}
		wanted := names[path.Clean("/"+header.Name)]
		if header.Typeflag != tar.TypeReg || len(wanted) == 0 {
			continue
		} else if header.Size > room/int64(len(wanted)) {
			p.tell(fmt.Sprintf("%.100q was not fetched, since up to %d MiB can be in all", wanted[0], maxFetched>>20))
			continue
		}
		room -= header.Size * int64(len(wanted))
		content, err := p.fetched.Add(func(w io.Writer) error {
			_, err := io.Copy(w, entries)
			return err
		})
		if errors.As(err, new(*fs.PathError)) {
			return err // this host's disk is at fault, and not the archive
		} else if err != nil {
			return nil
		}
		for _, name := range wanted {
			p.outcome.Files[name] = jsonio.Binary{From: scratch.Reread(content)}
		}
	}
}

// head keeps the start of what is written.
type head struct {
	name          string
	data          []byte
	room, written int64
}

func (h *head) Write(p []byte) (int, error) {
	h.data = append(h.data, p[:min(int64(len(p)), h.room-int64(len(h.data)))]...)
	h.written += int64(len(p))
	return len(p), nil
}

func (h *head) String() string { return strings.ToValidUTF8(string(h.data), "\uFFFD") }
