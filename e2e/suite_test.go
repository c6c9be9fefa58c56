package e2e

import (
	"net/http"
	"strings"
	"testing"
)

func TestGradingInTheAgentsSandbox(t *testing.T) {
	packages := packageServer(t).Listener.Addr().String()
	graders := serve(t, func(http.ResponseWriter, *http.Request) {}).Listener.Addr().String()
	_, port, _ := strings.Cut(graders, ":")
	job := writeJob(t, strings.NewReplacer("PACKAGES", packages, "GRADERS", graders, "PORT", port).Replace(`
environment:
  network: {allow: ["PACKAGES"]}
agent: {command: sh $ROLLFARM_PROMPT_FILE}
score: {type: script, sandbox: same, network: {allow: ["GRADERS"]}}
tasks:
  - id: installs
    prompt: |
      pip install -q --isolated --disable-pip-version-check --index-url http://PACKAGES/simple greeting
      rm -f /etc/apt/sources.list.d/*; echo 'deb [trusted=yes] http://PACKAGES ./' > /etc/apt/sources.list
      apt-get -qq update && apt-get -qq install greeting
      python3 -m http.server -b 127.0.0.1 8123 -d / > /dev/null 2>&1 &
      until /get http://127.0.0.1:8123/ > /dev/null 2>&1; do sleep 0.05; done
      /get http://GRADERS/ && touch /reached
    files: &get {/get: "#!/usr/bin/python3 -S\nimport sys, urllib.request as r\nprint(r.urlopen(sys.argv[1]).read())"}
    score:
      type: suite
      files:
        /tests/test_it.py: |
          import os, pytest
          from urllib.request import urlopen
          def test_pip(): import greeting
          def test_apt_and_the_daemon(): assert b"apt" in urlopen("http://127.0.0.1:8123/greeting").read()
          def test_own_network(): assert urlopen("http://GRADERS/") and not os.path.exists("/reached")
          def test_not_the_agents_network(): pytest.raises(OSError, urlopen, "http://PACKAGES/Packages")
          def test_hidden(): pytest.raises(OSError, urlopen, "http://127.0.0.1:8123/tests/test_it.py")
      sandbox: same
      network: {allow: ["GRADERS"]}
  - id: takes the grader's port
    prompt: python3 -m http.server -b 127.0.0.1 PORT > /dev/null 2>&1 & sleep 0.5
    files: *get
    score: {run: "/get http://GRADERS/ | grep -q Directory"}
`))
	rows, _ := runJob(t, "namespace", job)
	want := map[string]string{"installs": "scored passed", "takes the grader's port": "scored failed"}
	for _, row := range rows {
		expectRow(t, row, want[row.TaskID], "")
		if row.TaskID == "installs" && len(row.Tests) != 5 {
			t.Errorf("the tests are %v", row.Tests)
		}
	}
	if len(rows) != len(want) {
		t.Errorf("there are %d rows", len(rows))
	}
}
