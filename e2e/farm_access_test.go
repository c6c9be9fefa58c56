package e2e

import (
	"context"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rollfarm/rollfarm/orchestrator/api"
)

const operatorUID, strangerUID = 54320, 54321

// statusAs makes a request on a socket that belongs to another account.
func (f *farm) statusAs(uid int, token, route string) int {
	f.t.Helper()
	dialer := net.Dialer{ControlContext: func(_ context.Context, _, _ string, raw syscall.RawConn) (err error) {
		_ = raw.Control(func(fd uintptr) { err = syscall.Fchown(int(fd), uid, -1) })
		return err
	}}
	method, path, _ := strings.Cut(route, " ")
	request, _ := http.NewRequestWithContext(f.t.Context(), method, f.url+path, nil)
	if token != "" {
		request.Header.Set("Authorization", "Bearer "+token)
	}
	response, err := (&http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		f.t.Fatal(err)
	}
	_ = response.Body.Close()
	return response.StatusCode
}

// startFarmAs starts a server under an account that is not root. Its command follows the wrapper's words.
func startFarmAs(t *testing.T, uid int, wrapper ...string) *farm {
	if os.Geteuid() != 0 {
		t.Skip("needs root, to act as several accounts")
	}
	dir := sharedTempDir(t)
	cmd, _ := rollfarm(t)
	id, env := fmt.Sprint(uid), append(cmd.Env, "ROLLFARM_HOME="+dir, "USER=operator")
	shellIn(t, dir, `cp "$1" .; chown "$2" .`, cmd.Path, id)
	argv := append([]string{"setpriv", "--reuid", id, "--regid", id, "--clear-groups"}, wrapper...)
	argv = append(argv, dir+"/rollfarm", "serve", "--no-worker", "--listen", freeAddress(t))
	f := &farm{daemon: startDaemon(t, env, argv...), state: dir + "/server"}
	f.url = f.awaitLog(`listening url=(\S+)`)
	return f
}

func TestWithoutATokenOnlyTheServersAccountAndRootGetIn(t *testing.T) {
	t.Parallel()
	f := startFarmAs(t, operatorUID)
	for _, route := range []string{"GET /v1/tokens", "GET /v1/jobs", "GET /metrics", "GET /v1/workers"} {
		for uid, want := range map[int]int{0: 200, operatorUID: 200, strangerUID: 401} {
			if got := f.statusAs(uid, "", route); got != want {
				t.Errorf("%s as uid %d gave %d, want %d", route, uid, got, want)
			}
		}
	}
	token := f.expect(0, "token", "create", "ann")
	if f.statusAs(strangerUID, token, "GET /v1/jobs") != 200 || f.statusAs(strangerUID, "", "GET /healthz") != 200 {
		t.Error("another account cannot use its token, or ask for the server's health")
	}
}

// In such a namespace, the kernel reports every other account under the server's own uid.
func TestAServerThatCannotTellAccountsApartRequiresTokens(t *testing.T) {
	t.Parallel()
	if said := shellIn(t, ".", "setpriv --reuid 1 unshare --map-user 65534 true 2>&1 || true"); said != "" {
		t.Skip("needs root and user namespaces: ", said)
	}
	f := startFarmAs(t, operatorUID, "unshare", "--map-user", "65534", "--map-group", "65534")
	if got := f.statusAs(strangerUID, "", "GET /v1/tokens"); got != 401 {
		t.Fatalf("another account got %d", got)
	}
	f.as(f.adminToken()).expect(0, "token", "list")
}

func TestOtherAccountsCannotReadOrChangeTheState(t *testing.T) {
	t.Parallel()
	state := t.TempDir()
	shellIn(t, state, "chmod 777 .; mkdir -m 755 results")
	f := startFarm(t, "--state", state, "--auth")
	f.state = state
	f.as(f.adminToken()).submit(answersJob(t, 2))
	err := filepath.WalkDir(state, func(path string, entry fs.DirEntry, err error) error {
		info, _ := os.Lstat(path)
		switch {
		case err != nil || info == nil: // the server has removed it
		case info.Mode()&0o022 != 0, path != state && info.Mode()&0o077 != 0:
			t.Errorf("%s has the mode %v", path, info.Mode())
		case path != state && entry.IsDir():
			return fs.SkipDir
		}
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
}

func (f *farm) adminToken() string {
	f.t.Helper()
	return strings.TrimSpace(readText(f.t, filepath.Join(f.state, "admin-token")))
}

// restart stops the server, calls meanwhile, and starts it with more arguments. It returns the log of that start.
func (f *farm) restart(meanwhile func(), args ...string) string {
	f.t.Helper()
	f.stop()
	if meanwhile != nil {
		meanwhile()
	}
	f.argv = append(f.argv, args...)
	f.start()
	if said := f.awaitLog("listening|cannot serve.*"); said != "listening" {
		f.t.Fatal(said)
	}
	return f.output()[f.offset:]
}

func TestTheFirstStartWithAuthGivesATokenAndNamesTheUnauthenticated(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	early := printed[api.NewToken](f, 0, "token", "create", "admin", "--role", "admin")
	derived := printed[api.NewToken](f.as(early.Secret), 0, "token", "create", "spare", "--role", "admin")

	log := f.restart(nil, "--auth")
	if !strings.Contains(log, early.ID) || !strings.Contains(log, derived.ID) {
		t.Errorf("the log does not name %s and %s:\n%s", early.ID, derived.ID, log)
	}
	f.token = f.adminToken()
	later := printed[api.NewToken](f, 0, "token", "create", "ann")
	f.expect(0, "token", "revoke", early.ID)

	log = f.restart(func() { shellIn(t, f.state, "rm admin-token") })
	if strings.Contains(log, early.ID) || strings.Contains(log, later.ID) || !strings.Contains(log, derived.ID) {
		t.Errorf("the log must name %s alone:\n%s", derived.ID, log)
	}
	if _, err := os.Stat(filepath.Join(f.state, "admin-token")); err == nil {
		t.Error("the second start made another token")
	}
}

func TestAReleasesTokensAreCompletedFromItsAuditLog(t *testing.T) {
	t.Parallel()
	release, _ := filepath.Abs(releases + "/0.1.0")
	const admin, user = "a6c1dd0e37e08162", "ac3a5a4190571858"
	// These are lines as that release writes them: a stranger made the admin's token, and NATS lost a revocation.
	const line = `{"version":1,"user":"local","role":"admin","action":%q,"target":%q,"outcome":"done"}` + "\n"
	lines := fmt.Sprintf(line, "POST /v1/tokens", admin) + fmt.Sprintf(line, "DELETE /v1/tokens/{id}", user)
	for name, c := range map[string]struct {
		script, says string
		userStatus   int
	}{
		"whole":   {`echo "$1" >> audit.jsonl`, "without authentication.*" + admin, 2},
		"rotated": {`: > audit.jsonl`, "did not record their origin.*" + admin, 0},
	} {
		t.Run(name, func(t *testing.T) {
			dir, facts := unpack(t, release)
			shellIn(t, dir+"/server", c.script, lines)
			f := startFarm(t, "--state", dir+"/server", "--auth")
			f.state = dir + "/server"
			f.as(f.adminToken()).expect(0, "token", "list")
			f.awaitLog(c.says)
			f.as(facts.Token).expect(c.userStatus, "jobs")
		})
	}
}
