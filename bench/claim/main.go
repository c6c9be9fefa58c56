// Command claim times a sandbox from its claim to the end of its first command,
// against a cold `runc run` of the same command on the same image.
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"fmt"
	"net/http"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/worker/sandbox"
)

var (
	runtime = flag.String("runtime", "namespace", "the runtime to measure")
	rounds  = flag.Int("rounds", 100, "how many claims to time in each way")
	pause   = flag.Duration("pause", 60*time.Millisecond, "how long to wait before each, while the pool refills")
)

const greeting = "claimed"

// warmUps builds snapshots and starts pools, which only a second fork does.
const warmUps = 3

var command = []string{"echo", greeting}

// claim runs the command in a new sandbox. What it leaves to release is not timed.
type claim func(context.Context) (printed string, release func() error, err error)

func main() { rig.Main(run) }

func run(ctx context.Context, scratch string) (err error) {
	h, err := rig.OpenHost(ctx, *runtime)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, h.Close()) }()
	snapshot, releaseSnapshot, err := h.Snapshots.Acquire(ctx, rig.DefaultEnvironment())
	if err != nil {
		return err
	}
	defer releaseSnapshot()
	server, err := rig.Serve(ctx, scratch, "--runtime", *runtime)
	if err != nil {
		return err
	}
	defer func() {
		_, stopped := server.Stop()
		err = errors.Join(err, stopped)
	}()
	contenders := []figure.Contender{
		timed("From the warm pool of `"+*runtime+"`, as a worker claims it", fork(snapshot, sandbox.ForkOptions{})),
		timed("Forked on demand, with no pool", fork(snapshot, sandbox.ForkOptions{OnDemand: true})),
		timed("`POST /v1/sandboxes`, then `POST …/exec`", overHTTP(server)),
	}
	var runc rig.Cold
	root, releaseRoot, err := h.ImageRoot(ctx)
	if err == nil {
		defer releaseRoot()
		runc, err = rig.Runc(ctx, scratch, root, command...)
	}
	if err == nil {
		contenders = append(contenders, timed("A cold `runc run`", cold(runc)))
	} else if errors.Is(err, rig.ErrMissing) {
		rig.Notice("runc: " + err.Error())
	} else {
		return err
	}
	if _, err := figure.Interleave(ctx, warmUps, contenders...); err != nil {
		return err
	}
	series, err := figure.Interleave(ctx, *rounds, contenders...)
	if err != nil {
		return err
	}
	table := figure.Table{Name: "claim", Header: []string{"Sandbox", "Median, ms", "90th percentile", "Range"}}
	for _, s := range series {
		table.Rows = append(table.Rows, []string{s.Name, figure.Number(s.Median()), figure.Number(s.Quantile(0.9)), s.Spread()})
	}
	if runc != nil {
		table.Targets = []figure.Target{{
			Measure: "A claim from the warm pool and its first command, against a cold `runc run`",
			Got:     series[len(series)-1].Median() / series[0].Median(), Must: 5, Aim: 20, Unit: "×", Emulated: snapshot.Info().Emulated,
		}}
	}
	return figure.Publish(table)
}

func timed(name string, c claim) figure.Contender {
	return figure.Contender{Name: name, Measure: func(ctx context.Context) (float64, error) {
		time.Sleep(*pause)
		start := time.Now()
		printed, release, err := c(ctx)
		took := time.Since(start)
		if err == nil && printed != greeting+"\n" {
			err = fmt.Errorf("%v printed %q", command, printed)
		}
		if release != nil {
			err = errors.Join(err, release())
		}
		return took.Seconds() * 1000, err
	}}
}

func fork(snapshot sandbox.Snapshot, options sandbox.ForkOptions) claim {
	return func(ctx context.Context) (string, func() error, error) {
		box, err := snapshot.Fork(ctx, options)
		if err != nil {
			return "", nil, err
		}
		var printed bytes.Buffer
		exit, err := box.Exec(ctx, process.Command{Argv: command, Stdout: &printed})
		if err == nil && (exit.Status != process.Exited || exit.Code != 0) {
			err = fmt.Errorf("%v ended with %+v", command, exit)
		}
		return printed.String(), box.Destroy, err
	}
}

func overHTTP(server *rig.Server) claim {
	return func(ctx context.Context) (string, func() error, error) {
		var box struct{ ID string }
		if err := server.Call(ctx, http.MethodPost, "/v1/sandboxes", struct{}{}, &box); err != nil {
			return "", nil, err
		}
		path := "/v1/sandboxes/" + box.ID
		var outcome livewire.ExecOutcome
		err := server.Call(ctx, http.MethodPost, path+"/exec", livewire.ExecRequest{Argv: command}, &outcome)
		if err == nil && (outcome.Status != string(process.Exited) || outcome.ExitCode != 0) {
			err = fmt.Errorf("%v ended with %+v", command, outcome)
		}
		return outcome.Stdout, func() error { return server.Call(ctx, http.MethodDelete, path, nil, nil) }, err
	}
}

func cold(start rig.Cold) claim {
	return func(ctx context.Context) (string, func() error, error) {
		printed, _, err := rig.Output(start(ctx))
		return string(printed), nil, err
	}
}
