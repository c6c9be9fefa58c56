//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"os"
	"os/signal"
	"slices"
	"sync/atomic"
	"syscall"

	"github.com/spf13/cobra"
	"golang.org/x/term"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
)

func newShellCommand() *cobra.Command {
	var flags hostFlags
	cmd := &cobra.Command{
		Use:   "shell JOB [TASK]",
		Short: "Open a shell in a fork of a task (by default the first), as its agent would find it",
		Args:  cobra.RangeArgs(1, 2),
		RunE:  func(cmd *cobra.Command, args []string) error { return shell(cmd.Context(), flags, args[0], args[1:]) },
	}
	flags.register(cmd)
	return cmd
}

func shell(ctx context.Context, flags hostFlags, jobPath string, task []string) (err error) {
	dir, err := home.Open()
	if err != nil {
		return err
	}
	compiled, err := datasets.Compile(ctx, jobPath, dir.Blobs())
	if err != nil {
		return err
	}
	rollout, err := firstRollout(ctx, plan.NewReader(dir.Blobs()), compiled.Digest, task)
	if err != nil {
		return err
	}
	compiled.Manifest.Isolation = rollout.Task.Environment.Isolation // no other task runs
	var user console
	h, err := openHost(ctx, dir, flags, compiled, "", user.notice)
	if err != nil {
		return err
	}
	defer func() {
		if err := h.Close(); err != nil {
			user.notice("warning: clean up the host: " + err.Error())
		}
	}()
	defer user.restore()
	attached, detach := context.WithCancel(ctx)
	defer detach()
	exit, err := h.runner.Shell(ctx, rollout, func(command *process.Command) error { return user.attach(attached, command) })
	switch {
	case ctx.Err() != nil:
		return errors.New("interrupted")
	case err != nil:
		return err
	case exit.Status != process.Exited:
		user.notice("note: the sandbox met its " + string(exit.Status))
	}
	return exitStatus(exit.Code)
}

func firstRollout(ctx context.Context, plans *plan.Reader, digest string, task []string) (tasks.Rollout, error) {
	var index int64
	if len(task) > 0 {
		first, err := plans.FirstRollouts(ctx, digest)
		if err != nil {
			return tasks.Rollout{}, err
		}
		var known bool
		if index, known = first[task[0]]; !known {
			ids := slices.Sorted(maps.Keys(first))
			if nearest := tasks.Nearest(task[0], ids); nearest != "" {
				return tasks.Rollout{}, usagef("the job runs no task %q; did you mean %q?", task[0], nearest)
			}
			return tasks.Rollout{}, usagef("the job runs no task %q; name one, such as %q", task[0], ids[0])
		}
	}
	return plans.Rollout(ctx, digest, "shell", index)
}

// console is this process's standard streams.
type console struct {
	// cooked is the terminal's own state, while it is raw.
	cooked atomic.Pointer[term.State]
}

func (c *console) attach(ctx context.Context, command *process.Command) error {
	command.Stdin, command.Stdout, command.Stderr = os.Stdin, os.Stdout, os.Stderr
	if !term.IsTerminal(syscall.Stdin) {
		return nil
	}
	changed, sizes := make(chan os.Signal, 1), make(chan process.Size)
	signal.Notify(changed, syscall.SIGWINCH)
	go func() {
		defer signal.Stop(changed)
		for ctx.Err() == nil {
			select {
			case <-changed:
				select {
				case sizes <- terminalSize():
				case <-ctx.Done():
				}
			case <-ctx.Done():
			}
		}
	}()
	command.Terminal = &process.Terminal{Size: terminalSize(), Resize: sizes}
	command.Env["TERM"] = cmp.Or(command.Env["TERM"], os.Getenv("TERM"), "xterm")
	state, err := term.MakeRaw(syscall.Stdin)
	if err != nil {
		return fmt.Errorf("put the terminal in raw mode: %w", err)
	}
	c.cooked.Store(state)
	return nil
}

func (c *console) restore() {
	if state := c.cooked.Swap(nil); state != nil {
		_ = term.Restore(syscall.Stdin, state)
	}
}

func (c *console) notice(text string) {
	end := "\n"
	if c.cooked.Load() != nil {
		end = "\r\n"
	}
	fmt.Fprint(os.Stderr, harmless(text), end)
}

func terminalSize() process.Size {
	cols, rows, _ := term.GetSize(syscall.Stdin)
	return process.Size{Rows: uint16(cmp.Or(max(rows, 0), 24)), Cols: uint16(cmp.Or(max(cols, 0), 80))}
}
