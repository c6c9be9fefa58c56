package guest

import (
	"bytes"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// findPolledSocket fails if a command holds both a TCP socket and an epoll
// instance. gVisor does not show what an instance watches, so that must do.
func findPolledSocket() error {
	const inodeColumn = 9
	tcp := map[string]bool{}
	for _, table := range []string{"/proc/net/tcp", "/proc/net/tcp6"} {
		for line := range bytes.Lines(readAt(unix.AT_FDCWD, table)) {
			if fields := bytes.Fields(line); len(fields) > inodeColumn {
				tcp["socket:["+string(fields[inodeColumn])+"]"] = true
			}
		}
	}
	for _, pid := range numberedEntries("/proc") {
		if pid == "1" { // our own sockets are put away in time
			continue
		}
		var polls, connects bool
		for _, fd := range numberedEntries("/proc/" + pid + "/fd") {
			target, _ := os.Readlink("/proc/" + pid + "/fd/" + fd)
			polls, connects = polls || strings.HasSuffix(target, ":[eventpoll]"), connects || tcp[target]
		}
		if polls && connects {
			return fmt.Errorf("process %s (%s) uses epoll and TCP", pid, bytes.TrimSpace(readAt(unix.AT_FDCWD, "/proc/"+pid+"/comm")))
		}
	}
	return nil
}
