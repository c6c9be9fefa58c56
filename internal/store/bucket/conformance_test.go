package bucket

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/iotest"
	"time"

	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/internal/store/storetest"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func open(t *testing.T, location string) store.Store {
	t.Helper()
	s, err := Open(t.Context(), location)
	must(t, err)
	return s
}

func noise(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(data)
	return data
}

func holds(t *testing.T, s store.Store, name string, want []byte) {
	t.Helper()
	if got, err := store.ReadAll(t.Context(), s, name); err != nil || !bytes.Equal(got, want) {
		t.Errorf("%s holds %d bytes %.20q (%v), want %d bytes %.20q", name, len(got), got, err, len(want), want)
	}
}

func names(t *testing.T, s store.Store, prefix string) (all []string) {
	t.Helper()
	entries, err := s.List(t.Context(), prefix)
	must(t, err)
	for _, e := range entries {
		all = append(all, e.Name)
	}
	return all
}

func TestDir(t *testing.T) { conform(t, open(t, "file://"+t.TempDir())) }

func TestBucket(t *testing.T) {
	storetest.Setenv(t)
	server := storetest.StartSeaweed(t)
	conform(t, open(t, server.Location("farm/one")))
	for name, test := range faults {
		t.Run(name, func(t *testing.T) { test(t, server) })
	}
}

func conform(t *testing.T, root store.Store) {
	for name, test := range map[string]func(*testing.T, store.Store){
		"Sizes": sizes, "OneWinner": oneWinner, "FailedFill": failedFill, "Replace": replace, "List": list, "Missing": missing,
	} {
		t.Run(name, func(t *testing.T) { test(t, root.Sub(name)) })
	}
}

func sizes(t *testing.T, s store.Store) {
	for _, size := range []int{0, 1, blockSize - 1, blockSize, blockSize + 1, 3*blockSize + 7, maxInMemory + blockSize} {
		name, data := fmt.Sprint("a/b/", size), noise(size)
		must(t, s.Create(t.Context(), name, func(w io.Writer) error {
			_, err := io.Copy(w, iotest.HalfReader(bytes.NewReader(data)))
			return err
		}))
		holds(t, s.Sub("a").Sub("b"), fmt.Sprint(size), data)
		f, err := s.Open(t.Context(), name)
		must(t, err)
		for range 30 {
			offset := rand.IntN(size + 2)
			got := make([]byte, 1+rand.IntN(2*blockSize)>>rand.IntN(16))
			want := make([]byte, len(got))
			wantN, wantErr := bytes.NewReader(data).ReadAt(want, int64(offset))
			if n, err := f.ReadAt(got, int64(offset)); n != wantN || !errors.Is(err, wantErr) || !bytes.Equal(got, want) {
				t.Fatalf("%d bytes at %d of %d: got %d (%v), want %d (%v), or they differ", len(got), offset, size, n, err, wantN, wantErr)
			}
		}
		must(t, f.Close())
	}
}

// oneWinner runs its races side by side, since SeaweedFS makes the writers of a name take turns, a second or two apart.
func oneWinner(t *testing.T, s store.Store) {
	var races sync.WaitGroup
	for race := range 8 {
		races.Go(func() { raceFor(t, s, fmt.Sprint("part-", race)) })
	}
	races.Wait()
}

func raceFor(t *testing.T, s store.Store, name string) {
	errs := make([]error, 4)
	var filled, done sync.WaitGroup
	filled.Add(len(errs))
	for i := range errs {
		done.Go(func() {
			arrive := sync.OnceFunc(filled.Done)
			defer arrive()
			errs[i] = s.Create(t.Context(), name, func(w io.Writer) error {
				arrive()
				filled.Wait()
				return store.Bytes(noise(5000 + i))(w)
			})
		})
	}
	done.Wait()
	winner := slices.Index(errs, nil)
	for i, err := range errs {
		if winner < 0 || i != winner && !errors.Is(err, fs.ErrExist) {
			t.Errorf("%s: want one winner, and the rest refused: %v", name, errs)
			return
		}
	}
	holds(t, s, name, noise(5000+winner))
}

func failedFill(t *testing.T, s store.Store) {
	must(t, s.Create(t.Context(), "old", store.Bytes([]byte("kept"))))
	broken := errors.New("broken")
	for _, size := range []int{10, maxInMemory + 1} {
		fill := func(w io.Writer) error {
			must(t, store.Bytes(noise(size))(w))
			if got := names(t, s, ""); !slices.Equal(got, []string{"old"}) {
				t.Errorf("during a write the folder lists %q", got)
			}
			return broken
		}
		for _, err := range []error{s.Create(t.Context(), "new", fill), s.Replace(t.Context(), "old", fill)} {
			if !errors.Is(err, broken) {
				t.Errorf("got %v, want the fill's error", err)
			}
		}
	}
	holds(t, s, "old", []byte("kept"))
	must(t, s.Create(t.Context(), "new", store.Bytes(nil)))
}

func replace(t *testing.T, s store.Store) {
	first, second := noise(3*blockSize), noise(3*blockSize+1)
	must(t, s.Replace(t.Context(), "f", store.Bytes(first)))
	f, err := s.Open(t.Context(), "f")
	must(t, err)
	must(t, s.Replace(t.Context(), "f", store.Bytes(second)))
	got := make([]byte, len(first))
	if _, err := f.ReadAt(got, 0); err == nil && !bytes.Equal(got, first) {
		t.Error("an open file gave the bytes of its successor")
	}
	must(t, f.Close())
	holds(t, s, "f", second)
}

func list(t *testing.T, s store.Store) {
	want := []string{"_job.yaml", "a b+c%20é", "part-1", "part-10", "part-2"}
	for _, name := range append([]string{"part-dir/inner", "../List2/part-3"}, want...) {
		must(t, s.Create(t.Context(), name, store.Bytes([]byte(name))))
	}
	if all, parts := names(t, s, ""), names(t, s, "part-"); !slices.Equal(all, want) || !slices.Equal(parts, want[2:]) {
		t.Errorf("listed %q and %q", all, parts)
	}
	if got, _ := s.List(t.Context(), "part-10"); len(got) != 1 || got[0].Size != 7 || time.Since(got[0].Modified).Abs() > time.Hour {
		t.Errorf("listed %+v", got)
	}
	if !strings.HasSuffix(s.String(), "/List") {
		t.Errorf("the folder is called %s", s)
	}
	// More than a page.
	var done sync.WaitGroup
	for writer := range 8 {
		done.Go(func() {
			for i := range 126 {
				if err := s.Replace(t.Context(), fmt.Sprintf("many/%d-%03d", writer, i), store.Bytes(nil)); err != nil {
					t.Error(err)
				}
			}
		})
	}
	done.Wait()
	if got := names(t, s.Sub("many"), ""); len(slices.Compact(got)) != 1008 || !slices.IsSorted(got) {
		t.Errorf("listed %d of 1008 files, or out of order", len(got))
	}
}

func missing(t *testing.T, s store.Store) {
	if got := names(t, s, ""); len(got) != 0 {
		t.Errorf("a new folder lists %q", got)
	}
	for range 2 {
		must(t, s.Remove(t.Context(), "f"))
		if _, err := s.Open(t.Context(), "f"); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("opening a missing file: %v", err)
		}
		must(t, s.Create(t.Context(), "f", store.Bytes([]byte("x"))))
	}
}

func TestBadLocations(t *testing.T) {
	storetest.Setenv(t)
	ended, cancel := context.WithCancel(t.Context())
	cancel() // so that one let through by mistake reaches nobody
	for _, location := range []string{
		"", "gs://b/p", "s3://", "s3://key:hunter2@b/p", "s3://127.0.0.1:9/b", "file://relative/path", "s3://b/%zz",
		"s3://b?endpoint=127.0.0.1:9", "s3://b?endpoint=http://key:hunter2@127.0.0.1:9", "s3://b?secret=hunter2", "s3://b?timeout=0", "s3://b?path_style=maybe",
	} {
		if _, err := Open(ended, location); !errors.Is(err, ErrLocation) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: %v", location, err)
		}
	}
}
