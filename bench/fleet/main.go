// Command fleet measures a real server, with its NATS and Temporal, under simulated hosts:
// real workers on real tunnels, which run no sandbox and pass each rollout at once.
package main

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	"log/slog"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"runtime/debug"
	"sync"
	"syscall"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

var (
	program  = flag.String("rollfarm", "bin/rollfarm", "the program to measure")
	rollouts = flag.Int64("rollouts", 1_000_000, "the larger job; the smaller is a tenth of it")
	workers  = flag.Int("workers", 1000, "simulated hosts")
	slots    = flag.Int("slots", 8, "slots on each")
)

func main() {
	flag.Parse()
	debug.SetGCPercent(400) // the hosts share the server's cores, and their memory is not what is measured
	fmt.Printf("Simulated hosts: %d, with %d slots each.\n\n", *workers, *slots)
	fmt.Println("| Rollouts | A second | Server's peak memory | Server's CPU for each | Hosts with rows |\n|---|---|---|---|---|")
	for _, n := range []int64{*rollouts / 10, *rollouts} {
		if err := measure(n); err != nil {
			log.Fatal(err)
		}
	}
}

func measure(n int64) error {
	dir, err := os.MkdirTemp("", "rollfarm-fleet")
	if err != nil {
		return err
	}
	defer func() { _ = os.RemoveAll(dir) }()
	server, farm, err := serve(dir)
	if err != nil {
		return err
	}
	ctx, stop := context.WithCancel(context.Background())
	var hosts sync.WaitGroup
	var took time.Duration
	var results string
	if err = simulate(ctx, &hosts, farm, dir); err == nil {
		took, results, err = runJob(ctx, farm, n)
	}
	stop()
	hosts.Wait()
	peak := peakMemory(server.Process.Pid)
	if err = errors.Join(err, server.Process.Signal(syscall.SIGTERM), server.Wait()); err != nil {
		return err
	}
	used, err := check(results, n)
	cpu := server.ProcessState.UserTime() + server.ProcessState.SystemTime()
	fmt.Printf("| %d | %.0f | %d MiB | %d µs | %d |\n", n, float64(n)/took.Seconds(), peak>>10, cpu.Microseconds()/n, used)
	return err
}

func serve(dir string) (*exec.Cmd, *client.Client, error) {
	server := exec.Command(*program, "serve", "--no-worker", "--listen", "127.0.0.1:0", "--log-format", "json")
	server.Env, server.SysProcAttr = append(os.Environ(), "ROLLFARM_HOME="+dir), &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	stderr, err := server.StderrPipe()
	if err == nil {
		err = server.Start()
	}
	if err != nil {
		return nil, nil, err
	}
	for lines := bufio.NewScanner(stderr); lines.Scan(); {
		var line struct{ URL string }
		if json.Unmarshal(lines.Bytes(), &line) == nil && line.URL != "" {
			go func() { _, _ = io.Copy(io.Discard, stderr) }()
			farm, err := client.New(line.URL, "", "")
			return server, farm, err
		}
	}
	return nil, nil, fmt.Errorf("the server did not start: %w", server.Wait())
}

type passAtOnce struct{}

func (passAtOnce) Run(_ context.Context, r tasks.Rollout, commit func(tasks.Result) error) error {
	row := tasks.NewResult(r)
	row.Status, row.Reward, row.Passed, row.Verdict = tasks.StatusScored, new(1.0), new(true), tasks.VerdictPassed
	row.Runtime, row.StartedAt = "simulated", time.Now().UTC()
	return commit(row)
}

// simulate returns once all the hosts have joined.
func simulate(ctx context.Context, hosts *sync.WaitGroup, farm *client.Client, dir string) error {
	quiet := slog.New(slog.DiscardHandler)
	plans := plan.NewReader(uplink.NewSupply(farm, blob.Dir(filepath.Join(dir, "fetched")), 1<<30, quiet))
	for i := range *workers {
		link, err := uplink.Join(ctx, farm, quiet)
		if err != nil {
			return err
		}
		offer := bus.Offer{Name: fmt.Sprint("host-", i), Slots: *slots, Runtimes: []bus.Runtime{{Name: "simulated", Isolation: tasks.IsolationNamespace}}}
		hosts.Go(func() {
			defer link.Close()
			if err := (&worker.Worker{Offer: offer, Link: link.Link, Plans: plans, Runner: passAtOnce{}}).Run(ctx); err != nil {
				log.Fatal(err)
			}
		})
	}
	for list := (struct{ Workers []any }{}); len(list.Workers) < *workers; time.Sleep(100 * time.Millisecond) {
		if err := farm.Call(ctx, http.MethodGet, "/v1/workers", nil, &list); err != nil && !client.Passing(err) {
			return err
		}
	}
	return nil
}

// runJob times a job from its submission to its seal.
func runJob(ctx context.Context, farm *client.Client, n int64) (took time.Duration, results string, err error) {
	var status struct{ ID, State, Results string }
	job := fmt.Sprintf("tasks: [{id: one, score: {type: script, run: 'true'}}]\nagent: nop\nrollouts: %d\n", n)
	began := time.Now()
	for err = farm.Call(ctx, http.MethodPost, "/v1/jobs", map[string]string{"job": job}, &status); err == nil && status.State != "finished"; {
		time.Sleep(100 * time.Millisecond)
		err = farm.Call(ctx, http.MethodGet, "/v1/jobs/"+status.ID, nil, &status)
	}
	return time.Since(began), status.Results, err
}

// check reads every row, which refuses a rollout that has two, and counts the hosts.
func check(dir string, n int64) (int, error) {
	results, err := datasets.OpenResults(dir)
	if err != nil {
		return 0, err
	}
	hosts, passed := map[string]bool{}, int64(0)
	for row, err := range results.Rows() {
		if err != nil {
			return 0, err
		}
		if hosts[row.Worker] = true; row.Passed != nil && *row.Passed {
			passed++
		}
	}
	if passed != n {
		return 0, fmt.Errorf("%d of %d rollouts have a passing row", passed, n)
	}
	return len(hosts), nil
}

// peakMemory is in KiB.
func peakMemory(pid int) (peak int64) {
	status, err := os.Open(fmt.Sprintf("/proc/%d/status", pid))
	if err != nil {
		return 0
	}
	defer func() { _ = status.Close() }()
	for lines := bufio.NewScanner(status); lines.Scan() && peak == 0; {
		_, _ = fmt.Sscanf(lines.Text(), "VmHWM: %d", &peak)
	}
	return peak
}
