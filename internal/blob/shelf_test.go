package blob

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rollfarm/rollfarm/internal/store"
)

// remote is a folder that the shelf does not know to be one.
type remote struct {
	store.Dir
	opens atomic.Int64
	down  bool
}

func (r *remote) Open(ctx context.Context, name string) (store.File, error) {
	r.opens.Add(1)
	return r.Dir.Open(ctx, name)
}

func (r *remote) Create(ctx context.Context, name string, fill func(io.Writer) error) error {
	if r.down {
		return errors.New("down")
	}
	return r.Dir.Create(ctx, name, fill)
}

func put(t *testing.T, s *Shelf, text string) string {
	t.Helper()
	digest, size, err := s.Put(t.Context(), strings.NewReader(text))
	if err != nil || digest != Digest([]byte(text)) || size != int64(len(text)) {
		t.Fatalf("Put = %s, %d, %v", digest, size, err)
	}
	return digest
}

func reads(t *testing.T, s *Shelf, text string) {
	t.Helper()
	f, err := s.Open(t.Context(), Digest([]byte(text)))
	if err != nil {
		t.Error(err)
		return
	}
	defer func() { _ = f.Close() }()
	if got, err := io.ReadAll(f); err != nil || string(got) != text {
		t.Errorf("read %.20q (%v), want %.20q", got, err, text)
	}
}

func TestShelvesShareAStore(t *testing.T) {
	for _, s := range []store.Store{store.Dir(t.TempDir()), &remote{Dir: store.Dir(t.TempDir())}} {
		first, second := NewShelf(s, Dir(t.TempDir())), NewShelf(s, Dir(t.TempDir()))
		for _, text := range []string{"", "tests"} {
			digest := Digest([]byte(text))
			if _, err := second.Open(t.Context(), digest); !errors.Is(err, fs.ErrNotExist) {
				t.Errorf("opening a missing blob: %v", err)
			}
			for _, want := range []bool{false, true} {
				if has, err := second.Has(t.Context(), digest); has != want || err != nil {
					t.Errorf("Has = %v, %v, want %v", has, err, want)
				}
				put(t, first, text)
			}
			reads(t, second, text)
		}
		if _, err := first.Open(t.Context(), "sha256:../"+strings.Repeat("a", 61)); err == nil || errors.Is(err, fs.ErrNotExist) {
			t.Errorf("a path in place of a digest gave %v", err)
		}
	}
}

func TestAFolderIsClosedAndNotCopied(t *testing.T) {
	dir, cache := filepath.Join(t.TempDir(), "results", "_blobs"), t.TempDir()
	s := NewShelf(store.Dir(dir), Dir(cache))
	put(t, s, "hidden")
	reads(t, s, "hidden")
	if info, err := os.Stat(dir); err != nil || info.Mode().Perm() != 0o700 {
		t.Errorf("the folder is %v (%v)", info, err)
	}
	if copies, _ := os.ReadDir(cache); len(copies) > 0 {
		t.Errorf("the cache holds %v", copies)
	}
}

func TestFetchesAreSharedAndVerified(t *testing.T) {
	r, text := &remote{Dir: store.Dir(t.TempDir())}, strings.Repeat("large", 1<<20)
	digest := put(t, NewShelf(r, Dir(t.TempDir())), text)
	s := NewShelf(r, Dir(t.TempDir()))
	var done sync.WaitGroup
	for range 16 {
		done.Go(func() { reads(t, s, text) })
	}
	if done.Wait(); r.opens.Load() != 1 {
		t.Errorf("it was fetched %d times", r.opens.Load())
	}
	if err := r.Replace(t.Context(), digest[len(prefix):], store.Bytes([]byte("other"))); err != nil {
		t.Fatal(err)
	}
	s = NewShelf(r, Dir(t.TempDir()))
	for range 2 {
		if _, err := s.Open(t.Context(), digest); err == nil || !strings.Contains(err.Error(), "damaged") {
			t.Errorf("a damaged blob gave %v", err)
		}
	}
}

func TestPutFailsWithItsStore(t *testing.T) {
	s := NewShelf(&remote{Dir: store.Dir(t.TempDir()), down: true}, Dir(t.TempDir()))
	_, _, err := s.Put(t.Context(), strings.NewReader("x"))
	if _, openErr := s.Open(t.Context(), Digest([]byte("x"))); err == nil || openErr == nil {
		t.Errorf("a blob that the store refused: Put gave %v and Open %v", err, openErr)
	}
}

func TestTheCacheIsBounded(t *testing.T) {
	cache := t.TempDir()
	s := NewShelf(&remote{Dir: store.Dir(t.TempDir())}, Dir(cache))
	s.cache.limit = 8 * leastCost
	for i := range 30 {
		put(t, s, fmt.Sprint(i))
		reads(t, s, fmt.Sprint(i/2))
		if kept, _ := os.ReadDir(cache); len(kept) == 0 || len(kept) > 8 {
			t.Fatalf("the cache holds %d blobs, and has room for 8", len(kept))
		}
	}
	tooLarge := strings.Repeat("x", 9*leastCost)
	put(t, s, tooLarge)
	reads(t, s, tooLarge)
}
