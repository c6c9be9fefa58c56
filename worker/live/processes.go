package live

import (
	"bufio"
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"
	"unicode/utf8"

	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/scoring/excerpt"
)

// A background process is kept by a shell inside the sandbox, and not by a call
// from outside. So it does not stand in a capture's way, and goes on in a fork.

const (
	// maxJobs bounds the processes that a sandbox remembers. The oldest is forgotten first.
	maxJobs    = 1024
	pollSize   = 1 << 20
	longestNap = 500 * time.Millisecond
	codeKilled = 128 + 9
	jobFolder  = "/tmp/.rollfarm-"
	jobMark    = "ROLLFARM_PROCESS"
)

// launchScript takes a folder and a command, and prints its process group and its keeper.
// Whoever first writes the file "end" says how it ended.
const launchScript = `d=$1; shift
(` + tools + `mkdir -p "$d" && cat > "$d/in") && : > "$d/out" && : > "$d/err" || exit
( (exec "$@") < "$d/in" > "$d/out" 2> "$d/err"; code=$?; set -C; echo "exited $code" > "$d/end" ) < /dev/null > /dev/null 2>&1 &
echo $$ $!`

// pollScript takes a folder, the keeper, two offsets from 1 and a size. It prints how the process ended, on a line, then its output.
const pollScript = tools + `d=$1 end=
kill -0 "$2" 2>/dev/null || gone=1
read -r end 2>/dev/null < "$d/end"
echo "${end:-${gone:+killed 137}}"
tail -c "+$3" "$d/out" 2>/dev/null | head -c "$5"
tail -c "+$4" "$d/err" 2>/dev/null | head -c "$5" >&2`

// stopScript takes a folder, the group, a status and a mark. The mark finds those that have left the group.
const stopScript = tools + `exec 2>/dev/null
[ -e "$1/end" ] || { (set -C; echo "$3 137" > "$1/end"); kill -s KILL -- "-$2"; }
for round in 1 2 3 4 5; do
	marked=$(grep -l -s -F -e "$4" /proc/[0-9]*/environ)
	[ "$marked" ] || break
	for p in $marked; do p=${p#/proc/}; kill -s KILL "${p%/*}"; done
done`

type job struct {
	id, user      string
	group, keeper string
	// left is the time that it has from started on. Zero is no limit.
	left    time.Duration
	started time.Time
}

type background struct {
	mu     sync.Mutex
	jobs   []job
	timers map[string]*time.Timer
}

// adopt starts a job's clock.
func (s *state) adopt(j job) {
	all := &s.jobs
	all.mu.Lock()
	defer all.mu.Unlock()
	j.started = time.Now()
	all.jobs = append(all.jobs[max(0, len(all.jobs)+1-maxJobs):], j)
	if j.left == 0 {
		return
	} else if all.timers == nil {
		all.timers = map[string]*time.Timer{}
	}
	all.timers[j.id] = time.AfterFunc(j.left, func() {
		_ = s.stop(s.life, j, string(process.Timeout))
		all.mu.Lock()
		defer all.mu.Unlock()
		delete(all.timers, j.id)
	})
}

// save returns the jobs, with their clocks stopped.
func (all *background) save() []job {
	all.mu.Lock()
	defer all.mu.Unlock()
	saved := slices.Clone(all.jobs)
	for i, j := range saved {
		if saved[i].left = 0; all.timers[j.id] != nil {
			saved[i].left = max(1, j.left-time.Since(j.started))
		}
	}
	return saved
}

func (all *background) stopTimers() {
	all.mu.Lock()
	defer all.mu.Unlock()
	for _, timer := range all.timers {
		timer.Stop()
	}
}

func (s *state) stop(ctx context.Context, j job, status string) error {
	script := stopScript
	if status == string(process.Timeout) {
		script = `[ -e "$1/end" ] && exit; ` + script // what it left running is not late
	}
	return s.shared(ctx, func() error {
		_, err := s.live.Exec(ctx, shell(j.user, script, jobFolder+j.id, j.group, status, jobMark+"="+j.id))
		return err
	})
}

func (c *call) job() (job, error) {
	id := c.PathValue("process")
	c.jobs.mu.Lock()
	defer c.jobs.mu.Unlock()
	if i := slices.IndexFunc(c.jobs.jobs, func(j job) bool { return j.id == id }); i >= 0 {
		return c.jobs.jobs[i], nil
	}
	return job{}, livewire.ProcessNotFound.Errorf("the sandbox has no process %.100q; a fork or a restore that carries only files has none", id)
}

func startProcess(c *call) error {
	asked, command, err := c.command()
	if err != nil {
		return err
	}
	j := job{id: "p" + strings.ToLower(rand.Text()[:10]), user: asked.User, left: asked.Timeout.Or(0)}
	stdout, stderr := excerpt.New(100), excerpt.New(1000)
	command.Argv = append([]string{"/bin/sh", "-c", launchScript, "sh", jobFolder + j.id}, command.Argv...)
	command.Env, command.Stdout, command.Stderr, command.WallTime = map[string]string{}, stdout, stderr, scriptTime
	maps.Copy(command.Env, asked.Env)
	command.Env[jobMark] = j.id
	err = c.shared(c.ctx, func() error {
		exit, err := c.runNow(c.ctx, command)
		if err != nil {
			return err
		}
		var group, keeper uint32
		if _, err := fmt.Sscan(stdout.String(), &group, &keeper); err != nil || group < 2 {
			return failure(exit, "the process's folder", stderr)
		}
		j.group, j.keeper = fmt.Sprint(group), fmt.Sprint(keeper)
		c.adopt(j)
		return nil
	})
	if err != nil {
		return err
	}
	return c.reply(http.StatusCreated, livewire.Process{ID: j.id, Status: livewire.Running})
}

func killProcess(c *call) error {
	j, err := c.job()
	if err == nil {
		err = c.stop(c.ctx, j, livewire.Killed)
	}
	if err != nil {
		return err
	}
	return pollProcess(c)
}

func pollProcess(c *call) error {
	query := c.URL.Query()
	j, err := c.job()
	stdoutAt, errStdout := c.number("stdout_offset", 0)
	stderrAt, errStderr := c.number("stderr_offset", 0)
	wait, errWait := strconv.ParseFloat(cmp.Or(query.Get("wait"), "0"), 64)
	if valid := wait >= 0 && wait <= 60; errWait != nil || !valid {
		errWait = livewire.Invalid.Errorf("wait is %.40q; give up to 60 seconds", query.Get("wait"))
	}
	if err := cmp.Or(err, errStdout, errStderr, errWait, checkEncoding(query.Get("encoding"))); err != nil {
		return err
	}
	until := time.Now().Add(livewire.Seconds(wait).Or(0))
	for nap := 10 * time.Millisecond; ; nap = min(2*nap, longestNap) {
		answer := livewire.Process{ID: j.id, Status: livewire.Running, StdoutOffset: stdoutAt, StderrOffset: stderrAt}
		if answered, err := c.look(j, query.Get("encoding"), answer, time.Until(until) <= 0); answered || err != nil {
			return err
		}
		select {
		case <-time.After(min(nap, time.Until(until))):
		case <-c.ctx.Done():
		}
	}
}

// look answers with the output from the answer's offsets on: if the process has ended, if
// there may be more already, or if it is due.
func (c *call) look(j job, encoding string, answer livewire.Process, due bool) (answered bool, err error) {
	stdout, stderr := &scratch.Spool{Dir: c.host.Runner.TempDir}, &scratch.Spool{Dir: c.host.Runner.TempDir}
	defer stdout.Close()
	defer stderr.Close()
	keptOut, keptErr := &keeper{to: stdout}, &keeper{to: stderr}
	command := shell(j.user, pollScript, jobFolder+j.id, j.keeper, fmt.Sprint(answer.StdoutOffset+1), fmt.Sprint(answer.StderrOffset+1), fmt.Sprint(pollSize))
	command.Stdout, command.Stderr, command.Output = keptOut, keptErr, pollSize+100
	exit, err := c.run(c.ctx, command)
	if err = cmp.Or(err, keptOut.err, keptErr.err); err != nil {
		return false, err
	} else if exit.Code != 0 {
		return false, failure(exit, "the process's output", excerpt.New(0))
	}
	end, _ := bufio.NewReader(stdout.Open()).ReadString('\n')
	output := io.NewSectionReader(stdout, int64(len(end)), stdout.Size()-int64(len(end)))
	full := max(output.Size(), stderr.Size()) >= pollSize
	var status string
	var code int
	if _, err := fmt.Sscan(end, &status, &code); err == nil && !full {
		if answer.Status, answer.ExitCode = string(process.Exited), &code; status == livewire.Killed || status == string(process.Timeout) {
			answer.Status = status
		}
	} else if !full && !due {
		return false, nil
	}
	take := func(data *io.SectionReader, offset *int64) any {
		size := data.Size()
		if answer.Status == livewire.Running {
			last := make([]byte, min(size, utf8.UTFMax))
			n, _ := data.ReadAt(last, size-int64(len(last)))
			size -= int64(n - whole(last[:n], encoding))
		}
		*offset += size
		return encodeFrom(io.LimitReader(data, size), encoding)
	}
	printed, complained := take(output, &answer.StdoutOffset), take(stderr.Open(), &answer.StderrOffset)
	return true, c.reply(http.StatusOK, struct {
		livewire.Process
		Stdout any `json:"stdout"`
		Stderr any `json:"stderr"`
	}{answer, printed, complained})
}
