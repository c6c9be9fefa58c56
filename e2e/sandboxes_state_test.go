package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strconv"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func liveSnapshots(t *testing.T, v visitor) {
	b := v.create(object{"labels": object{"run": "7"}})
	b.sh("echo 1 > n; rm /etc/debian_version")
	first := b.snapshot(nil)
	b.sh("echo 2 > n")
	second := b.snapshot(nil)
	for i, child := range b.fork(2) {
		child.prints(fmt.Sprintf("echo %d >> n; cat n /etc/debian_version 2>/dev/null; true", i), fmt.Sprintf("2\n%d", i))
		if child.destroy(); child.Labels["run"] != "7" {
			t.Errorf("%+v", child.Sandbox)
		}
	}
	if restored := answerOf[livewire.Sandbox](v, b.route("POST /restore"), object{"snapshot": first}); restored.ID != b.ID {
		t.Errorf("%+v", restored)
	}
	v.do("DELETE /v1/snapshots/"+first, nil)
	v.refused(b.route("POST /restore"), object{"snapshot": first}, 404, "snapshot_not_found")
	v.refused(b.route("POST /fork"), object{"count": 0}, 422, "invalid")
	b.prints("cat n", "1")
	brief := b.snapshot(object{"lifetime": 0.1})
	b.destroy()

	again := v.create(object{"snapshot": second})
	defer again.destroy()
	again.prints("cat n", "2")
	await(t, "a snapshot to expire", func() bool {
		listed := string(v.do("GET /v1/snapshots", nil))
		return strings.Contains(listed, second) && !strings.Contains(listed, brief)
	})
}

func liveReaping(t *testing.T, v visitor) {
	idle, brief := v.create(object{"idle_timeout": 1}), v.create(object{"lifetime": 1000})
	v.do(brief.route("POST /keepalive"), object{"lifetime": 0.5})
	v.refused(brief.route("POST /exec"), object{"command": "sleep 1000"}, 410, "sandbox_ended")
	working := v.create(object{"idle_timeout": 1})
	working.prints("sleep 2; echo alive", "alive")
	for _, b := range []liveBox{idle, working} {
		await(t, "the reaper", func() bool {
			_, data := v.try(b.route("GET"), nil)
			return strings.Contains(string(data), "without a call")
		})
	}
}

func liveSources(t *testing.T, v visitor) {
	context := tarOfTexts("hello", "from the context")
	image := object{"dockerfile": "FROM scratch\nCOPY missing /\n", "context": blob.Digest(context)}
	v.refused("POST /v1/sandboxes", object{"environment": object{"image": image}}, 422, "invalid")
	v.do("PUT /v1/blobs/"+blob.Digest(context), context)
	response, data := v.try("POST /v1/sandboxes", object{"environment": object{"image": image}})
	if response.StatusCode != 422 || !strings.Contains(string(data), "build_failed") || !strings.Contains(string(data), "missing") {
		t.Errorf("%s", data)
	}
	for _, bad := range []object{
		{"environment": object{"image": object{"dir": "rootfs"}}}, {"environment": object{"limit": 1}}, {"lifetime": 1e9}, {"rollout": object{}},
		{"environment": object{}, "snapshot": "x"}, {"taskset": "none", "task_id": "a"}, {"task": object{"prompt": "no grader"}},
	} {
		v.refused("POST /v1/sandboxes", bad, 422, "invalid")
	}
	v.refused("POST /v1/sandboxes", object{"snapshot": blob.Digest(nil)}, 404, "snapshot_not_found")

	v.do("PUT /v1/tasksets/sums", []object{{"id": "sum", "prompt": "2+2", "score": object{"type": "answer", "expected": "4"}}})
	b := v.create(object{"taskset": "sums", "task_id": "sum"})
	defer b.destroy()
	if b.prints("cat $ROLLFARM_PROMPT_FILE", "2+2"); b.Prompt != "2+2" {
		t.Errorf("%+v", b.Sandbox)
	}
	b.earns(0, false, object{"completion": "#### 5"})
	b.earns(1, false, object{"completion": "#### 4"})
}

// findSecret prints the files that hold what only the grader may know.
const findSecret = `grep -rls "sec""ret-42" /workspace /tmp /tests /logs /run /var/tmp /dev/shm; true`

func secretTask(sandbox, run string) object {
	return object{"task": object{
		"prompt": "Answer.", "files": object{"notes": "seen"},
		"score": object{"type": "script", "sandbox": sandbox, "run": run, "files": object{"expected": "secret-42\n"}},
	}}
}

func liveScores(t *testing.T, v visitor) {
	for _, sandbox := range []string{"clean", "same"} {
		b := v.create(secretTask(sandbox, `cp expected /tmp/left; [ "$(cat answer notes)" = "$(printf '42\nseen')" ]`))
		ends := sandbox == "same"
		b.sh("echo 42 > answer")
		children := b.fork(2)
		children[0].earns(1, ends, nil)
		children[1].sh("echo 41 > answer")
		children[1].earns(0, ends, nil)
		b.prints(findSecret, "")
		if b.earns(1, ends, nil); !ends {
			b.prints(findSecret, "")
			b.sh("echo 41 > answer")
			b.earns(0, false, nil)
		}
		b.destroy()
		children[0].destroy()
		children[1].destroy()
	}

	b := v.create(secretTask("clean", "true"))
	defer b.destroy()
	b.sh("head -c 300M /dev/zero > large")
	if grade := b.earns(0, false, nil); grade.Verdict != "changes_limit" {
		t.Errorf("%+v", grade)
	}
	faulty := v.create(object{"task": object{"score": object{"type": "script", "run": "true", "reward_file": "never"}}})
	defer faulty.destroy()
	if grade := answerOf[livewire.SandboxGrade](v, faulty.route("POST /score"), nil); grade.Status != "error" || grade.Reward != nil {
		t.Errorf("a grader that gives no verdict on the untouched state: %+v", grade)
	}
	bare := v.create(nil)
	defer bare.destroy()
	v.refused(bare.route("POST /score"), nil, 422, "invalid")
}

func liveScoresInPlace(t *testing.T, v visitor) {
	b := v.create(secretTask("same", `kill -0 "$(cat pid)"`))
	defer b.destroy()
	b.sh("sleep 1000 & echo $! > pid")
	b.earns(1, true, nil)
	b.earns(1, true, nil)
	v.refused(b.route("POST /exec"), object{"command": findSecret}, 410, "sandbox_ended")
	v.refused(b.route("POST /fork"), nil, 410, "sandbox_ended")

	wrecked := v.create(secretTask("same", "cmp answer expected"))
	defer wrecked.destroy()
	wrecked.exec(object{"command": "rm -rf /usr /bin /etc 2>/dev/null"})
	if grade := answerOf[livewire.SandboxGrade](v, wrecked.route("POST /score"), nil); grade.Reward == nil || *grade.Reward != 0 {
		t.Errorf("%+v", grade)
	}
}

// counter keeps its count in memory alone. It adds each number that comes down a pipe, and answers with the sum.
const counter = `mkfifo ask tell; n=0; while read -r step < ask; do n=$((n + step)); echo $n > tell; done`

func TestLiveForksCarryMemoryAndTheNetwork(t *testing.T) {
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = fmt.Fprint(w, "reached") }))
	defer site.Close()
	address := site.Listener.Addr().String()
	fetch := `no_proxy= NO_PROXY= python3 -S -c 'import os, socket; s = socket.create_connection(("127.0.0.1", int(os.environ["http_proxy"].rsplit(":")[-1].strip("/")))); ` +
		`s.sendall(b"GET ` + site.URL + `/ HTTP/1.0\r\n\r\n"); print(s.makefile().read().split()[-1])'`
	for _, runtime := range workertest.RuntimeNames() {
		t.Run(runtime, func(t *testing.T) {
			v := startLiveFarm(t, runtime, nil, "--allow-private", address).visitor(t)
			parent := v.create(object{"environment": object{"network": object{"allow": []string{address}}}})
			process := "/processes/" + answerOf[livewire.Process](v, parent.route("POST /processes"), object{"command": counter}).ID
			add := func(n int) string {
				return fmt.Sprintf("until [ -p tell ]; do sleep 0.02; done; echo %d > ask; cat tell", n)
			}
			parent.prints(add(100), "100")
			count := 10
			if runtime == "gvisor" { // whose forks are slow
				count = 2
			}
			children := parent.fork(count)
			parent.prints(fetch, "reached")
			children[0].prints(fetch, "reached")
			if want := runtime != "namespace"; want != (parent.Carries == livewire.CarriesMemory) {
				t.Fatalf("it carries %s", parent.Carries)
			} else if !want {
				v.refused(children[0].route("GET "+process), nil, 404, "process_not_found")
				return
			}
			for i, child := range children {
				child.prints(add(i), strconv.Itoa(100+i))
			}
			if got := answerOf[livewire.Process](v, children[0].route("DELETE "+process), nil); got.Status != "killed" {
				t.Errorf("%+v", got)
			}
			parent.prints(add(1000), "1100")
		})
	}
}
