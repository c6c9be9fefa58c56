package scoring

import (
	"archive/tar"
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"path"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/internal/layer"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

const (
	nobody         = "65534:65534"
	compileCPUTime = time.Minute
	maxProgram     = 128 << 20
	// spareOutput is what a program may print beyond its answer, as when it logs to stderr.
	spareOutput = 16 << 20
)

// prepareCase runs as root before each case, with the input on stdin. If $1 is
// "used", it fails when the case before left anything outside its own folder.
const prepareCase = `set -e
if [ "$1" = used ]; then
	for kind in shm msg sem; do
		if [ -r /proc/sysvipc/$kind ] && { read -r _ && read -r _; } < /proc/sysvipc/$kind; then exit 1; fi
	done
	set -- "$2"
	for folder in /tmp /var/tmp /dev/shm /dev/mqueue /run; do [ ! -d $folder ] || set -- "$@" $folder; done
	left=$(find "$@" -xdev -path ` + stdioDir + ` -prune -o -user 65534 -print)
	[ -z "$left" ]
	rm -rf ` + caseDir + `
fi
umask 022
mkdir -m 777 ` + caseDir + `
exec cat > ` + inputFile

// program is a completion that is ready to run. Each case gets a sandbox that
// holds no trace of another: the last one if that is so, and else a new fork.
// Its methods fail with a *death for whatever the completion may have caused.
type program struct {
	toolchain
	score tasks.Score
	r     Request
	class string
	files []tasks.File
	// traced is set for the completion, and not for a control or a checker.
	traced bool

	box Sandbox // nil unless it may serve again
	// user is nobody, or root where there is no other. It is empty until that is known.
	user string
}

func buildProgram(ctx context.Context, r Request, score tasks.Score, chain toolchain, code string) (*program, error) {
	p := &program{toolchain: chain, score: score, r: r}
	if path.Ext(p.source) == ".java" {
		p.source, p.class = JavaNames(code)
	} else if path.Ext(p.source) == ".sh" {
		code = strings.ReplaceAll(code, "\r\n", "\n")
	}
	p.files = []tasks.File{{Path: programDir + "/" + p.source, Mode: 0o644, Text: code}}
	if p.compile == "" {
		return p, nil
	}
	return p, p.build(ctx)
}

func (p *program) fork(ctx context.Context, more ...tasks.File) (Sandbox, error) {
	box, err := p.r.Fork(ctx, false)
	if err == nil && len(p.r.Task.Files) > 0 {
		err = Lay(ctx, box, p.r.Site.Files(p.r.Task.Files...))
	}
	if err != nil {
		return nil, err
	}
	root := p.r.Site
	root.UID, root.GID = 0, 0
	folders := root.Files(tasks.File{Path: stdioDir, Dir: true, Mode: 0o755}, tasks.File{Path: programDir, Dir: true, Mode: 0o755})
	err = layer.Put(ctx, box, folders, root.Files(p.files...), root.Files(more...))
	return box, deathOf(process.Exit{Status: process.Exited}, err, "")
}

// build compiles in a fork of its own, and keeps only the output.
func (p *program) build(ctx context.Context) error {
	const out = programDir + "/out"
	box, err := p.fork(ctx, tasks.File{Path: programDir, Dir: true, Mode: 0o777}, tasks.File{Path: out, Dir: true, Mode: 0o777})
	if err != nil {
		return err
	}
	log := newExcerpt(16 << 10)
	exit, err := box.Exec(ctx, process.Command{
		Argv: []string{"sh", "-c", p.compile}, Dir: programDir, Stdout: log, Stderr: log,
		CPUTime: compileCPUTime, WallTime: 5 * compileCPUTime, Output: spareOutput,
	})
	if err := deathOf(exit, err, log.String()); err != nil {
		return err
	} else if exit.Code != 0 {
		return &death{verdict: tasks.VerdictFailed, reason: "it does not compile", output: log.String()}
	}
	var archive bytes.Buffer
	if err := deathOf(exit, box.Get(ctx, []string{out}, maxProgram, &archive), ""); err != nil {
		return err
	}
	p.files = nil
	for entries := tar.NewReader(&archive); ; {
		header, err := entries.Next()
		if errors.Is(err, io.EOF) {
			return nil
		}
		var content strings.Builder
		if err == nil {
			_, err = io.Copy(&content, io.LimitReader(entries, maxProgram))
		}
		if err != nil {
			return &death{verdict: Blame(process.ErrBroken), reason: "what was compiled cannot be read: " + err.Error()}
		}
		if name, ok := strings.CutPrefix(path.Clean("/"+header.Name), out); ok && header.Typeflag == tar.TypeReg {
			p.files = append(p.files, tasks.File{Path: path.Join(programDir, name), Mode: 0o755, Text: content.String()})
		}
	}
}

// stage returns a sandbox that is ready for a case.
func (p *program) stage(ctx context.Context, input string) (Sandbox, error) {
	log := newExcerpt(4 << 10)
	prepare := func(box Sandbox, state string) (process.Exit, error) {
		return box.Exec(ctx, process.Command{
			Argv: []string{"sh", "-c", prepareCase, "sh", state, p.r.Site.Abs(".")}, User: "0", Dir: "/",
			Stdin: strings.NewReader(input), Stderr: log, WallTime: time.Minute,
		})
	}
	if box := p.box; box != nil {
		p.box = nil
		if exit, err := prepare(box, "used"); err == nil && exit.Status == process.Exited && exit.Code == 0 {
			return box, nil
		}
	}
	box, err := p.fork(ctx)
	if err != nil {
		return nil, err
	}
	exit, err := prepare(box, "new")
	if err == nil && (exit.Status != process.Exited || exit.Code != 0) {
		return nil, &death{verdict: string(process.DiskLimit), reason: "the input cannot be written; the image needs sh, mkdir and cat", output: log.String()}
	}
	if err == nil && p.user == "" {
		p.user = nobody
		if exit, err = box.Exec(ctx, process.Command{Argv: []string{"sh", "-c", ":"}, User: nobody, Dir: "/", WallTime: time.Minute}); exit.Code != 0 {
			p.user = "0"
		}
	}
	if err != nil {
		return nil, fmt.Errorf("prepare a case: %v", err) // not wrapped, since no completion has run here
	}
	return box, nil
}

// runCase returns what the program printed, if it ended well.
func (p *program) runCase(ctx context.Context, c tasks.Case) (string, error) {
	box, err := p.stage(ctx, c.Input)
	if err != nil {
		return "", err
	}
	limit := max(p.r.Task.Environment.Limits.Output, 1<<20) + 4*int64(len(c.Output))
	stdout, stderr := &boundedText{room: limit}, newExcerpt(4<<10)
	command := process.Command{
		Argv: []string{"sh", "-c", "ulimit -s 262144 2> /dev/null; exec " + p.run + " < " + inputFile, programDir, p.class},
		User: p.user, Dir: caseDir, Env: map[string]string{"HOME": caseDir, "TMPDIR": caseDir},
		Stdout: stdout, Stderr: stderr, CPUTime: p.score.CPUTime, WallTime: p.score.WallTime, Output: limit + spareOutput,
	}
	if p.run == "" {
		lenient := ""
		if p.score.Compare == "lenient" {
			lenient = "lenient"
		}
		command.Argv = []string{"python3", "-c", pythonStarter, programDir + "/" + p.source, inputFile, p.score.EntryPoint, lenient}
		command.Python = &process.Python{Args: command.Argv[1:], Seed: p.r.Seed}
	}
	if p.traced {
		command.Trace = &process.Trace{Completion: true, Files: true}
	}
	exit, err := box.Exec(ctx, command)
	if stdout.room < 0 {
		exit.Status = process.OutputLimit
	}
	if err := deathOf(exit, err, stderr.String()); err != nil {
		return "", err
	}
	if p.user == nobody {
		p.box = box
	}
	if exit.Code != 0 {
		return "", &death{verdict: tasks.VerdictFailed, reason: exitDeath(exit.Code, "").reason, output: stderr.String()}
	}
	return stdout.text.String(), nil
}

// boundedText keeps what is written until its room is below zero.
type boundedText struct {
	text strings.Builder
	room int64
}

func (b *boundedText) Write(p []byte) (int, error) {
	if b.room -= int64(len(p)); b.room >= 0 {
		b.text.Write(p)
	}
	return len(p), nil
}
