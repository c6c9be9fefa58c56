//go:build linux

package main

import (
	"bytes"
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/orchestrator"
	"github.com/rollfarm/rollfarm/tasks"
)

func TestRunRetriesFaultsAndSummarises(t *testing.T) {
	t.Parallel()
	p := newProject(t, 10)
	const large = 40 << 20
	first := p.start(script{Faults: map[int64]int64{2: 2, 4: 99}, Patches: map[int64]int{5: large, 6: 600 << 10}}).expect(1, "10/10 rollouts", "host closed")
	wantText(t, first.stdout.String(), "10: 9 scored, 1 error", "5 passed, 4 failed", "0.5556", `fork failed\x1b[2J\nRollouts forged`, "scripted", p.out)
	if strings.ContainsAny(first.stdout.String()+first.stderr, "\x1b\r") {
		t.Error("control characters reached the output")
	}
	rows := p.rows(10)
	if row := rows[2]; row.Status != tasks.StatusScored || row.Attempt != 3 || row.Worker == "" || row.QueueMS < 0 {
		t.Errorf("after two faults: %+v", row)
	}
	if row := rows[4]; row.Status != tasks.StatusError || row.Reward != nil || row.Passed != nil || row.Attempt != 3 || row.TaskID != "one" || !strings.HasPrefix(row.Error, "fork failed") {
		t.Errorf("after three faults: %+v", row)
	}
	if !bytes.Equal(rows[5].Patch, randomBytes(large)) || !bytes.Equal(rows[6].Patch, randomBytes(600<<10)) {
		t.Error("a large patch did not survive")
	}

	source, _ := os.ReadFile(p.job)
	if kept, _ := os.ReadFile(filepath.Join(p.out, "_job.yaml")); !bytes.Equal(kept, source) {
		t.Errorf("_job.yaml holds %q", kept)
	}
	metrics, _ := os.ReadFile(filepath.Join(p.out, "_metrics.prom"))
	wantText(t, string(metrics), `rollfarm_rollouts_total{status="scored",verdict="passed"} 5`, "rollfarm_faults_total 5", `rollfarm_rows_total{status="scored"} 9`)
	if info, err := os.Stat(filepath.Join(p.out, stateName)); err != nil || info.Mode().Perm() != 0o700 || !isMissing(filepath.Join(p.out, stateName, "servers")) {
		t.Errorf("the state is not private, or not tidied:\n%s", p.listing())
	}

	before := p.listing()
	again := p.start(script{}, "--json").expect(1, "already finished")
	var summary orchestrator.Summary
	p.must(json.Unmarshal(again.stdout.Bytes(), &summary))
	if summary.Rows != 10 || summary.Statuses["error"] != 1 || *summary.MeanReward != 5.0/9 || summary.JobID != rows[0].JobID {
		t.Errorf("summary: %s", &again.stdout)
	}
	if strings.Contains(again.stderr, "host opened") || p.listing() != before {
		t.Error("a finished job started or changed something")
	}
}

func TestRunRefusesAndTouchesNothing(t *testing.T) {
	t.Parallel()
	p := newProject(t, 4)
	root := filepath.Dir(p.out)
	p.start(script{NoHost: true}).expect(1, "no runtime works")
	p.start(script{}, "--concurrency", "0").expect(2, "--concurrency")
	p.start(script{}, "--concurency", "1").expect(2, "--help")
	p.start(script{}, "--metrics", "no-port").expect(2, "--metrics")
	p.start(script{}, "--out", p.job).expect(2, "not a directory")
	p.must(os.WriteFile(p.job, []byte("taks: []\n"), 0o644))
	p.start(script{}).expect(2, "job.yaml:1")
	if !isMissing(root) {
		t.Fatalf("a run that never began left %s", root)
	}

	p.writeJob(4)
	refused := func(why string) {
		t.Helper()
		before := p.listing()
		p.start(script{}).expect(2, why)
		if after := p.listing(); after != before {
			t.Errorf("the folder changed from\n%sto\n%s", before, after)
		}
	}
	p.must(os.MkdirAll(p.out, 0o755))
	for name, why := range map[string]string{"notes.txt": "not empty", "_job.yaml": "not empty", "part-0.parquet": "not empty", "part-0000000000-0000.parquet": "not a readable part"} {
		p.must(os.WriteFile(filepath.Join(p.out, name), []byte("mine"), 0o644))
		refused(why)
		p.must(os.Remove(filepath.Join(p.out, name)))
	}

	running := p.start(script{HangFrom: 2})
	running.await("hanging", 2)
	p.start(script{}).expect(2, "another rollfarm is running")
	running.signal(os.Interrupt).expect(1)
	p.writeJob(5)
	refused("different job")
	p.must(os.RemoveAll(filepath.Join(p.out, stateName)))
	refused("different job")

	p.writeJob(4)
	p.must(os.Link(p.parts()[0], filepath.Join(p.out, "part-0000000000-0077.parquet")))
	refused("copy of another part")
}

func TestRunPublishesAndServesMetricsWhileItRuns(t *testing.T) {
	t.Parallel()
	p := newProject(t, 30)
	c := p.start(script{HangFrom: 20}, "--metrics", "127.0.0.1:0", "--concurrency", "3")
	url := strings.TrimPrefix(c.await("Metrics are at ", 1), "Metrics are at ")
	c.await("hanging", 3)
	var metrics string
	eventually(t, "the rows in parts", func() bool {
		response, err := http.Get(url)
		p.must(err)
		body, err := io.ReadAll(response.Body)
		p.must(err)
		p.must(response.Body.Close())
		metrics = string(body)
		return strings.Contains(metrics, `rollfarm_rows_total{status="scored"} 20`)
	})
	p.rows(20)
	wantText(t, metrics, "rollfarm_slots 3", "rollfarm_slots_busy 3")
	for line := range strings.Lines(metrics) {
		if !strings.HasPrefix(line, "#") && !strings.HasPrefix(line, "rollfarm_") {
			t.Errorf("foreign metric: %s", line)
		}
	}
}

func TestProgressKeepsNoticesAboveTheBar(t *testing.T) {
	var screen bytes.Buffer
	p := &progress{out: &screen, width: func() int { return 60 }}
	stop := p.show(10, map[int64]tasks.Counts{0: {Rows: 5, Scored: 4, Passed: 1}})
	p.notice("building\x07")
	stop()
	p.notice("after")
	var visible []string
	for line := range strings.Lines(screen.String()) {
		frames := strings.Split(line, eraseLine)
		visible = append(visible, frames[len(frames)-1])
	}
	want := "building\\a\n[==========           ] 5/10 rollouts, 1 passed, 1 unscored\nafter\n"
	if got := strings.Join(visible, ""); got != want {
		t.Errorf("the screen shows\n%swant\n%s", got, want)
	}
}
