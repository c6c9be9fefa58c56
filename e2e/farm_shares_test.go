package e2e

import (
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestASmallJobPassesAHugeOneAndAnotherSaysWhyItWaits(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	job := func(more string) string {
		return f.submit(writeJob(t, "tasks: [{prompt: 2+2, score: {type: answer, expected: '4'}}]\nagent: nop\n"+more))
	}
	awaitReason := func(id, want string) {
		await(t, "a job to wait because "+want, func() bool { return strings.Contains(f.status(id).Reason, want) })
	}
	huge, strict := job("rollouts: 10000000\n"), job("environment: {isolation: microvm}\n")
	awaitReason(huge, "no worker has joined")
	f.startWorker(nil, "--concurrency", "1")
	await(t, "the huge job's first rows", func() bool { return f.status(huge).Rows > 0 })

	small := f.submit(answersJob(t, 50), "--wait")
	wantEachOnce(t, f.rows(strings.Fields(small)[0]), 50)
	if status := f.status(huge); status.State == "finished" {
		t.Errorf("the huge job came first: %+v", status)
	}
	if runtime := workertest.RuntimeName(); runtime == "namespace" || runtime == "gvisor" {
		awaitReason(strict, "no worker offers microvm")
	}
}

func TestAServerRefusesAnotherFarmsResults(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	f.stop()
	output := expectExit(t, 2, "serve", "--no-worker", "--listen", "127.0.0.1:0", "--state", f.state, "--results", t.TempDir())
	if !strings.Contains(output, f.state+"/results") {
		t.Errorf("it does not say where the results were:\n%s", output)
	}
}

func TestAWorkerThatMayNotRunAJobLeavesItToOthers(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	endpoint := freeAddress(t) // never called
	f.startWorker(nil, "--name", "strict").awaitLog("working")
	f.startWorker(nil, "--name", "permitted", "--allow-private", endpoint).awaitLog("working")
	await(t, "both workers", func() bool { return strings.Count(f.expect(0, "workers"), "ready") == 2 })
	id := f.submit(writeJob(t, `
tasks: [{prompt: 2+2, score: {type: answer, expected: '4'}}]
agent: {command: echo 4, endpoints: {llm: "http://`+endpoint+`"}}
rollouts: 40
`))
	f.expect(0, "watch", id)
	if workers := f.expect(0, "workers", "--json"); !strings.Contains(workers, "set_aside") {
		t.Errorf("neither is set aside:\n%s", workers)
	}
}

func TestAJobOutlivesTheLossOfAllState(t *testing.T) {
	t.Parallel()
	results := t.TempDir()
	f, job := startFarm(t, "--results", results), answersJob(t, 20)
	id := f.submit(job, "--key", "k")
	f.expect(0, "cancel", id, "--wait")
	f.expect(0, "retry", id)
	f.expect(0, "cancel", id, "--wait")
	f.stop()

	f = startFarm(t, "--results", results)
	f.expect(2, "submit", answersJob(t, 21), "--key", "k")
	f.expect(1, "submit", job, "--key", "k", "--wait")
	f.startWorker(nil)
	f.expect(0, "retry", id, "--wait")
	wantEachOnce(t, f.rows(id), 20)
}
