package orchestrator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"slices"
	"strings"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/internal/store/bucket"
	"github.com/rollfarm/rollfarm/internal/store/storetest"
	"github.com/rollfarm/rollfarm/tasks"
)

var errKilled = errors.New("killed")

// interrupted calls before ahead of each change, and makes none if that fails.
type interrupted struct {
	store.Store
	before func() error
}

func (s interrupted) Sub(name string) store.Store { return interrupted{s.Store.Sub(name), s.before} }

func (s interrupted) Create(ctx context.Context, name string, fill func(io.Writer) error) error {
	if err := s.before(); err != nil {
		return err
	}
	return s.Store.Create(ctx, name, fill)
}

func (s interrupted) Replace(ctx context.Context, name string, fill func(io.Writer) error) error {
	if err := s.before(); err != nil {
		return err
	}
	return s.Store.Replace(ctx, name, fill)
}

func (s interrupted) Remove(ctx context.Context, name string) error {
	if err := s.before(); err != nil {
		return err
	}
	return s.Store.Remove(ctx, name)
}

// atChange lets others act just before a writer's nth change, counting from 0. If dies is set, it makes no more.
func atChange(s store.Store, n int, dies bool, others func()) store.Store {
	return interrupted{s, func() error {
		if n--; n == -1 {
			others()
		}
		if n < 0 && dies {
			return errKilled
		}
		return nil
	}}
}

// rowsBy makes rows whose worker and transcript name their author. Odd ones are scored.
func rowsBy(author string, indexes ...int64) map[int64]tasks.Result {
	rows := map[int64]tasks.Result{}
	for _, index := range indexes {
		row := tasks.Result{RolloutID: fmt.Sprint(index), Worker: author, Status: tasks.StatusError, Transcript: &tasks.Transcript{Model: author}}
		if index%2 == 1 {
			row.Status, row.Reward = tasks.StatusScored, new(1.0)
		}
		rows[index] = row
	}
	return rows
}

// readAsAUser lists, as index and author, all that a reader of one folder's Parquet files finds.
func readAsAUser(t *testing.T, folder store.Store) (found []string) {
	t.Helper()
	entries, err := folder.List(t.Context(), "part-")
	for _, entry := range entries {
		data, readErr := store.ReadAll(t.Context(), folder, entry.Name)
		rows, parseErr := parquet.Read[struct {
			ID     string `parquet:"rollout_id"`
			Worker string `parquet:"worker"`
			Model  string `parquet:"model"`
		}](strings.NewReader(string(data)), int64(len(data)))
		err = errors.Join(err, readErr, parseErr)
		for _, row := range rows {
			found = append(found, row.ID+row.Worker+row.Model)
		}
	}
	if err != nil {
		t.Fatal(err)
	}
	slices.Sort(found)
	return found
}

// expectSound checks what must hold at every moment, and with settled what holds once a collector has come by.
func expectSound(t *testing.T, results store.Store, settled bool) (rows []string) {
	t.Helper()
	rows, transcripts := readAsAUser(t, results), readAsAUser(t, results.Sub("_transcripts"))
	drafts, _ := results.List(t.Context(), draftPrefix)
	doubled := len(slices.CompactFunc(slices.Clone(transcripts), func(a, b string) bool { return a[0] == b[0] })) < len(transcripts)
	bare := slices.ContainsFunc(rows, func(row string) bool { return !slices.Contains(transcripts, row) })
	if doubled || bare || settled && (len(rows) != len(transcripts) || len(drafts) > 0) {
		t.Errorf("rows %v, transcripts %v, drafts %v", rows, transcripts, drafts)
	}
	return rows
}

// complete is a collector that gives each of four rollouts a row.
func complete(t *testing.T, results store.Store, job Job, author string) error {
	c, err := newCollector(t.Context(), nil, results, job, 0)
	if err != nil || c.complete() {
		return err
	}
	missing := slices.DeleteFunc([]int64{0, 1, 2, 3}, func(index int64) bool { return !c.lacks(index) })
	return writePart(t.Context(), results, job, 0, c.nextPart, rowsBy(author, missing...))
}

func TestOneTranscriptPerRowWhateverHappens(t *testing.T) {
	t.Run("folder", func(t *testing.T) { testTranscriptsIn(t, store.Dir(t.TempDir())) })
	t.Run("bucket", func(t *testing.T) {
		storetest.Setenv(t)
		results, err := bucket.Open(t.Context(), storetest.StartSeaweed(t).Location("results"))
		if err != nil {
			t.Fatal(err)
		}
		testTranscriptsIn(t, results)
	})
}

func testTranscriptsIn(t *testing.T, root store.Store) {
	job, _ := testJob(t, 4)
	retry := job
	retry.Generation = 1
	must := func(t *testing.T, err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	cases := 0
	each := func(name string, changes int, test func(t *testing.T, results store.Store, n int, dies bool)) {
		for n := range changes {
			for _, dies := range []bool{true, false} {
				cases++
				t.Run(fmt.Sprintf("%s before change %d, dies: %v", name, n, dies), func(t *testing.T) { test(t, root.Sub(fmt.Sprint(cases)), n, dies) })
			}
		}
	}
	each("a rival and a retry come", 4, func(t *testing.T, results store.Store, n int, dies bool) {
		first := "a"
		if n == 0 {
			first = "b"
		}
		_ = writePart(t.Context(), atChange(results, n, dies, func() {
			expectSound(t, results, false)
			must(t, complete(t, results, job, "b"))
			expectSound(t, results, true)
			must(t, complete(t, results, retry, "c"))
		}), job, 0, 0, rowsBy("a", 0, 1))
		if got, want := fmt.Sprint(expectSound(t, results, true)), "[0c 1"+first+" 2c 3b]"; got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	})
	each("a rival that is already open writes", 4, func(t *testing.T, results store.Store, n int, dies bool) {
		_ = writePart(t.Context(), atChange(results, n, dies, func() {
			if err := writePart(t.Context(), results, job, 0, 0, rowsBy("b", 1, 2)); errors.Is(err, fs.ErrExist) != (n > 0) {
				t.Errorf("the rival got %v", err)
			}
			expectSound(t, results, false)
		}), job, 0, 0, rowsBy("a", 0, 1))
		expectSound(t, results, false)
		must(t, complete(t, results, job, "c"))
		expectSound(t, results, true)
	})
	each("a loser", 2, func(t *testing.T, results store.Store, n int, dies bool) {
		must(t, complete(t, results, job, "a"))
		if writePart(t.Context(), atChange(results, n, dies, func() {}), job, 0, 0, rowsBy("b", 0, 1)) == nil {
			t.Error("it won")
		}
		expectSound(t, results, false)
		must(t, settleTables(t.Context(), results, "part-"))
		expectSound(t, results, true)
	})
	each("a retry", 6, func(t *testing.T, results store.Store, n int, dies bool) {
		must(t, complete(t, results, job, "a"))
		_ = complete(t, atChange(results, n, dies, func() {
			expectSound(t, results, false)
			must(t, complete(t, results, retry, "b"))
		}), retry, "b")
		if got := fmt.Sprint(expectSound(t, results, true)); got != "[0b 1a 2b 3a]" {
			t.Errorf("got %s", got)
		}
	})
	t.Run("a part is deleted", func(t *testing.T) {
		results := root.Sub("deleted")
		must(t, errors.Join(complete(t, results, job, "a"), results.Remove(t.Context(), partName(0, 0)), complete(t, results, job, "b")))
		expectSound(t, results, true)
	})
	t.Run("a part without transcripts takes the name", func(t *testing.T) {
		results := root.Sub("plain")
		err := writePart(t.Context(), atChange(results, 2, false, func() {
			must(t, writePart(t.Context(), results, job, 0, 0, map[int64]tasks.Result{3: {}}))
		}), job, 0, 0, rowsBy("a", 0))
		if left := readAsAUser(t, results.Sub("_transcripts")); !errors.Is(err, fs.ErrExist) || len(left) > 0 {
			t.Errorf("%v, and it left %v", err, left)
		}
	})
	t.Run("a draft names its job", func(t *testing.T) {
		results := root.Sub("draft")
		_ = writePart(t.Context(), atChange(results, 2, true, func() {}), job, 0, 0, rowsBy("a", 0))
		if owner, err := Identify(t.Context(), results); err != nil || owner == nil || *owner != job.Identity {
			t.Errorf("%v, %v", owner, err)
		}
	})
}
