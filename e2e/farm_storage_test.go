package e2e

import (
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/rollfarm/rollfarm/internal/store/storetest"
)

// storageRollouts is enough for a job to outlast a look at its status.
const storageRollouts = 20_000

// outage runs a job, and between its first rows and its last calls fail, and then mend once noticed says so.
func outage(t *testing.T, f *farm, fail func(), noticed func(id string) bool, mend func()) {
	worker := f.startWorker(nil, "--concurrency", "4")
	id := f.submit(answersJob(t, storageRollouts))
	await(t, "the first results", func() bool { return f.status(id).Rows > 0 })
	worker.signal(syscall.SIGSTOP) // or the job could end before the fault
	await(t, "rows that can be read in mid-job", func() bool { return len(f.rows(id)) > 0 })
	if status := f.status(id); status.Rows >= storageRollouts {
		t.Fatalf("the job ended before the fault: %+v", status)
	}
	fail()
	worker.signal(syscall.SIGCONT)
	await(t, "the farm to notice", func() bool { return noticed(id) })
	mend()
	await(t, "the job to end", func() bool { return statusIfUp(f, id).State == "finished" })
	wantEachOnce(t, f.rows(id), storageRollouts)
}

// statusIfUp is empty while the farm does not answer.
func statusIfUp(f *farm, id string) (status jobStatus) {
	cmd, _ := f.command("jobs", id, "--json")
	cmd.Stdout = nil
	if text, err := cmd.Output(); err == nil {
		_ = json.Unmarshal(text, &status)
	}
	return status
}

// stalledBy reports whether a job's status gives the cause.
func stalledBy(f *farm, cause string) func(id string) bool {
	return func(id string) bool {
		status := f.status(id)
		if status.State == "finished" {
			f.t.Fatalf("the job ended without its store: %+v", status)
		} else if !strings.Contains(status.Reason, cause) {
			return false
		}
		f.t.Logf("%+v", status)
		return true
	}
}

func TestFarmOutlastsItsBucket(t *testing.T) {
	t.Parallel()
	s3 := storetest.StartSeaweed(t)
	f := startFarmWith(t, storetest.Env, "--results", s3.Location("farm"))
	outage(t, f, s3.Kill, stalledBy(f, "s3://"+storetest.Bucket), s3.Start)
}

func TestFarmOutlastsAFullResultsDisk(t *testing.T) {
	t.Parallel()
	disk := mountSmallDisk(t)
	f := startFarm(t, "--results", filepath.Join(disk.dir, "results"))
	outage(t, f, disk.fill, stalledBy(f, "no space left"), disk.enlarge)
}

func TestFarmOutlastsAFullStateDisk(t *testing.T) {
	t.Parallel()
	disk := mountSmallDisk(t)
	f := startFarm(t, "--state", filepath.Join(disk.dir, "state"), "--results", t.TempDir())
	outage(t, f, disk.fill, func(string) bool {
		disk.fill() // the server frees a little as it goes
		return strings.Contains(f.output(), "cannot serve")
	}, disk.enlarge)
}

type smallDisk struct {
	t   *testing.T
	dir string
}

func mountSmallDisk(t *testing.T) smallDisk {
	d := smallDisk{t, t.TempDir()}
	if err := syscall.Mount("tmpfs", d.dir, "tmpfs", 0, "size=192m"); errors.Is(err, os.ErrPermission) {
		t.Skip("needs root, to mount a small file system")
	} else if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = syscall.Unmount(d.dir, syscall.MNT_DETACH) })
	return d
}

func (d smallDisk) fill() {
	f, err := os.OpenFile(filepath.Join(d.dir, "ballast"), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	if err != nil {
		d.t.Fatal(err)
	}
	defer func() { _ = f.Close() }()
	for block := make([]byte, 1<<20); err == nil; {
		_, err = f.Write(block)
	}
	if !errors.Is(err, syscall.ENOSPC) {
		d.t.Fatal(err)
	}
}

func (d smallDisk) enlarge() {
	if err := syscall.Mount("tmpfs", d.dir, "tmpfs", syscall.MS_REMOUNT, "size=1g"); err != nil {
		d.t.Fatal(err)
	}
}
