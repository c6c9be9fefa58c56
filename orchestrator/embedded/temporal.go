package embedded

import (
	"context"
	"fmt"
	"log/slog"
	"math/rand/v2"
	"net"
	"time"

	"go.temporal.io/sdk/client"
	sdklog "go.temporal.io/sdk/log"
	"go.temporal.io/server/common/cluster"
	"go.temporal.io/server/common/config"
	"go.temporal.io/server/common/dynamicconfig"
	"go.temporal.io/server/common/log/tag"
	"go.temporal.io/server/common/membership/static"
	"go.temporal.io/server/common/metrics"
	"go.temporal.io/server/common/primitives"
	"go.temporal.io/server/temporal"
)

const (
	clusterName = "active"
	namespace   = "rollfarm"
)

// services leaves out Temporal's system worker: we use no schedules, batches or archives.
var services = []string{string(primitives.FrontendService), string(primitives.HistoryService), string(primitives.MatchingService)}

// Temporal is a server on SQLite.
type Temporal struct {
	// Client is the only one that the server admits.
	Client client.Client

	server temporal.Server
	failed failure
}

// StartTemporal serves the database that is kept in dir.
func StartTemporal(ctx context.Context, dir string) (*Temporal, error) {
	t := &Temporal{failed: newFailure()}
	// A fatal error parks the goroutine that meets it, so that cannot be this one.
	started := make(chan error, 1)
	go func() { started <- t.start(ctx, dir) }()
	var err error
	select {
	case err = <-started:
	case err = <-t.failed:
	}
	if err != nil {
		return nil, fmt.Errorf("start Temporal in %s: %w", dir, err)
	}
	return t, nil
}

func (t *Temporal) start(ctx context.Context, dir string) error {
	db, err := openDatabase(dir)
	if err != nil {
		return err
	}
	private, err := newPrivateTLS()
	if err != nil {
		return err
	}
	addresses, err := freeAddresses(len(services))
	if err != nil {
		return err
	}
	frontend := addresses[0].String()
	cfg := serverConfig(db, frontend)
	// Temporal wants an address for the system worker even when there is none; it is never dialled.
	hosts := map[primitives.ServiceName]static.Hosts{primitives.WorkerService: static.SingleLocalHost(frontend)}
	for i, name := range services {
		cfg.Services[name] = config.Service{RPC: config.RPC{BindOnIP: addresses[i].IP.String(), GRPCPort: addresses[i].Port}}
		hosts[primitives.ServiceName(name)] = static.SingleLocalHost(addresses[i].String())
	}
	t.server, err = temporal.NewServer(
		temporal.WithConfig(cfg), temporal.ForServices(services), temporal.WithStaticHosts(hosts),
		temporal.WithTLSConfigFactory(private), temporal.WithLogger(temporalLogger{t.failed}),
		temporal.WithCustomMetricsHandler(metrics.NoopMetricsHandler),
		temporal.WithDynamicConfigClient(settings()),
	)
	if err != nil {
		return err
	}
	if err = t.server.Start(); err == nil {
		t.Client, err = client.DialContext(ctx, client.Options{
			HostPort: frontend, Namespace: namespace,
			Logger:            sdklog.NewStructuredLogger(slog.New(slog.DiscardHandler)),
			ConnectionOptions: client.ConnectionOptions{TLS: private.config, GetSystemInfoTimeout: time.Minute},
		})
	}
	if err != nil {
		_ = t.server.Stop()
	}
	return err
}

func settings() dynamicconfig.StaticClient {
	// Temporal would start some 2,000 goroutines, all to share SQLite's one connection.
	const workers = 16
	return dynamicconfig.StaticClient{
		dynamicconfig.EnableServerVersionCheck.Key():            false, // it would call out
		dynamicconfig.MatchingNumTaskqueueReadPartitions.Key():  1,
		dynamicconfig.MatchingNumTaskqueueWritePartitions.Key(): 1,

		dynamicconfig.TimerProcessorSchedulerWorkerCount.Key():                  workers,
		dynamicconfig.TransferProcessorSchedulerWorkerCount.Key():               workers,
		dynamicconfig.VisibilityProcessorSchedulerWorkerCount.Key():             workers,
		dynamicconfig.ReplicationProcessorSchedulerWorkerCount.Key():            workers,
		dynamicconfig.ReplicationLowPriorityProcessorSchedulerWorkerCount.Key(): workers,
	}
}

func serverConfig(db *config.SQL, frontend string) *config.Config {
	return &config.Config{
		Persistence: config.Persistence{
			DefaultStore: "sqlite", VisibilityStore: "sqlite", NumHistoryShards: 1,
			DataStores: map[string]config.DataStore{"sqlite": {SQL: db}},
		},
		ClusterMetadata: &cluster.Config{
			FailoverVersionIncrement: 10, MasterClusterName: clusterName, CurrentClusterName: clusterName,
			ClusterInformation: map[string]cluster.ClusterInformation{
				clusterName: {Enabled: true, InitialFailoverVersion: 1, RPCAddress: frontend},
			},
		},
		DCRedirectionPolicy: config.DCRedirectionPolicy{Policy: "noop"},
		Services:            map[string]config.Service{},
		PublicClient:        config.PublicClient{HostPort: frontend},
	}
}

// freeAddresses finds n ports. Temporal cannot be handed a listener, so they
// are free for a moment; a loopback address of their own keeps other programs'
// connections from landing on them meanwhile.
func freeAddresses(n int) ([]*net.TCPAddr, error) {
	ip := net.IPv4(127, 1+rand.N[byte](254), rand.N[byte](255), 1+rand.N[byte](254))
	var addresses []*net.TCPAddr
	for range n {
		listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: ip})
		if err != nil {
			listener, err = net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
		}
		if err != nil {
			return nil, fmt.Errorf("find a loopback port: %w", err)
		}
		defer func() { _ = listener.Close() }()
		addresses = append(addresses, listener.Addr().(*net.TCPAddr))
	}
	return addresses, nil
}

// Failed yields an error when the server can no longer make progress.
func (t *Temporal) Failed() <-chan error { return t.failed }

// Close stops the server. Stop the client's workers first, or it waits for their polls.
func (t *Temporal) Close() {
	t.Client.Close()
	stopped := make(chan struct{})
	go func() {
		defer close(stopped)
		_ = t.server.Stop() // all that was acknowledged is in the database already
	}()
	select {
	case <-stopped:
	case <-time.After(10 * time.Second): // after a fatal error, it may never stop
	}
}

// temporalLogger drops everything but the failures that a user must hear of.
type temporalLogger struct{ failed failure }

func (temporalLogger) Debug(string, ...tag.Tag) {}
func (temporalLogger) Info(string, ...tag.Tag)  {}
func (temporalLogger) Warn(string, ...tag.Tag)  {}

func (l temporalLogger) Error(msg string, tags ...tag.Tag) {
	if err := logError(msg, tags); diskIsFull(err.Error()) || databaseIsDamaged(err.Error()) {
		l.failed.report(err)
	}
}

func (l temporalLogger) DPanic(msg string, tags ...tag.Tag) { l.Error(msg, tags...) }
func (l temporalLogger) Panic(msg string, tags ...tag.Tag)  { l.Fatal(msg, tags...) }

// Fatal must not return, and to exit here would skip the program's clean-up.
func (l temporalLogger) Fatal(msg string, tags ...tag.Tag) {
	l.failed.report(logError(msg, tags))
	select {}
}

func logError(msg string, tags []tag.Tag) error {
	for _, t := range tags {
		if t.Key() == "error" {
			msg = fmt.Sprintf("%s: %v", msg, t.Value())
		}
	}
	return fmt.Errorf("the Temporal server failed: %s", msg)
}
