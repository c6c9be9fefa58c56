package e2e

import (
	"os/exec"
	"slices"
	"strings"
	"testing"
)

const module = "github.com/rollfarm/rollfarm/"

func TestTheMacOSClientNeedsNoSandboxOrServer(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("needs the go command")
	}
	list := exec.Command("go", "list", "-deps", module+"cmd/rollfarm")
	list.Env = append(list.Environ(), "GOOS=darwin", "GOARCH=arm64")
	listing, err := list.Output()
	if err != nil {
		t.Fatal(err)
	}
	for name := range strings.Lines(string(listing)) {
		if strings.HasPrefix(name, module+"worker") || strings.HasPrefix(name, module+"orchestrator/embedded") {
			t.Errorf("it needs %s", name)
		}
	}
}

func TestImportRules(t *testing.T) {
	if _, err := exec.LookPath("go"); err != nil {
		t.Skip("needs the go command")
	}
	listing, err := exec.Command("go", "list", "-f", `{{.ImportPath}} {{join .Deps " "}}`, module+"...").Output()
	if err != nil {
		t.Fatal(err)
	}
	under := func(path, folder string) bool { return strings.HasPrefix(path+"/", folder+"/") }
	// After the first, these have the server only by way of it.
	embedding := []string{"orchestrator/embedded", "cmd/rollfarm", "bench/fleet", "bench/start/temporal"}
	checked := map[string]bool{}
	rules := []struct {
		from      string
		forbidden []string
		why       string
	}{
		{"tasks", []string{strings.TrimSuffix(module, "/")}, "the domain depends on nothing else of ours"},
		{"datasets", []string{module + "worker", module + "orchestrator", module + "scoring"}, "imports point toward tasks"},
		{"scoring", []string{module + "worker", module + "orchestrator"}, "a scorer sees a sandbox through its own interface"},
		{"internal", []string{module + "worker", module + "orchestrator"}, "both sides share it"},
		{"worker", []string{module + "orchestrator", "go.temporal.io"}, "only cmd joins the two sides"},
		{"orchestrator", []string{module + "worker"}, "only cmd joins the two sides"},
		{"cmd/rollfarm-guest", []string{"go.temporal.io", "github.com/nats-io", "github.com/parquet-go", "net/http"}, "the guest stays small"},
	}
	for line := range strings.Lines(string(listing)) {
		fields := strings.Fields(line)
		name := strings.TrimPrefix(fields[0], module)
		for _, dependency := range fields[1:] {
			if under(dependency, "go.temporal.io/server") && !slices.Contains(embedding, name) {
				t.Errorf("%s needs the Temporal server, which only orchestrator/embedded may import", name)
				break
			}
			for _, rule := range rules {
				for _, forbidden := range rule.forbidden {
					checked[rule.from] = checked[rule.from] || under(name, rule.from)
					if under(name, rule.from) && under(dependency, forbidden) {
						t.Errorf("%s needs %s, but %s", name, dependency, rule.why)
					}
				}
			}
		}
	}
	for _, rule := range rules {
		if !checked[rule.from] {
			t.Errorf("no package is under %s", rule.from)
		}
	}
}
