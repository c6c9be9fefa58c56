//go:build linux

package main

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/spf13/cobra"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/client"
	sdklog "go.temporal.io/sdk/log"
	"google.golang.org/protobuf/types/known/durationpb"

	"github.com/rollfarm/rollfarm/internal/bus"
)

// natsFlags name an external NATS.
type natsFlags struct {
	urls, creds, ca string
	replicas        int
}

func (f *natsFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.urls, "nats", "", "use the NATS servers at `URL,URL`, which have JetStream (default: an embedded one)")
	cmd.Flags().IntVar(&f.replicas, "nats-replicas", 0, "keep `N` copies of each stream (default: 3 in a cluster)")
	cmd.Flags().StringVar(&f.creds, "nats-creds", "", "log in to NATS with the credentials in `FILE`")
	cmd.Flags().StringVar(&f.ca, "nats-ca", "", "trust the certificates in `FILE` for NATS")
}

func (f *natsFlags) connect(log *slog.Logger, onClosed func(error)) (*nats.Conn, bus.Config, error) {
	if f.replicas < 0 || f.replicas > 5 {
		return nil, bus.Config{}, usagef("--nats-replicas must be from 1 to 5")
	}
	options := []nats.Option{
		nats.Name("rollfarm"), nats.MaxReconnects(-1), nats.ReconnectWait(250 * time.Millisecond),
		nats.PingInterval(3 * time.Second), nats.MaxPingsOutstanding(3),
		nats.ClosedHandler(func(*nats.Conn) { onClosed(errors.New("NATS closed the connection")) }),
		nats.ErrorHandler(func(_ *nats.Conn, _ *nats.Subscription, err error) { log.Warn("NATS reports a fault", "error", err) }),
		nats.DisconnectErrHandler(func(_ *nats.Conn, err error) {
			if err != nil {
				log.Warn("lost NATS; reconnecting", "error", err)
			}
		}),
	}
	for path, option := range map[*string]func(string) nats.Option{
		&f.creds: func(path string) nats.Option { return nats.UserCredentials(path) },
		&f.ca:    func(path string) nats.Option { return nats.RootCAs(path) },
	} {
		if *path != "" && isMissing(*path) {
			return nil, bus.Config{}, usagef("there is no file %s", *path)
		} else if *path != "" {
			options = append(options, option(*path))
		}
	}
	conn, err := nats.Connect(f.urls, options...)
	if err != nil {
		return nil, bus.Config{}, fmt.Errorf("connect to --nats: %w", err)
	}
	config := bus.Config{Replicas: f.replicas}
	if f.replicas == 0 && conn.ConnectedClusterName() != "" {
		config.Replicas = 3
	}
	return conn, config, nil
}

// temporalFlags name an external Temporal.
type temporalFlags struct {
	address, namespace string
	tls                bool
	ca, cert, key      string
}

func (f *temporalFlags) register(cmd *cobra.Command) {
	cmd.Flags().StringVar(&f.address, "temporal", "", "use the Temporal cluster at `HOST:PORT` (default: an embedded one)")
	cmd.Flags().StringVar(&f.namespace, "temporal-namespace", "rollfarm", "use its namespace `NAME`, which is for this farm alone and is made if missing")
	cmd.Flags().BoolVar(&f.tls, "temporal-tls", false, "reach Temporal over TLS, as the next three imply; $TEMPORAL_API_KEY is sent if set")
	cmd.Flags().StringVar(&f.ca, "temporal-ca", "", "trust the certificates in `FILE` for Temporal")
	cmd.Flags().StringVar(&f.cert, "temporal-cert", "", "log in to Temporal with the certificate in `FILE`")
	cmd.Flags().StringVar(&f.key, "temporal-key", "", "find that certificate's key in `FILE`")
}

func (f *temporalFlags) secure(options *client.Options) error {
	if !f.tls && f.ca+f.cert+f.key == "" {
		return nil
	}
	config := &tls.Config{MinVersion: tls.VersionTLS12}
	if f.ca != "" {
		pem, _ := os.ReadFile(f.ca)
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM(pem) {
			return usagef("--temporal-ca: cannot read a PEM certificate from %s", f.ca)
		}
	}
	if f.cert+f.key != "" {
		certificate, err := tls.LoadX509KeyPair(f.cert, f.key)
		if err != nil {
			return usagef("--temporal-cert and --temporal-key need a certificate and its key, as PEM files: %w", err)
		}
		config.Certificates = []tls.Certificate{certificate}
	}
	if key := os.Getenv("TEMPORAL_API_KEY"); key != "" {
		options.Credentials = client.NewAPIKeyStaticCredentials(key)
	}
	options.ConnectionOptions.TLS = config
	return nil
}

func (f *temporalFlags) connect(ctx context.Context) (client.Client, error) {
	options := client.Options{HostPort: f.address, Namespace: f.namespace, Logger: sdklog.NewStructuredLogger(slog.New(slog.DiscardHandler))}
	if err := f.secure(&options); err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, 10*time.Second)
	defer cancel()
	c, err := client.DialContext(ctx, options)
	if err != nil {
		return nil, fmt.Errorf("connect to Temporal at %s: %w", f.address, err)
	}
	_, err = c.WorkflowService().DescribeNamespace(ctx, &workflowservice.DescribeNamespaceRequest{Namespace: f.namespace})
	if errors.As(err, new(*serviceerror.NamespaceNotFound)) {
		_, err = c.WorkflowService().RegisterNamespace(ctx, &workflowservice.RegisterNamespaceRequest{
			Namespace: f.namespace, WorkflowExecutionRetentionPeriod: durationpb.New(24 * time.Hour),
		})
	}
	if err != nil && !errors.As(err, new(*serviceerror.NamespaceAlreadyExists)) {
		c.Close()
		return nil, fmt.Errorf("open Temporal's namespace %s: %w", f.namespace, err)
	}
	return c, nil
}
