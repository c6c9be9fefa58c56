package deploy_test

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	natsserver "github.com/nats-io/nats-server/v2/server"
	apps "k8s.io/api/apps/v1"
	core "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/runtime/serializer"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func read(t *testing.T, path string) string {
	t.Helper()
	text, err := os.ReadFile(path)
	must(t, err)
	return string(text)
}

func glob(t *testing.T, pattern string) []string {
	t.Helper()
	paths, _ := filepath.Glob(pattern)
	if len(paths) == 0 {
		t.Fatalf("no file matches %s", pattern)
	}
	return paths
}

// validate runs a tool that must succeed, and returns what it printed.
func validate(t *testing.T, tool string, args ...string) string {
	t.Helper()
	for _, path := range []string{"../.tools/" + tool, "../.tools/compose/bin/" + tool, tool} {
		if _, err := exec.LookPath(path); err == nil {
			output, err := exec.CommandContext(t.Context(), path, args...).CombinedOutput()
			if err != nil {
				t.Fatalf("%s %v: %v\n%s", tool, args, err, output)
			}
			return string(output)
		}
	}
	t.Skipf("needs %s; `make check-deploy` installs promtool and docker-compose", tool)
	return ""
}

func TestSystemdUnits(t *testing.T) {
	// The program must exist, so the copies name one that does.
	dir := t.TempDir()
	for _, unit := range glob(t, "systemd/*.service") {
		text := strings.ReplaceAll(read(t, unit), "ExecStart=rollfarm ", "ExecStart=true ")
		must(t, os.WriteFile(filepath.Join(dir, filepath.Base(unit)), []byte(text), 0o644))
	}
	// An unknown key is only a warning.
	if output := validate(t, "systemd-analyze", append([]string{"verify"}, glob(t, dir+"/*")...)...); strings.Contains(output, "rollfarm") {
		t.Error(output)
	}
}

func TestCompose(t *testing.T) {
	for _, name := range []string{"ROLLFARM_ADMIN_TOKEN", "S3_SECRET", "POSTGRES_PASSWORD"} {
		t.Setenv(name, "secret")
	}
	validate(t, "docker-compose", "-f", "compose/compose.yaml", "config", "--quiet")
	var cluster struct {
		Services map[string]struct {
			Command     []string
			Environment map[string]string
			Ports       []struct{ Published string }
			Volumes     []struct{ Source string }
		}
	}
	must(t, json.Unmarshal([]byte(validate(t, "docker-compose", "-f", "compose/compose.yaml", "-f", "compose/cluster.yaml", "config", "--format", "json")), &cluster))
	first, second := cluster.Services["server"], cluster.Services["server-2"]
	if fmt.Sprint(first.Command, first.Environment) != fmt.Sprint(second.Command, second.Environment) ||
		len(second.Ports) != 1 || second.Ports[0] == first.Ports[0] || len(second.Volumes) != 1 || second.Volumes[0] == first.Volumes[0] {
		t.Errorf("the servers must differ in their port and volume alone:\n%+v\n%+v", first, second)
	}
}

func TestNATSConfiguration(t *testing.T) {
	t.Setenv("NODE", "nats-1")
	options, err := natsserver.ProcessConfigFile("compose/nats.conf")
	if must(t, err); options.ServerName != "nats-1" || !options.JetStream || len(options.Routes) != 3 {
		t.Errorf("name %q, JetStream %v, routes %v", options.ServerName, options.JetStream, options.Routes)
	}
}

func TestDockerfile(t *testing.T) {
	parsed, err := parser.Parse(strings.NewReader(read(t, "Dockerfile")))
	must(t, err)
	stages, _, err := instructions.Parse(parsed.AST, nil)
	must(t, err)
	if version := regexp.MustCompile(`(?m)^go (\d+\.\d+)`).FindStringSubmatch(read(t, "../go.mod"))[1]; !strings.HasPrefix(stages[0].BaseName, "golang:"+version+"-") {
		t.Errorf("it builds with %s, and go.mod asks for %s", stages[0].BaseName, version)
	}
	for _, stage := range stages {
		for _, command := range stage.Commands {
			if c, ok := command.(*instructions.CopyCommand); ok && c.From == "" {
				for _, source := range c.SourcePaths {
					glob(t, "../"+source)
				}
			}
		}
	}
}

func TestKubernetes(t *testing.T) {
	scheme := runtime.NewScheme()
	must(t, errors.Join(core.AddToScheme(scheme), apps.AddToScheme(scheme)))
	decoder := serializer.NewCodecFactory(scheme, serializer.EnableStrict).UniversalDeserializer()
	for _, path := range glob(t, "kubernetes/*.yaml") {
		for document := range strings.SplitSeq(read(t, path), "\n---\n") {
			if _, _, err := decoder.Decode([]byte(document), nil, nil); err != nil {
				t.Errorf("%s: %v", path, err)
			}
		}
	}
}

func TestWorkersHaveAPlaceForRegistryLogins(t *testing.T) {
	if !strings.Contains(read(t, "systemd/rollfarm-worker.service"), "\nEnvironment=DOCKER_CONFIG=/etc/rollfarm/") {
		t.Error("the unit names no DOCKER_CONFIG, and a service has no home to find one in")
	}
	var worker apps.DaemonSet
	decoder := serializer.NewCodecFactory(runtime.NewScheme()).UniversalDeserializer()
	_, _, err := decoder.Decode([]byte(read(t, "kubernetes/worker.yaml")), nil, &worker)
	must(t, err)
	pod := worker.Spec.Template.Spec
	var found, mounted []string
	for _, variable := range pod.Containers[0].Env {
		if variable.Name == "DOCKER_CONFIG" {
			found = append(found, variable.Value+"/config.json")
		}
	}
	for _, volume := range pod.Volumes {
		for _, mount := range pod.Containers[0].VolumeMounts {
			if s := volume.Secret; mount.Name == volume.Name && s != nil && s.Optional != nil && *s.Optional &&
				s.Items[0].Key == core.DockerConfigJsonKey {
				mounted = append(mounted, mount.MountPath+"/"+s.Items[0].Path)
			}
		}
	}
	if len(found) != 1 || !slices.Equal(found, mounted) {
		t.Errorf("the worker looks for logins in %v, and an optional secret is at %v", found, mounted)
	}
}

func TestAlerts(t *testing.T) {
	validate(t, "promtool", "check", "config", "--syntax-only", "monitoring/prometheus.yml")
	validate(t, "promtool", "check", "rules", "monitoring/alerts.yml")
	validate(t, "promtool", "test", "rules", "monitoring/alerts_test.yml")
	for _, alert := range regexp.MustCompile(`alert: (\w+)`).FindAllStringSubmatch(read(t, "monitoring/alerts.yml"), -1) {
		if !strings.Contains(read(t, "monitoring/alerts_test.yml"), `"`+alert[1]+`"`) {
			t.Errorf("no test raises %s", alert[1])
		}
	}
}

func TestDashboardQueries(t *testing.T) {
	var dashboard struct {
		Panels []struct{ Targets []struct{ Expr string } }
	}
	must(t, json.Unmarshal([]byte(read(t, "monitoring/dashboard.json")), &dashboard))
	rules, count := bytes.NewBufferString("groups:\n- name: dashboard\n  rules:\n"), 0
	for _, panel := range dashboard.Panels {
		for _, target := range panel.Targets {
			count++
			fmt.Fprintf(rules, "  - {record: query%d, expr: %q}\n", count, strings.ReplaceAll(target.Expr, "$__rate_interval", "1m"))
		}
	}
	path := filepath.Join(t.TempDir(), "queries.yml")
	must(t, os.WriteFile(path, rules.Bytes(), 0o644))
	if validate(t, "promtool", "check", "rules", path); count == 0 {
		t.Error("the dashboard has no queries")
	}
}

// The flags are checked against the built program, in e2e.
func TestMetricsAndVariablesExist(t *testing.T) {
	// The client library names this one, after our namespace.
	source := bytes.NewBufferString(`"rollfarm_process_resident_memory_bytes"`)
	for _, root := range []string{"../cmd", "../internal", "../orchestrator", "../tasks", "../worker"} {
		must(t, filepath.WalkDir(root, func(path string, _ fs.DirEntry, err error) error {
			if err == nil && strings.HasSuffix(path, ".go") && !strings.HasSuffix(path, "_test.go") {
				source.WriteString(read(t, path))
			}
			return err
		}))
	}
	// Each match is a name that the source must have in quotes: a metric, a variable, a label or its value.
	names := regexp.MustCompile(`\b(rollfarm_\w+?)(?:_bucket)?\b|\b(ROLLFARM_\w+)|\b(?:state|status)=\\?"(\w+)|\{\{(status|state|verdict|phase|kind|cause|code)\}\}`)
	count := 0
	for _, pattern := range []string{"README.md", "Dockerfile", "systemd/*", "compose/*", "kubernetes/*", "monitoring/*"} {
		for _, path := range glob(t, pattern) {
			for _, match := range names.FindAllStringSubmatch(read(t, path), -1) {
				name := strings.Join(match[1:], "")
				if count++; !bytes.Contains(source.Bytes(), []byte(`"`+name+`"`)) {
					t.Errorf("%s uses %s, which the program does not have", path, name)
				}
			}
		}
	}
	if count == 0 {
		t.Error("the files use no name")
	}
}
