//go:build linux

package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"path/filepath"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	temporalclient "go.temporal.io/sdk/client"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/store/bucket"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/api"
	"github.com/rollfarm/rollfarm/orchestrator/direct"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
	"github.com/rollfarm/rollfarm/orchestrator/fleet"
	"github.com/rollfarm/rollfarm/orchestrator/lane"
	"github.com/rollfarm/rollfarm/orchestrator/tasksets"
)

// services is all that stands behind a server's port.
type services struct {
	api, fleet http.Handler
	// ctx ends, with a cause, when they cannot go on.
	ctx     context.Context
	fail    context.CancelCauseFunc
	closers []func()
}

func (s *services) onClose(closer func()) { s.closers = append(s.closers, closer) }

func (s *services) close() {
	s.fail(nil)
	for _, closer := range slices.Backward(s.closers) {
		closer()
	}
}

func (s *services) failWith(failed <-chan error) {
	go func() {
		select {
		case err := <-failed:
			s.fail(err)
		case <-s.ctx.Done():
		}
	}()
}

// supervise keeps the services up until ctx ends. A full disk, or a peer that is not
// there yet, is waited out; only bad input ends the server.
func (o *serveOptions) supervise(ctx context.Context, front *front, onOpen func()) error {
	for wait := 250 * time.Millisecond; ; wait = min(2*wait, 5*time.Second) {
		s := &services{}
		s.ctx, s.fail = context.WithCancelCause(ctx)
		err := o.start(s)
		if err == nil {
			front.open(s)
			onOpen()
			<-s.ctx.Done()
			front.close()
			err = context.Cause(s.ctx)
		}
		s.close()
		for _, bad := range []error{bucket.ErrLocation, orchestrator.ErrOtherResults, access.ErrInvalid} {
			if errors.Is(err, bad) {
				return usageError{err}
			}
		}
		if errors.As(err, new(usageError)) {
			return err
		} else if ctx.Err() == nil {
			o.log.Error("cannot serve; will try again", "error", err)
		}
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

func (o *serveOptions) start(s *services) error {
	if err := checkRoom(o.state); err != nil {
		return err
	}
	results, err := bucket.Open(s.ctx, o.results)
	if err != nil {
		return fmt.Errorf("--results: %w", err)
	}
	blobs := blob.NewShelf(results.Sub("_blobs"), blob.Dir(filepath.Join(o.state, "blobs")))
	door := fleet.Config{Blobs: blobs, Log: o.log}
	if err := o.startNATS(s, &door); err != nil {
		return err
	}
	temporal, err := o.startTemporal(s)
	if err != nil {
		return err
	}
	tokens, err := o.openTokens(s.ctx, door.Bus)
	if err != nil {
		return err
	}
	registry := prometheus.NewRegistry()
	farm, err := orchestrator.OpenFarm(s.ctx, orchestrator.FarmConfig{
		Temporal: temporal, Bus: door.Bus, Results: results, Plans: plan.NewReader(blobs), Alone: door.Cluster == nil,
		Lease: o.lease, Metrics: registry, Log: o.log, OnFatal: s.fail,
	})
	if err != nil {
		return err
	}
	s.onClose(farm.Close)
	workers, err := fleet.New(door)
	if err != nil {
		return err
	}
	s.onClose(workers.Close)
	hosts, err := direct.Open(s.ctx, door.Bus)
	if err != nil {
		return err
	}
	sets := tasksets.New(door.Bus, blobs)
	memory, spoolDir := budget.New(budget.DefaultSize), filepath.Join(o.state, "calls")
	onDemand, err := o.openLane(s, lane.Config{
		Budget: memory, SpoolDir: spoolDir,
		Bus: door.Bus, Hosts: hosts, Tasksets: sets, Runs: results.Sub("runs"), Metrics: registry,
	}, blobs)
	if err != nil {
		return err
	}
	s.fleet = workers
	s.api = api.New(api.Config{
		Farm: farm, Stream: farm.NewStream(), Blobs: blobs, Store: results.Sub("_uploads"), Tokens: tokens, Audit: o.audit, RequireTokens: o.auth, Fleet: workers, Hosts: hosts,
		Tasksets: sets, Lane: onDemand, Budget: memory, SpoolDir: spoolDir,
		Metrics: bothRegistries{registry, prometheus.Gatherers{registry, o.registry}}, Log: o.log, Rate: o.rate, Claims: api.NewClaims(door.Bus),
		Health: func() error { return o.health(s.ctx, door.Bus, hosts) },
	})
	return nil
}

// health says why the server cannot do its work.
func (o *serveOptions) health(ctx context.Context, b *bus.Bus, hosts *direct.Hosts) error {
	if !b.Connected() {
		return errors.New("NATS cannot be reached")
	} else if o.noWorker {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	if err := o.workerHealth(); err != nil {
		return fmt.Errorf("the server's own worker: %w", err)
	}
	if id := o.workerID.Load(); id == nil || !hosts.Has(ctx, *id) {
		return errors.New("the server's own worker has not joined yet")
	}
	return nil
}

type bothRegistries struct {
	prometheus.Registerer
	prometheus.Gatherer
}

// startNATS fills in where the streams are, and where workers' tunnels end.
func (o *serveOptions) startNATS(s *services, door *fleet.Config) (err error) {
	start := embedded.StartEdge
	if o.nats.urls == "" {
		start = func() (*embedded.NATS, error) { return embedded.StartNATS(filepath.Join(o.state, "nats")) }
	}
	server, err := start()
	if err != nil {
		return err
	}
	s.onClose(server.Close)
	s.failWith(server.Failed())
	conn, config := server.Conn, bus.Config{Journal: filepath.Join(o.state, "journal-v1"), Log: o.log}
	if door.Door = server; o.nats.urls != "" {
		if conn, config, err = o.nats.connect(o.log, s.fail); err != nil {
			return err
		}
		s.onClose(conn.Close)
		door.Cluster = conn
	}
	door.Bus, err = bus.Open(s.ctx, conn, config)
	return err
}

func (o *serveOptions) startTemporal(s *services) (temporalclient.Client, error) {
	if o.temporal.address != "" {
		c, err := o.temporal.connect(s.ctx)
		if err == nil {
			s.onClose(c.Close)
		}
		return c, err
	}
	// Each start has a new database, as in `run`, since no check finds every kind of damage to an old one.
	// That loses nothing: each unfinished job gets a new workflow, which carries on from the job's parts.
	dir := filepath.Join(o.state, "temporal")
	if err := embedded.DropTemporal(dir); err != nil {
		return nil, err
	}
	server, err := embedded.StartTemporal(s.ctx, dir)
	if err != nil {
		return nil, err
	}
	s.onClose(server.Close)
	s.failWith(server.Failed())
	return server.Client, nil
}
