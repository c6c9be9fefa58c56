package main

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"sync"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/home"
)

// holdBlobsDuring keeps gc away from the blobs while the command runs, from before it compiles its job.
func holdBlobsDuring(cmd *cobra.Command) {
	run := cmd.RunE
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if dir, err := home.Open(); err == nil { // the command explains a home that does not work
			if release, err := holdBlobs(dir); err == nil {
				defer release()
			}
		}
		return run(cmd, args)
	}
}

// holdBlobs keeps gc away from the blobs until release is called. Call it before compiling a job.
func holdBlobs(dir home.Dir) (release func(), err error) { return lockBlobs(dir, unix.LOCK_SH) }

// claimBlobs returns nil while anyone holds the blobs.
func claimBlobs(dir home.Dir) (release func(), err error) {
	if release, err = lockBlobs(dir, unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		return nil, nil
	}
	return release, err
}

func lockBlobs(dir home.Dir, how int) (release func(), err error) {
	if err := os.MkdirAll(string(dir.Blobs()), 0o700); err != nil {
		return nil, err
	}
	f, err := os.Open(string(dir.Blobs()))
	if err != nil {
		return nil, err
	}
	for err = unix.EINTR; err == unix.EINTR; {
		err = unix.Flock(int(f.Fd()), how)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("lock %s: %w", f.Name(), err), f.Close())
	}
	return func() { _ = f.Close() }, nil
}

// blobRestorer returns a function that compiles the job again if its plan has been deleted, as it is with all
// of the job's blobs when someone clears the user's caches. The function fails if that gives another plan.
func blobRestorer(dir home.Dir, jobPath, plan string) func(context.Context) error {
	var mu sync.Mutex
	return func(ctx context.Context) error {
		mu.Lock()
		defer mu.Unlock()
		f, err := dir.Blobs().Open(ctx, plan)
		if !errors.Is(err, fs.ErrNotExist) {
			_ = f.Close()
			return nil
		}
		compiled, err := datasets.Compile(ctx, jobPath, dir.Blobs())
		if err == nil && compiled.Digest != plan {
			err = errors.New("the job has changed since it began")
		}
		if err != nil {
			return fmt.Errorf("%s was deleted, and the job's files cannot be stored again: %v", dir.Blobs(), err)
		}
		return nil
	}
}
