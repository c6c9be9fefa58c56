package e2e

import (
	"crypto/x509"
	"encoding/json"
	"encoding/pem"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/rollfarm/rollfarm/scoring/stats"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// printed decodes what a command of the farm prints with --json.
func printed[T any](f *farm, status int, args ...string) (value T) {
	f.t.Helper()
	if err := json.Unmarshal([]byte(f.expect(status, append(args, "--json")...)), &value); err != nil {
		f.t.Fatal(err)
	}
	return value
}

// refusal runs a command that must end with status 2, and say why.
func (f *farm) refusal(why string, args ...string) {
	f.t.Helper()
	cmd, output := f.command(args...)
	if err := cmd.Run(); cmd.ProcessState.ExitCode() != 2 || !strings.Contains(output.String(), why) {
		f.t.Errorf("rollfarm %v: %v, want status 2 and %q:\n%s", args, err, why, output)
	}
}

func (f *farm) as(token string) *farm {
	other := *f
	other.token = token
	return &other
}

// writeCertificate returns the files of a certificate for 127.0.0.1, and of its key.
func writeCertificate(t *testing.T) (certificate, key string) {
	lender := httptest.NewTLSServer(nil)
	lender.Close()
	der, err := x509.MarshalPKCS8PrivateKey(lender.TLS.Certificates[0].PrivateKey)
	if err != nil {
		t.Fatal(err)
	}
	certificate, key = filepath.Join(t.TempDir(), "cert.pem"), filepath.Join(t.TempDir(), "key.pem")
	for path, block := range map[string]*pem.Block{certificate: {Type: "CERTIFICATE", Bytes: lender.Certificate().Raw}, key: {Type: "PRIVATE KEY", Bytes: der}} {
		if err := os.WriteFile(path, pem.EncodeToMemory(block), 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return certificate, key
}

func TestAFarmWithTokensAndTLS(t *testing.T) {
	certificate, key := writeCertificate(t)
	admin := startFarmWith(t, []string{"ROLLFARM_ADMIN_TOKEN=an-admin-token-for-a-test"}, "--listen", "127.0.0.1:0", "--tls-cert", certificate, "--tls-key", key)
	admin.refusal("--ca", "jobs")
	joining := []string{"worker", "--runtime", needRuntime(t, workertest.RuntimeName())}
	admin.refusal("--ca", joining...)
	t.Setenv("ROLLFARM_CA", certificate)
	admin.refusal("https://", append(joining, "--server", strings.TrimPrefix(admin.url, "https://"))...)
	admin.refusal("https://", "jobs", "--server", strings.TrimPrefix(admin.url, "https://"))
	admin.as("").refusal("ROLLFARM_TOKEN", "jobs")
	admin.as("wrong").refusal("does not know", "jobs")

	made := printed[struct{ ID, Token string }](admin, 0, "token", "create", "ann", "--quota", "2", "--expires", "1.5d")
	ann, bob := admin.as(made.Token), admin.as(admin.expect(0, "token", "create", "bob"))
	viewer, host := admin.as(admin.expect(0, "token", "create", "vi", "--role", "viewer")), admin.as(admin.expect(0, "token", "create", "host", "--role", "worker"))
	job := answersJob(t, 20)
	ann.refusal("role admin", "token", "create", "ann", "--role", "admin")
	viewer.refusal("role user", "submit", job)
	host.refusal("role viewer", "jobs")

	// With no worker yet, the job waits, and can be cancelled whole.
	id := ann.submit(job, "--key", "k")
	if again, others := ann.submit(job, "--key", "k"), bob.submit(job, "--key", "k"); again != id || others == id {
		t.Errorf("after %s, the same key gave %s, and %s to another user", id, again, others)
	}
	ann.refusal("another key", "submit", answersJob(t, 2), "--key", "k")
	for _, command := range []string{"jobs", "watch", "cancel", "retry", "results"} {
		bob.refusal("no job", command, id)
	}
	viewer.refusal("role user", "cancel", id)
	ann.refusal("not finished", "retry", id)
	if own, all := printed[[]jobStatus](ann, 0, "jobs"), printed[[]jobStatus](viewer, 0, "jobs"); len(own) != 1 || len(all) != 2 {
		t.Errorf("ann sees %v, and a viewer %v", own, all)
	}
	out := filepath.Join(t.TempDir(), "out")
	if report := printed[struct{ Finished bool }](ann, 0, "results", id, "--out", out); report.Finished {
		t.Error("a job that waits has finished")
	}
	if state := ann.expect(0, "cancel", id, "--wait"); state != id+" is cancelled" {
		t.Errorf("cancel printed %q", state)
	}
	if summary := ann.expect(1, "watch", id); !strings.Contains(summary, "20 cancelled") {
		t.Errorf("watch printed:\n%s", summary)
	}
	if ann.expect(0, "results", id, "--out", out); len(readRows(t, out)) != 20 {
		t.Errorf("the copy has %d rows", len(readRows(t, out)))
	}

	// The copy's cancelled rows then give way to scored ones.
	worker := host.startWorker(nil)
	if summary := printed[jobStatus](ann, 0, "retry", id, "--wait"); summary.Scored != 20 {
		t.Errorf("the retry ended with %+v", summary)
	}
	report := printed[stats.Report](viewer, 0, "results", id, "--out", out)
	wantEachOnce(t, readRows(t, out), 20)
	if cached := printed[stats.Report](ann, 0, "results", id); cached.MeanReward == nil || cached.MeanReward.Value != 0.5 || cached.Scored != report.Scored {
		t.Errorf("the reports are %+v and %+v", cached, report)
	}
	if rows := ann.expect(0, "results", id, "--format", "jsonl"); strings.Count(rows, "\n") != 19 {
		t.Errorf("the export is:\n%s", rows)
	}
	ann.refusal("empty folder", "results", id, "--out", filepath.Dir(job))
	if list := ann.expect(0, "workers"); !strings.Contains(list, "ready") {
		t.Errorf("the workers are:\n%s", list)
	}

	admin.expect(0, "token", "revoke", made.ID)
	ann.refusal("revoked", "jobs")
	list := admin.expect(0, "token", "list")
	audit, err := os.ReadFile(filepath.Join(admin.state, "audit.jsonl"))
	if err != nil || !strings.Contains(string(audit), `"action":"POST /v1/jobs/{id}/cancel","target":"`+id+`","outcome":"done"`) || strings.Count(list, "revoked") != 1 {
		t.Errorf("%v; the tokens are\n%s\nand the audit log is\n%s", err, list, audit)
	}
	for _, token := range []string{admin.token, ann.token, host.token} {
		for name, text := range contentsOf(admin.state) {
			if strings.Contains(text, token) {
				t.Errorf("%s holds a token", name)
			}
		}
		if strings.Contains(admin.output()+worker.output()+list, token) {
			t.Error("a log, or the list, holds a token")
		}
	}
}

func TestSubmitAndWatchOutlastLostAnswersAndARestart(t *testing.T) {
	f := startFarm(t)
	target, err := url.Parse(f.url)
	if err != nil {
		t.Fatal(err)
	}
	// The farm acts on the first of each change, but its answer never arrives.
	var seen sync.Map
	proxy := &httputil.ReverseProxy{
		Rewrite:      func(r *httputil.ProxyRequest) { r.SetURL(target) },
		ErrorHandler: func(http.ResponseWriter, *http.Request, error) { panic(http.ErrAbortHandler) },
		ModifyResponse: func(r *http.Response) error {
			if _, again := seen.LoadOrStore(r.Request.Method+r.Request.URL.Path, true); !again && r.Request.Method != http.MethodGet {
				return http.ErrAbortHandler
			}
			return nil
		},
	}
	lossy := httptest.NewServer(proxy)
	defer lossy.Close()
	id := f.submit(answersJob(t, 50), "--server", lossy.URL)
	if jobs := printed[[]jobStatus](f, 0, "jobs"); len(jobs) != 1 {
		t.Fatalf("the jobs are %+v", jobs)
	}
	f.expect(0, "cancel", id, "--wait", "--server", lossy.URL)
	f.expect(0, "retry", id, "--server", lossy.URL)

	cmd, _ := f.command("watch", id)
	watch := startDaemon(t, cmd.Env, cmd.Args...)
	watch.awaitLog(`Waiting: .*worker`)
	f.kill()
	watch.awaitLog(`Trying again`)
	f.start()
	f.startWorker(nil)
	await(t, "the job to finish", func() bool { return f.status(id).State == "finished" })
	if <-watch.ended; watch.cmd.ProcessState.ExitCode() != 0 || !strings.Contains(watch.output(), "0.5000 (25 of 50 passed)") {
		t.Errorf("watch ended with %v", watch.cmd.ProcessState)
	}
}
