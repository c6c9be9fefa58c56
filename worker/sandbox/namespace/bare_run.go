package namespace

import (
	"bufio"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/sandbox/internal/remote"
)

const (
	shortestTick = 50 * time.Millisecond
	longestTick  = time.Second
	killPatience = 2 * time.Minute
)

// run fails with errUnstarted if the program has not run at all.
func (b *bare) run(ctx context.Context, command *process.Command, files *bareFiles) (process.Exit, error) {
	if err := b.knock(command, files); err != nil {
		return process.Exit{}, fmt.Errorf("%w: %w", errUnstarted, err)
	}
	defer context.AfterFunc(ctx, b.group.Kill)()
	exit, err := b.watch(ctx, command, files)
	if err != nil {
		return exit, cmp.Or(ctx.Err(), err)
	}
	if exit.Status == process.Exited && exit.Code != 0 {
		if exit.Status, err = b.limitMet(exit, files); err != nil {
			return exit, cmp.Or(ctx.Err(), err)
		}
	}
	if command.Trace != nil {
		exit.Report = b.following.Report()
		if command.Trace.Files && files.written() {
			b.template.survey(ctx, files.scratch, exit.Report)
		}
	}
	return exit, cmp.Or(ctx.Err(), files.deliver(command), b.Fault(false))
}

// knock has bare.py start the program.
func (b *bare) knock(command *process.Command, files *bareFiles) (err error) {
	if command.Trace != nil {
		var group unix.Stat_t
		if err := unix.Stat(b.group.Unified, &group); err != nil {
			return err
		}
		if b.following, err = b.snapshot.runtime.kernelTracer().FollowFirstChild(group.Ino, b.template.barePython()); err != nil {
			return err
		}
	}
	cgroups, err := b.group.Doors()
	defer closeAll(cgroups...)
	if err != nil {
		return err
	}
	ours, theirs, err := host.SocketPair()
	if err != nil {
		return err
	}
	defer host.CloseFiles(theirs)
	b.channel, b.reports = ours, bufio.NewReaderSize(ours, 64)
	fds := append([]int{int(theirs.Fd()), files.scratch, files.streams[0], files.streams[1], files.streams[2]}, cgroups...)
	_ = b.template.bare.SetWriteDeadline(time.Now().Add(5 * time.Minute))
	_, _, err = b.template.bare.WriteMsgUnix([]byte(command.Python.Program), unix.UnixRights(fds...), nil)
	return err
}

// watch returns when the program has given its status, or has ended.
func (b *bare) watch(ctx context.Context, command *process.Command, files *bareFiles) (process.Exit, error) {
	exit, timer, started := process.Exit{Status: process.Exited}, remote.NewTimer(&b.machine), time.Now()
	var killed time.Time
	for {
		_ = b.channel.SetReadDeadline(time.Now().Add(min(max(time.Since(started)/8, shortestTick), longestTick)))
		line, err := b.reports.ReadSlice('\n')
		running := errors.Is(err, os.ErrDeadlineExceeded)
		asleep := running && b.group.Asleep()
		if asleep && polled(b.channel, unix.POLLIN) {
			continue // it finished while we waited for a CPU
		}
		cpu, _ := b.group.CPU()
		late := timer.Look(command, cpu, !asleep, running, &exit)
		exit.PeakMemory = max(exit.PeakMemory, b.group.Peak())
		switch {
		case exit.Status != process.Exited:
		case files.over(command.Output):
			exit.Status = process.OutputLimit
		case late:
			exit.Status = process.Timeout
		}
		switch {
		case errors.Is(err, io.EOF):
			return exit, errors.New("the sandbox was killed from outside")
		case !running:
			exit.Code, err = statusIn(string(line))
			return exit, err
		case exit.Status == process.Exited && ctx.Err() == nil:
		case killed.IsZero():
			killed = time.Now()
			fallthrough
		case time.Since(killed) < killPatience:
			b.group.Kill()
		default:
			return exit, errors.New("a sandbox's processes would not die")
		}
	}
}

// statusIn reads one of warm.py's reports.
func statusIn(line string) (int, error) {
	what, rest, _ := strings.Cut(strings.TrimSpace(line), " ")
	number, err := strconv.Atoi(rest)
	switch status := unix.WaitStatus(number); {
	case err != nil:
	case what == "failed":
		return 0, fmt.Errorf("%w: %w", errUnstarted, unix.Errno(number))
	case what == "left":
		return number & 0xff, nil
	case what == "ended" && status.Signaled():
		return 128 + int(status.Signal()), nil
	case what == "ended":
		return status.ExitStatus(), nil
	}
	return 0, fmt.Errorf("%w: it reported %q", process.ErrBroken, line)
}

// limitMet names the limit that a failed program ran into, if any.
func (b *bare) limitMet(exit process.Exit, files *bareFiles) (process.Status, error) {
	killed, err := b.group.OutOfMemory()
	switch {
	case killed:
		return process.MemoryLimit, err
	case exit.Code == 128+int(unix.SIGKILL) && polled(b.template.forks, unix.POLLRDHUP): // which closes before its sandboxes die
		return exit.Status, errors.New("the sandbox was killed from outside")
	case b.group.RefusedForks():
		return process.ProcessLimit, nil
	case files.full():
		return process.DiskLimit, nil
	}
	return process.Exited, nil
}

// polled reports whether a socket has the event now, or is closed.
func polled(socket syscall.Conn, event int16) bool {
	found := 1
	if raw, err := socket.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { found, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: event}}, 0) })
	}
	return found > 0
}

func closeAll(fds ...int) {
	for _, fd := range fds {
		_ = unix.Close(fd)
	}
}
