package guest

import (
	"fmt"
	"os"
	"path"
	"slices"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/process"
)

var shells = []string{"sh", "bash", "dash", "ash"}

// passLongScript lets `sh -c` take a script that is too long for an argument: the
// shell inherits it as a file in memory. Call release once the shell has started.
func passLongScript(argv []string, attr *syscall.ProcAttr) (_ []string, release func(), err error) {
	if len(argv) < 3 || !slices.Contains(shells, path.Base(argv[0])) || argv[1] != "-c" || len(argv[2]) <= process.MaxArgument {
		return argv, func() {}, nil
	}
	fd, err := unix.MemfdCreate("script", unix.MFD_CLOEXEC)
	if err != nil {
		return nil, nil, err
	}
	script, inherited := os.NewFile(uintptr(fd), "script"), len(attr.Files)
	release = func() { _ = script.Close() }
	// The shell has opened it anew by then. Its children must not inherit a grader's text.
	if _, err := fmt.Fprintf(script, "exec %d<&-; %s", inherited, argv[2]); err != nil {
		release()
		return nil, nil, err
	}
	attr.Files = append(attr.Files, uintptr(fd))
	argv = slices.Clone(argv)
	argv[2] = fmt.Sprintf(". /proc/self/fd/%d", inherited)
	return argv, release, nil
}
