package e2e

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/lanewire"
)

// ranAs gives an outcome in one line.
func ranAs(f *farm, request object) string {
	f.t.Helper()
	var out lanewire.Outcome
	if err := json.Unmarshal(f.wantCall(200, "", "POST", "/run_code", request), &out); err != nil {
		return err.Error()
	}
	text := out.Status + " " + out.Message
	for _, stage := range []*lanewire.Stage{out.Compile, out.Run} {
		if stage == nil {
			text += "|null"
		} else {
			code, _ := json.Marshal(stage.Code)
			text += fmt.Sprintf("|%s %s %q %q", stage.Status, code, stage.Stdout, stage.Stderr)
		}
	}
	return fmt.Sprintf("%s|%q", text, out.Files)
}

func pythonCall(code string, more ...any) object {
	request := object{"language": "python", "code": code}
	for ; len(more) > 0; more = more[2:] {
		request[more[0].(string)] = more[1]
	}
	return request
}

func TestRunCode(t *testing.T) {
	const token = "an-admin-token-for-a-test"
	f := startLaneFarm(t, []string{"ROLLFARM_ADMIN_TOKEN=" + token}, "--run-code", writeJob(t, "environment: {env: {CHOSEN: 'yes'}}"))
	// A call that meets the first build of the image may run out of time.
	f.scoreNow(object{"items": []object{{"task": addTask(nil), "completion": ""}}})
	const large = "x = bytearray(300 << 20)\nprint('fits')"
	for _, c := range []struct {
		request object
		want    string
	}{
		{pythonCall("import os\nif __name__ == '__main__': print(input(), os.environ['CHOSEN'])", "stdin", "hi\n"), `Success |null|Finished 0 "hi yes\n" ""|map[]`},
		{pythonCall("import sys; print(repr(sys.stdin.read())); sys.exit(3)", "stdin", nil, "memory_limit_MB", 1024), `Failed |null|Finished 3 "''\n" ""`},
		{pythonCall("1 / 0", "memory_limit_MB", 1024), `Finished 1 "" "Traceback (most recent call last):\n  File \"/tmp/run_code/main.py\", line 1`},
		{pythonCall("print("), "SyntaxError"},
		{pythonCall("print('so far', flush=True)\nwhile True: pass", "run_timeout", 0.5), `Failed |null|TimeLimitExceeded null "so far\n"`},
		{pythonCall("import time; time.sleep(60)", "run_timeout", 0.5), "TimeLimitExceeded"},
		{pythonCall(large, "memory_limit_MB", 128), "MemoryError"},
		{pythonCall(large, "memory_limit_MB", 512), `Success |null|Finished 0 "fits\n"`},
		{pythonCall(`python3 -c "`+large+`"`, "language", "bash", "memory_limit_MB", 128), "MemoryError"},
		{pythonCall("print('x' * 5_000_000)"), "Success stdout was cut to its first 1048576 of 5000001 bytes"},
		{pythonCall("import os; os.write(2, bytes(2 << 20))"), `\nrollfarm: stderr was cut`},
		{pythonCall("import main; open('out', 'w').write(open('a/b').read() + main.c)", "fetch_files", []string{"out", "a", "none"},
			"files", object{"a/b": []byte("b"), "main.py": []byte("c = 'c'"), "skipped": nil}), `Success |null|Finished 0 "" ""|map["out":"bc"]`},
		{pythonCall("echo $((1 + 2)) >&2", "language", "bash"), `Success |null|Finished 0 "" "3\n"`},
		{pythonCall("def test_a(): assert 1 == 2", "language", "pytest"), "1 failed"},
		{pythonCall("def test_a(): pass", "language", "pytest"), "Success"},
		{pythonCall("print 6 * 7", "language", "perl"), `Success |null|Finished 0 "42"`},
		{pythonCall("", "language", "julia"), "SandboxError the environment of /run_code has no julia"},
		{pythonCall("", "language", "cuda"), "SandboxError rollfarm does not run"},
	} {
		if got := ranAs(f, c.request); !strings.Contains(got, c.want) {
			t.Errorf("%v\n got %.600s\nwant %s", c.request, got, c.want)
		}
	}
	f.wantCall(422, "did you mean", "POST", "/run_code", pythonCall("", "language", "pyton"))
	f.wantCall(422, "no code", "POST", "/run_code", object{"language": "python"})
	f.wantCall(422, "base64", "POST", "/run_code", pythonCall("", "files", object{"a": "?"}))

	// As verl does, each caller gives up after 30 s. Those that sleep or loop hold up no others.
	var callers sync.WaitGroup
	for i := range 128 {
		request, want := pythonCall("print(int(input()) + 1)", "stdin", fmt.Sprint(i), "memory_limit_MB", 1024), fmt.Sprintf(`Success |null|Finished 0 "%d\n"`, i+1)
		if i%32 == 0 {
			request, want = pythonCall("while True: pass", "run_timeout", 0.5), "TimeLimitExceeded"
		} else if i%8 == 0 {
			request, want = pythonCall("import time; time.sleep(2)"), "Success"
		} else if i%2 == 0 {
			request["run_timeout"] = 0.5
		}
		callers.Go(func() {
			began := time.Now()
			if got := ranAs(f, request); !strings.Contains(got, want) || time.Since(began) > 30*time.Second {
				t.Errorf("%v took %v: %s", request, time.Since(began), got)
			}
		})
	}
	callers.Wait()

	nobody := f.as("")
	nobody.wantCall(401, "token", "POST", "/run_code", pythonCall(""))
	nobody.wantCall(401, "token", "GET", "/t/a-wrong-token/v1/ping", "")
	nobody.wantCall(200, `"pong"`, "GET", "/t/"+token+"/v1/ping", "")
	nobody.wantCall(200, "Success", "POST", "/t/"+token+"/run_code", pythonCall(""))
	nobody.wantCall(405, "POST", "GET", "/t/"+token+"/run_code", "")
	audit, err := os.ReadFile(filepath.Join(f.state, "audit.jsonl"))
	kept := string(audit) + f.output() + string(f.wantCall(200, "/t/{token}/run_code", "GET", "/metrics", ""))
	if err != nil || strings.Contains(kept, token) || strings.Contains(kept, "a-wrong-token") {
		t.Errorf("a token was recorded (%v)", err)
	}

	t.Run("the real clients", func(t *testing.T) {
		python := filepath.Join(cmp.Or(os.Getenv("ROLLFARM_TEST_PEERS"), "../.tools/peers"), "bin/python")
		if exec.Command(python, "-c", "import importlib.metadata as m; m.version('sandbox-fusion'), m.version('verl')").Run() != nil {
			t.Skip("needs sandbox-fusion and verl in the venv that ROLLFARM_TEST_PEERS names (by default .tools/peers)")
		}
		if output, err := exec.Command(python, "testdata/runcode_clients.py", f.url+"/t/"+token).CombinedOutput(); err != nil {
			t.Errorf("%v: %s", err, output)
		}
	})
}

func TestRunCodeAnswers504InTime(t *testing.T) {
	f := startLaneFarm(t, []string{"ROLLFARM_ADMIN_TOKEN=an-admin-token-for-a-test"})
	one := f.as(f.expect(0, "token", "create", "one", "--quota", "1"))
	_, hangUp := one.scoreStream(object{"items": []object{{"task": addTask(object{"wall_time": "1h"}), "completion": sleepyAdd}}})
	f.awaitLaneRunning("1")
	began := time.Now()
	one.wantCall(504, "busy", "POST", "/run_code", pythonCall("", "compile_timeout", 0.1, "run_timeout", 0.1))
	if took := time.Since(began); took > 10200*time.Millisecond {
		t.Errorf("verl would have given up before %v", took)
	}
	hangUp()
	startFarm(t).wantCall(504, "no worker", "POST", "/run_code", pythonCall(""))
}

func TestRunCodeCompiles(t *testing.T) {
	if os.Getenv("ROLLFARM_TEST_TOOLCHAINS") != "1" {
		t.Skip("needs a large image; set ROLLFARM_TEST_TOOLCHAINS=1")
	}
	image := object{"image": object{"debian": "bookworm", "packages": strings.Fields("g++ libc6-dev golang-go rustc default-jdk-headless nodejs")}}
	text, _ := json.Marshal(object{"environment": image})
	f := startLaneFarm(t, nil, "--run-code", writeJob(t, string(text)))
	f.scoreNow(object{"defaults": object{"environment": image}, "items": []object{{"task": addTask(nil), "completion": ""}}})
	for language, code := range map[string]string{
		"cpp":    "#include <cstdio>\nint main() { puts(\"42\"); }",
		"go":     "package main\nimport \"fmt\"\nfunc main() { fmt.Println(42) }",
		"rust":   `fn main() { println!("42"); }`,
		"java":   "public class Answer { public static void main(String[] a) { System.out.println(42); } }",
		"nodejs": "console.log(42)",
	} {
		got := ranAs(f, object{"language": language, "code": code, "memory_limit_MB": 1024, "compile_timeout": 60})
		if !strings.HasPrefix(got, "Success") || !strings.Contains(got, `|Finished 0 "42\n"`) {
			t.Errorf("%s: %s", language, got)
		}
	}
	if got := ranAs(f, object{"language": "cpp", "code": "int main( {"}); !strings.HasPrefix(got, "Failed |Finished 1") || !strings.HasSuffix(got, "|null|map[]") {
		t.Error(got)
	}
}
