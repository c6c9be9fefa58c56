package datasets

import (
	"cmp"
	"errors"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/tasks"
)

const harborOffline = "environment: {network: none}\n"

// compileHarbor reads one task. files add to a small one; "" removes a file, and "-> x" is a link.
func compileHarbor(t *testing.T, job, config string, files map[string]string) (*tasks.Task, error) {
	t.Helper()
	dir := t.TempDir()
	all := map[string]string{
		"../../job.yaml": "tasks: {from: set}\nagent: oracle\n" + job, "task.toml": config + "\n",
		"instruction.md": "<!-- a canary -->\n\nDo it.\n", "environment/Dockerfile": "FROM scratch\n",
		"tests/test.sh": "#!/bin/sh\n", "solution/solve.sh": "true\n",
	}
	maps.Copy(all, files)
	for name, text := range all {
		path := filepath.Join(dir, "set/one", name)
		err := os.MkdirAll(filepath.Dir(path), 0o755)
		if target, isLink := strings.CutPrefix(text, "-> "); isLink {
			err = os.Symlink(target, path)
		} else if text != "" {
			err = os.WriteFile(path, []byte(text), 0o644)
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	blobs := home.Dir(t.TempDir()).Blobs()
	compiled, err := Compile(t.Context(), filepath.Join(dir, "job.yaml"), blobs)
	if err != nil {
		return nil, err
	}
	if _, err := plan.Check(t.Context(), blobs, compiled.Digest); err != nil {
		t.Fatal(err)
	}
	rollout, err := plan.NewReader(blobs).Rollout(t.Context(), compiled.Digest, "", 0)
	return rollout.Task, err
}

func harborFacts(t *testing.T, gotAndWant ...any) {
	t.Helper()
	for i := 0; i < len(gotAndWant); i += 2 {
		if !reflect.DeepEqual(gotAndWant[i], gotAndWant[i+1]) {
			t.Errorf("fact %d is %#v, want %#v", i/2, gotAndWant[i], gotAndWant[i+1])
		}
	}
}

func TestHarborTask(t *testing.T) {
	t.Setenv("HOST_KEY", "secret")
	task, err := compileHarbor(t, "environment: {env: {GIVEN: job}}\n", `version = "1.0"
artifacts = ["/app/a", {source = "/app/b", exclude = ["*.tmp"]}]
[metadata]
difficulty = "easy"
[agent]
timeout_sec = 90
user = 1000
[verifier]
timeout_sec = 30.5
user = "root"
env = {A = "${HOST_KEY:-default}", B = "${GIVEN}"}
[environment]
docker_image = "example/image:1"
cpus = "2"
memory = "1.5G"
storage_mb = 10_240
gpus = 0
allow_internet = false
unknown = 1
healthcheck = {command = "true", retries = 5}`, map[string]string{"environment/Dockerfile": "", "environment/data.txt": "x"})
	if err != nil {
		t.Fatal(err)
	}
	s, limits := task.Score, task.Environment.Limits
	harborFacts(t, task.ID, "one", task.Prompt, "Do it.\n", task.Metadata, `{"difficulty":"easy"}`,
		task.Agent, tasks.AgentTerms{User: "1000", WallTime: 90 * time.Second, Artifacts: []string{"/app/a", "/app/b", "/logs/artifacts"}},
		task.Solution, "bash /solution/solve.sh", task.SolutionFiles[0].Path, "/solution/solve.sh", task.Files[0].Path, "data.txt",
		task.Environment.Image.Ref, "example/image:1", limits.CPUs, 2.0, limits.Memory, int64(1536<<20), limits.Disk, int64(10<<30),
		task.Healthcheck, &tasks.Healthcheck{Command: "true", Retries: 5},
		s.Run, "/tests/test.sh", s.Files[0].Mode, uint32(0o755), s.Sandbox, tasks.SandboxSame, s.Logs, true, s.User, "root",
		s.WallTime, 30500*time.Millisecond, s.Env, map[string]string{"A": "default", "B": "job"})
}

func TestHarborStepsAndSeparateVerifiers(t *testing.T) {
	task, err := compileHarbor(t, harborOffline, `multi_step_reward_strategy = "final"
artifacts = ["/app/out"]
[verifier]
timeout_sec = 20
[[steps]]
name = "a"
min_reward = 0.5
[[steps]]
name = "b"
[steps.verifier.environment]
memory_mb = 256`, map[string]string{
		"steps/a/instruction.md": "A", "steps/a/workdir/setup.sh": "true", "steps/a/tests/more.py": "x",
		"steps/b/instruction.md": "B", "steps/b/tests/Dockerfile": "FROM scratch\nCOPY . /tests\n",
	})
	if err != nil {
		t.Fatal(err)
	}
	a, b := task.Steps[0], task.Steps[1]
	harborFacts(t, task.StepReward, tasks.StepsFinal, a.Prompt, "A", a.Setup, "bash ./setup.sh", a.MinReward, map[string]float64{"reward": 0.5},
		len(a.Score.Files), 2, a.Score.WallTime, 20*time.Second, a.Score.Environment == nil, true,
		b.Score.Environment.Limits.Memory, int64(256<<20), b.Score.Environment.Image.Dockerfile, "FROM scratch\nCOPY . /tests\n",
		len(b.Score.Files), 0, b.Score.Paths, []string{"/app/out"})
}

func TestHarborNetwork(t *testing.T) {
	const all, listed = `environment: {network: {allow: ["*"]}}` + "\n", "[environment]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['a.example']"
	for _, c := range []struct{ job, config, agent, verifier string }{
		{all, "", "*", "*"},
		{harborOffline, "", "", ""},
		{harborOffline + "score: {network: {allow: [b.example]}}", "", "", "b.example"},
		{all, listed, "a.example", "a.example"},
		{harborOffline, listed, "", ""},
		{all, "[agent]\nnetwork_mode = 'no-network'", "", "*"},
		{"", "[environment]\nnetwork_mode = 'no-network'\nallow_internet = true", "", ""},
		{"overrides:\n  " + all, "[environment]\nallow_internet = false", "*", "*"},
	} {
		task, err := compileHarbor(t, c.job, c.config, nil)
		if err != nil {
			t.Errorf("%+v: %v", c, err)
		} else if agent, verifier := strings.Join(task.Environment.Network.Allow, ","), strings.Join(task.Score.Network.Allow, ","); agent != c.agent || verifier != c.verifier {
			t.Errorf("%+v: got %q and %q", c, agent, verifier)
		}
	}
}

func TestHarborRefusals(t *testing.T) {
	t.Setenv("HOST_KEY", "secret")
	for _, c := range []struct{ job, config, file, text, want string }{
		{job: "\n", want: `wants the public network.*environment: {network: {allow: \["\*"\]}}.*network: none`},
		{job: "environment: {network: {allow: [b.example]}}", config: "[verifier]\nnetwork_mode = 'allowlist'\nallowed_hosts = ['a.example']", want: `verifier wants a.example.*\["b.example", "a.example"\]`},
		{config: "[environment]\ngpus = 1", want: "environment.gpus: GPUs are not supported"},
		{config: "[environment]\ntpu = {type = 'v4'}", want: "TPUs"},
		{config: "[environment]\nos = 'Windows'", want: "Windows"},
		{config: "[[environment.mcp_servers]]\nname = 'x'", want: "MCP servers"},
		{config: "artifacts = [{source = '/a', service = 'db'}]", want: "Compose services"},
		{config: "[verifier]\nenv = {K = '${HOST_KEY}'}", want: "HOST_KEY} is never taken from this host"},
		{config: "[environment]\nmemory = '2G'\nmemory_mb = 1", want: "disagrees"},
		{config: "[environment]\ncpus = -1", want: `task.toml:2:.*not a number`},
		{config: "[environment]\ncpus = 5000", want: "not a number of CPUs"},
		{config: "[environment]\ndocker_image = 'a b'", want: "not an image reference"},
		{config: "[agent]\nuser = 'a b'", want: "not a user"},
		{config: "[agent]\n[agent", want: `task.toml:2:`},
		{config: "[verifier]\nenvironment_mode = 'shared'\n[verifier.environment]\ncpus = 1", want: "remove one of the two"},
		{config: "[[steps]]\nname = '../x'", want: "cannot name a step"},
		{file: "environment/docker-compose.yaml", text: "services:", want: "Docker Compose is not supported"},
		{file: "environment/Dockerfile", want: "no image"},
		{file: "tests/test.sh", want: "tests/test.sh: it is missing"},
		{file: "solution/solve.sh", want: "oracle"},
		{file: "instruction.md", text: "-> ../../job.yaml", want: "leads out of the task"},
	} {
		_, err := compileHarbor(t, cmp.Or(c.job, harborOffline), c.config, map[string]string{cmp.Or(c.file, "other"): c.text})
		if !errors.As(err, new(*tasks.InputError)) || !regexp.MustCompile(c.want).MatchString(err.Error()) {
			t.Errorf("%+v: got %v", c, err)
		}
	}
}

func TestHarborItselfLoadsTheExampleAsWeDo(t *testing.T) {
	python := filepath.Join(cmp.Or(os.Getenv("ROLLFARM_TEST_PEERS"), "../.tools/peers"), "bin/python")
	if exec.Command(python, "-c", "import importlib.metadata as m; m.version('harbor')").Run() != nil {
		t.Skip("needs harbor in the venv that ROLLFARM_TEST_PEERS names (by default .tools/peers)")
	}
	theirs, err := exec.Command(python, "-c", `import sys
from harbor.models.task.task import Task
assert Task.is_valid_dir(sys.argv[1])
t = Task(sys.argv[1])
print(t.instruction, f"{t.config.agent.timeout_sec:.0f}s {t.config.verifier.timeout_sec:.0f}s", end="")`, "../examples/harbor/tasks/greeter").Output()
	if err != nil {
		t.Fatalf("Harbor refuses the example: %v", err)
	}
	blobs := home.Dir(t.TempDir()).Blobs()
	compiled, err := Compile(t.Context(), "../examples/harbor/job.yaml", blobs)
	if err != nil {
		t.Fatal(err)
	}
	r, err := plan.NewReader(blobs).Rollout(t.Context(), compiled.Digest, "", 0)
	if err != nil {
		t.Fatal(err)
	}
	harborFacts(t, r.Task.Prompt+" "+r.Task.Agent.WallTime.String()+" "+r.Task.Score.WallTime.String(), string(theirs))
}
