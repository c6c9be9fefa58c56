//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/orchestrator/mcp"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/egress"
	machine "github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/live"
)

func newMCPCommand() *cobra.Command {
	var host hostFlags
	var remote remoteFlags
	cmd := &cobra.Command{
		Use:   "mcp",
		Short: "Give an MCP client sandboxes as tools, over standard input and output",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // or a client that has gone would end us before we clean up
			if remote.server == "" {
				return serveMCPHere(cmd.Context(), host)
			}
			farm, err := remote.open()
			if err != nil {
				return err
			}
			return mcp.Serve(cmd.Context(), farm, os.Stdin, os.Stdout)
		},
	}
	host.registerForWorker(cmd)
	remote.register(cmd)
	cmd.Flags().Lookup("server").Usage = "use the sandboxes of the farm at `URL`, and not this host's"
	return cmd
}

// serveMCPHere trusts the client no more than a farm trusts a job, since a model makes its calls.
func serveMCPHere(ctx context.Context, flags hostFlags) (err error) {
	policy, err := flags.network.policy()
	if err != nil {
		return err
	}
	dir, err := home.Open()
	if err != nil {
		return err
	}
	notice := func(line string) { fmt.Fprintln(os.Stderr, harmless(line)) }
	m, err := machine.Open(dir, notice)
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, m.Close()) }()
	chosen, err := flags.choose(ctx, m, tasks.IsolationNamespace)
	if err != nil {
		return err
	}
	gateway := egress.New(policy, logRefusals(slog.Default()))
	images := flags.images.store(m, dir.Blobs(), gateway)
	offered := []worker.OfferedRuntime{{Runtime: chosen.Runtime, Isolation: chosen.Isolation}}
	snapshots := worker.NewFarmPool(offered, images)
	defer func() { err = errors.Join(err, snapshots.Close()) }()
	sandboxes := live.New(live.Config{
		Runner: worker.NewRunner(snapshots, dir.Blobs(), gateway, m.RunDir),
		Log:    slog.Default(),
	})
	defer sandboxes.Close()
	return mcp.ServeLocal(ctx, sandboxes, os.Stdin, os.Stdout)
}
