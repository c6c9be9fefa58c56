//go:build linux

package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"

	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/home"
	machine "github.com/rollfarm/rollfarm/worker/host"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

type gcReport struct {
	Cache   cache.Usage `json:"cache"`
	Blobs   cache.Usage `json:"blobs"`
	Fetched cache.Usage `json:"fetched"`
}

func newGCCommand() *cobra.Command {
	var keep sizeFlag
	var all, asJSON bool
	cmd := &cobra.Command{
		Use:   "gc",
		Short: "Free the disk of images, snapshots and job files that are not in use",
		Args:  cobra.NoArgs,
		RunE: func(cmd *cobra.Command, _ []string) error {
			if all && keep.given {
				return usagef("give either --keep or --all")
			}
			blobAge := 7 * 24 * time.Hour
			if all {
				keep, blobAge = sizeFlag{given: true}, 0
			}
			dir, err := home.Open()
			if err != nil {
				return err
			}
			m, err := machine.Open(dir, func(line string) { cmd.PrintErrln(line) })
			if err != nil {
				return err
			}
			var report gcReport
			var cacheErr, blobErr, fetchedErr error
			report.Cache, cacheErr = evict(m, keep)
			report.Blobs, blobErr = clearBlobs(dir, blobAge)
			report.Fetched, fetchedErr = uplink.Trim(fetchedDir(dir), fetchedBudget(dir, keep), 0)
			return errors.Join(cacheErr, blobErr, fetchedErr, m.Close(), report.print(cmd.OutOrStdout(), asJSON))
		},
	}
	cmd.Flags().Var(&keep, "keep", "keep `SIZE` of the most recently used (default: "+defaultBudgetHelp+")")
	cmd.Flags().BoolVar(&all, "all", false, "remove all that is not in use")
	cmd.Flags().BoolVar(&asJSON, "json", false, "print what was done as JSON")
	return cmd
}

func evict(m *machine.Host, budget sizeFlag) (cache.Usage, error) {
	if budget.given {
		return m.Cache.Evict(budget.bytes)
	}
	before, err := m.Cache.Evict(math.MaxInt64)
	if err != nil {
		return before, err
	}
	usage, err := m.Cache.Evict(defaultBudget(m.Cache.Dir, before.Size))
	usage.Removed += before.Removed
	usage.Freed += before.Freed
	return usage, err
}

// clearBlobs removes the old ones, unless a job is running: each run stores what it needs again.
func clearBlobs(dir home.Dir, age time.Duration) (usage cache.Usage, err error) {
	unlock, err := claimBlobs(dir)
	if err != nil {
		return usage, err
	}
	if unlock != nil {
		defer unlock()
	}
	files, err := os.ReadDir(string(dir.Blobs()))
	for _, file := range files {
		info, gone := file.Info()
		if gone != nil {
			continue
		}
		if old := time.Since(info.ModTime()) >= age; old && unlock == nil {
			usage.Held++
		} else if old {
			failure := os.Remove(filepath.Join(string(dir.Blobs()), file.Name()))
			if err = errors.Join(err, failure); failure == nil {
				usage.Removed++
				usage.Freed += info.Size()
				continue
			}
		}
		usage.Kept++
		usage.Size += info.Size()
	}
	return usage, err
}

func (r gcReport) print(w io.Writer, asJSON bool) error {
	if asJSON {
		return json.NewEncoder(w).Encode(r)
	}
	line := func(u cache.Usage) string {
		text := fmt.Sprintf("removed %d (%s), kept %d (%s)", u.Removed, humanize.IBytes(uint64(u.Freed)), u.Kept, humanize.IBytes(uint64(u.Size)))
		if u.Held > 0 {
			text += fmt.Sprintf("; %d stay because a job is running", u.Held)
		}
		return text
	}
	_, err := fmt.Fprintf(w, "images and snapshots  %s\njob files             %s\nfetched from a farm   %s\n", line(r.Cache), line(r.Blobs), line(r.Fetched))
	return err
}
