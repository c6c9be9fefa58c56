package main

import (
	"errors"
	"fmt"
	"os"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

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
