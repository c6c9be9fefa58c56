package guest

import (
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// scratchFolders is where a template mounts wire.Environment.ScratchFolders.
const scratchFolders = "/folders"

const (
	// longestUnmeasured bounds the trust in a file system's count of free space, which may lag.
	longestUnmeasured = 5 * time.Second
	// leastGrace is how much a sandbox may always add, in the moments before its commands are killed.
	leastGrace = 1 << 30
)

// diskQuota holds a sandbox to its disk limit by polling, where its files lie in a folder
// of the host's. What would fail on a full disk is killed instead. Its methods accept nil.
type diskQuota struct {
	agent *agent
	// overruns counts the times that the sandbox was found to have grown past its limit.
	overruns atomic.Int64

	mu sync.Mutex
	// used is the last measure, and taken is what the host's disk has lost to anyone since.
	used, taken int64
	measured    time.Time
	disk        unix.Statfs_t
	// ceiling is set while the sandbox is over its limit.
	ceiling int64
}

func newDiskQuota(a *agent) *diskQuota {
	q := &diskQuota{agent: a, measured: time.Now()}
	_ = unix.Statfs("/", &q.disk)
	go func() {
		for {
			start := time.Now()
			q.enforce()
			time.Sleep(max(shortestTick, 4*time.Since(start)))
		}
	}()
	return q
}

// count returns the overruns so far.
func (q *diskQuota) count() int64 {
	if q == nil {
		return 0
	}
	return q.overruns.Load()
}

// overrunSince looks once more, so that a verdict does not hang on when the last poll was.
func (q *diskQuota) overrunSince(count int64) bool {
	if q == nil {
		return false
	}
	q.enforce()
	return q.count() > count
}

// admit has unpack fail on files that pass the limit.
func (q *diskQuota) admit(tar io.Reader, unpack func(io.Reader) error) error {
	if q == nil {
		return unpack(tar)
	}
	limited := &quotaReader{tar, q, q.count()}
	if err := unpack(limited); err != nil || !q.overrunSince(limited.overruns) {
		return err
	}
	return unix.ENOSPC
}

type quotaReader struct {
	io.Reader
	quota    *diskQuota
	overruns int64
}

func (r *quotaReader) Read(p []byte) (int, error) {
	if r.quota.count() > r.overruns {
		return 0, unix.ENOSPC
	}
	return r.Reader.Read(p)
}

// enforce kills every command if the files have grown, and are over the limit.
func (q *diskQuota) enforce() {
	q.mu.Lock()
	defer q.mu.Unlock()
	limit, before := q.agent.env.Disk, q.used
	if q.noteTaken(); q.used+q.taken <= limit && time.Since(q.measured) < longestUnmeasured {
		return
	}
	q.used, q.taken, q.measured = diskUsage(q.agent.upper), 0, time.Now()
	switch {
	case q.used <= limit:
		q.ceiling = 0
		return
	case q.used <= before:
		return
	case q.ceiling == 0:
		q.ceiling = q.used + leastGrace
	case q.used > q.ceiling: // each new command has added a little
		fmt.Fprintln(os.Stderr, "the sandbox keeps writing past its disk limit")
		os.Exit(1)
	}
	q.overruns.Add(1)
	for pid := range readProcesses() {
		if !q.agent.isOurs(pid) {
			_ = unix.Kill(pid, unix.SIGKILL)
		}
	}
}

// noteTaken is far cheaper than a measure, and shows when none is needed.
func (q *diskQuota) noteTaken() {
	before := q.disk
	if unix.Statfs("/", &q.disk) == nil {
		q.taken += max(0, int64(before.Bfree-q.disk.Bfree)) * q.disk.Bsize
		q.taken += max(0, int64(before.Ffree-q.disk.Ffree)) * leastFileSize
	}
}
