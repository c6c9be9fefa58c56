//go:build linux

package main

import (
	"context"
	"errors"
	"net/http"
	"os"

	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

type workerOptions struct {
	remote             remoteFlags
	worker             workerFlags
	metrics, logFormat string
}

func newWorkerCommand() *cobra.Command {
	var o workerOptions
	cmd := &cobra.Command{
		Use:   "worker",
		Short: "Run a farm's rollouts on this host",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return o.work(cmd.Context()) },
	}
	o.remote.register(cmd)
	o.worker.register(cmd)
	cmd.Flags().StringVar(&o.metrics, "metrics", "", "serve Prometheus metrics and /healthz at `HOST:PORT`")
	registerLogFlag(cmd, &o.logFormat)
	return cmd
}

func (o *workerOptions) work(ctx context.Context) error {
	log, err := newLogger(o.logFormat)
	if err != nil {
		return err
	}
	farm, err := o.remote.open()
	if err != nil {
		return err
	}
	_ = os.Unsetenv("ROLLFARM_TOKEN") // so that no child process inherits it
	dir, err := home.Open()
	if err != nil {
		return err
	}
	metrics, err := openMetrics(o.metrics, logNotices(log))
	if err != nil {
		return err
	}
	defer metrics.close()
	h, err := openWorker(ctx, dir, o.worker, farm, log, metrics.registry)
	if err != nil {
		return err
	}
	metrics.mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) {
		if err := h.snapshots.Health(); err != nil {
			http.Error(w, err.Error(), http.StatusServiceUnavailable)
		}
	})
	link, err := uplink.Join(ctx, farm, log)
	if err != nil {
		if ctx.Err() != nil { // told to stop while it waited
			err = nil
		}
		return errors.Join(explainRefusal(err), h.Close())
	}
	defer link.Close()

	ended := make(chan error, 1)
	go func() { ended <- h.run(ctx, link.Link) }()
	select {
	case err := <-ended:
		return errors.Join(err, h.Close())
	case err := <-link.Failed():
		// No result can be stored now, so nothing is drained. Closing the machine kills the sandboxes.
		_ = h.machine.Close()
		return explainRefusal(err)
	}
}

// explainRefusal makes a wrong token or address bad input, so that a supervisor need not start the worker again.
func explainRefusal(err error) error {
	if refusal, ok := errors.AsType[*client.Refusal](err); ok && !mayWantTLS(refusal) {
		if refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden {
			return usagef("%w (a worker needs a token with the role worker, in ROLLFARM_TOKEN or --token-file)", err)
		}
		return usagef("%w (check --server)", err)
	}
	return explain(err)
}
