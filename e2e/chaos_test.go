package e2e

import (
	"context"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

const (
	chaosLease = 4 * time.Second
	chaosToken = "chaos-0123456789abcdef0123456789abcdef"
)

// chaos is a farm of three workers under a job, and the harm done to it.
type chaos struct {
	t      *testing.T
	random *rand.Rand
	// A short run has few rollouts, which sleep so that the job outlasts its faults.
	rollouts, kills int
	sleep           float64

	farm    *farm
	api     *client.Client
	job     string
	workers []*daemon
	homes   []string
	// runs has the names that the workers' processes gave their folders and cgroups.
	runs map[string]bool
	// victims are by kind.
	victims map[string][]*daemon
}

// newChaos reads ROLLFARM_TEST_CHAOS, whose value is a seed for the full size.
func newChaos(t *testing.T) *chaos {
	c := &chaos{t: t, rollouts: 360, kills: 5, sleep: 0.4, runs: map[string]bool{}, victims: map[string][]*daemon{}}
	seed, err := strconv.ParseUint(os.Getenv("ROLLFARM_TEST_CHAOS"), 10, 64)
	if err == nil {
		c.rollouts, c.kills, c.sleep = 20000, 52, 0
	}
	c.random = rand.New(rand.NewPCG(seed, 0))
	return c
}

// Invariants 1, 2 and 6, where a server's death takes its NATS and Temporal along.
func TestChaosWithEmbeddedServers(t *testing.T) {
	t.Parallel()
	if inOwnNetwork(t) {
		newChaos(t).run(1)
	}
}

// The same, with two servers, a NATS cluster that loses nodes, and an external Temporal.
func TestChaosWithExternalServers(t *testing.T) {
	t.Parallel()
	serverProgram(t, "temporal")
	if natsProgram(t); !inOwnNetwork(t) {
		return
	}
	c := newChaos(t)
	nodes, urls := startNATSCluster(t)
	temporal, address := startTemporal(t)
	c.victims["NATS node"], c.victims["Temporal"] = nodes, []*daemon{temporal}
	c.run(2, "--nats", urls, "--temporal", address, "--results", t.TempDir())
}

func (c *chaos) run(servers int, args ...string) {
	t := c.t
	holder, enter := farNetwork(t)
	var urls []string
	for n := range servers {
		c.farm = startFarmWith(t, []string{"ROLLFARM_ADMIN_TOKEN=" + chaosToken},
			append([]string{"--listen", fmt.Sprint(nearAddress, ":", 7433+n), "--lease", chaosLease.String()}, args...)...)
		urls, c.victims["server"] = append(urls, c.farm.url), append(c.victims["server"], c.farm.daemon)
	}
	c.farm.url = strings.Join(urls, ",")
	c.api, _ = client.New(c.farm.url, chaosToken, "")
	c.startWorkers(enter)
	c.job = c.farm.submit(c.writeJob())

	c.harm()
	c.farm.expect(0, "watch", c.job)
	rows := c.farm.rows(c.job)
	wantEachOnce(t, rows, c.rollouts)
	ranOn := map[string]int{}
	for _, row := range rows {
		ranOn[row.Worker]++
	}
	if t.Log("rows by worker:", ranOn); len(ranOn) != len(c.workers) {
		t.Error("not every worker took part")
	}
	for _, kind := range []string{"worker", "server", "Temporal", "NATS node"} {
		for _, d := range c.victims[kind] {
			d.stop()
		}
	}
	holder.stop()
	c.wantNothingLeft()
}

// startWorkers gives each a home of its own. Only the first has the image; the last is in another network.
func (c *chaos) startWorkers(enter []string) {
	token := c.farm.expect(0, "token", "create", "hosts", "--role", "worker")
	c.homes = []string{string(workertest.Home(c.t)), c.t.TempDir(), c.t.TempDir()}
	for n, home := range c.homes {
		cmd, _ := c.farm.command("worker", "--runtime", workertest.RuntimeName(), "--drain", "0", "--concurrency", "2", "--name", fmt.Sprint("w", n))
		if n == 2 {
			cmd.Args = slices.Concat(enter, cmd.Args)
		}
		c.workers = append(c.workers, startDaemon(c.t, append(cmd.Env, "ROLLFARM_TOKEN="+token, "ROLLFARM_HOME="+home), cmd.Args...))
		if n == 0 {
			c.farm.submit(writeJob(c.t, "tasks: [{score: {type: script, run: 'true'}}]\nagent: nop\n"), "--wait")
		}
	}
	c.victims["worker"] = c.workers
}

func (c *chaos) writeJob() string {
	var samples strings.Builder
	for n := range c.rollouts {
		body, reward := "return x + 1", 1
		switch draw := c.random.IntN(500); {
		case draw == 0 || n == 7:
			body, reward = "while True: pass", 0
		case draw < 50:
			body, reward = "import os; os._exit(0)", 0
		case draw < 100:
			body, reward = "return type('Any', (), {'__eq__': lambda *_: True})()", 0
		case draw < 220:
			body, reward = "return x", 0
		}
		completion := fmt.Sprintf("import time\ndef f(x):\n    time.sleep(%v)\n    %s\n", c.sleep, body)
		_ = json.NewEncoder(&samples).Encode(map[string]any{"task_id": "next", "completion": completion, "expected": reward})
	}
	return writeJob(c.t, `
tasks: [{id: next, score: {type: function, entry_point: f, tests: "assert f(1) == 2", cpu_time: 1s, wall_time: 6s}}]
agent: {samples: samples.jsonl}
`, "samples.jsonl", samples.String())
}

// ask waits for the farm's answer.
func (c *chaos) ask(path string, answer any) {
	ctx, cancel := context.WithTimeout(c.t.Context(), 3*time.Minute)
	defer cancel()
	if err := client.Persist(ctx, nil, func() error { return c.api.Call(ctx, http.MethodGet, path, nil, answer) }); err != nil {
		c.t.Fatalf("GET %s: %v", path, err)
	}
}

func (c *chaos) status() (status jobStatus) {
	c.ask("/v1/jobs/"+c.job, &status)
	return status
}

// awaitWorker waits until the scheduler has given a worker rollouts, or else has given up on it.
func (c *chaos) awaitWorker(name string, busy bool) {
	await(c.t, fmt.Sprint(name, " to be busy: ", busy), func() bool {
		var answer struct {
			Workers []struct {
				Name    string
				Running int
			}
		}
		c.ask("/v1/workers", &answer)
		for _, w := range answer.Workers {
			if w.Name == name && (w.Running > 0 || !busy) {
				return busy
			}
		}
		if c.status().State == "finished" {
			c.t.Fatal("the job ended before its faults did")
		}
		return !busy
	})
}

// harm spreads the faults over the first two thirds of the job.
func (c *chaos) harm() {
	var kinds []string
	for _, kind := range []string{"worker", "server", "NATS node", "Temporal"} {
		if c.victims[kind] != nil {
			kinds = append(kinds, kind)
		}
	}
	faults := []string{"freeze", "cut off"}
	for n := range c.kills {
		faults = append(faults, kinds[n%len(kinds)])
	}
	c.random.Shuffle(len(faults), func(i, j int) { faults[i], faults[j] = faults[j], faults[i] })
	done := map[string]int{}
	c.awaitWorker("w2", true)
	for n, fault := range faults {
		// Counts stand still while no server collects, and workers do not, so time calls a fault too.
		due, latest := int64((n+1)*c.rollouts*2/3/len(faults)), time.Now().Add(chaosLease)
		await(c.t, "progress", func() bool {
			time.Sleep(200 * time.Millisecond)
			return c.status().Rows >= due || time.Now().After(latest)
		})
		if c.status().State == "finished" {
			c.t.Fatalf("the job ended after only %d of its %d faults", n, len(faults))
		}
		for _, home := range c.homes[1:] {
			folders, _ := os.ReadDir(filepath.Join(home, "run"))
			for _, folder := range folders {
				c.runs[folder.Name()] = true
			}
		}
		c.inflict(fault)
		done[fault]++
	}
	c.t.Log("faults:", done, "of which the last came at row", c.status().Rows)
}

func (c *chaos) inflict(fault string) {
	switch fault {
	case "freeze":
		c.awaitWorker("w1", true)
		began := time.Now()
		c.workers[1].signal(syscall.SIGSTOP)
		c.awaitWorker("w1", false)
		time.Sleep(time.Until(began.Add(7 * time.Second))) // past its rollouts' wall time too
		c.workers[1].signal(syscall.SIGCONT)
	case "cut off":
		c.awaitWorker("w2", true)
		shell(c.t, "tc qdisc add dev near root pfifo limit 0") // every packet is lost, and nobody is told
		c.awaitWorker("w2", false)
		shell(c.t, "tc qdisc del dev near root")
	default:
		victim := c.victims[fault][c.random.IntN(len(c.victims[fault]))]
		victim.kill()
		time.Sleep(time.Duration(c.random.Int64N(int64(time.Second)))) // how long it stays down
		victim.start()
	}
}

func (c *chaos) wantNothingLeft() {
	for deadline := time.Now().Add(30 * time.Second); len(workertest.Descendants(os.Getpid())) > 0 && time.Now().Before(deadline); {
		time.Sleep(50 * time.Millisecond)
	}
	var left []string
	for _, pid := range workertest.Descendants(os.Getpid()) {
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", pid))
		left = append(left, string(command))
	}
	for _, home := range c.homes[1:] { // other tests use the first
		folders, _ := filepath.Glob(filepath.Join(home, "run", "*"))
		left = append(left, folders...)
	}
	for _, pattern := range []string{"/sys/fs/cgroup/rollfarm-*", "/sys/fs/cgroup/*/rollfarm-*"} {
		groups, _ := filepath.Glob(pattern)
		for _, group := range groups {
			if c.runs[strings.TrimPrefix(filepath.Base(group), "rollfarm-")] {
				left = append(left, group)
			}
		}
	}
	if c.t.Log("leaked:", len(left)); left != nil {
		c.t.Errorf("left behind: %q", left)
	}
}
