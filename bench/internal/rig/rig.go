// Package rig holds what benchmarks share: the program to measure, a host to run rollouts on, and HumanEval.
package rig

import (
	"context"
	"flag"
	"fmt"
	"os"
	"os/signal"
	"syscall"
)

// Main parses the flags and runs a benchmark, with a scratch folder that it removes afterwards.
// An interrupt ends the context.
func Main(run func(ctx context.Context, scratch string) error) {
	flag.Parse()
	if flag.NArg() > 0 {
		fmt.Fprintf(os.Stderr, "bench: unexpected argument %q; -help lists the flags\n", flag.Arg(0))
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	scratch, err := os.MkdirTemp("", "rollfarm-bench-")
	if err == nil {
		err = run(ctx, scratch)
		_ = os.RemoveAll(scratch)
	}
	stop()
	if err != nil {
		Notice(fmt.Sprint("bench: ", err))
		os.Exit(1)
	}
}

// Notice tells the user something that is no figure.
func Notice(line string) { fmt.Fprintln(os.Stderr, line) }
