package main

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"regexp"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/bench/internal/figure"
	"github.com/rollfarm/rollfarm/bench/internal/rig"
	"github.com/rollfarm/rollfarm/internal/blob"
)

// request is one that is made to cost much.
type request struct {
	// route may have {box} for a new sandbox, {job} for the id of job, and {digest} for the body's.
	route, name string
	status      int
	body        func() string
	// least is the size that the answer must reach.
	least int64
	// command runs in the sandbox first, and job is run to its end first.
	command, job string
}

// cost is what a server spent while it answered.
type cost struct {
	body, answer, memory int64
	cpu                  time.Duration
}

func (c cost) bound() int64 { return 10*c.body + 64*mib }

func measureRoutes(ctx context.Context, scratch string) (figure.Table, error) {
	table := figure.Table{Name: "memory-routes", Header: []string{
		"Route", "Request", "Status", "Body, MiB", "Answer, MiB", "Cost, MiB", "Of its bound", "CPU, s",
	}}
	wanted, err := regexp.Compile(*only)
	if err != nil {
		return table, err
	}
	var worst float64
	for _, r := range requests {
		if !wanted.MatchString(r.route + " " + r.name) {
			continue
		}
		c, err := r.measure(ctx, scratch, 1)
		if err != nil {
			return table, err
		}
		share := 100 * float64(c.memory) / float64(c.bound())
		route, _, _ := strings.Cut(strings.ReplaceAll(r.route, "/v1/sandboxes/{box}", "…"), "?")
		row := []string{
			"`" + route + "`", r.name, fmt.Sprint(r.status), fmt.Sprintf("%.1f", float64(c.body)/mib),
			fmt.Sprintf("%.1f", float64(c.answer)/mib), fmt.Sprint(c.memory / mib), fmt.Sprintf("%.0f%%", share),
			fmt.Sprintf("%.1f", c.cpu.Seconds()),
		}
		rig.Notice(strings.Join(row, "  "))
		table.Rows, worst = append(table.Rows, row), max(worst, share)
	}
	table.Targets = []figure.Target{{
		Measure: "Memory of the costliest request, against 10 times its body plus 64 MiB",
		Got:     worst, Must: 100, Unit: "%", LowerIsBetter: true,
	}}
	return table, nil
}

func measureCrowds(ctx context.Context, scratch string) (figure.Table, error) {
	counts := []int{1, 8, 32}
	table := figure.Table{Name: "memory-crowds", Header: []string{"Request"}}
	for _, count := range counts {
		table.Header = append(table.Header, fmt.Sprintf("Cost of %d at once, MiB", count))
	}
	for _, r := range crowds {
		row := []string{r.name}
		for _, count := range counts {
			c, err := r.measure(ctx, scratch, count)
			if err != nil {
				return table, err
			}
			row = append(row, inMiB(c.memory))
		}
		table.Rows = append(table.Rows, row)
	}
	return table, nil
}

// measure sends the request count times at once to a new server.
func (r request) measure(ctx context.Context, scratch string, count int) (c cost, err error) {
	var body string
	if r.body != nil {
		body = r.body()
	}
	state, err := os.MkdirTemp(scratch, "state")
	if err != nil {
		return c, err
	}
	defer func() { _ = os.RemoveAll(state) }()
	var id string
	if r.job != "" { // in a server of its own, since the heap that it leaves would hide the request's cost
		err := withServer(ctx, scratch, func(s *rig.Server) (err error) {
			id, err = runJob(ctx, s, r.job)
			return err
		}, "--state", state)
		if err != nil {
			return c, err
		}
	}
	err = withServer(ctx, scratch, func(s *rig.Server) (err error) {
		// These all need the image built.
		if strings.Contains(r.route, "/sandboxes") || r.route == mcp || r.route == runCode {
			if id, err = startSandbox(ctx, s, r.command); err != nil {
				return err
			}
		}
		route := strings.NewReplacer("{box}", id, "{job}", id, "{digest}", blob.Digest([]byte(body))).Replace(r.route)
		body = strings.Replace(body, "{box}", id, 1)
		before, err := s.ResetPeakMemory()
		if err != nil {
			return err
		}
		cpu, sizes := s.CPU(), make([]int64, count)
		var group errgroup.Group
		for i := range count {
			group.Go(func() (err error) {
				sizes[i], err = r.send(ctx, s, route, body)
				return err
			})
		}
		err = group.Wait()
		time.Sleep(time.Second) // for what the request has set off, such as a run's Parquet
		peak, failed := s.PeakMemory()
		c = cost{int64(len(body)), slices.Max(sizes), peak - before, s.CPU() - cpu}
		return cmp.Or(err, failed)
	}, "--state", state)
	if err != nil {
		return c, fmt.Errorf("%s, %s: %w", r.route, r.name, err)
	}
	return c, nil
}

func startSandbox(ctx context.Context, s *rig.Server, command string) (id string, err error) {
	var box struct{ ID string }
	if err = s.Call(ctx, "POST", "/v1/sandboxes", json.RawMessage(`{"task":{`+graded+`}}`), &box); err == nil {
		err = s.Call(ctx, "POST", "/v1/sandboxes/"+box.ID+"/exec",
			map[string]string{"command": cmp.Or(command, ":")}, nil)
	}
	return box.ID, err
}

func runJob(ctx context.Context, s *rig.Server, text string) (id string, err error) {
	var job struct{ ID, State string }
	err = s.Call(ctx, "POST", "/v1/jobs", map[string]string{"job": text}, &job)
	for ; err == nil && job.State != "finished"; time.Sleep(100 * time.Millisecond) {
		err = s.Call(ctx, "GET", "/v1/jobs/"+job.ID, nil, &job)
	}
	return job.ID, err
}

// send returns the size of the answer.
func (r request) send(ctx context.Context, s *rig.Server, route, body string) (int64, error) {
	method, path, _ := strings.Cut(route, " ")
	call, err := http.NewRequestWithContext(ctx, method, s.Server()+path, strings.NewReader(body))
	if err != nil {
		return 0, err
	}
	call.Header.Set("Accept", "application/json, text/event-stream")
	if strings.HasPrefix(body, "{") {
		call.Header.Set("Content-Type", "application/json")
	}
	response, err := s.HTTP.Do(call)
	if err != nil {
		return 0, err
	}
	defer func() { _ = response.Body.Close() }()
	start, _ := io.ReadAll(io.LimitReader(response.Body, 500))
	size, err := io.Copy(io.Discard, response.Body)
	size += int64(len(start))
	if err == nil && (response.StatusCode != r.status || size < r.least ||
		strings.Contains(string(start), `"reward":null`)) {
		err = fmt.Errorf("got %s and %d bytes: %s", response.Status, size, start)
	}
	return size, err
}
