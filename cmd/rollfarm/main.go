// Command rollfarm runs untrusted agent code in forks of a warm snapshot, and returns rewards.
package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/signal"
	"runtime/debug"
	"strings"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/tasks"
)

// usageError is bad input that is not in the job file. It exits with status 2.
type usageError struct{ error }

func (e usageError) Unwrap() error { return e.error }

func usagef(format string, args ...any) error { return usageError{fmt.Errorf(format, args...)} }

// exitStatus exits quietly: the command has said all there is to say.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

func main() {
	// A panic then ends the process by SIGABRT. Go's default is status 2, which here means bad input,
	// and tells a supervisor not to start the program again.
	debug.SetTraceback("crash")
	os.Exit(execute(append(hostCommands(),
		newInitCommand(), newValidateCommand(), newSchemaCommand(), newVersionCommand(),
		newResultsCommand(), newCompareCommand(), newReportCommand(),
		newSubmitCommand(), newJobsCommand(), newWatchCommand(), newCancelCommand(), newRetryCommand(),
		newWorkersCommand(), newTokenCommand(), newTasksetCommand(),
	)...))
}

// execute runs the command that the arguments name, and returns the exit status.
func execute(commands ...*cobra.Command) int {
	signals := []os.Signal{os.Interrupt, syscall.SIGTERM}
	if !signal.Ignored(syscall.SIGHUP) { // as it is under nohup
		signals = append(signals, syscall.SIGHUP)
	}
	ctx, stop := signal.NotifyContext(context.Background(), signals...)
	defer stop()
	context.AfterFunc(ctx, stop) // a second signal ends the process at once

	parsed := false
	root := &cobra.Command{
		Use:           "rollfarm",
		Short:         "Run untrusted agent code in forks of a warm snapshot, and return rewards",
		Version:       thisBuild().String(),
		SilenceErrors: true, SilenceUsage: true,
		PersistentPreRun: func(*cobra.Command, []string) { parsed = true },
	}
	root.SetVersionTemplate("{{.Version}}\n")
	root.AddCommand(commands...)
	command, err := root.ExecuteContextC(ctx)
	if err == nil {
		return 0
	}
	if status, ok := errors.AsType[exitStatus](err); ok {
		return int(status)
	}
	message := harmless(strings.TrimSpace(err.Error()))
	if _, ok := errors.AsType[*tasks.InputError](err); ok {
		fmt.Fprintln(os.Stderr, message) // starts with file:line, which editors follow
		return 2
	}
	fmt.Fprintln(os.Stderr, "rollfarm:", message)
	if !parsed {
		fmt.Fprintf(os.Stderr, "See '%s --help'.\n", command.CommandPath())
		return 2
	}
	if _, ok := errors.AsType[usageError](err); ok {
		return 2
	}
	return 1
}
