//go:build linux

package main

import (
	"errors"
	"fmt"
	"regexp"
	"strconv"
	"strings"
	"sync"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/home"
	"github.com/rollfarm/rollfarm/worker/egress"
	machine "github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/image"
)

const defaultBudgetHelp = "half of the room that its disk has for it, and at most 100GiB"

// imageFlags say how this machine gets and keeps images and snapshots.
type imageFlags struct {
	cacheSize sizeFlag
	policy    image.Policy
}

func (f *imageFlags) register(cmd *cobra.Command) {
	cmd.Flags().Var(&f.cacheSize, "cache-size", "keep the cache of images and snapshots under `SIZE` (default: "+defaultBudgetHelp+")")
	cmd.Flags().Var(loanFlag{&f.policy}, "lend-login",
		"let others' jobs pull from `REGISTRY[/PATH][=USER,...]` with this host's docker login (repeatable)")
}

// loanFlag adds each of its values to a policy.
type loanFlag struct{ policy *image.Policy }

func (l loanFlag) Set(entry string) error { return l.policy.LendLogin(entry) }
func (loanFlag) String() string           { return "" }
func (loanFlag) Type() string             { return "stringArray" }

// store trusts no job. It trims the host's cache from now on.
func (f *imageFlags) store(m *machine.Host, blobs blob.Source, gateway *egress.Gateway) *image.Store {
	f.keepUnderBudget(m)
	policy := f.policy
	policy.Gateway = gateway
	return &image.Store{Host: m, Policy: &policy, Blobs: blobs, Network: buildNetwork(gateway)}
}

// keepUnderBudget trims the host's cache after each build.
func (f *imageFlags) keepUnderBudget(m *machine.Host) {
	var warned sync.Once
	m.Cache.Built = func() {
		if _, err := evict(m, f.cacheSize); err != nil {
			warned.Do(func() { m.Notice("warning: trim the cache: " + err.Error()) })
		}
	}
}

// fetchedDir holds what workers fetched from a farm. It is apart from the blobs, which a run cannot fetch again.
func fetchedDir(dir home.Dir) blob.Dir { return blob.Dir(dir.Path("fetched")) }

// fetchedBudget is a tenth of the cache's, and comes on top of it.
func fetchedBudget(dir home.Dir, cacheSize sizeFlag) int64 {
	if cacheSize.given {
		return cacheSize.bytes / 10
	}
	return defaultBudget(string(dir), 0) / 10
}

// defaultBudget leaves room for sandboxes' own files, on a disk that others share.
func defaultBudget(dir string, used int64) int64 {
	const most = 100 << 30
	var disk unix.Statfs_t
	if unix.Statfs(dir, &disk) != nil {
		return most
	}
	return min(most, (int64(disk.Bavail)*disk.Bsize+used)/2)
}

// sizeFlag is a number of bytes, spelled as in a job file.
type sizeFlag struct {
	bytes int64
	given bool
}

var sizePattern = regexp.MustCompile(`^(\d+(?:\.\d+)?) ?(?:([kmgt])i?)?b?$`)

func (s *sizeFlag) Set(text string) error {
	match := sizePattern.FindStringSubmatch(strings.ToLower(text))
	if match == nil {
		return errors.New("write a size such as 500MiB or 20GiB")
	}
	number, _ := strconv.ParseFloat(match[1], 64)
	if match[2] != "" {
		number *= float64(int64(1024) << (10 * strings.Index("kmgt", match[2])))
	}
	s.bytes, s.given = int64(min(number, 1<<62)), true
	return nil
}

func (s *sizeFlag) String() string {
	if !s.given {
		return ""
	}
	return fmt.Sprint(s.bytes)
}

func (*sizeFlag) Type() string { return "size" }
