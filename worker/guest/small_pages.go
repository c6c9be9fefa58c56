package guest

import (
	"os"
	"os/exec"

	"golang.org/x/sys/unix"
)

// ExecWithSmallPages becomes another program, which then gets no transparent huge pages.
// It runs on the host: the setting is a whole process's, so the worker cannot make it for one child.
func ExecWithSmallPages(argv []string) error {
	path, err := exec.LookPath(argv[0])
	if err != nil {
		return err
	}
	_ = unix.Prctl(unix.PR_SET_THP_DISABLE, 1, 0, 0, 0)
	return unix.Exec(path, argv, os.Environ())
}
