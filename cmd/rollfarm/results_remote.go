package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
)

// copyAge is how long a cached copy of results outlasts its last use.
const copyAge = 7 * 24 * time.Hour

// resultsSource finds results in a folder or on a farm.
type resultsSource struct {
	remote remoteFlags
	out    string
}

// onFarm tells a job's id from the mistyped name of a folder.
func (s *resultsSource) onFarm(name string) bool {
	if !namePattern.MatchString(name) {
		return false
	}
	// `results ID --out ID` still means the job when it is run again.
	return s.out != "" || isMissing(name) && (jobIDPattern.MatchString(name) || s.remote.server != "")
}

// open gives results that stay as they are until release is called.
func (s *resultsSource) open(cmd *cobra.Command, name string) (results datasets.Results, release func(), err error) {
	if !s.onFarm(name) {
		if s.out != "" {
			return results, nil, usagef("--out is for the id of a farm's job, and %s is none", name)
		}
		results, err = openResults(cmd, name)
		return results, func() {}, err
	}
	farm, job, err := s.remote.job(cmd, name)
	if err != nil {
		return results, nil, err
	}
	dir := s.out
	if job.ID = name; dir == "" {
		if dir, err = cachedCopy(name); err != nil {
			return results, nil, err
		}
	}
	if release, err = lockCopy(cmd.Context(), dir); err != nil {
		return results, nil, err
	}
	m, err := openMirror(dir, job)
	if s.out == "" && errors.As(err, new(usageError)) { // of another farm's job, or another version
		if err = emptyFolder(dir); err == nil {
			m, err = openMirror(dir, job)
		}
	}
	if err == nil {
		err = m.update(cmd.Context(), farm)
	}
	if err == nil {
		results, err = datasets.OpenResults(dir)
	}
	if err != nil {
		release()
		return results, nil, err
	}
	noteUnfinished(cmd, results, "job "+name)
	return results, release, nil
}

// cachedCopy returns the folder for a job's results, and removes those that have long been unused.
func cachedCopy(id string) (string, error) {
	dir, err := home.Open()
	if err != nil {
		return "", err
	}
	copies, _ := os.ReadDir(dir.Path("results"))
	for _, entry := range copies {
		if info, err := entry.Info(); err == nil && entry.Name() != id && time.Since(info.ModTime()) > copyAge {
			_ = os.RemoveAll(dir.Path("results", entry.Name()))
		}
	}
	return dir.Path("results", id), nil
}

func emptyFolder(dir string) error {
	entries, err := os.ReadDir(dir)
	for _, entry := range entries {
		err = errors.Join(err, os.RemoveAll(filepath.Join(dir, entry.Name())))
	}
	return err
}

// lockCopy makes a folder, and waits until no other command uses it.
func lockCopy(ctx context.Context, dir string) (release func(), err error) {
	if err := os.MkdirAll(dir, 0o777); err != nil {
		return nil, usagef("cannot keep the results in %s: %w", dir, err)
	}
	f, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	for {
		err := unix.Flock(int(f.Fd()), unix.LOCK_EX|unix.LOCK_NB)
		if err == nil {
			return func() { _ = f.Close() }, nil
		} else if err != unix.EWOULDBLOCK && err != unix.EINTR {
			return nil, errors.Join(fmt.Errorf("lock %s: %w", dir, err), f.Close())
		}
		select {
		case <-time.After(50 * time.Millisecond):
		case <-ctx.Done():
			return nil, errors.Join(errInterrupted, f.Close())
		}
	}
}
