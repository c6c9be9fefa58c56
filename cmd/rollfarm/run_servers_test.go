//go:build linux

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
	"testing"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/temporal"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/orchestrator/embedded"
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

// `serve` then starts it again, on a new database.
func TestTemporalReportsADatabaseThatIsDamagedUnderIt(t *testing.T) {
	t.Parallel()
	must := (&project{t: t}).must
	dir := t.TempDir()
	server, err := embedded.StartTemporal(t.Context(), dir)
	must(err)
	defer server.Close()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	go func() {
		// The inputs are large, since SQLite meets no damage while it has every page in memory.
		for input := strings.Repeat("x", 400<<10); ctx.Err() == nil; {
			_, _ = server.Client.ExecuteWorkflow(ctx, client.StartWorkflowOptions{TaskQueue: "unserved"}, "any", input)
			_ = os.Truncate(filepath.Join(dir, "temporal-v1.db"), 8192)
		}
	}()
	select {
	case err := <-server.Failed():
		t.Log(err)
	case <-ctx.Done():
		t.Error("it went on without a word")
	}
}

func TestSeededTemporalStartsEmptyWhateverTheCacheHolds(t *testing.T) {
	t.Parallel()
	must := (&project{t: t}).must
	kept := &cache.Cache{Dir: t.TempDir()}
	// isNew starts a workflow in dir, and reports whether it was not there already.
	isNew := func(dir string) bool {
		embedded.SeedTemporal(t.Context(), dir, kept)
		if isMissing(filepath.Join(dir, "temporal-v1.db")) {
			t.Fatal("no database was seeded")
		}
		server, err := embedded.StartTemporal(t.Context(), dir)
		must(err)
		defer server.Close()
		options := client.StartWorkflowOptions{ID: "one", TaskQueue: "unserved", WorkflowExecutionErrorWhenAlreadyStarted: true}
		_, err = server.Client.ExecuteWorkflow(t.Context(), options, "any")
		if temporal.IsWorkflowExecutionAlreadyStartedError(err) {
			return false
		}
		must(err)
		return true
	}
	first := t.TempDir()
	if !isNew(first) || !isNew(t.TempDir()) {
		t.Error("a new folder holds another's workflow")
	}
	if isNew(first) {
		t.Error("seeding replaced a database")
	}
	notes, _ := filepath.Glob(filepath.Join(kept.Dir, "temporal-*", "note"))
	if len(notes) != 1 {
		t.Fatalf("the cache holds %q, want one database", notes)
	}
	must(os.Truncate(notes[0], 8192))
	if !isNew(t.TempDir()) {
		t.Error("a damaged cache gave a database that is not empty")
	}
}
