package e2e

import (
	"bytes"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rollfarm/rollfarm/orchestrator/api"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/worker/workertest"
)

func TestAReleasesDefaultStateMovesOutOfTheCache(t *testing.T) {
	t.Parallel()
	release, _ := filepath.Abs(releases + "/0.1.0")
	for name, parent := range map[string]string{"one file system": "", "two file systems": "/dev/shm"} {
		t.Run(name, func(t *testing.T) {
			states, err := os.MkdirTemp(parent, "rollfarm-test")
			if err != nil {
				t.Skip(err)
			}
			t.Cleanup(func() { _ = os.RemoveAll(states) })
			dir, facts := unpack(t, release)
			former := dir + "/.cache/rollfarm/server"
			shellIn(t, dir, "mkdir -p .cache/rollfarm; mv server .cache/rollfarm")
			cmd, output := rollfarm(t, "serve", "--no-worker", "--listen", freeAddress(t), "--lease", "3s")
			cmd.Env = append(cmd.Env, "ROLLFARM_HOME=", "XDG_CACHE_HOME=", "HOME="+dir, "XDG_STATE_HOME="+states)

			// This lock is all that a running server of 0.1.0 shows of itself.
			running, err := os.Open(former)
			if err != nil || syscall.Flock(int(running.Fd()), syscall.LOCK_EX) != nil {
				t.Fatal("cannot lock the folder: ", err)
			}
			if err := cmd.Run(); cmd.ProcessState.ExitCode() != 2 || !strings.Contains(output.String(), "another server") {
				t.Errorf("beside a running server: %v\n%s", err, output)
			}
			if info, err := os.Lstat(former); err != nil || !info.IsDir() || running.Close() != nil {
				t.Fatal("the state was moved from under a running server")
			}

			f := &farm{daemon: startDaemon(t, cmd.Env, cmd.Args...)}
			f.url = f.awaitLog(`listening url=(\S+)`)
			wantWhole(t, readRows(t, filepath.Join(former, "results", facts.FinishedJob)), facts.OnServer)

			f.restart(func() { shellIn(t, dir, "rm -r .cache") })
			user := f.as(facts.Token)
			wantWhole(t, user.rows(facts.FinishedJob), facts.OnServer)
			f.startWorker(nil)
			user.expect(0, "watch", facts.RunningJob)
			wantWhole(t, readRows(t, filepath.Join(states, "rollfarm/server/results", facts.RunningJob)), facts.Running)
		})
	}
}

func TestADamagedStateStreamUndoesNothing(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	cancelled, token := f.submit(answersJob(t, 2)), printed[api.NewToken](f, 0, "token", "create", "ann")
	f.expect(0, "cancel", cancelled)
	await(t, "the job to end", func() bool { return f.status(cancelled).State == "cancelled" })
	f.expect(0, "token", "revoke", token.ID)
	for _, damage := range []string{
		"truncate -s -20 msgs/1.blk",
		"LC_ALL=C sed -i s/cancelled/cancelleX/ msgs/*.blk",
		"truncate -s 0 meta.inf msgs/*",
		"rm -r *",
	} {
		log := f.restart(func() { shellIn(t, f.state+"/nats/jetstream/$G/streams/ROLLFARM_V1_STATE", damage) })
		f.as(token.Secret).refusal("revoked", "jobs")
		if state := f.status(cancelled).State; state != "cancelled" || !strings.Contains(log, "restored") {
			t.Errorf("after %s the job is %s, and the log says:\n%s", damage, state, log)
		}
	}
}

// temporalDamages are scripts that run in the folder of Temporal's database.
var temporalDamages = map[string]string{
	"truncated":   "truncate -s 8192 temporal-v1.db; rm -f *-wal *-shm",
	"emptied":     "truncate -s 0 *",
	"overwritten": "shred -n 1 *",
	// SQLite's own checks pass this.
	"rows garbled": `for f in *.db *-wal; do LC_ALL=C sed -i 's/rollfarm\.collect/rollfarm.cXllect/g' $f; done`,
}

func TestAFarmCarriesOnWhateverBecameOfTemporalsDatabase(t *testing.T) {
	t.Parallel()
	f := startFarm(t, "--lease", "3s")
	var jobs []string
	for name, damage := range temporalDamages {
		jobs = append(jobs, f.submit(answersJob(t, 10)))
		f.kill()
		shellIn(t, f.state+"/temporal", damage)
		f.start()
		if said := f.awaitLog("listening|cannot serve.*"); said != "listening" {
			t.Fatalf("%s: %s", name, said)
		}
	}
	f.startWorker(nil)
	for _, id := range jobs {
		f.expect(0, "watch", id)
		wantEachOnce(t, f.rows(id), 10)
	}
}

// The state folder may hold more than the server's files, and its temporal may lead to another disk.
func TestAStartRemovesOnlyTemporalsDatabase(t *testing.T) {
	t.Parallel()
	f := startFarm(t)
	f.restart(func() { shellIn(t, f.state, "touch temporal/notes") })
	f.restart(func() { shellIn(t, f.state, "test -f temporal/notes && mv temporal other && ln -s other temporal") })
	shellIn(t, f.state, "test -L temporal && test -f temporal/notes")
}

func TestARunResumesWhateverBecameOfTemporalsDatabase(t *testing.T) {
	eachRelease(t, func(t *testing.T, release string) {
		dir, facts := unpack(t, release)
		shellIn(t, dir+"/interrupted/_rollfarm/servers/temporal", temporalDamages["truncated"])
		expectExit(t, 0, runIn(t, dir)("interrupted")...)
		wantWhole(t, readRows(t, dir+"/interrupted"), facts.Interrupted)
	})
}

func TestAServerIsHealthyOnlyOnceItsWorkerHasJoined(t *testing.T) {
	t.Parallel()
	address := freeAddress(t)
	cmd, _ := rollfarm(t, "serve", "--listen", address, "--state", t.TempDir(), "--drain", "0",
		"--runtime", needRuntime(t, workertest.RuntimeName()))
	f := &farm{daemon: startDaemon(t, cmd.Env, cmd.Args...), url: "http://" + address}
	// There is no pause between tries, since the worker is only moments behind the server.
	for healthy := false; !healthy && !f.hasEnded(); {
		if response, err := f.openCall(t.Context(), "GET", "/healthz", ""); err == nil {
			healthy = response.StatusCode == http.StatusOK
			_ = response.Body.Close()
		}
	}
	if list := f.wantCall(200, "", "GET", "/v1/workers", ""); !bytes.Contains(list, []byte(schedule.WorkerReady)) {
		t.Errorf("the server is healthy with the workers %s", list)
	}
}

func (d *daemon) hasEnded() bool {
	select {
	case <-d.ended:
		return true
	default:
		return false
	}
}

// Status 2 means bad input, after which the systemd units do not start the program again.
func TestACrashIsNotTakenForBadInput(t *testing.T) {
	t.Parallel()
	cmd, _ := rollfarm(t, "serve", "--no-worker", "--listen", freeAddress(t), "--state", t.TempDir())
	d := startDaemon(t, cmd.Env, append([]string{"prlimit", "--core=0"}, cmd.Args...)...)
	d.awaitLog("listening")
	d.signal(syscall.SIGSEGV) // Go's runtime ends as it does after a panic
	<-d.ended
	if ended := d.cmd.ProcessState; ended.ExitCode() != -1 || !strings.Contains(d.output(), "goroutine ") {
		t.Errorf("it ended with %v, want a signal and a trace", ended)
	}
}
