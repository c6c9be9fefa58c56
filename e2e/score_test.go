package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
)

func TestScoringOnDemand(t *testing.T) {
	admin := startLaneFarm(t, []string{"ROLLFARM_ADMIN_TOKEN=an-admin-token-for-a-test"})
	ann, bob := admin.as(admin.expect(0, "token", "create", "ann")), admin.as(admin.expect(0, "token", "create", "bob", "--quota", "2"))
	sub := func(name string, test func(t *testing.T, admin, ann, bob *farm)) {
		t.Run(name, func(t *testing.T) {
			in := func(f *farm) *farm { return &farm{&daemon{t: t}, f.url, f.state, f.token} }
			test(t, in(admin), in(ann), in(bob))
		})
	}

	sub("sets have versions and owners", func(t *testing.T, _, ann, bob *farm) {
		var first struct{ Ref string }
		const yaml = "score: {type: answer}\ntasks:\n  - {id: 7, score: {expected: 4}}\n"
		if err := json.Unmarshal(ann.wantCall(201, `"tasks":1`, "PUT", "/v1/tasksets/sums", yaml), &first); err != nil {
			t.Fatal(err)
		}
		ann.wantCall(200, first.Ref, "PUT", "/v1/tasksets/sums", yaml)
		if ref := ann.expect(0, "taskset", "sums", writeJob(t, yaml)); ref != first.Ref {
			t.Errorf("the command made %s of what a PUT made %s", ref, first.Ref)
		}
		rows := `{"id": 7, "question": "2+3", "answer": "#### 5"}` + "\n" + `{"question": "3+3", "answer": "#### 6"}`
		ann.wantCall(201, ann.expect(0, "taskset", "file", filepath.Dir(writeJob(t, "", "d.jsonl", rows))+"/d.jsonl")[len("file@"):], "PUT", "/v1/tasksets/sums", rows)
		for set, reward := range map[string]float64{first.Ref: 1, "sums": 0} {
			if row := ann.scoreNow(object{"taskset": set, "items": []object{{"task_id": 7, "completion": "#### 4"}}})[0]; !row.earned(reward) {
				t.Errorf("%s gave %+v", set, row)
			}
			bob.wantCall(404, "no task set", "GET", "/v1/tasksets/"+set, "")
		}
		ann.wantCall(200, `"name":"file"`, "GET", "/v1/tasksets", "")
		bob.wantCall(422, "upload it first", "PUT", "/v1/tasksets/taken", object{"plan": first.Ref[len("sums@"):]})
		own := writeJob(t, yaml)
		ann.wantCall(422, "reads no files", "PUT", "/v1/tasksets/x", object{"tasks": object{"from": own}})
		ann.wantCall(422, "cannot name files", "PUT", "/v1/tasksets/x", []object{{"files": object{"a": object{"from": own}}, "score": object{"run": "true"}}})
	})

	sub("a bad item is named", func(_ *testing.T, _, ann, _ *farm) {
		for body, why := range map[string]string{
			``:                             "ends too soon",
			`{}`:                           "no items",
			`{"items": [], "tasket": "a"}`: `did you mean \"taskset\"`,
			`{"items": [], "run": "../x"}`: "run: ",
			`{"items": [], "deadline": 0}`: "deadline: ",
			`{"items": [], "step": "x"}`:   "step: ",
			`{"items": [{"task_id": 1}]}`:  "items[0].completion",
			`{"items": [{"task_id": 1, "completion": ""}]}`:                                                         "names no taskset",
			`{"items": [{"task_id": 7, "completion": ""}, {"task_id": "no", "completion": ""}], "taskset": "sums"}`: "items[1].task_id: no task",
			`{"items": [{"task": {"score": {"type": "function"}}, "completion": ""}]}`:                              "items[0].task: the task has no score.entry_point",
			`{"items": [{"task_id": 7, "completion": ""}], "taskset": "sums", "defaults": {"seed": 1}}`:             "apply to no item",
			`{"items": [{"task": [], "completion": ""}]}`:                                                           "items[0].task",
		} {
			ann.wantCall(422, why, "POST", "/v1/score", body)
		}
		ann.wantCall(200, `{"results":[]}`, "POST", "/v1/score", `{"items": []}`)
		ann.wantCall(404, "no task set", "POST", "/v1/score", `{"items": [], "taskset": "none"}`)
	})

	sub("0 is the completion's doing, and null is not", func(t *testing.T, _, ann, _ *farm) {
		humanEval := object{"task_id": "h/0", "prompt": "def add(a, b):\n", "entry_point": "add", "test": "def check(f):\n    assert f(1, 2) == 3\n"}
		rows := ann.scoreNow(object{"items": []object{
			{"task": addTask(object{"cpu_time": "300ms"}), "completion": endlessAdd},
			{"task": humanEval, "completion": "    return a + b"},
			{"task": humanEval, "completion": []object{{"role": "assistant", "content": "```python\n" + rightAdd + "\n```"}}},
			{"task": addTask(nil), "completion": "import os; os._exit(0)"},
			{"task": addTask(object{"tests": "assert ("}), "completion": rightAdd},
		}})
		if !rows[0].earned(0) || rows[0].Verdict != "timeout" || !rows[1].earned(1) || !rows[2].earned(1) || rows[2].Sample != 1 || !rows[3].earned(0) ||
			rows[4].Reward != nil || rows[4].Status != "error" || rows[4].Error == "" {
			t.Errorf("%+v", rows)
		}
	})

	sub("seeds are those of a job", func(t *testing.T, _, ann, _ *farm) {
		task := addTask(object{"tests": "import random\nassert add(1, 2) == 0, random.random()"})
		task["id"], task["solution"] = "drawn", rightAdd
		text, _ := json.Marshal(object{"seed": 9, "rollouts": 2, "agent": "oracle", "tasks": []object{task}})
		id := ann.submit(writeJob(t, string(text)), "--wait")
		ann.wantCall(201, "", "PUT", "/v1/tasksets/drawn", string(text))
		byID, inline := object{"task_id": "drawn", "completion": rightAdd}, object{"task": task, "completion": rightAdd}
		rows := ann.scoreNow(object{"taskset": "drawn", "defaults": object{"seed": 9}, "items": []object{byID, inline}})
		batch := ann.rows(strings.Fields(id)[0])
		for _, want := range batch {
			if got := rows[want.Sample]; got.Seed != want.Seed || got.GraderOutput != want.GraderOutput || !strings.Contains(got.GraderOutput, "0.") || len(batch) != 2 {
				t.Errorf("%+v differs from the job's %+v", got, want)
			}
		}
	})

	sub("a deadline gives null", func(t *testing.T, _, _, bob *farm) {
		items := slices.Repeat([]object{{"task": addTask(object{"cpu_time": "1s", "wall_time": "3s"}), "completion": sleepyAdd}}, 3)
		for finish, want := range map[bool]string{false: "before it ended", true: "timeout"} {
			rows := bob.scoreNow(object{"items": items, "deadline": 1, "finish_started": finish})
			// Bob's quota keeps the third from starting.
			if !strings.Contains(rows[1].Error+rows[1].Verdict, want) || rows[1].earned(0) != finish ||
				rows[2].Reward != nil || rows[2].Status != "cancelled" || !strings.Contains(rows[2].Error, "before it started") {
				t.Errorf("%+v", rows)
			}
		}
	})

	sub("a large call shares, streams and can be hung up", func(t *testing.T, admin, ann, bob *farm) {
		sleepers := slices.Repeat([]object{{"task": addTask(object{"wall_time": "1h"}), "completion": sleepyAdd}}, 50)
		quick := object{"task": addTask(nil), "completion": rightAdd}
		next, hangUp := bob.scoreStream(object{"items": slices.Insert(sleepers, 1, quick)})
		if row := next(); row.Index != 1 || !row.earned(1) {
			t.Errorf("%+v", row)
		}
		admin.awaitLaneRunning("2")
		if row := ann.scoreNow(object{"items": []object{quick}})[0]; !row.earned(1) {
			t.Errorf("%+v", row)
		}
		hangUp()
		admin.awaitLaneRunning("0")
	})

	sub("it does not wait for a batch slot", func(t *testing.T, admin, ann, _ *farm) {
		slots := printed[[]struct{ Slots int }](admin, 0, "workers")[0].Slots
		id := ann.submit(writeJob(t, fmt.Sprintf("tasks: [{score: {type: script, run: 'true'}}]\nagent: {command: sleep 600}\nrollouts: %d", 2*slots)))
		await(t, "a full worker", func() bool { return ann.status(id).Running == slots })
		if row := ann.scoreNow(object{"items": []object{{"task": addTask(nil), "completion": rightAdd}}})[0]; !row.earned(1) || ann.status(id).Rows > 0 {
			t.Errorf("%+v", row)
		}
		ann.expect(0, "cancel", id)
	})
}

func TestARunKeepsEachRowOnceThoughTheServerIsKilled(t *testing.T) {
	f := startLaneFarm(t, nil)
	dir := filepath.Join(f.state, "results/runs/local/grpo")
	large := make([]string, 300_000) // too large for one message, even compressed
	for i := range large {
		large[i] = fmt.Sprintf("%x", uint32(i*i*2654435761))
	}
	request := func(step int) object {
		task := object{"question": "2+2", "answer": "#### 4"}
		return object{"run": "grpo", "step": step, "idempotency_key": fmt.Sprint("step ", step), "items": []object{
			{"task": task, "completion": "#### 4"}, {"task": task, "completion": strings.Join(large, " ") + "\n#### 5"},
		}}
	}
	f.scoreNow(request(0))
	await(t, "the first rows", func() bool { return len(readRows(t, dir)) == 2 })
	first := f.scoreNow(request(1))
	f.kill()
	f.start()
	f.awaitLog("listening")
	await(t, "the rows of the killed server", func() bool { return len(readRows(t, dir)) == 4 })
	if again := f.scoreNow(request(1)); !reflect.DeepEqual(first, again) || !first[0].earned(1) || !first[1].earned(0) || *first[0].Step != 1 {
		t.Errorf("%+v, and then %+v", first, again)
	}
	other := request(2)
	other["idempotency_key"] = "step 1"
	f.wantCall(409, "different call", "POST", "/v1/score", other)
	f.scoreNow(request(2))
	f.stop()

	files, _ := os.ReadDir(dir)
	if output := expectExit(t, 0, "results", dir, "--format", "csv"); len(readRows(t, dir)) != 6 || len(files) != 1 || !strings.Contains(output, first[1].RolloutID) {
		t.Errorf("%d rows in %v", len(readRows(t, dir)), files)
	}
	t.Run("pandas", func(t *testing.T) {
		python, _ := filepath.Abs("../.tools/venv/bin/python")
		if exec.Command(python, "-c", "import pandas").Run() != nil {
			t.Skip("needs pandas, which `make dev` installs")
		}
		output, err := exec.Command(python, "-c", "import pandas, sys; print(pandas.read_parquet(sys.argv[1]).groupby('step').reward.mean().to_dict())", dir).CombinedOutput()
		if string(output) != "{0: 0.5, 1: 0.5, 2: 0.5}\n" {
			t.Errorf("%v: %s", err, output)
		}
	})
}

// With ROLLFARM_TEST_FULL=1, every item needs a sandbox.
func TestTwoThousandCompletionsOutliveAWorker(t *testing.T) {
	f := startFarm(t)
	f.wantCall(503, "no worker has joined", "POST", "/v1/score", object{"items": []object{{"task": addTask(nil), "completion": ""}}})
	doomed := f.startWorker(nil, "--name", "doomed")
	f.startWorker(nil, "--name", "spared")
	await(t, "two workers", func() bool { return len(printed[[]object](f, 0, "workers")) == 2 })

	items := make([]object, 2000)
	for i := range items {
		code := fmt.Sprintf("def add(a, b): return a + b + %d", 1-i%2)
		switch {
		case i%201 == 5:
			tests := fmt.Sprintf("data = '%s'\nassert add(len(data), %d) == %d", strings.Repeat("abcd", 1<<20), i%3, 4<<20+i%3)
			items[i] = object{"task": addTask(object{"tests": tests}), "completion": code}
		case i%25 == 0 || os.Getenv("ROLLFARM_TEST_FULL") != "":
			items[i] = object{"task": addTask(nil), "completion": code}
		default:
			items[i] = object{"task": object{"question": "2+2", "answer": "#### 4"}, "completion": fmt.Sprint("#### ", 3+i%2)}
		}
	}
	next, _ := f.scoreStream(object{"items": items, "run": "large"})
	seen, killed, retried := map[int]bool{}, false, 0
	for range items {
		row := next()
		if !row.earned(float64(row.Index%2)) || seen[row.Index] {
			t.Fatalf("%+v", row)
		}
		if seen[row.Index] = true; !killed && len(seen) > 200 && row.Worker == "doomed" {
			doomed.kill()
			killed = true
		}
		retried += int(row.Attempt - 1)
	}
	if t.Logf("%d tries were lost with the worker", retried); retried == 0 {
		t.Error("the kill harmed nothing")
	}
	var rows []tasks.Result
	await(t, "the run's rows", func() bool {
		rows = readRows(t, filepath.Join(f.state, "results/runs/local/large"))
		return len(rows) >= len(items)
	})
	if len(rows) != len(items) {
		t.Errorf("%d rows", len(rows))
	}
}
