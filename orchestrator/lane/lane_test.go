package lane

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/rollfarm/rollfarm/datasets"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
	"github.com/rollfarm/rollfarm/internal/lanewire"
	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/tasks"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// namedHosts are workers whose names say how they answer.
type namedHosts []string

func (h namedHosts) Suited(context.Context, bus.Terms) (all []schedule.WorkerStatus, _ error) {
	for _, name := range h {
		all = append(all, schedule.WorkerStatus{ID: name, Offer: bus.Offer{Name: name, Slots: 2}})
	}
	return all, nil
}

func (namedHosts) RoundTrip(r *http.Request) (*http.Response, error) {
	w := httptest.NewRecorder()
	switch r.Host {
	case "dead":
		return nil, io.EOF
	case "broken":
		http.Error(w, "no disk", http.StatusInternalServerError)
	case "draining":
		w.WriteHeader(lanewire.StatusDraining)
	default: // no two rows are the same
		_ = json.NewEncoder(w).Encode(tasks.Result{Status: tasks.StatusScored, Reward: new(1.0), StartedAt: time.Now()})
	}
	response := w.Result()
	response.ContentLength = int64(w.Body.Len())
	return response, nil
}

// openServers returns the lanes of two servers of one farm.
func openServers(t *testing.T, hosts ...string) (lanes [2]*Lane, runs string) {
	b := bustest.Open(t)
	var err error
	runs = t.TempDir()
	for i := range lanes {
		lanes[i], err = Open(t.Context(), Config{Bus: b, Hosts: namedHosts(hosts), Runs: store.Dir(runs), SpoolDir: t.TempDir()})
		must(t, err)
		t.Cleanup(lanes[i].Close)
	}
	return lanes, runs
}

func score(t *testing.T, l *Lane, options string, n int) []string {
	const item = `{"task": {"score": {"expected": 1}}, "completion": "1"}`
	body := fmt.Sprintf(`{%s"items": [%s]}`, options, strings.Join(slices.Repeat([]string{item}, n), ","))
	call, err := l.Accept(t.Context(), access.Local, strings.NewReader(body), "")
	must(t, err)
	defer call.Close()
	rows := make([]string, n)
	must(t, call.Score(t.Context(), func(r Result) {
		text, _ := io.ReadAll(r)
		rows[r.Index] = string(text)
	}))
	return rows
}

func TestAFaultIsTriedElsewhereAndThenNull(t *testing.T) {
	lanes, _ := openServers(t, "dead", "broken", "draining", "sound")
	for _, row := range score(t, lanes[0], "", 50) {
		if !strings.Contains(row, `"reward":1,`) {
			t.Fatal(row)
		}
	}
	lanes, _ = openServers(t, "broken")
	if row := score(t, lanes[0], "", 1)[0]; !strings.Contains(row, `"status":"error","reward":null`) || !strings.Contains(row, "4 tries, the last on broken: no disk") {
		t.Error(row)
	}
}

func TestServersThatRaceAgreeOnRowsAndParts(t *testing.T) {
	lanes, runs := openServers(t, "sound")
	const n = partRows + 100
	var answers [2][]string
	var both sync.WaitGroup
	for i, l := range lanes {
		both.Go(func() { answers[i] = score(t, l, `"run": "r", "idempotency_key": "k", `, n); l.Close() })
	}
	if both.Wait(); !slices.Equal(answers[0], answers[1]) {
		t.Error("the two answers differ")
	}
	r, key := lanes[0].runs, keyOf("local", "r")
	wantRows := func(want, parts int) {
		t.Helper()
		must(t, r.collect(t.Context(), key))
		results, err := datasets.OpenResults(filepath.Join(runs, "local/r"))
		must(t, err)
		for _, err := range results.Rewards() { // which refuses a row that is there twice
			must(t, err)
			want--
		}
		if want != 0 || len(results.Parts) != parts {
			t.Errorf("%d rows are missing from %v", want, results.Parts)
		}
	}
	wantRows(n, 2)

	// Before its rows leave the log, a part is looked at once more.
	run, err := r.table.Update(t.Context(), key, func(run *runRecord) error {
		for i := range run.Parts {
			run.Parts[i].Changed = time.Now().Add(-bus.ScoresLast)
		}
		return nil
	})
	must(t, errors.Join(err, store.Dir(runs).Sub("local").Sub("r").Remove(t.Context(), run.Parts[0].name())))
	wantRows(n, 2)
	must(t, r.scores.Read(t.Context(), key, 0, func(bus.Scored) bool { t.Error("the log was not trimmed"); return false }))
	score(t, lanes[0], `"run": "r", `, 1)
	wantRows(n+1, 3)
}

func TestOverloadIsTurnedAway(t *testing.T) {
	var b backlog
	var last *tab
	for i := range usersPerServer * userLoad.calls {
		var err error
		last, err = b.open(fmt.Sprint(i / userLoad.calls))
		must(t, err)
	}
	if _, err := b.open("0"); !errors.Is(err, ErrBusy) {
		t.Error(err)
	}
	if _, err := b.open("new"); err == nil || errors.Is(err, ErrBusy) {
		t.Error(err)
	}
	last.close()
	_, err := b.open("new")
	must(t, err)
}

func TestSlotsAreSharedByUserAndThenByCall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s, held := newSlots(), make(chan string, 100)
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		for _, name := range []string{"ann 1", "ann 2", "ann 3", "ann 4", "bob 1"} {
			c := &caller{who: access.Principal{User: name[:3]}}
			go func() {
				for {
					if _, err := s.take(ctx, &claim{caller: c}, func() ([]schedule.WorkerStatus, error) { return namedHosts{"w"}.Suited(ctx, bus.Terms{}) }); err != nil {
						return
					}
					held <- name
				}
			}()
			synctest.Wait()
		}
		if len(held) != 2 {
			t.Errorf("%d items began at once on 2 slots", len(held))
		}
		time.Sleep(time.Minute) // none ends
		counts := map[string]int{}
		for len(held) > 0 {
			counts[<-held]++
		}
		if counts["bob 1"] < 3 || counts["ann 1"] != 2 || counts["ann 4"] != 1 || s.count() != 2*lanewire.Depth {
			t.Error(counts)
		}
	})
}
