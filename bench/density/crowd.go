package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"time"

	"github.com/rollfarm/rollfarm/bench/internal/rig"
)

// agent asks the barrier for a number, which comes once all have asked, and prints its square.
const agent = `python3 -c 'import os, socket
host, port = os.environ["ROLLFARM_ENDPOINT_BARRIER"].split("/")[2].split(":")
barrier = socket.socket()
barrier.connect((host.encode(), int(port)))
barrier.send(("GET /%s HTTP/1.0\r\n\r\n" % os.environ["ROLLFARM_TASK_ID"]).encode())
reply = b"".join(iter(lambda: barrier.recv(400), b""))
os.write(1, b"%d" % int(reply.split()[-1]) ** 2)
os._exit(0)'`

// crowd is what was seen while all the VMs of one run waited.
type crowd struct {
	Runtime  string
	Emulated bool
	VMs      int
	footprint
	// Drop is how far MemAvailable fell from before the run, and Total is MemTotal.
	Drop, Total int64
	// IdleCores is the CPU that all the VMMs used together.
	IdleCores float64
	// Gathered is the time until all were alive, and Took that of the whole run.
	Gathered, Took time.Duration
}

// gather runs a job of n rollouts that all wait for each other, and measures them while they do.
func gather(ctx context.Context, scratch, runtime string, n int, watch time.Duration) (c crowd, err error) {
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return c, err
	}
	b := newBarrier(n)
	server := &http.Server{Handler: b}
	go func() { _ = server.Serve(listener) }()
	defer func() { _ = server.Close() }()
	job, out := filepath.Join(scratch, "job.yaml"), filepath.Join(scratch, "out")
	if err := errors.Join(os.RemoveAll(out), writeJob(job, listener.Addr(), n)); err != nil {
		return c, err
	}

	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	run := rig.Command(ctx, *rig.Program, "run", job, "--out", out, "--runtime", runtime, "--concurrency", strconv.Itoa(n))
	var said strings.Builder
	run.Stdout, run.Stderr = &said, &said
	before, start := meminfo("MemAvailable"), time.Now()
	if err := run.Start(); err != nil {
		return c, err
	}
	var exit error
	ended := make(chan struct{})
	go func() {
		exit = run.Wait()
		close(ended)
	}()
	defer func() {
		cancel()
		if <-ended; err != nil {
			err = fmt.Errorf("%w\nrollfarm said:\n%s", err, withoutProgress(said.String()))
		}
	}()
	if err := b.await(ended); err != nil {
		return c, cmp.Or(ctx.Err(), err)
	}

	c = crowd{Runtime: runtime, VMs: n, Gathered: time.Since(start), Total: meminfo("MemTotal")}
	time.Sleep(2 * watch) // until the last have come to rest
	vmms := vmmsOf(run.Process.Pid, runtime)
	c.IdleCores = coresUsed(vmms, watch)
	c.footprint, c.Drop = footprintOf(vmms), before-meminfo("MemAvailable")
	if _, again := b.count(); again > 0 || len(vmms) < n {
		return c, fmt.Errorf("not all %d were alive at once: there were %d VMMs, and %d requests broke off or came twice", n, len(vmms), again)
	}
	rig.Notice(fmt.Sprintf("all %d are alive, with %.1f MiB each; grading them", n, c.each(c.PSS+c.PageTables)))
	b.release(vmms, ended)
	if c.Took = time.Since(start); exit != nil {
		return c, exit
	}
	c.Emulated, err = checkRows(out, runtime, n)
	return c, err
}

// each is one VM's share of some bytes, in MiB.
func (c crowd) each(bytes int64) float64 { return float64(bytes) / float64(c.VMs) / (1 << 20) }

func withoutProgress(output string) string {
	return regexp.MustCompile(`(?m)^\d+/\d+ rollouts.*\n`).ReplaceAllString(output, "")
}

// writeJob gives each rollout a task with an answer of its own.
func writeJob(path string, barrier net.Addr, n int) error {
	type object = map[string]any
	var list []object
	for i := range n {
		list = append(list, object{"id": strconv.Itoa(i), "prompt": "Square it.", "score": object{"type": "answer", "expected": strconv.Itoa(i * i)}})
	}
	text, err := json.Marshal(object{"tasks": list, "agent": object{"command": agent, "endpoints": object{"barrier": "http://" + barrier.String()}}})
	return errors.Join(err, os.WriteFile(path, text, 0o644))
}
