package main

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"go.temporal.io/api/enums/v1"
	"go.temporal.io/sdk/client"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
	"github.com/rollfarm/rollfarm/tasks"
)

// listeners returns the TCP addresses that a process listens on, from its own descriptors.
func listeners(t *testing.T, pid int) (addresses []string) {
	proc := fmt.Sprint("/proc/", pid)
	sockets := map[string]bool{}
	descriptors, _ := filepath.Glob(proc + "/fd/*")
	for _, fd := range descriptors {
		target, _ := os.Readlink(fd)
		sockets[target] = true
	}
	for _, table := range []string{"tcp", "tcp6"} {
		data, _ := os.ReadFile(proc + "/net/" + table)
		for line := range strings.Lines(string(data)) {
			if f := strings.Fields(line); f[3] == "0A" && sockets["socket:["+f[9]+"]"] {
				var ip, port uint32
				if _, err := fmt.Sscanf(f[1], "%X:%X", &ip, &port); err != nil || table != "tcp" || byte(ip) != 127 {
					t.Fatalf("a listener is not on loopback: %s", line)
				}
				addresses = append(addresses, fmt.Sprintf("%s:%d", net.IPv4(byte(ip), byte(ip>>8), byte(ip>>16), byte(ip>>24)), port))
			}
		}
	}
	return addresses
}

func TestRunAdmitsNoOtherProcess(t *testing.T) {
	t.Parallel()
	p := newProject(t, 2)
	c := p.start(script{HangFrom: 1})
	c.await("hanging", 1)
	addresses := listeners(t, c.cmd.Process.Pid)
	if len(addresses) != 3 {
		t.Fatalf("listening on %v, want only Temporal's three services", addresses)
	}
	public, private, err := ed25519.GenerateKey(nil)
	p.must(err)
	template := &x509.Certificate{DNSNames: []string{"temporal.rollfarm.invalid"}, NotAfter: time.Now().Add(time.Hour)}
	der, err := x509.CreateCertificate(rand.Reader, template, template, public, private)
	p.must(err)
	for _, address := range addresses {
		for name, certificate := range map[string]*tls.Certificate{
			"no TLS": nil, "no certificate": {}, "another key": {Certificate: [][]byte{der}, PrivateKey: private},
		} {
			conn, err := net.Dial("tcp", address)
			p.must(err)
			if certificate != nil {
				conn = tls.Client(conn, &tls.Config{
					InsecureSkipVerify: true, NextProtos: []string{"h2"},
					GetClientCertificate: func(*tls.CertificateRequestInfo) (*tls.Certificate, error) { return certificate, nil },
				})
			}
			p.must(conn.SetDeadline(time.Now().Add(time.Minute)))
			// A gRPC server answers this greeting, if it admits the client.
			_, _ = conn.Write([]byte("PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"))
			if n, err := conn.Read(make([]byte, 1)); n > 0 || os.IsTimeout(err) {
				t.Errorf("%s did not turn away a client with %s", address, name)
			}
			_ = conn.Close()
		}
	}
}

// TestOrchestrator plays the workers itself, to do what only broken ones would.
func TestOrchestrator(t *testing.T) {
	t.Parallel()
	must := (&project{t: t}).must
	dir := t.TempDir()
	nats, err := embedded.StartNATS(filepath.Join(dir, "nats"))
	must(err)
	defer nats.Close()
	b, err := bus.Open(t.Context(), nats.Conn, bus.Config{})
	must(err)
	temporal, err := embedded.StartTemporal(t.Context(), filepath.Join(dir, "temporal"))
	must(err)
	defer temporal.Close()
	server, err := orchestrator.Start(orchestrator.Config{Temporal: temporal.Client, Bus: b})
	must(err)
	defer server.Stop()

	type commitFunc func(tag string)
	run := func(t *testing.T, id string, rollouts, rangeSize int64, work func(p *project, index int64, commit commitFunc)) map[int64]tasks.Result {
		p := &project{t: t, out: t.TempDir()}
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Minute)
		var working sync.WaitGroup
		working.Go(func() {
			for ctx.Err() == nil {
				_ = b.Take(ctx, 1, func(d *bus.Delivery) {
					work(p, d.Index, func(tag string) {
						if err := b.Commit(ctx, d.Work, tasks.Result{JobID: id, RolloutID: fmt.Sprint(d.Index), Sample: d.Index, Stdout: tag}); err != nil && ctx.Err() == nil {
							t.Error(err)
						}
					})
					d.Done()
				})
			}
		})
		err := server.Run(ctx, orchestrator.Job{Identity: orchestrator.Identity{ID: id, Plan: "plan", RangeSize: rangeSize}, Rollouts: rollouts, Dir: p.out})
		cancel()
		working.Wait()
		p.must(err)
		if ranges, err := b.Logged(t.Context(), id); err != nil || len(ranges) > 0 {
			t.Errorf("the log of a sealed job holds %v (%v)", ranges, err)
		}
		return p.rows(int(rollouts))
	}

	t.Run("the first result wins, and lost work is queued again", func(t *testing.T) {
		dropped := false
		rows := run(t, "doubles", 10, 10, func(_ *project, index int64, commit commitFunc) {
			if index == 3 && !dropped {
				dropped = true
				return
			}
			commit("first")
			commit("second")
		})
		for _, row := range rows {
			if row.Stdout != "first" {
				t.Errorf("sample %d kept its %s result", row.Sample, row.Stdout)
			}
		}
	})

	t.Run("the seal reopens a range that lost its part", func(t *testing.T) {
		tag := "before"
		rows := run(t, "reopen", 2, 1, func(p *project, index int64, commit commitFunc) {
			if index == 1 {
				eventually(t, "the first part", func() bool { return os.Remove(filepath.Join(p.out, "part-0000000000-0000.parquet")) == nil })
				tag = "after"
			}
			commit(tag)
		})
		if rows[0].Stdout != "after" {
			t.Error("the lost row was not run again")
		}
	})

	t.Run("a long job keeps to its window and continues as new", func(t *testing.T) {
		run(t, "long", 130, 1, func(_ *project, index int64, commit commitFunc) {
			if index == 0 {
				eventually(t, "eight open ranges and no dispatch", func() bool {
					return pendingActivities(t, temporal.Client, "job-long") == strings.Repeat("rollfarm.collect.v1", 8)
				})
				if n, err := b.Queued(t.Context(), bus.Range{Job: "long", First: 8}); n > 0 || err != nil {
					t.Errorf("%d rollouts are queued beyond the window (%v)", n, err)
				}
			}
			commit("")
		})
		wantContinued(t, temporal.Client, "job-long")
	})
}

func wantContinued(t *testing.T, c client.Client, workflow string) {
	event, err := c.GetWorkflowHistory(t.Context(), workflow, "", false, enums.HISTORY_EVENT_FILTER_TYPE_ALL_EVENT).Next()
	if err != nil || event.GetWorkflowExecutionStartedEventAttributes().GetContinuedExecutionRunId() == "" {
		t.Errorf("the last run began with %v (%v)", event, err)
	}
}

// pendingActivities joins the names of a workflow's unfinished activities.
func pendingActivities(t *testing.T, c client.Client, workflow string) (names string) {
	description, err := c.DescribeWorkflowExecution(t.Context(), workflow, "")
	if err != nil {
		t.Error(err)
	}
	for _, activity := range description.GetPendingActivities() {
		names += activity.GetActivityType().GetName()
	}
	return names
}

func TestTemporalKeepsWorkflowsAcrossRestarts(t *testing.T) {
	t.Parallel()
	must := (&project{t: t}).must
	dir := t.TempDir()
	first, err := embedded.StartTemporal(t.Context(), dir)
	must(err)
	_, err = first.Client.ExecuteWorkflow(t.Context(), client.StartWorkflowOptions{ID: "kept", TaskQueue: "unserved"}, "any")
	first.Close()
	must(err)
	second, err := embedded.StartTemporal(t.Context(), dir)
	must(err)
	defer second.Close()
	_, err = second.Client.DescribeWorkflowExecution(t.Context(), "kept", "")
	must(err)
}
