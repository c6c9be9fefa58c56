package home

import (
	"fmt"
	"os"
	"path/filepath"
)

// ServerState returns the default folder of a server's state. Unless ROLLFARM_HOME names a place for it,
// that is outside the cache, which users and cleaners delete. Release 0.1.0 kept it in former.
func (d Dir) ServerState() (dir, former string, err error) {
	former = d.Path("server")
	if os.Getenv("ROLLFARM_HOME") != "" {
		return former, former, nil
	}
	states := os.Getenv("XDG_STATE_HOME")
	if !filepath.IsAbs(states) { // the XDG specification has a relative path ignored
		user, err := os.UserHomeDir()
		if err != nil {
			return "", "", fmt.Errorf("find a folder for the server's state: %w", err)
		}
		states = filepath.Join(user, ".local", "state")
	}
	dir, err = filepath.Abs(filepath.Join(states, "rollfarm", "server"))
	return dir, former, err
}
