package plan

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/tasks"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// writePlan gives each of three tasks the same spans.
func writePlan(t *testing.T, spans ...Span) (blob.Dir, string, *Manifest) {
	t.Helper()
	dir := blob.Dir(t.TempDir())
	w := NewWriter(dir, "n", 7, tasks.Agent{Kind: tasks.AgentSamples})
	for i, isolation := range []tasks.Isolation{tasks.IsolationNamespace, tasks.IsolationMicroVM, tasks.IsolationNamespace} {
		must(t, w.AddTask(tasks.Task{ID: fmt.Sprint(i), Metadata: `{"a":1,"b":1}`, Environment: tasks.Environment{Isolation: isolation}}))
		for _, span := range spans {
			must(t, w.AddSpan(t.Context(), span))
		}
	}
	digest, m, err := w.Close(t.Context())
	must(t, err)
	return dir, digest, m
}

func TestEveryIndexReadsBackAcrossChunks(t *testing.T) {
	const rows = 1500
	var spans []Span
	for i := range rows {
		spans = append(spans, Span{Count: 2, Completion: fmt.Sprint("c", i), Metadata: fmt.Sprintf(`{"b":%d}`, i)})
	}
	dir, digest, m := writePlan(t, spans...)
	if len(m.Chunks) != 3 || m.Tasks != 3 || m.Rollouts != 6*rows || m.Isolation != tasks.IsolationMicroVM {
		t.Fatalf("manifest = %+v", m)
	}
	reader := NewReader(dir)
	reader.chunks.size = 2
	var wg sync.WaitGroup
	for start := range int64(4) {
		wg.Go(func() {
			for index := start; index < m.Rollouts; index += 4 {
				r, err := reader.Rollout(t.Context(), digest, "job", index)
				sample := index % (2 * rows)
				if err != nil || r.Task.ID != fmt.Sprint(index/(2*rows)) || r.Sample != sample || r.ID != fmt.Sprint("job-", index) ||
					r.Completion != fmt.Sprint("c", sample/2) || r.Task.Metadata != fmt.Sprintf(`{"a":1,"b":%d}`, sample/2) {
					t.Errorf("index %d: %+v, %v", index, r, err)
					return
				}
			}
		})
	}
	wg.Wait()
	for _, index := range []int64{-1, m.Rollouts} {
		if _, err := reader.Rollout(t.Context(), digest, "job", index); err == nil {
			t.Errorf("index %d was accepted", index)
		}
	}
	environments, err := reader.Environments(t.Context(), digest)
	if err != nil || len(environments) != 2 || environments[1].Isolation != tasks.IsolationMicroVM {
		t.Errorf("environments = %+v, %v", environments, err)
	}
}

func TestChunksAreBoundedInBytesNotInRollouts(t *testing.T) {
	long := Span{Count: 1, Completion: strings.Repeat("x", maxChunkBytes/2)}
	if _, _, m := writePlan(t, long, long); len(m.Chunks) != 3 {
		t.Errorf("six long rows made %d chunks", len(m.Chunks))
	}
	dir, digest, m := writePlan(t, Span{Count: 10_000_000})
	r, err := NewReader(dir).Rollout(t.Context(), digest, "job", 29_999_999)
	if err != nil || len(m.Chunks) != 1 || r.Task.ID != "2" || r.Sample != 9_999_999 {
		t.Errorf("%d chunks, %+v, %v", len(m.Chunks), r, err)
	}
}

func TestDamageIsReportedAndNotRemembered(t *testing.T) {
	dir, digest, m := writePlan(t, Span{Count: 1})
	path := filepath.Join(string(dir), strings.TrimPrefix(m.Chunks[0].Blob, "sha256:"))
	whole, err := os.ReadFile(path)
	must(t, err)
	reader := NewReader(dir)
	read := func() error { _, err := reader.Rollout(context.Background(), digest, "job", 0); return err }
	must(t, os.Remove(path))
	if err := read(); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("missing chunk: %v", err)
	}
	must(t, os.WriteFile(path, []byte(strings.Replace(string(whole), `"0"`, `"9"`, 1)), 0o600))
	if read() == nil {
		t.Error("a changed chunk was accepted")
	}
	must(t, os.WriteFile(path, whole, 0o600))
	must(t, read())
}

func TestSeeds(t *testing.T) {
	// Among this many random 31-bit numbers, about twenty would collide.
	seen := map[int64]bool{}
	for sample := range int64(300_000) {
		seed := RolloutSeed(0, "t", sample)
		if seed < 0 || seed >= 1<<31 || seen[seed] {
			t.Fatalf("sample %d has seed %d", sample, seed)
		}
		seen[seed] = true
	}
	if base := RolloutSeed(0, "t", 0); base == RolloutSeed(1, "t", 0) || base == RolloutSeed(0, "u", 0) {
		t.Error("the seed ignores the job's seed or the task")
	}
	grader := map[int64]bool{}
	for _, c := range []struct {
		seed              int64
		id, tests, prompt string
	}{{0, "t", "a", ""}, {0, "t", "a", "same seed"}, {1, "t", "a", ""}, {0, "u", "a", ""}, {0, "t", "b", ""}} {
		seed, err := GraderSeed(c.seed, &tasks.Task{ID: c.id, Prompt: c.prompt, Score: tasks.Score{Tests: c.tests}})
		must(t, err)
		grader[seed] = true
	}
	if len(grader) != 4 {
		t.Errorf("%d distinct grader seeds, want 4", len(grader))
	}
}

func TestAReaderHoldsFewChunksOfALongPlan(t *testing.T) {
	dir, digest, m := writePlan(t, slices.Repeat([]Span{{Count: 1, Completion: strings.Repeat("x", maxChunkBytes)}}, 2)...)
	reader, ids := NewReader(dir), ""
	for task, err := range reader.Tasks(t.Context(), digest) {
		must(t, err)
		ids += task.ID
	}
	if held := len(reader.chunks.entries); ids != "001122" || held != chunksBehind {
		t.Errorf("tasks %s, with %d of %d chunks held", ids, held, len(m.Chunks))
	}
}

func TestPlansThatShareAChunkKeepTheirOwnSeeds(t *testing.T) {
	dir, task := blob.Dir(t.TempDir()), tasks.Task{ID: "t"}
	reader := NewReader(dir)
	for _, seed := range []int64{1, 2, 1} {
		w := NewWriter(dir, "n", seed, tasks.Agent{})
		must(t, errors.Join(w.AddTask(task), w.AddSpan(t.Context(), Span{Count: 1})))
		digest, _, err := w.Close(t.Context())
		must(t, err)
		want, _ := GraderSeed(seed, &task)
		if r, err := reader.Rollout(t.Context(), digest, "job", 0); err != nil || r.GraderSeed != want {
			t.Errorf("seed %d: the grader's is %d (%v), want %d", seed, r.GraderSeed, err, want)
		}
	}
}
