package e2e

import (
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/tasks"
	"github.com/rollfarm/rollfarm/worker/image"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

// shellIn runs a script that must succeed, and returns its standard output. It finds args as $1 and on.
func shellIn(t *testing.T, dir, script string, args ...string) string {
	t.Helper()
	var stderr strings.Builder
	cmd := exec.CommandContext(t.Context(), "sh", append([]string{"-ec", script, "sh"}, args...)...)
	cmd.Dir, cmd.Stderr = dir, &stderr
	output, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", script, err, output, &stderr)
	}
	return strings.TrimSpace(string(output))
}

// sharedTempDir is a folder that other users can enter.
func sharedTempDir(t *testing.T) string {
	dir := t.TempDir()
	shellIn(t, dir, "chmod 755 . ..")
	return dir
}

func TestInstallFromThePackages(t *testing.T) {
	t.Parallel()
	rollfarm(t)
	if _, err := exec.LookPath("dpkg-deb"); err != nil {
		t.Skip("needs dpkg-deb")
	}
	dir := sharedTempDir(t)
	shellIn(t, "..", `deploy/package bin linux "$1" "$2"`, runtime.GOARCH, dir)
	shellIn(t, dir, `umask 022; mkdir prefix; tar -C prefix --strip-components=1 -xf rollfarm-*.tar.gz; dpkg-deb -x rollfarm_*.deb deb
		diff -r prefix/bin deb/usr/bin; diff -r prefix/lib deb/usr/lib`)
	wantWorkingInstallation(t, filepath.Join(dir, "prefix"))

	version := shellIn(t, dir, "dpkg-deb -f rollfarm_*.deb Version")
	if python := shellIn(t, "..", "grep '^version' clients/python/pyproject.toml"); python != `version = "`+version+`"` {
		t.Errorf("the .deb has version %s, and the Python package has %s", version, python)
	}
}

// This installs the last commit, without any changes since.
func TestInstallFromGit(t *testing.T) {
	t.Parallel()
	commit, err := exec.Command("git", "-C", "..", "rev-parse", "HEAD").Output()
	if _, missing := os.Stat("../.git"); err != nil || missing != nil {
		t.Skip("needs a git checkout")
	}
	dir := sharedTempDir(t)
	shellIn(t, "..", `umask 077; git clone -q "file://$PWD" "$1/source"; make -C "$1/source" install PREFIX="$1/prefix"; rm -rf "$1/source"`, dir)
	wantWorkingInstallation(t, filepath.Join(dir, "prefix"))

	var built struct {
		Commit   string
		Modified bool
	}
	said := shellIn(t, dir, "prefix/bin/rollfarm version --json")
	if err := json.Unmarshal([]byte(said), &built); err != nil || built.Commit+"\n" != string(commit) || built.Modified {
		t.Errorf("built from %s, it says %s", commit, said)
	}
}

func wantWorkingInstallation(t *testing.T, prefix string) {
	shellIn(t, prefix, `test -s lib/systemd/system/rollfarm-worker.service; test -x share/rollfarm/install-packages
		bash -ec '. share/bash-completion/completions/rollfarm; complete -p rollfarm'`)
	needRuntime(t, "namespace")
	// Each user starts from a home that has only the default image, which takes a minute to build.
	root, err := (&image.Store{Host: workertest.Host(t)}).Open(t.Context(), tasks.Image{})
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = root.Close() }()
	users := map[string]string{"this user": ""}
	if os.Geteuid() == 0 {
		users["an ordinary user"] = "setpriv --reuid nobody --regid nogroup --clear-groups"
	}
	for user, become := range users {
		dir := sharedTempDir(t)
		shellIn(t, dir, `mkdir -p .cache/rollfarm/cache; cp -r "$1" .cache/rollfarm/cache/; [ -z "$3" ] || chown -R nobody .
			$3 env -i HOME="$PWD" PATH="$2/bin:/usr/bin:/bin" sh -ec 'rollfarm init; rollfarm run job.yaml --out results --runtime namespace'`,
			root.CacheDir(), prefix, become)
		if rows := readRows(t, filepath.Join(dir, "results")); passes(rows) != 4 {
			t.Errorf("as %s, the first job gave %+v", user, rows)
		}
	}
}

func passes(rows []tasks.Result) (n int) {
	for _, row := range rows {
		if row.Passed != nil && *row.Passed {
			n++
		}
	}
	return n
}

func TestInitReplacesNothing(t *testing.T) {
	job := writeJob(t, "mine")
	for _, target := range []string{job, filepath.Dir(job), filepath.Join(job, "below")} {
		expectExit(t, 2, "init", target)
	}
	if text, _ := os.ReadFile(job); string(text) != "mine" {
		t.Errorf("the file now holds %q", text)
	}
	fresh := filepath.Join(filepath.Dir(job), "new", "first.yml")
	expectExit(t, 0, "init", fresh)
	expectExit(t, 0, "validate", fresh)
}
