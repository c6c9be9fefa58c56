//go:build linux

package main

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

// folderLocks keeps other servers out of some folders.
type folderLocks []*os.File

// add locks a folder, unless it is held already, perhaps under another name.
func (l *folderLocks) add(dir string) error {
	f, err := os.Open(dir)
	if err != nil {
		return err
	}
	info, err := f.Stat()
	if err != nil || slices.ContainsFunc(*l, func(held *os.File) bool {
		heldInfo, _ := held.Stat()
		return os.SameFile(info, heldInfo)
	}) {
		return errors.Join(err, f.Close())
	}
	*l = append(*l, f)
	if err = lockFolder(f); errors.Is(err, syscall.EWOULDBLOCK) {
		return usagef("another server is running in %s; stop it, or give this one its own --state", dir)
	}
	return err
}

func (l *folderLocks) release() {
	for _, f := range *l {
		_ = f.Close()
	}
}

// openState makes the server's folder, locks it, and closes it to other accounts.
func (o *serveOptions) openState(dir home.Dir, locks *folderLocks) (err error) {
	if o.state == "" {
		if o.state, err = o.defaultState(dir, locks); err != nil {
			return err
		}
	}
	if o.state, err = filepath.Abs(o.state); err == nil {
		err = atomicfile.MkdirAll(o.state, 0o700)
	}
	if err != nil {
		return usagef("cannot use --state: %w", err)
	}
	if err := locks.add(o.state); errors.Is(err, fs.ErrPermission) {
		return usagef("cannot use --state: %w", err)
	} else if err != nil {
		return err
	}
	// The folder may hold more than the server's files, so others may still list it. Each of ours is closed by itself.
	o.withdrawRights(o.state, 0o022)
	if o.results == "" {
		o.results = filepath.Join(o.state, "results")
		if err := atomicfile.MkdirAll(o.results, 0o700); err != nil {
			return usagef("cannot use --state: %w", err)
		}
		o.withdrawRights(o.results, 0o077)
	}
	o.audit, err = access.OpenAudit(filepath.Join(o.state, "audit.jsonl"))
	return err
}

// defaultState returns the default folder, once it has what release 0.1.0 kept in the cache.
func (o *serveOptions) defaultState(dir home.Dir, locks *folderLocks) (string, error) {
	state, former, err := dir.ServerState()
	if err == nil {
		err = atomicfile.MkdirAll(filepath.Dir(state), 0o700)
	}
	if err != nil {
		return "", usagef("%w; name a folder with --state", err)
	} else if state == former {
		return state, nil
	}
	var moving folderLocks
	defer moving.release()
	if err := moving.add(filepath.Dir(state)); err != nil {
		return "", err
	}
	move := home.Move{From: former, To: state, Begin: func() error {
		// A server of 0.1.0 takes this lock. It stays ours, since one may be waiting for it.
		err := locks.add(former)
		if err == nil {
			o.log.Info("moving the server's state out of the cache", "from", former, "to", state)
		}
		return err
	}}
	if err := move.Run(); errors.As(err, new(usageError)) {
		return "", err
	} else if err != nil {
		return "", usagef("move the server's state from %s to %s: %w\n"+
			"Nothing is lost. Mend that and start again, or name the state's folder with --state", former, state, err)
	}
	if move.LeftBehind() {
		o.log.Warn("the cache holds the state of another farm, which is not used; to serve it, name it with --state",
			"folder", former)
	}
	return state, nil
}

// withdrawRights takes permission bits from a folder. Whoever can write to the state can make themselves a token,
// and whoever can read the results has every job's hidden tests.
func (o *serveOptions) withdrawRights(dir string, rights fs.FileMode) {
	info, err := os.Stat(dir)
	if err != nil {
		return
	}
	closed := info.Mode()&rights == 0
	// A sticky folder, such as /tmp, is shared on purpose, and others depend on it.
	if !closed && info.Mode()&fs.ModeSticky == 0 {
		closed = os.Chmod(dir, info.Mode()&^rights) == nil
	}
	if owner := int(info.Sys().(*syscall.Stat_t).Uid); !closed || owner != 0 && owner != os.Geteuid() {
		o.log.Warn("another account can reach the server's files; give --state a folder of its own", "folder", dir)
	}
}
