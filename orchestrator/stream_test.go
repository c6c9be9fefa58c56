package orchestrator

import (
	"context"
	"errors"
	"fmt"
	"io"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
	"github.com/rollfarm/rollfarm/internal/plan"
	"github.com/rollfarm/rollfarm/internal/scratch"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/tasks"
)

// streamed is a job of five tasks in ranges of four, with real NATS and real parts.
type streamed struct {
	t      *testing.T
	bus    *bus.Bus
	dir    store.Dir
	plans  *plan.Reader
	record record
}

var groupSizes = []int64{3, 1, 6, 2, 3}

func (s *streamed) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

func newStreamed(t *testing.T) *streamed {
	s := &streamed{t: t, dir: store.Dir(t.TempDir())}
	s.bus = bustest.Open(t)
	blobs := blob.Dir(t.TempDir())
	w := plan.NewWriter(blobs, "job", 0, tasks.Agent{})
	for i, size := range groupSizes {
		s.must(w.AddTask(tasks.Task{ID: fmt.Sprint(i)}))
		for range size {
			s.must(w.AddSpan(t.Context(), plan.Span{Count: 1, Completion: string(make([]byte, 300<<10))})) // so that tasks span chunks
		}
	}
	digest, manifest, err := w.Close(t.Context())
	s.must(err)
	s.plans, s.record.Job = plan.NewReader(blobs), Job{Identity: Identity{ID: "job", Plan: digest, RangeSize: 4}, Rollouts: manifest.Rollouts}
	return s
}

func (s *streamed) newStream() *Stream {
	return &Stream{
		bus: s.bus, plans: s.plans, results: s.dir.Sub, record: func(context.Context, string) (record, error) { return s.record, nil },
		tails: map[bus.Range]*tail{}, labels: map[labelledPart]label{},
	}
}

func (s *streamed) commit(index int64, tag string, scored bool) {
	job := s.record.Job
	rollout, err := s.plans.Rollout(s.t.Context(), job.Plan, job.ID, index)
	s.must(err)
	row := tasks.NewResult(rollout)
	if row.Stdout, row.Status = tag, tasks.StatusError; scored {
		row.Status, row.Reward = tasks.StatusScored, new(1.0)
	}
	s.must(s.bus.Commit(s.t.Context(), job.span(index/4*4), index, row))
}

func (s *streamed) collect(first int64) *collector {
	c, err := newCollector(s.t.Context(), s.bus, s.dir.Sub(s.record.Job.ID), s.record.Job, first)
	s.must(err)
	s.must(errors.Join(c.catchUp(s.t.Context()), c.cut(s.t.Context())))
	return c
}

func tagOf(row tasks.Result, _ bool) (*io.SectionReader, error) {
	tag := row.RolloutID + " " + row.Stdout
	return io.NewSectionReader(strings.NewReader(tag), 0, int64(len(tag))), nil
}

func textOf(row *io.SectionReader) string {
	text, _ := scratch.ReadAll(row)
	return string(text)
}

func TestAReaderGetsEachRowThatCountsOnce(t *testing.T) {
	s := newStreamed(t)
	for seed := range uint64(12) {
		random, q := rand.New(rand.NewPCG(seed, 0)), Query{Groups: seed%2 == 1, Limit: 1 + int(seed), Encode: tagOf}
		s.record.Job.ID, s.record.Job.Generation = fmt.Sprint("job", seed), 0
		id, stream, got := s.record.Job.ID, s.newStream(), map[string]int{}
		read := func() bool {
			if random.IntN(3) == 0 {
				stream = s.newStream() // another server
			}
			page, err := stream.Read(t.Context(), id, q)
			if s.must(err); random.IntN(4) == 0 { // the answer was lost
				return false
			}
			for _, group := range page.Groups {
				if n := group.TaskID[0] - '0'; q.Groups && int64(len(group.Results)) != groupSizes[n] {
					t.Fatalf("seed %d: task %d came with %d rows", seed, n, len(group.Results))
				}
				for _, row := range group.Results {
					if !q.Groups || !group.Supersedes || got[textOf(row)] == 0 {
						got[textOf(row)]++
					}
				}
			}
			q.Cursor = page.Cursor
			return page.Done
		}
		want, missing := map[string]int{}, random.Perm(int(s.record.Job.Rollouts))
		for generation := range int64(2) {
			s.record.Job.Generation, s.record.Summary = generation, nil
			var failed []int
			for _, index := range missing {
				if generation > 0 {
					s.collect(int64(index / 4 * 4))
				}
				tag, scored := fmt.Sprint("generation ", generation), generation > 0 || random.IntN(4) > 0
				if s.commit(int64(index), tag, scored); !scored {
					failed = append(failed, index)
				}
				want[fmt.Sprint(id, "-", index, " ", tag)] = 1
				for _, step := range random.Perm(4)[:random.IntN(4)] {
					[]func(){
						func() { read() }, func() { read() }, func() { s.collect(int64(index / 4 * 4)) },
						func() { s.commit(int64(index), "a late double", true) },
					}[step]()
				}
			}
			for first := int64(0); first < s.record.Job.Rollouts; first += 4 {
				s.collect(first)
			}
			for s.record.Summary, missing = new(Summary), failed; !read(); {
			}
			if !maps.Equal(got, want) {
				t.Fatalf("seed %d, generation %d:\n got %v\nwant %v", seed, generation, got, want)
			}
		}
	}
}

func TestAWaitingReaderGetsARowThatIsInNoPart(t *testing.T) {
	s := newStreamed(t)
	pages := make(chan Page)
	go func() {
		page, _ := s.newStream().Read(t.Context(), "job", Query{Limit: 9, Wait: time.Hour, Encode: tagOf})
		pages <- page
	}()
	s.commit(5, "new", true)
	if page := <-pages; len(page.Groups) != 1 || textOf(page.Groups[0].Results[0]) != "job-5 new" || page.Done {
		t.Errorf("%+v", page)
	}
}

func TestAReaderIsToldOfRowsThatAreLost(t *testing.T) {
	s := newStreamed(t)
	s.commit(0, "kept", true)
	s.collect(0)
	s.record.Summary = &Summary{Tally: Tally{Statuses: map[string]int64{tasks.StatusScored: 3}}}
	page, err := s.newStream().Read(t.Context(), "job", Query{Limit: 10, Encode: tagOf})
	if s.must(err); len(page.Groups) != 1 || page.Done {
		t.Fatalf("the first page has %d rows, and done is %v", len(page.Groups), page.Done)
	}
	_, err = s.newStream().Read(t.Context(), "job", Query{Cursor: page.Cursor, Limit: 10, Encode: tagOf})
	if !errors.Is(err, ErrRowsLost) || !strings.HasPrefix(err.Error(), "2 of") {
		t.Errorf("the second gives %v", err)
	}
}

func TestCursors(t *testing.T) {
	job, random := Job{Identity: Identity{ID: "job"}, Rollouts: 10_000_000, Generation: 1}, rand.New(rand.NewPCG(1, 2))
	had, set := delivered{1: runs{{0, 8_999_999}}}, map[int64]bool{}
	for range window * DefaultRangeSize * 2 / 3 { // the worst disorder that the window allows
		index := 9_000_000 + random.Int64N(window*DefaultRangeSize)
		had[1], set[index] = had[1].with(index), true
	}
	cursor := had.encode("job")
	back, err := decodeCursor(cursor, job)
	if err != nil || !slices.Equal(back[1], had[1]) || len(cursor) > 32<<10 {
		t.Fatalf("a cursor of %d bytes: %v", len(cursor), err)
	}
	for index := int64(9_000_000); index < 9_070_000; index++ {
		if back[1].covers(index, index) != set[index] {
			t.Fatalf("index %d", index)
		}
	}
	for _, bad := range []string{"?", cursor[:len(cursor)/2], had.encode("other"), delivered{2: had[1]}.encode("job"), delivered{0: {{5, 1e7}}}.encode("job")} {
		if _, err := decodeCursor(bad, job); !errors.Is(err, ErrCursor) {
			t.Errorf("%.20q: %v", bad, err)
		}
	}
}
