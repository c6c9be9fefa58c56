package main

import (
	"bytes"
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator"
)

// Readers of a Parquet folder skip names that start with an underscore.
const (
	stateName   = "_rollfarm"
	jobFile     = orchestrator.JobFile
	metricsFile = "_metrics.prom"

	claimVersion = 1
)

// outClaim is the record, in the state folder, of the job that owns the results.
type outClaim struct {
	Version int `json:"version"`
	orchestrator.Identity
	Generation int64 `json:"generation,omitempty"`
	// JobPath is where the job file lay, for rescore and retry.
	JobPath string `json:"job_path,omitempty"`
}

// outDir is the folder named by --out, locked for one job.
type outDir struct {
	path      string
	job       orchestrator.Job
	published *orchestrator.Published
	jobPath   string

	lock *os.File
	// made lists the folders that were made for it, innermost first.
	made []string
	// claimed is false while nothing in the folder belongs to a job.
	claimed  bool
	prepared bool
	// warnings tell of the damage that was found.
	warnings []string
}

// openOutDir locks the folder and checks that the job may use it.
// It changes nothing inside, except to set aside damaged files of that same job.
func openOutDir(ctx context.Context, name string, compiled datasets.Compiled) (*outDir, error) {
	path, err := filepath.Abs(name)
	if err != nil {
		return nil, err
	}
	o := &outDir{job: orchestrator.Job{Name: compiled.Manifest.Name, Rollouts: compiled.Manifest.Rollouts}, path: path}
	for p := path; isMissing(p); p = filepath.Dir(p) {
		o.made = append(o.made, p)
	}
	if err = os.MkdirAll(path, 0o777); err == nil {
		o.lock, err = os.Open(path)
	}
	if err != nil {
		o.close()
		return nil, usagef("cannot use --out %s: %w", name, err)
	}
	if err = lockFolder(o.lock); errors.Is(err, syscall.EWOULDBLOCK) {
		_ = o.lock.Close()
		return nil, usagef("another rollfarm is running in %s; wait for it, or choose another --out", name)
	}
	if err == nil {
		err = o.identify(ctx, name, compiled)
	}
	if err == nil {
		err = o.setDamageAside(ctx)
	}
	if err == nil {
		o.published, err = orchestrator.Survey(ctx, o.results(), o.job)
	}
	if err != nil {
		o.close()
		return nil, usageError{err}
	}
	o.job.Generation = max(o.job.Generation, o.published.Generation)
	return o, nil
}

// lockFolder locks the folder itself, which leaves no file behind. A killed
// run takes a moment to let go.
func lockFolder(f *os.File) error {
	for deadline := time.Now().Add(time.Second); ; time.Sleep(20 * time.Millisecond) {
		err := syscall.Flock(int(f.Fd()), syscall.LOCK_EX|syscall.LOCK_NB)
		if !errors.Is(err, syscall.EWOULDBLOCK) || time.Now().After(deadline) {
			return os.NewSyscallError("lock "+f.Name(), err)
		}
	}
}

// identify settles the job's identity: the parts', or else the claim's, or else a new one.
func (o *outDir) identify(ctx context.Context, name string, compiled datasets.Compiled) error {
	var claim outClaim
	if data, err := os.ReadFile(o.claimPath()); errors.Is(err, fs.ErrPermission) {
		return err
	} else if err != nil || json.Unmarshal(data, &claim) != nil {
		claim = outClaim{}
	}
	if claim.Version > claimVersion {
		return fmt.Errorf("%s was written by a newer rollfarm; use that one, or choose another --out", name)
	}
	owner, err := orchestrator.Identify(ctx, o.results())
	if err != nil && (claim.ID == "" || !errors.Is(err, orchestrator.ErrDamaged)) {
		return err
	}
	if owner == nil && claim.ID != "" {
		owner = &claim.Identity
	}
	if owner != nil {
		if owner.Plan != compiled.Digest {
			return fmt.Errorf("%s belongs to a different job: the job file, or a file that it names, has changed (the old one is %s). Choose another --out, or undo the change to resume",
				name, filepath.Join(name, jobFile))
		}
		o.job.Identity, o.job.Generation, o.claimed = *owner, claim.Generation, true
		return nil
	}
	entries, err := os.ReadDir(o.path)
	if err != nil {
		return err
	}
	source, _ := os.ReadFile(filepath.Join(o.path, jobFile))
	sameJob := bytes.Equal(source, compiled.Source) // a run of ours that lost its state before its first row
	for _, entry := range entries {
		n := entry.Name()
		leftover := n == jobFile || n == metricsFile || strings.HasPrefix(n, atomicfile.TempPrefix)
		if ours := n == stateName && entry.IsDir() || sameJob && leftover; !ours && n != "lost+found" {
			return fmt.Errorf("%s is not empty (it has %s) and holds no rollfarm job; choose a new or empty folder for --out", name, n)
		}
	}
	o.job.Identity = orchestrator.Identity{
		ID: strings.ToLower(rand.Text()[:12]), Plan: compiled.Digest, RangeSize: orchestrator.DefaultRangeSize,
	}
	return nil
}

func (o *outDir) results() store.Store { return store.Dir(o.path) }

func (o *outDir) stateDir() string   { return filepath.Join(o.path, stateName) }
func (o *outDir) claimPath() string  { return filepath.Join(o.stateDir(), "job.json") }
func (o *outDir) hostDir() string    { return filepath.Join(o.stateDir(), "host") }
func (o *outDir) serversDir() string { return filepath.Join(o.stateDir(), "servers") }

// sealed reports whether the job has all its rows and its summary.
func (o *outDir) sealed(ctx context.Context) bool {
	summary, err := orchestrator.ReadSummary(ctx, o.results())
	return err == nil && summary.JobID == o.job.ID && summary.Generation >= o.job.Generation && len(o.published.Unfinished()) == 0
}

// prepare makes the state folder. Until claim, close takes it away again.
func (o *outDir) prepare() error {
	o.prepared = true
	if !o.claimed {
		if err := os.RemoveAll(o.stateDir()); err != nil { // another job's, killed before its claim
			return err
		}
	}
	err := os.MkdirAll(o.hostDir(), 0o700)
	if errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EROFS) {
		return usagef("cannot write to --out: %w", err)
	}
	return err
}

// claim gives the folder to the job, and clears away what a killed run left.
func (o *outDir) claim(source []byte) error {
	jobPath, _ := filepath.Abs(o.jobPath) // without it, rescore asks
	data, err := json.Marshal(outClaim{Version: claimVersion, Identity: o.job.Identity, Generation: o.job.Generation, JobPath: jobPath})
	if err == nil {
		err = atomicfile.WriteBytes(o.claimPath(), 0o600, data)
	}
	if path := filepath.Join(o.path, jobFile); err == nil && isMissing(path) {
		err = atomicfile.WriteBytes(path, 0o644, source)
	}
	if err != nil {
		return fmt.Errorf("record the job in its folder: %w", err)
	}
	o.claimed = true
	if err := os.RemoveAll(filepath.Join(o.path, orchestrator.SummaryFile)); err != nil {
		return err
	}
	for _, table := range datasets.Tables {
		if folder := filepath.Join(o.path, table.Folder()); !isMissing(folder) {
			err = errors.Join(err, removeUnfinished(folder))
		}
	}
	return errors.Join(err, removeUnfinished(o.path), removeUnfinished(o.stateDir()))
}

// recordedJobPath returns where the job file of the results in dir lay, or "".
func recordedJobPath(dir string) string {
	var claim outClaim
	data, _ := os.ReadFile((&outDir{path: dir}).claimPath())
	_ = json.Unmarshal(data, &claim)
	return claim.JobPath
}

// tidy drops what a sealed job no longer needs.
func (o *outDir) tidy() error {
	err := removeUnfinished(o.path)
	if err == nil && !isMissing(o.serversDir()) {
		err = os.RemoveAll(o.serversDir())
	}
	return err
}

func removeUnfinished(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), atomicfile.TempPrefix) {
			err = errors.Join(err, os.Remove(filepath.Join(dir, entry.Name())))
		}
	}
	return err
}

// close unlocks the folder. If no job came to claim it, it is left as it was found.
func (o *outDir) close() {
	if !o.claimed {
		if o.prepared {
			_ = os.RemoveAll(o.stateDir())
		}
		for _, dir := range o.made {
			_ = syscall.Rmdir(dir)
		}
	}
	if o.lock != nil {
		_ = o.lock.Close()
	}
}

func isMissing(path string) bool {
	_, err := os.Lstat(path)
	return errors.Is(err, fs.ErrNotExist)
}
