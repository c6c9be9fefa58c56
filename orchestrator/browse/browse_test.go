package browse

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"math"
	"reflect"
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/scoring/stats"
	"github.com/rollfarm/rollfarm/tasks"
)

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func same(t *testing.T, what string, got, want any) {
	t.Helper()
	if !reflect.DeepEqual(got, want) {
		t.Errorf("%s: got %+v, want %+v", what, got, want)
	}
}

// rowsOf makes rollouts from first to before end. Every third passes, every seventh is an error, and every 50th is flagged.
func rowsOf(first, end, samples int) (rows []tasks.Result) {
	for i := first; i < end; i++ {
		row := tasks.Result{
			JobID: "job", RolloutID: fmt.Sprint("job-", i), TaskID: fmt.Sprint("t", i/samples), Sample: int64(i % samples), Seed: math.MaxInt64,
			Status: tasks.StatusScored, Reward: new(0.3), Passed: new(false), Verdict: "failed", Completion: fmt.Sprint("text ", i), StartedAt: time.UnixMilli(int64(1e12 + i)),
			ForkMS: 1, AgentMS: 2, ScoreMS: 3,
		}
		if i%7 == 0 {
			row.Status, row.Reward, row.Passed, row.Verdict = tasks.StatusError, nil, nil, ""
		} else if i%3 == 0 {
			row.Reward, row.Passed, row.Verdict = new(1.0), new(true), "passed"
		}
		if i%50 == 49 {
			row.Flags = []string{"a", "b"}
		}
		rows = append(rows, row)
	}
	return rows
}

func writePart(t testing.TB, to store.Store, n int, rows []tasks.Result) {
	t.Helper()
	name := fmt.Sprintf("part-%06d.parquet", n)
	for _, table := range datasets.Tables {
		if slices.ContainsFunc(rows, func(row tasks.Result) bool { return table.Has(&row) }) {
			check(t, to.Sub(table.Folder()).Replace(t.Context(), name, func(w io.Writer) error { return table.Write(w, nil, rows) }))
		}
	}
	check(t, to.Replace(t.Context(), name, func(w io.Writer) error {
		part := datasets.NewPartWriter(w, nil)
		for _, row := range rows {
			check(t, part.Write(row))
		}
		return part.Close()
	}))
}

// wholeOverview asks until no part is pending.
func wholeOverview(t *testing.T, library *Library, job Job) Overview {
	t.Helper()
	for {
		o, err := library.Overview(t.Context(), job)
		if check(t, err); o.PendingParts == 0 {
			return o
		}
	}
}

type countedStore struct {
	store.Store
	opens atomic.Int64
}

func (s *countedStore) Open(ctx context.Context, name string) (store.File, error) {
	s.opens.Add(1)
	return s.Store.Open(ctx, name)
}

func TestIndexFollowsNewAndReplacedParts(t *testing.T) {
	results, library := &countedStore{Store: store.Dir(t.TempDir())}, NewLibrary(1<<30)
	job := Job{ID: "job", Results: results}
	expect := func(opens int64, rows []tasks.Result) (o Overview) {
		t.Helper()
		o = wholeOverview(t, library, job)
		var tally stats.Tally
		for _, row := range rows {
			tally.Add(row)
		}
		want := tally.Report()
		same(t, "counts", []int64{o.Rows, o.Scored, o.Passed, int64(o.Tasks)}, []int64{want.Rollouts, want.Scored, want.Passed, int64(want.Tasks)})
		same(t, "pass@k", o.PassAt, want.PassAt)
		same(t, "parts read", results.opens.Swap(0), opens)
		return o
	}
	writePart(t, results, 0, rowsOf(0, 50, 10))
	expect(1, rowsOf(0, 50, 10))
	writePart(t, results, 1, rowsOf(50, 100, 10))
	job.Sealed = true
	o := expect(1, rowsOf(0, 100, 10))
	same(t, "verdicts", o.Verdicts, map[string]int64{"error": 15, "passed": 29, "failed": 56})
	same(t, "flags", o.Flags, map[string]int64{"a": 2, "b": 2})
	same(t, "rewards", o.Rewards, Histogram{0, 1, []int64{0, 0, 0, 56, 0, 0, 0, 0, 0, 29}})
	same(t, "ends", []float64{o.Ended.From, float64(o.Ended.Counts[0]), float64(o.Ended.Counts[1])}, []float64{1e12 + 6, 84, 16})
	expect(0, rowsOf(0, 100, 10))

	// A retry strips a part of its unscored rows, which come again in a new one.
	kept := slices.DeleteFunc(rowsOf(0, 50, 10), func(row tasks.Result) bool { return row.Reward == nil })
	again := rowsOf(7, 8, 10)
	again[0].Status, again[0].Reward, again[0].Passed, again[0].Completion = tasks.StatusScored, new(1.0), new(true), "again"
	writePart(t, results, 0, kept)
	writePart(t, results, 2, again)
	job.Generation++
	expect(2, slices.Concat(kept, again, rowsOf(50, 100, 10)))
	detail, err := library.Rollout(t.Context(), job, "job-7")
	check(t, err)
	same(t, "the retried row", detail.Row["completion"], "again")
	for _, id := range []string{"job-14", "other-7", "job-07", "job-", ""} {
		if _, err := library.Rollout(t.Context(), job, id); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("rollout %q gave %v", id, err)
		}
	}
}

func TestGridFiltersAndPages(t *testing.T) {
	results := store.Dir(t.TempDir())
	writePart(t, results, 0, rowsOf(130, 300, 25))
	writePart(t, results, 1, rowsOf(0, 130, 25))
	x, err := Open(t.Context(), results)
	check(t, err)
	for want, q := range map[string]Query{
		"12/300 t0:0,1>2 t1:0,1>2":             {Limit: 2, Samples: 2},
		"12/300 t5:4,5,6>7":                    {Offset: 5, Limit: 1, Sample: 4, Samples: 3},
		"12/300":                               {Offset: 99, Limit: 1, Samples: 1},
		"12/43 t0:0,7,14,21>0 t1:3,10,17,24>0": {Verdict: "error", Limit: 2, Samples: 4},
		"6/6 t1:24>0":                          {Flag: "b", Limit: 1, Samples: 9},
		"2/2 t3:24>0 t9:24>0":                  {Flag: anyFlag, Verdict: "passed", Limit: 9, Samples: 9},
		"3/75 t10:0>1":                         {Task: "t1", Offset: 1, Limit: 1, Samples: 1},
		"0/0":                                  {Flag: "c", Limit: 1, Samples: 1},
	} {
		g := x.Grid(q)
		got := fmt.Sprintf("%d/%d", g.MatchingTasks, g.MatchingRollouts)
		for _, row := range g.Tasks {
			var samples []string
			for _, c := range row.Cells {
				samples = append(samples, fmt.Sprint(c.Sample))
			}
			got += fmt.Sprintf(" %s:%s>%d", row.TaskID, strings.Join(samples, ","), row.NextSample)
		}
		same(t, fmt.Sprintf("%+v", q), got, want)
	}
	rows := x.Grid(Query{Order: "highest", Limit: 12, Samples: 1}).Tasks
	for i := range 11 {
		if *rows[i].MeanReward < *rows[i+1].MeanReward {
			t.Errorf("%s comes before %s", rows[i].TaskID, rows[i+1].TaskID)
		}
	}
}

func TestDetailsAndExcerptsAreBounded(t *testing.T) {
	results, rows := store.Dir(t.TempDir()), rowsOf(0, 3000, 10)
	for i := range rows {
		rows[i].Stdout = strings.Repeat(fmt.Sprint(i, " "), 3000) // enough for many pages and two row groups
		if i%2 == 1 {
			rows[i].Transcript = &tasks.Transcript{Messages: []tasks.ChatMessage{{Content: rows[i].Completion}}}
			rows[i].Trace = &tasks.Trace{Processes: make([]tasks.TraceProcess, i%100), Files: []tasks.TraceFile{{Path: rows[i].Completion}}}
		}
	}
	writePart(t, results, 0, rows)
	x, err := Open(t.Context(), results)
	check(t, err)
	for _, i := range []int{0, 1, 1500, 1599, 2999} {
		details, err := readDetails(t.Context(), results, x.partOf(rows[i].RolloutID), []string{rows[i].RolloutID}, 1000)
		check(t, err)
		text, _ := json.Marshal(details[0])
		same(t, "mentions in the row, transcript and trace", strings.Count(string(text), fmt.Sprintf(`"text %d"`, i)), 1+2*(i%2))
		if len(text) > 4000 || !slices.Contains(details[0].Shortened, "stdout") || details[0].Row["seed"] != "9223372036854775807" {
			t.Errorf("rollout %d is %s", i, text)
		}
	}
	e, err := x.Excerpt(t.Context(), Bounds{Cells: 400, Details: 100, DetailBytes: 150_000, ColumnBytes: 1000})
	check(t, err)
	size, flagged := 0, 0
	for _, text := range e.Details {
		size += len(text)
	}
	for _, row := range e.Tasks {
		for _, c := range row.Cells {
			flagged += min(1, len(c.Flags))
		}
	}
	if size > 150_000 || size < 140_000 || e.Cells != 400 || flagged != 60 || e.Overview.Rows != 3000 || e.Details["job-49"] == nil {
		t.Errorf("%d bytes of details, %d cells, %d flagged, %d rows", size, e.Cells, flagged, e.Overview.Rows)
	}
}

func TestLibraryKeepsToItsRoom(t *testing.T) {
	results, library := store.Dir(t.TempDir()), NewLibrary(40_000)
	for n := range 30 {
		writePart(t, results, n, rowsOf(100*n, 100*n+100, 100))
	}
	for _, id := range []string{"a", "b", "c"} {
		o := wholeOverview(t, library, Job{ID: id, Results: results, Sealed: true})
		if o.LeftOutParts == 0 || int(o.Rows) != 100*(30-o.LeftOutParts) {
			t.Errorf("%d rows, with %+v", o.Rows, o.Coverage)
		}
	}
	if library.shelves["a"] != nil || library.shelves["c"] == nil {
		t.Errorf("it keeps %v", library.shelves)
	}
}

func TestOldAndDamagedParts(t *testing.T) {
	type oldRow struct {
		RolloutID string `parquet:"rollout_id"`
		Status    string `parquet:"status"`
	}
	results := store.Dir(t.TempDir())
	check(t, results.Create(t.Context(), "part-0.parquet", func(w io.Writer) error {
		return parquet.Write(w, []oldRow{{"job-0", "error"}}, parquet.KeyValueMetadata("rollfarm.schema_version", "1"))
	}))
	x, err := Open(t.Context(), results)
	check(t, err)
	same(t, "a part without flags", []int64{x.Overview().Rows, x.Overview().Flagged}, []int64{1, 0})
	check(t, results.Create(t.Context(), "part-1.parquet", store.Bytes([]byte("no Parquet at all"))))
	if _, err := Open(t.Context(), results); err == nil || !strings.Contains(err.Error(), "part-1.parquet") {
		t.Errorf("a damaged part gave %v", err)
	}
}
