package blob

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"sync"
	"time"
)

// Fetches lets the callers that miss the same blob share one download. Its zero value is ready.
type Fetches struct {
	mu      sync.Mutex
	running map[string]chan struct{}
}

// Open opens dir's copy of a blob, and dates it as used. If there is none, one caller's fetch puts it
// there and opens it while the others wait. They do not get its failure, which may be only its
// context's end: the next one tries. hit says that the caller neither fetched nor waited.
func (s *Fetches) Open(ctx context.Context, dir Dir, digest string, fetch func() (*os.File, error)) (f *os.File, hit bool, err error) {
	for hit = true; ; hit = false {
		if f, err = dir.use(ctx, digest); !errors.Is(err, fs.ErrNotExist) {
			return f, hit, err
		}
		done, ours := s.begin(digest)
		if ours {
			break
		}
		select {
		case <-done:
		case <-ctx.Done():
			return nil, false, ctx.Err()
		}
	}
	defer s.end(digest)
	// Another download may have ended just now.
	if f, err = dir.use(ctx, digest); errors.Is(err, fs.ErrNotExist) {
		f, err = fetch()
	}
	return f, false, err
}

func (s *Fetches) begin(digest string) (done <-chan struct{}, ours bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if done, begun := s.running[digest]; begun {
		return done, false
	}
	if s.running == nil {
		s.running = map[string]chan struct{}{}
	}
	s.running[digest] = make(chan struct{})
	return nil, true
}

func (s *Fetches) end(digest string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.running[digest])
	delete(s.running, digest)
}

func (d Dir) use(ctx context.Context, digest string) (*os.File, error) {
	f, err := d.Open(ctx, digest)
	if err == nil {
		_ = os.Chtimes(f.Name(), time.Time{}, time.Now()) // only the order of trimming rests on it
	}
	return f, err
}
