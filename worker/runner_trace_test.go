package worker_test

import (
	"fmt"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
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
