package uplink

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/rollfarm/rollfarm/internal/atomicfile"
	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/cache"
	"github.com/rollfarm/rollfarm/internal/client"
)

const (
	// inUse is how long after its last use a blob stays, whatever the budget: a rollout may be about to read it.
	inUse         = 10 * time.Minute
	fetchesAtOnce = 8
)

// Supply gives a worker the farm's blobs and builds. Its calls wait out any outage. It is safe for concurrent use.
type Supply struct {
	// Meter may be nil.
	Meter *cache.Meter

	client   *client.Client
	dir      blob.Dir
	budget   int64
	log      *slog.Logger
	patience time.Duration
	fetches  blob.Fetches

	mu sync.Mutex
	// room is what may be fetched before the next trim.
	room int64
}

// NewSupply keeps about budget bytes of blobs in dir, which must hold nothing that cannot be fetched again.
// Several processes may share it. log may be nil.
func NewSupply(c *client.Client, dir blob.Dir, budget int64, log *slog.Logger) *Supply {
	return &Supply{
		client: c, dir: dir, budget: budget, log: cmp.Or(log, slog.New(slog.DiscardHandler)),
		patience: 10 * time.Second,
	}
}

// Open implements blob.Source. Callers that want the same blob share one download.
func (s *Supply) Open(ctx context.Context, digest string) (*os.File, error) {
	f, hit, err := s.open(ctx, digest)
	if err == nil {
		s.Meter.Count(cache.KindBlob, hit)
	}
	return f, err
}

// Prefetch brings blobs to this host, a few at a time.
func (s *Supply) Prefetch(ctx context.Context, digests []string) error {
	fetches, ctx := errgroup.WithContext(ctx)
	fetches.SetLimit(fetchesAtOnce)
	for _, digest := range digests {
		fetches.Go(func() error {
			f, hit, err := s.open(ctx, digest)
			if err != nil {
				return err
			} else if !hit {
				s.Meter.Count(cache.KindBlob, false)
			}
			return f.Close()
		})
	}
	return fetches.Wait()
}

func (s *Supply) open(ctx context.Context, digest string) (f *os.File, hit bool, err error) {
	var fetched int64
	f, hit, err = s.fetches.Open(ctx, s.dir, digest, func() (_ *os.File, err error) {
		if fetched, err = s.fetch(ctx, digest); err != nil {
			return nil, err
		}
		return s.dir.Open(ctx, digest)
	})
	s.charge(fetched)
	return f, hit, err
}

func (s *Supply) fetch(ctx context.Context, digest string) (size int64, err error) {
	ctx, cancel := context.WithCancel(ctx) // or a download that the disk refused would wait out an outage
	defer cancel()
	from, to := io.Pipe()
	defer func() { _ = from.Close() }()
	go func() { to.CloseWithError(s.Download(ctx, digest, to)) }()
	_, size, err = s.dir.Put(ctx, from)
	return size, err
}

// charge trims the folder each time that an eighth of the budget has been fetched.
func (s *Supply) charge(size int64) {
	s.mu.Lock()
	s.room -= size
	due := s.room < 0
	if due {
		s.room = s.budget / 8
	}
	s.mu.Unlock()
	if due {
		if _, err := Trim(s.dir, s.budget, inUse); err != nil {
			s.log.Warn("could not trim the fetched files", "error", err)
		}
	}
}

// Trim removes fetched blobs, least recently used first, until the rest fit in budget. It spares those used within spare.
func Trim(dir blob.Dir, budget int64, spare time.Duration) (usage cache.Usage, err error) {
	listed, err := os.ReadDir(string(dir))
	if errors.Is(err, fs.ErrNotExist) {
		return usage, nil
	}
	var files []fs.FileInfo
	for _, entry := range listed {
		if info, gone := entry.Info(); gone == nil {
			files = append(files, info)
			usage.Kept++
			usage.Size += info.Size()
		}
	}
	slices.SortFunc(files, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
	for _, info := range files {
		age := time.Since(info.ModTime())
		if strings.HasPrefix(info.Name(), atomicfile.TempPrefix) {
			if age < 24*time.Hour { // its download may be waiting out an outage
				continue
			}
		} else if usage.Size <= budget {
			continue
		} else if age < spare {
			usage.Held++
			continue
		}
		if failure := os.Remove(filepath.Join(string(dir), info.Name())); failure != nil && !errors.Is(failure, fs.ErrNotExist) {
			err = errors.Join(err, fmt.Errorf("remove a fetched file: %w", failure))
			continue
		}
		usage.Removed, usage.Kept = usage.Removed+1, usage.Kept-1
		usage.Freed, usage.Size = usage.Freed+info.Size(), usage.Size-info.Size()
	}
	return usage, err
}
