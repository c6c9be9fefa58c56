package worker_test

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/process"
	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
	"github.com/rollfarm/rollfarm/worker/sandbox"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestTraceSpansToolCalls(t *testing.T) {
	script := mt.Turns(mt.Shell("sleep 600 & echo 1 > a"), mt.Shell("/bin/false; echo 2 >> a"), mt.Say(""))
	row := modelRow(t, workertest.Snapshots(t), modelRollout(t, tasks.Task{Score: scripted("grep -q 2 a")}, script))
	expectOutcome(t, row, "1 passed")
	exits := map[string]int64{}
	for _, p := range row.Trace.Processes {
		if p.Exit != nil {
			exits[p.Argv[0]] = *p.Exit
		}
	}
	if _, grader := exits["grep"]; grader || exits["/bin/false"] != 1 || fmt.Sprint(row.Flags) != "[left_processes]" {
		t.Errorf("got the exits %v and the flags %v", exits, row.Flags)
	}
	if files := row.Trace.Files; len(files) != 1 || files[0].Change != tasks.FileCreated || files[0].Diff != "@@ -0,0 +1,2 @@\n+1\n+2\n" {
		t.Errorf("got the files %+v", files)
	}
}

// unfollowing has guests that say they cannot trace: always, or else once they have run the agent's code.
type unfollowing struct {
	worker.Snapshots
	sandbox.Snapshot
	sandbox.Sandbox
	always bool
	ran    *bool
}

func (u unfollowing) Acquire(ctx context.Context, env tasks.Environment) (_ sandbox.Snapshot, release func(), err error) {
	u.Snapshot, release, err = u.Snapshots.Acquire(ctx, env)
	return u, release, err
}

func (u unfollowing) Fork(ctx context.Context, options sandbox.ForkOptions) (_ sandbox.Sandbox, err error) {
	u.Sandbox, err = u.Snapshot.Fork(ctx, options)
	return u, err
}

func (u unfollowing) Exec(ctx context.Context, command process.Command) (process.Exit, error) {
	*u.ran = *u.ran || strings.Contains(fmt.Sprint(command.Argv), "takeover")
	exit, err := u.Sandbox.Exec(ctx, command)
	if command.Trace != nil && (u.always || *u.ran) {
		exit.Report = &process.Report{Unfollowed: true}
	}
	return exit, err
}

func TestOnlyAnUntouchedGuestMayRefuseRules(t *testing.T) {
	snapshots, who := workertest.Snapshots(t), shellAgent("echo takeover")
	who.Programs = &tasks.ProgramRules{Deny: []string{strings.Repeat("0", 64)}}
	rollout := rolloutOf(tasks.Task{Score: scripted("test -e a")}, who)

	ran := false
	row := rowOf(t, unfollowing{Snapshots: snapshots, always: true, ran: &ran}, rollout)
	if row.Status != tasks.StatusError || !strings.Contains(row.Error, "cannot enforce agent.programs") || ran {
		t.Errorf("got %s: %s; the agent ran: %v", row.Status, row.Error, ran)
	}
	row = rowOf(t, unfollowing{Snapshots: snapshots, ran: &ran}, rollout)
	if expectOutcome(t, row, "0 failed"); !ran || !row.Trace.Truncated {
		t.Errorf("the agent ran: %v; its trace is %+v", ran, row.Trace)
	}
}
