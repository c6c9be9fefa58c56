package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
)

func TestDeploymentFilesUseRealFlags(t *testing.T) {
	// A command is a YAML list, the rest of a line, or the value of a unit's variable.
	commands := regexp.MustCompile(`\[(serve|worker),([^\]]*)\]|rollfarm (serve|worker|token create) (.*)|(SERVE|WORKER)_FLAGS=(.*)`)
	help, checked := map[string]string{}, 0
	for _, pattern := range []string{"README.md", "systemd/*", "compose/*", "kubernetes/*", "monitoring/*"} {
		paths, _ := filepath.Glob("../deploy/" + pattern)
		for _, path := range paths {
			text, err := os.ReadFile(path)
			if err != nil {
				t.Fatal(err)
			}
			for _, match := range commands.FindAllStringSubmatch(string(text), -1) {
				command := match[1] + match[3] + strings.ToLower(match[5])
				if help[command] == "" {
					help[command] = expectExit(t, 0, append(strings.Fields(command), "--help")...)
				}
				for _, flag := range regexp.MustCompile(`--[\w-]+`).FindAllString(match[0], -1) {
					if checked++; !regexp.MustCompile(`(?m)^ +(-\w, )?` + flag + ` `).MatchString(help[command]) {
						t.Errorf("%s gives %s the flag %s, which it does not have", path, command, flag)
					}
				}
			}
		}
	}
	if len(help) != 3 || checked == 0 {
		t.Errorf("found %d commands with %d flags", len(help), checked)
	}
}
