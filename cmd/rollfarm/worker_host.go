//go:build linux

package main

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net/http"
	"os"
	"strings"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/spf13/cobra"
	"golang.org/x/time/rate"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/egress"
	machine "github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/lane"
	"github.com/rollfarm/rollfarm/worker/live"
	"github.com/rollfarm/rollfarm/worker/sandbox/runtimes"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

// workerFlags say how this machine works for a farm.
type workerFlags struct {
	host        hostFlags
	name        string
	concurrency int
	drain       time.Duration
	sandboxes   int
	snapshots   sizeFlag
}

func (f *workerFlags) register(cmd *cobra.Command) {
	f.host.registerForWorker(cmd)
	cmd.Flags().StringVar(&f.name, "name", "", "the worker's `NAME` in rows and lists (default: the host's)")
	cmd.Flags().IntVar(&f.concurrency, "concurrency", 0, "run up to `N` rollouts at once, as memory allows (default: three for each core)")
	cmd.Flags().IntVar(&f.sandboxes, "sandboxes", 0, "keep up to `N` live sandboxes, as memory allows (default: 32 for each core, and at least 128)")
	cmd.Flags().Var(&f.snapshots, "snapshot-space", "keep the snapshots of live sandboxes under `SIZE` (default: 32GiB)")
	cmd.Flags().DurationVar(&f.drain, "drain", 10*time.Minute, "when told to stop, let running rollouts finish for up to `DURATION`; a second signal ends them at once")
}

func (f *workerFlags) check() error {
	switch {
	case f.concurrency < 0:
		return usagef("--concurrency must be at least 1")
	case f.sandboxes < 0, f.snapshots.given && f.snapshots.bytes == 0:
		return usagef("--sandboxes and --snapshot-space must be at least 1")
	case f.drain < 0:
		return usagef("--drain must not be negative")
	case len(f.name) > 128 || strings.ContainsFunc(f.name, func(r rune) bool { return r <= ' ' || r > '~' }):
		return usagef("--name must be one word of at most 128 ASCII characters")
	}
	if err := f.host.kernel.Check(); err != nil {
		return usageError{err}
	}
	return nil
}

// workerHost is this machine, ready to run any job's rollouts.
type workerHost struct {
	worker    *worker.Worker
	machine   *machine.Host
	snapshots *worker.SnapshotPool
	live      *live.Host
	log       *slog.Logger
}

// openWorker asks nothing of the farm yet. For a server's own worker, farm comes from fleet.Local.
func openWorker(ctx context.Context, dir home.Dir, flags workerFlags, farm *client.Client, log *slog.Logger, registry prometheus.Registerer) (*workerHost, error) {
	if err := flags.check(); err != nil {
		return nil, err
	}
	policy, err := flags.host.network.policy() // no job is trusted
	if err != nil {
		return nil, err
	}
	m, err := machine.Open(dir, logNotices(log))
	if err != nil {
		return nil, err
	}
	working, err := runtimes.Offer(ctx, runtimes.All(m, flags.host.kernel), flags.host.runtime, flags.host.allowEmulation)
	if errors.As(err, new(runtimes.WishError)) {
		err = usageError{err}
	}
	if err != nil {
		return nil, errors.Join(err, m.Close())
	}
	hostname, _ := os.Hostname()
	offer := bus.Offer{Name: cmp.Or(flags.name, hostname), Slots: cmp.Or(flags.concurrency, worker.DefaultSlots(tasks.Agent{})), Secrets: policy.SecretNames()}
	var offered []worker.OfferedRuntime
	for _, w := range working {
		offer.Runtimes = append(offer.Runtimes, bus.Runtime{Name: w.Name, Isolation: w.Isolation, Emulated: w.Health.Emulated})
		offered = append(offered, worker.OfferedRuntime{Runtime: w.Runtime, Isolation: w.Isolation})
		for _, note := range w.Health.Notes {
			log.Info(note, "runtime", w.Name)
		}
	}

	supply := uplink.NewSupply(farm, fetchedDir(dir), fetchedBudget(dir, flags.host.images.cacheSize), log)
	supply.Meter = cache.NewMeter(registry)
	gateway := egress.New(policy, logRefusals(log))
	images := flags.host.images.store(m, supply, gateway)
	images.Fleet, images.Meter = supply, supply.Meter
	h := &workerHost{machine: m, snapshots: worker.NewFarmPool(offered, images), log: log}
	runner := worker.NewRunner(h.snapshots, supply, gateway, m.RunDir)
	h.worker = &worker.Worker{
		Offer: offer, Plans: plan.NewReader(supply), Runner: runner, Admission: runner.Admission, Drain: flags.drain, Metrics: registry,
		Mux: http.NewServeMux(), Check: m.Check,
		OnFault: func(err error) { log.Warn("fault", "error", err) },
	}
	lane.Mount(h.worker, *runner, m)
	h.live = live.New(live.Config{
		Runner: runner, Reserve: h.worker.Reserve, MaxSandboxes: flags.sandboxes, MaxSnapshotBytes: flags.snapshots.bytes, Metrics: registry, Log: log,
	})
	h.worker.Mux.Handle(livewire.Prefix+"/", http.StripPrefix(livewire.Prefix, h.live))
	return h, nil
}

// run works until ctx ends, and then drains.
func (h *workerHost) run(ctx context.Context, link *bus.Link) error {
	w := h.worker
	var names []string
	for _, runtime := range w.Offer.Runtimes {
		names = append(names, runtime.Name)
	}
	h.log.Info("working", "name", w.Offer.Name, "id", link.ID(), "slots", w.Offer.Slots, "runtimes", strings.Join(names, ","))
	defer context.AfterFunc(ctx, func() { h.log.Info("draining; a second signal ends the rollouts at once", "for", w.Drain.String()) })()
	w.Link = link
	return w.Run(ctx)
}

func (h *workerHost) Close() error {
	h.live.Close()
	return errors.Join(h.snapshots.Close(), h.machine.Close())
}

func logNotices(log *slog.Logger) func(string) {
	return func(line string) {
		if warning, ok := strings.CutPrefix(line, "warning: "); ok {
			log.Warn(warning)
		} else {
			log.Info(line)
		}
	}
}

// logRefusals tells of a few each minute, since a sandbox can cause any number.
func logRefusals(log *slog.Logger) func(string) {
	limit := rate.NewLimiter(rate.Every(10*time.Second), 10)
	return func(reason string) {
		if limit.Allow() {
			log.Info("refused a sandbox's request", "reason", reason)
		}
	}
}
