//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/fleet"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

const adminTokenVariable = "ROLLFARM_ADMIN_TOKEN"

type serveOptions struct {
	listen, state, results string
	tlsCert, tlsKey        string
	auth, noWorker         bool
	lease                  time.Duration
	rate                   float64
	logFormat, runCode     string
	nats                   natsFlags
	temporal               temporalFlags
	worker                 workerFlags

	adminToken string
	log        *slog.Logger
	audit      *access.Audit
	// registry has the metrics that outlast a restart of the services.
	registry *prometheus.Registry
	// workerID is that of this host's worker, once it has a link.
	workerID atomic.Pointer[string]
	// workerHealth is set before anyone can ask.
	workerHealth func() error
}

func newServeCommand() *cobra.Command {
	var o serveOptions
	cmd := &cobra.Command{
		Use:   "serve",
		Short: "Run a farm that takes jobs over HTTP, with a worker on this host",
		Args:  cobra.NoArgs,
		RunE:  func(cmd *cobra.Command, _ []string) error { return o.serve(cmd.Context()) },
	}
	flags := cmd.Flags()
	flags.StringVar(&o.listen, "listen", client.DefaultAddress, "take requests at `HOST:PORT`; any address but loopback requires tokens")
	flags.BoolVar(&o.auth, "auth", false, "require tokens on loopback too")
	flags.StringVar(&o.tlsCert, "tls-cert", "", "serve HTTPS with the certificate chain in `FILE`")
	flags.StringVar(&o.tlsKey, "tls-key", "", "find that certificate's key in `FILE`")
	flags.StringVar(&o.state, "state", "", "keep this server's own files in `DIR` (default: ~/.local/state/rollfarm/server, or server in $ROLLFARM_HOME if that is set)")
	flags.StringVar(&o.results, "results", "", "keep results and uploads in `DIR|s3://BUCKET/PREFIX` (default: results in --state)")
	flags.DurationVar(&o.lease, "lease", schedule.DefaultLease, "give up on a worker or server that is silent for `DURATION`")
	flags.Float64Var(&o.rate, "rate", 0, "allow each user `N` requests a second (default 200)")
	flags.BoolVar(&o.noWorker, "no-worker", false, "run no rollouts on this host")
	flags.StringVar(&o.runCode, "run-code", "", "give /run_code the environment of the job file `JOB` (default: the default image)")
	o.nats.register(cmd)
	o.temporal.register(cmd)
	o.worker.register(cmd)
	registerLogFlag(cmd, &o.logFormat)
	return cmd
}

func (o *serveOptions) serve(ctx context.Context) (err error) {
	if o.log, err = newLogger(o.logFormat); err != nil {
		return err
	}
	if o.lease < time.Second || o.rate < 0 {
		return usagef("--lease must be at least 1s, and --rate not negative")
	}
	o.adminToken = os.Getenv(adminTokenVariable)
	_ = os.Unsetenv(adminTokenVariable) // so that no child process inherits it
	dir, err := home.Open()
	if err != nil {
		return err
	}
	var locks folderLocks
	defer locks.release()
	if err := o.openState(dir, &locks); err != nil {
		return err
	}
	defer func() { _ = o.audit.Close() }()
	listener, url, err := o.openListener()
	if err != nil {
		return err
	}
	metrics, _ := openMetrics("", nil)
	o.registry = metrics.registry

	// The services outlast ctx by as long as this host's worker drains.
	serving, stopServing := context.WithCancelCause(context.WithoutCancel(ctx))
	defer stopServing(nil)
	boundGarbage()
	front := newFront()
	web := &http.Server{
		Handler: front.api(), ReadHeaderTimeout: 30 * time.Second, IdleTimeout: 5 * time.Minute, MaxHeaderBytes: 256 << 10,
		ErrorLog: slog.NewLogLogger(o.log.Handler(), slog.LevelDebug), ConnContext: access.WithConnection,
	}
	defer func() { _ = web.Close() }()
	go func() { stopServing(web.Serve(listener)) }()

	work := func(ctx context.Context) error { <-ctx.Done(); return nil }
	if !o.noWorker {
		if work, err = o.openLocalWorker(ctx, serving, dir, front); err != nil {
			return err
		}
	}
	var running sync.WaitGroup
	working, stopWorking := context.WithCancel(ctx)
	defer stopWorking()
	running.Go(func() { stopServing(work(working)) })
	err = o.supervise(serving, front, sync.OnceFunc(func() { o.log.Info("listening", "url", url, "state", o.state) }))
	stopWorking()
	running.Wait()
	if errors.Is(err, context.Canceled) {
		return nil
	}
	return err
}

// openListener also settles whether tokens are required.
func (o *serveOptions) openListener() (listener net.Listener, url string, err error) {
	var secure *tls.Config
	if (o.tlsCert == "") != (o.tlsKey == "") {
		return nil, "", usagef("give both --tls-cert and --tls-key, or neither")
	} else if o.tlsCert != "" {
		certificate, err := tls.LoadX509KeyPair(o.tlsCert, o.tlsKey)
		if err != nil {
			return nil, "", usagef("--tls-cert and --tls-key need a certificate and its key, as PEM files: %w", err)
		}
		if leaf := certificate.Leaf; len(leaf.DNSNames)+len(leaf.IPAddresses) == 0 {
			o.log.Warn("clients will refuse this certificate, since it names no host; make one with openssl's -addext subjectAltName=DNS:HOST or =IP:ADDRESS")
		}
		secure = &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	}
	if listener, err = net.Listen("tcp", o.listen); err != nil {
		return nil, "", usagef("--listen needs a free HOST:PORT, such as %s: %w", client.DefaultAddress, err)
	}
	ip := listener.Addr().(*net.TCPAddr).IP
	exposed := !ip.IsLoopback()
	if o.auth = o.auth || exposed || o.adminToken != ""; !o.auth {
		if err := access.ProbeLocal(ip); err != nil {
			o.log.Warn("tokens are required, since this host does not say which account a request is from", "error", err)
			o.auth = true
		}
	}
	if secure != nil {
		return tls.NewListener(listener, secure), fmt.Sprint("https://", listener.Addr()), nil
	} else if exposed {
		o.log.Warn("tokens and results cross the network in the clear; add --tls-cert and --tls-key, or put a proxy with TLS in front")
	}
	return listener, fmt.Sprint("http://", listener.Addr()), nil
}

// openLocalWorker returns what runs this host's worker. It joins as any other does, but through memory.
func (o *serveOptions) openLocalWorker(ctx, serving context.Context, dir home.Dir, front *front) (func(context.Context) error, error) {
	farm, err := fleet.Local(serving, front.fleet())
	if err != nil {
		return nil, err
	}
	h, err := openWorker(ctx, dir, o.worker, farm, o.log, o.registry)
	if err != nil {
		return nil, fmt.Errorf("%w\nTo serve without running rollouts here, add --no-worker", err)
	}
	o.workerHealth = h.snapshots.Health
	return func(ctx context.Context) error {
		select {
		case <-front.opened:
		case <-ctx.Done():
			return h.Close()
		}
		link, err := uplink.Join(ctx, farm, o.log)
		if err == nil {
			defer link.Close()
			o.workerID.Store(new(link.Link.ID()))
			err = h.run(ctx, link.Link)
		} else if ctx.Err() != nil {
			err = nil
		}
		return errors.Join(err, h.Close())
	}, nil
}
