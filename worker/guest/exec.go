package guest

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	securejoin "github.com/cyphar/filepath-securejoin"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/guest/wire"
)

// The shell's statuses for a command that never ran.
const (
	codeCannotRun = 126
	codeNotFound  = 127
)

const (
	shortestTick = 50 * time.Millisecond
	longestTick  = time.Second
)

// launch is a command with everything about it resolved, and then started.
type launch struct {
	wire.Exec
	view    *view
	who     account
	env     map[string]string
	dir     string
	streams *streams
	tree    tree

	pid   int
	ended <-chan ending
	// Limits met and CPU used before these were read are not the command's.
	counters limitCounters
	cpu      time.Duration
	// child is the first child of a program that was started ahead.
	child int

	// runs is what our tracer has recorded of it, and outside is what the host's cannot see.
	runs       []*process.Entry
	outside    process.Outside
	unfollowed bool
}

// exec runs a command to its end. The host decides when time is up, from the
// events sent here, because only it knows how busy the real CPUs were.
func (a *agent) exec(v *view, conn *wire.Conn, request wire.Exec, kill <-chan struct{}) {
	if trace := request.Trace; trace != nil && request.Python == nil && len(request.Argv) == 0 {
		a.report(conn, trace, nil)
		_ = conn.SendMessage(wire.Event{Status: process.Exited})
		return
	} else if trace != nil && !trace.Completion {
		a.markFiles()
	}
	l, err := a.takeStandby(v, request), error(nil)
	if l == nil {
		l, err = a.launch(v, request)
	} else if request.Trace != nil {
		a.tracer.adopt(l, cmp.Or(l.child, l.pid), a.python.path, false)
	}
	if err != nil {
		if request.Trace != nil {
			a.report(conn, request.Trace, &launch{unfollowed: errors.Is(err, errUnfollowed)})
		}
		last := wire.Event{Status: process.Exited, Code: codeCannotRun, Unequipped: errors.Is(err, errUnequipped)}
		if errors.Is(err, errNotFound) {
			last.Code = codeNotFound
		}
		_, _ = fmt.Fprintf(conn.Writer(wire.KindStderr), "rollfarm: %v\n", err)
		_ = conn.SendMessage(last)
		return
	}
	l.streams.attach(conn, request)
	last := a.watch(conn, l, kill)
	if last.Status == process.Exited && a.confine.quota.overrunSince(l.counters.diskOverruns) {
		last.Status, last.Code = process.DiskLimit, 128+int(unix.SIGKILL) // also if it ended before it could be killed
	} else if last.Status == process.Exited && last.Code != 0 {
		last.Status = a.limitMet(l.counters)
	}
	l.streams.finish()
	if l.Trace != nil {
		a.report(conn, l.Trace, l)
	}
	_ = conn.SendMessage(last)
	l.tree.release()
}

func (a *agent) launch(v *view, request wire.Exec) (l *launch, err error) {
	starter := v.starter
	if request.Trace.HasRules() {
		if starter, err = a.ruledStarter(); err != nil {
			return nil, err
		}
	}
	starter.do(func() { l, err = a.launchHere(v, request) })
	return l, err
}

func (a *agent) launchHere(v *view, request wire.Exec) (_ *launch, err error) {
	l := &launch{Exec: request, view: v, who: a.user, counters: a.confine.counters()}
	if request.User != "" {
		if l.who, err = lookUpAccount(request.User); err != nil {
			return nil, err
		}
	}
	l.env = a.environ(l.who, request.Env)
	if l.dir, err = securejoin.SecureJoin("/", absolute(a.env.Workdir, request.Dir)); err != nil {
		return nil, err
	}
	if request.Cgroup != "" {
		l.tree, err = openCgroupTree(int(a.confine.group.Fd()), request.Cgroup, a)
	} else {
		l.tree, err = a.confine.newTree(a)
	}
	if err != nil {
		return nil, fmt.Errorf("%w: its cgroup: %w", errUnequipped, err)
	}
	if l.streams, err = openStreams(request.Terminal, l.who.uid); err != nil {
		l.tree.release()
		return nil, fmt.Errorf("%w: its streams: %w", errUnequipped, err)
	}
	l.pid, l.ended, err = a.start(l)
	l.streams.started()
	if err != nil {
		l.streams.discard()
		l.tree.release()
		return nil, err
	}
	l.tree.lead(l.pid)
	if a.confine.processEvents == nil {
		// Polling names the limit; this keeps a fork bomb small in between.
		most := uint64(2*a.env.Processes + 32)
		_ = unix.Prlimit(l.pid, unix.RLIMIT_NPROC, &unix.Rlimit{Cur: most, Max: most}, nil)
	}
	return l, nil
}

func (a *agent) watch(conn *wire.Conn, l *launch, kill <-chan struct{}) wire.Event {
	last := wire.Event{Status: process.Exited}
	started := time.Now()
	tick := time.NewTimer(a.confine.nextTick(0))
	defer tick.Stop()
	killed, tracing := false, a.tracer.busy()
	for {
		select {
		case how := <-l.ended:
			last.Code = how.code
			last.CPU = max(l.tree.finalCPU(how)-l.cpu, last.CPU)
			last.PeakMemory = max(last.PeakMemory, how.rss, a.confine.peak())
			if how.code != 0 && !killed && a.confine.polls() { // it may have met a limit since the last look
				last.Status = cmp.Or(a.confine.overLimit(l.tree.sample(), a.env), last.Status)
			}
			if l.Trace != nil && !killed {
				a.tracer.settle(l, true)
			}
			if killed || !l.KeepBackground {
				l.tree.kill()
			}
			return last
		case <-kill:
			killed = true
		case <-tick.C:
			if a.putsOff(kill, tick) {
				continue
			}
			used := l.tree.sample()
			last.CPU = max(last.CPU, used.cpu-l.cpu)
			last.PeakMemory = max(last.PeakMemory, used.memory)
			if over := a.confine.overLimit(used, a.env); over != "" && !killed {
				last.Status, killed = over, true
			}
			event := wire.Event{CPU: last.CPU, Runnable: used.runnable}
			if l.ptraced() {
				event.Runnable, event.Tracing = event.Runnable || a.tracer.behind(), a.tracer.busy()-tracing
			}
			_ = conn.SendMessage(event)
			tick.Reset(a.confine.nextTick(time.Since(started)))
		}
		if killed {
			l.tree.kill()
			a.python.wake()
		}
	}
}

// limitMet names the limit that a failed command ran into, if any.
func (a *agent) limitMet(before limitCounters) process.Status {
	after := a.confine.counters()
	var disk unix.Statfs_t
	switch {
	case after.memoryKills > before.memoryKills:
		return process.MemoryLimit
	case after.refusedForks > before.refusedForks:
		return process.ProcessLimit
	case unix.Statfs("/", &disk) == nil && disk.Blocks > 0 &&
		(disk.Bavail*uint64(disk.Bsize) < 1<<20 || disk.Files > 0 && disk.Ffree == 0):
		return process.DiskLimit
	}
	return process.Exited
}

var (
	errNotFound   = errors.New("command not found")
	errUnequipped = errors.New("cannot set the command up")
)

func (a *agent) start(l *launch) (int, <-chan ending, error) {
	if l.Python != nil && l.view == &a.plain && !l.Trace.HasRules() && a.python.serves(l) {
		pid, ended, err := a.python.start(l, a.confine.threadGroups, a.tracer)
		if !errors.Is(err, errPythonGone) {
			return pid, ended, err
		}
	}
	if len(l.Argv) == 0 {
		return 0, nil, fmt.Errorf("python3: %w", errNotFound)
	}
	// Given the path, the kernel would follow /proc's links to folders that we hold open.
	dir, err := l.view.root.OpenFile(relative(l.dir), os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return 0, nil, fmt.Errorf("cannot run in %s: %w", l.dir, errors.Unwrap(err))
	}
	defer func() { _ = dir.Close() }()
	path, err := lookPath(l.Argv[0], l.env["PATH"], l.dir)
	if err != nil {
		return 0, nil, err
	}
	sys := &syscall.SysProcAttr{Setsid: true, Setctty: l.Terminal != nil}
	if l.who.uid != 0 || l.who.gid != 0 {
		sys.Credential = &syscall.Credential{Uid: uint32(l.who.uid), Gid: uint32(l.who.gid)}
		for _, group := range l.who.groups {
			sys.Credential.Groups = append(sys.Credential.Groups, uint32(group))
		}
	}
	sys.CgroupFD, sys.UseCgroupFD = l.tree.cgroup()
	attr := &syscall.ProcAttr{Dir: fmt.Sprint("/proc/self/fd/", dir.Fd()), Env: environList(l.env), Sys: sys}
	for _, fd := range l.streams.child {
		attr.Files = append(attr.Files, uintptr(fd))
	}
	argv, release, err := passLongScript(l.Argv, attr)
	if err != nil {
		return 0, nil, fmt.Errorf("%w: its script: %w", errUnequipped, err)
	}
	defer release()
	pid, ended, err := a.tracer.spawn(l, path, argv, attr)
	if errors.Is(err, unix.ENOENT) {
		err = errNotFound
	}
	if err != nil {
		return 0, nil, fmt.Errorf("%s: %w", l.Argv[0], err)
	}
	return pid, ended, nil
}

func lookPath(name, searchPath, dir string) (string, error) {
	if strings.Contains(name, "/") {
		return absolute(dir, name), nil
	}
	for _, folder := range filepath.SplitList(searchPath) {
		path := filepath.Join(absolute(dir, folder), name)
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() && info.Mode()&0o111 != 0 {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s: %w", name, errNotFound)
}

func absolute(dir, path string) string {
	if filepath.IsAbs(path) {
		return filepath.Clean(path)
	}
	return filepath.Join(dir, path)
}

// relative turns a path from the root into what os.Root takes.
func relative(path string) string {
	return cmp.Or(strings.TrimPrefix(filepath.Clean("/"+path), "/"), ".")
}
