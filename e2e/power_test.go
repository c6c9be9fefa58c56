package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/orchestrator/api"
)

// acknowledged is what a server has said that it did, in all boots so far.
type acknowledged struct {
	// Submitted has each job's number of rollouts, by its id.
	Submitted map[string]int
	Cancelled []string
	// These are tokens' secrets.
	Created, Revoked []string
}

// powerFarm is a server in the lab, on a disk that outlasts the machine. `make test-power` runs these tests.
type powerFarm struct {
	*farm
	record string

	mu sync.Mutex
	acknowledged
}

// startPowerFarm checks that the server still has all that it acknowledged in earlier boots.
func startPowerFarm(t *testing.T) *powerFarm {
	dir := os.Getenv("ROLLFARM_TEST_POWER")
	if dir == "" {
		t.Skip("needs the lab; run `make test-power`")
	}
	f := &powerFarm{record: filepath.Join(dir, "acknowledged.json")}
	f.Submitted = map[string]int{}
	f.farm = startLaneFarm(t, []string{"ROLLFARM_ADMIN_TOKEN=power-0123456789abcdef"},
		"--state", filepath.Join(dir, "state", "server"), "--lease", "15s")
	if data, err := os.ReadFile(f.record); err == nil {
		f.decode(data, &f.acknowledged)
	}
	for id := range f.Submitted {
		f.wantCall(200, "", "GET", "/v1/jobs/"+id, "")
	}
	for _, id := range f.Cancelled {
		f.wantCall(200, `"state":"cancel`, "GET", "/v1/jobs/"+id, "")
	}
	for _, secret := range f.Created {
		f.as(secret).wantCall(200, "", "GET", "/v1/tasksets", "")
	}
	for _, secret := range f.Revoked {
		f.as(secret).wantCall(401, "revoked", "GET", "/v1/tasksets", "")
	}
	t.Logf("checked %d submits, %d cancels, %d new tokens and %d revocations; the server's log:\n%s",
		len(f.Submitted), len(f.Cancelled), len(f.Created), len(f.Revoked), f.output())
	if t.Failed() {
		t.FailNow()
	}
	return f
}

func (f *powerFarm) decode(data []byte, value any) {
	if err := json.Unmarshal(data, value); err != nil {
		f.t.Errorf("%v in %s", err, data)
	}
}

// submitText submits a job whose plan is new to the farm, so that the server has files to store.
func (f *powerFarm) submitText(name, more string) (id string) {
	const job = "tasks: [{id: a, prompt: %s, score: {type: answer, expected: '4'}}]\nagent: nop\n%s"
	var submitted api.Submitted
	f.decode(f.wantCall(201, "", "POST", "/v1/jobs", fmt.Sprintf(job, name, more)), &submitted)
	return submitted.ID
}

func (f *powerFarm) createToken() (token api.NewToken) {
	f.decode(f.wantCall(201, "", "POST", "/v1/tokens", object{"user": "ann", "role": "user"}), &token)
	return token
}

// TestPowerCut leaves changes that the server acknowledged a moment before it died. The lab then ends the
// machine without a sync.
func TestPowerCut(t *testing.T) {
	f := startPowerFarm(t)
	const clients = 4
	var jobs [clients]string
	var tokens [clients]api.NewToken
	for i := range clients {
		// No worker can run it, so it cannot finish before it is cancelled.
		jobs[i] = f.submitText(fmt.Sprint("wait-", len(f.Cancelled)+i), "environment: {isolation: microvm}")
		tokens[i] = f.createToken()
	}
	// Its files are uploaded, and its results are on their way when the power goes.
	rollouts := 400 + len(f.Submitted)
	f.Submitted[f.submit(answersJob(t, rollouts))] = rollouts

	var busy sync.WaitGroup
	for i := range clients {
		busy.Go(func() {
			id, token := f.submitText("after-"+jobs[i], ""), f.createToken()
			f.wantCall(200, "cancel", "POST", "/v1/jobs/"+jobs[i]+"/cancel", "")
			f.wantCall(200, "", "DELETE", "/v1/tokens/"+tokens[i].ID, "")
			f.mu.Lock()
			defer f.mu.Unlock()
			f.Submitted[id], f.Created = 1, append(f.Created, token.Secret)
			f.Cancelled, f.Revoked = append(f.Cancelled, jobs[i]), append(f.Revoked, tokens[i].Secret)
		})
	}
	busy.Wait()
	f.kill() // or its timers would sync while the test ends
	if err := atomicfile.WriteBytes(f.record, 0o600, []byte(indented(t, f.acknowledged))); err != nil {
		t.Fatal(err)
	}
}

func TestJobsFinishAfterPowerCuts(t *testing.T) {
	f := startPowerFarm(t)
	if len(f.Submitted) == 0 {
		t.Fatal("no earlier boot has left anything to check")
	}
	for id, rollouts := range f.Submitted {
		var status jobStatus
		await(t, "the job "+id, func() bool {
			f.decode(f.wantCall(200, "", "GET", "/v1/jobs/"+id, ""), &status)
			return status.State == "finished" || t.Failed()
		})
		if status.Scored != int64(rollouts) {
			t.Errorf("job %s has %d rollouts, and is %+v", id, rollouts, status)
		} else if rollouts > 1 {
			wantEachOnce(t, f.rows(id), rollouts)
		}
	}
}
