package image_test

import (
	"bytes"
	"errors"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestAHarnessRunsOnAnImageWithNoLibcOrShell(t *testing.T) {
	b, h := newBench(t), workertest.Host(t)
	pool := worker.NewSnapshotPool(workertest.Runtime(t, h, workertest.RuntimeName()), b.store)
	defer func() { must(t, pool.Close()) }()
	env := workertest.Environment()
	env.Image = tasks.Image{Dir: b.put(pack(t, "data=of the task", "agent/old=x"))}
	env.Harness = &tasks.Image{
		Context:    b.put(pack(t, "root.tar="+string(smallRoot(t, h)), "run=#!/bin/sh\n/agent/cat /data; test -e /agent/old || /agent/bin/id -u; echo $A$LD_LIBRARY_PATH", "l/cat->/usr/bin/cat")),
		Dockerfile: "FROM scratch\nADD root.tar /\nCOPY --chmod=755 run l /\nENV A=ignored\nUSER nobody",
	}
	snapshot, release, err := pool.Acquire(t.Context(), env)
	must(t, err)
	defer release()
	box, err := snapshot.Fork(t.Context(), sandbox.ForkOptions{})
	must(t, err)
	var output bytes.Buffer
	_, err = box.Exec(t.Context(), process.Command{Argv: []string{"sh", "-c", "/agent/run"}, Stdout: &output, Stderr: &output})
	must(t, errors.Join(err, box.Destroy()))
	if output.String() != "of the task0\n\n" {
		t.Errorf("got %q", &output)
	}
}
