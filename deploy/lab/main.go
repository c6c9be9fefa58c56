// Command lab runs a test command against real Firecracker: directly where KVM
// works, and otherwise inside an emulated machine whose CPU offers AMD-V. That
// machine has cgroup v2 alone. It proves behaviour, not speed.
//
// Given several commands, it boots the machine once for each, on the same disk. Each boot ends as in a power cut:
// whatever was not synced is lost.
//
// Run it from the root of the checkout, after `make build`.
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"os/signal"
	"path/filepath"
	"syscall"

	"github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/kernel"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

var (
	bin    = flag.String("bin", "bin", "the `folder` of programs that comes first on PATH")
	memory = flag.String("memory", "8G", "the lab machine's memory")
)

func main() {
	if os.Getpid() == 1 {
		labInit()
	}
	runtime := flag.String("runtime", "firecracker", "the runtime under test; any other always runs in the lab")
	flag.Parse()
	if flag.NArg() == 0 {
		fmt.Fprintln(os.Stderr, "usage: lab [-runtime NAME] [-bin DIR] [-memory SIZE] 'SHELL COMMAND'...")
		os.Exit(2)
	}
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := run(ctx, *runtime, flag.Args())
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, "lab:", err)
		os.Exit(1)
	}
	fmt.Println("lab: passed on", *runtime)
}

func run(ctx context.Context, runtime string, commands []string) (err error) {
	var programs []string
	if runtime == "firecracker" {
		for _, name := range []string{"firecracker", "jailer"} {
			path, err := exec.LookPath(name)
			if err != nil {
				return fmt.Errorf("NOT RUN: there is no %s on PATH, so nothing was tested; `sudo deploy/install-firecracker` installs it", name)
			}
			programs = append(programs, path)
		}
	}
	dir, err := workertest.PrepareHome()
	if err != nil {
		return err
	}
	h, err := host.Open(dir, func(line string) { fmt.Fprintln(os.Stderr, line) })
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.Close()) }()

	if runtime == "firecracker" && len(commands) == 1 {
		_, err := runtimes.Choose(ctx, runtimes.All(h, kernel.Source{}), runtimes.Wish{Name: runtime})
		if err == nil {
			programs, err := filepath.Abs(*bin)
			if err != nil {
				return err
			}
			direct := exec.CommandContext(ctx, "sh", "-ec", commands[0])
			direct.Env, direct.Stdout, direct.Stderr = append(os.Environ(), "ROLLFARM_TEST_RUNTIME="+runtime, "PATH="+programs+":"+os.Getenv("PATH")), os.Stdout, os.Stderr
			return direct.Run()
		}
		h.Notice(fmt.Sprintf("lab: %v\nlab: so the tests run in an emulated machine", err))
	}
	return runInLab(ctx, h, runtime, programs, commands)
}
