package e2e

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/chromedp/chromedp"
	"github.com/chromedp/chromedp/kb"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
	mt "github.com/rollfarm/rollfarm/worker/model/modeltest"
)

// markup would add elements, run a script and fetch an image, if a page took it for HTML.
const markup = `</script><!--<script><img src=/x onerror="document.title='run'"><b id=planted>{{script}}`

// unseen has an escape, a carriage return and an override of direction.
const unseen, unseenShown = "\x1b[2Ja\rb\u202ec", "‹ESC›[2Ja‹CR›b‹U+202E›c"

func (b *tab) seesOnlyText(texts ...string) {
	b.t.Helper()
	b.sees(texts...)
	b.has(0, "img, #planted, main script")
	b.until(`!/[\u202e\x1b\r]/.test(document.querySelector('main').outerHTML + document.title)`)
}

func TestDashboardOfAFarm(t *testing.T) {
	f := startFarmWith(t, []string{"ROLLFARM_ADMIN_TOKEN=rf_dashboard-test-admin"})
	b := openTab(t, f.url+"/", "status of 401", "status of 404", "status of 503", "net::ERR_CONNECTION_")
	ann, viewer := f.expect(0, "token", "create", "ann"), f.expect(0, "token", "create", "vic", "--role", "viewer")
	model := mt.Start(t, func(mt.Request) http.HandlerFunc { return mt.Say(markup + unseen + "\n#### 4") })
	job := func(name string, second int) string {
		return writeJob(t, fmt.Sprintf("name: %s\nrollouts: 4\nagent: {model: {url: %q, name: m}}\ntasks:\n"+
			"- {id: %q, prompt: 2+2, score: {type: answer, expected: '4'}}\n- {id: other, prompt: Guess, score: {type: answer, expected: '%d'}}\n", name, model.URL, markup, second))
	}

	b.do(chromedp.Navigate(f.url))
	b.signIn("rf_unknown")
	b.sees("ask an admin")
	b.picture("sign-in")
	b.signIn(ann)
	b.sees("No jobs yet", "ann (user)")
	b.click("#to-workers")
	b.sees("No workers")
	b.click("#to-jobs")
	admins, id := f.submit(job("after", 4)), f.submit(job("before", 5), "--token", ann)
	b.until("document.querySelector('.reason')?.innerText.includes('worker')")
	b.has(1, "tbody tr")
	b.visit("/jobs/" + admins)
	b.sees("Not found")

	// A viewer sees every job, and can change none.
	b.click("#sign-out")
	b.signIn(viewer)
	b.sees("after", "waiting", "No results yet")
	b.has(0, "main button")
	b.click("#to-jobs")
	b.has(2, "tbody tr")
	b.picture("jobs")
	b.click("#sign-out")
	b.signIn(f.token)

	b.visit("/jobs/" + id)
	b.eval("window.confirm = () => true")
	b.click("#cancel")
	b.sees("Retry 8 unscored")
	b.has(8, ".cell.idle")
	f.startWorker(nil, "--allow-private", "127.0.0.1", "--name", "rack-1", "--concurrency", "3")
	b.click("#retry")
	b.sees("finished", "4 of 8 scored")
	b.has(4, ".cell.good")
	b.has(0, ".cell.idle, #retry, #cancel")
	b.has(3, "svg.chart")
	b.seesOnlyText(markup, "0.500")
	b.picture("job")

	b.choose("#verdict", "failed")
	b.has(4, ".cell")
	b.do(chromedp.Reload()) // the address holds the filter
	b.sees("1 task, with 4 rollouts")
	b.choose("#flag", "any")
	b.sees("No rollout matches")
	b.click(".empty a")
	b.has(8, ".cell")
	b.eval("document.querySelector('.cell').focus()")
	b.do(chromedp.KeyEvent(kb.ArrowDown + kb.ArrowRight + kb.ArrowRight + kb.ArrowUp + "\r"))
	b.seesOnlyText("sample 2", markup+unseenShown)
	b.click("#tab-transcript")
	b.seesOnlyText("assistant", "2+2", markup+unseenShown)
	b.picture("transcript")
	b.click("#tab-trace")
	b.sees("No trace")

	b.visit("/compare?a=" + id)
	b.choose("#b", admins)
	b.sees("+0.500", "Better in B: 1 task", "Worse in B: 0 tasks", "flipped")
	b.picture("compare")
	b.click("#to-workers")
	b.sees("rack-1", "0 of 3 in use")
	b.picture("workers")

	out := filepath.Join(t.TempDir(), "farm.html")
	f.expect(0, "report", id, "--out", out)
	if page, _ := os.ReadFile(out); !strings.Contains(string(page), `"name":"before"`) || strings.Contains(string(page), f.state) {
		t.Error("the report of a farm's job lacks its name, or has its folder")
	}
	f.kill()
	b.sees("The farm does not answer", "rack-1")
}

// writeTracedRows makes a job's folder of 60 tasks with 50 samples each. Rollout 101 has a bit of everything.
func writeTracedRows(t *testing.T) string {
	rows := make([]tasks.Result, 3000)
	for i := range rows {
		reward := float64(i*i%7%3) / 2
		rows[i] = tasks.Result{
			JobID: "job", RolloutID: fmt.Sprint("job-", i), TaskID: fmt.Sprint("task/", i/50), Sample: int64(i % 50), StartedAt: time.UnixMilli(int64(1e12 + i*i)),
			Status: tasks.StatusScored, Reward: &reward, Passed: new(reward == 1), Verdict: map[bool]string{true: "passed", false: "failed"}[reward == 1],
		}
	}
	row := &rows[101]
	row.Completion, row.Flags, row.ForkMS, row.AgentMS, row.ScoreMS = markup+unseen, []string{tasks.FlagRefusedEgress}, 4, 90, 30
	row.Tests = []tasks.Test{{Name: "test_sum", Status: "passed"}, {Name: markup, Status: "failed", Message: unseen}}
	row.Trace = &tasks.Trace{
		Processes: []tasks.TraceProcess{
			{ID: 1, Argv: []string{"sh", "-c", "make all"}, StartMS: 5, EndMS: new(90.0), Exit: new(int64(0))},
			{ID: 2, Parent: 1, Argv: []string{"echo", "<b id=planted>" + unseen}, StartMS: 20, EndMS: new(40.0), Exit: new(int64(3))},
		},
		Files:    []tasks.TraceFile{{Path: "/workspace/" + unseen, Change: tasks.FileChanged, Size: 90, Diff: "--- a\n+++ b\n@@ -1,2 +1,2 @@\n same\n-old\n+" + markup + "\n"}},
		Requests: []tasks.TraceRequest{{TimeMS: 50, Method: "GET", URL: "http://refused.invalid/answers", Status: 403}},
	}
	dir := store.Dir(t.TempDir())
	err := dir.Create(t.Context(), "part-0.parquet", func(w io.Writer) (err error) {
		part := datasets.NewPartWriter(w, nil)
		for _, row := range rows {
			err = errors.Join(err, part.Write(row))
		}
		return errors.Join(err, part.Close())
	})
	for _, table := range datasets.Tables {
		err = errors.Join(err, dir.Sub(table.Folder()).Create(t.Context(), "part-0.parquet", func(w io.Writer) error { return table.Write(w, nil, rows) }))
	}
	if err != nil {
		t.Fatal(err)
	}
	return string(dir)
}

func TestDashboardAsAReport(t *testing.T) {
	dir := writeTracedRows(t)
	expectExit(t, 2, "report", t.TempDir())
	expectExit(t, 2, "report", dir, "--out", filepath.Join(dir, "report.html"))
	expectExit(t, 2, "report", dir, "--out", filepath.Join(dir, "_traces", "part-0.parquet"))
	file := filepath.Join(dir, "_report.html")
	if output := expectExit(t, 0, "report", dir); !strings.Contains(output, file) || !strings.Contains(output, "2000 can be opened") {
		t.Errorf("report printed %s", output)
	}

	b := openTab(t, "file://"+file)
	b.do(chromedp.Navigate("file://" + file))
	b.sees("all 3,000 rollouts", "2,000 can be opened", "1 to 50 of 60 tasks")
	b.has(3, "svg.chart")
	b.has(0, "button")
	b.picture("report")
	b.click("#next")
	b.has(500, ".cell")
	b.click(".cell.lacking")
	b.sees("This report leaves out rollout")
	b.click(".empty a")
	b.choose("#flag", tasks.FlagRefusedEgress)
	b.has(1, ".cell")
	b.click(".cell.flagged")
	b.seesOnlyText("task/2", "sample 1", tasks.FlagRefusedEgress, markup+unseenShown)
	for name, texts := range map[string][]string{
		"tests":    {"test_sum", markup, unseenShown},
		"timeline": {"Grader", "0 to 124 ms", "sh -c 'make all'"},
		"trace":    {"Network requests", "<b id=planted>" + unseenShown, "GET http://refused.invalid/answers"},
		"details":  {"job-101"},
		"files":    {"/workspace/" + unseenShown, "+" + markup},
	} {
		b.click("#tab-" + name)
		b.seesOnlyText(texts...)
		b.picture(name)
	}
	b.click("#tab-files")
	b.has(2, ".added, .removed")
	b.click("#back")
	b.sees("1 task, with 1 rollout")
}
