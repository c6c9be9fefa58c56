package fleet_test

import (
	"bytes"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/client"
	"github.com/rollfarm/rollfarm/internal/fleetwire"
	"github.com/rollfarm/rollfarm/orchestrator/fleet"
	"github.com/rollfarm/rollfarm/worker/uplink"
)

func (f *farm) supply(servers ...*server) *uplink.Supply {
	return uplink.NewSupply(f.client("alpha", servers...), blob.Dir(f.TempDir()), 1<<30, nil)
}

func (f *farm) shelve(size int) (digest string, content []byte) {
	content = make([]byte, size)
	_, _ = rand.Read(content)
	digest, _, err := f.shelf.Put(f.Context(), bytes.NewReader(content))
	must(f.T, err)
	return digest, content
}

func (f *farm) expect(supply *uplink.Supply, digest string, want []byte) {
	file, err := supply.Open(f.Context(), digest)
	if err != nil {
		f.Error(err)
		return
	}
	defer func() { _ = file.Close() }()
	if got, err := io.ReadAll(file); err != nil || !bytes.Equal(got, want) {
		f.Errorf("got %d bytes of %d, %v", len(got), len(want), err)
	}
}

func TestOneDownloadWaitsOutEveryFault(t *testing.T) {
	t.Parallel()
	f := newFarm(t, false)
	s := f.serve()
	digest, content := f.shelve(1 << 20)
	var requests atomic.Int32
	var resumed atomic.Value
	s.intercept(func(w http.ResponseWriter, r *http.Request) bool {
		switch n := requests.Add(1); n {
		case 1:
			w.WriteHeader(http.StatusBadGateway)
		case 2, 3: // both ignore the range; the first breaks off, and the second hangs
			w.Header().Set("Content-Length", fmt.Sprint(len(content)))
			_, _ = w.Write(content[:n*100_000])
			if _ = http.NewResponseController(w).Flush(); n == 3 {
				<-r.Context().Done()
			}
		default:
			resumed.Store(r.Header.Get("Range"))
			return false
		}
		return true
	})
	supply := f.supply(s)
	var readers sync.WaitGroup
	for range 8 {
		readers.Go(func() { f.expect(supply, digest, content) })
	}
	readers.Wait()
	if requests.Load() != 4 || resumed.Load() != "bytes=300000-" {
		t.Errorf("%d requests, the last for %v", requests.Load(), resumed.Load())
	}
}

func TestBlobsAreCheckedBothWays(t *testing.T) {
	f := newFarm(t, false)
	s := f.serve()
	local, err := fleet.Local(t.Context(), s)
	must(t, err)
	supply, digest := uplink.NewSupply(local, blob.Dir(t.TempDir()), 1<<30, nil), blob.Digest([]byte("right"))
	if _, err := supply.Open(t.Context(), digest); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("a missing blob gave %v", err)
	}
	for _, claimed := range []string{digest, "sha256:short"} {
		err = supply.Upload(t.Context(), claimed, strings.NewReader("wrong"), 5)
		if refusal, ok := errors.AsType[*client.Refusal](err); !ok || refusal.Status != http.StatusBadRequest {
			t.Errorf("a wrong upload gave %v", err)
		}
	}
	if has, err := f.shelf.Has(t.Context(), blob.Digest([]byte("wrong"))); has || err != nil {
		t.Errorf("it was stored: %v", err)
	}
	must(t, supply.Upload(t.Context(), digest, strings.NewReader("right"), 5))
	must(t, supply.Upload(t.Context(), digest, nil, 5)) // is not read again
	f.expect(supply, digest, []byte("right"))

	s.intercept(func(w http.ResponseWriter, _ *http.Request) bool { _, _ = io.WriteString(w, "wrong"); return true })
	if _, err := f.supply(s).Open(t.Context(), digest); !strings.Contains(fmt.Sprint(err), "damaged") {
		t.Errorf("a wrong download gave %v", err)
	}
}

func TestFetchedBlobsKeepToTheirBudget(t *testing.T) {
	f, dir := newFarm(t, false), t.TempDir()
	supply := uplink.NewSupply(f.client("alpha", f.serve()), blob.Dir(dir), 2500, nil)
	first, content := f.shelve(1000)
	f.expect(supply, first, content)
	for i := range 6 {
		digest, content := f.shelve(1000)
		f.expect(supply, digest, content)
		used := time.Now().Add(time.Duration(i-24) * time.Hour)
		must(t, os.Chtimes(filepath.Join(dir, strings.TrimPrefix(digest, "sha256:")), used, used))
	}
	kept, err := os.ReadDir(dir)
	must(t, err)
	if _, err := os.Stat(filepath.Join(dir, strings.TrimPrefix(first, "sha256:"))); len(kept) != 2 || err != nil {
		t.Errorf("%d are kept, and the one in use gave %v", len(kept), err)
	}
}

func TestOneWorkerBuildsForAll(t *testing.T) {
	f := newFarm(t, false)
	servers := []*server{f.serve(), f.serve()}
	var tries atomic.Int32
	values := make(chan string, 8)
	for i := range cap(values) {
		supply := f.supply(servers[i%2])
		go func() {
			answer, _ := supply.Agree(t.Context(), fleetwire.Question{Key: "layer"}, func() (fleetwire.Answer, error) {
				if n := tries.Add(1); n > 1 {
					return fleetwire.Answer{Value: fmt.Sprint("try ", n)}, nil
				}
				return fleetwire.Answer{}, errors.New("the first host's disk is full")
			})
			values <- answer.Value
		}()
	}
	got := map[string]int{}
	for range cap(values) {
		got[await(t, values)]++
	}
	if got["try 2"] != 7 || got[""] != 1 || tries.Load() != 2 {
		t.Errorf("%d tries gave %v", tries.Load(), got)
	}
}

func TestClaims(t *testing.T) {
	f := newFarm(t, false)
	s := f.serve()
	var elapsed atomic.Int64
	start := time.Now()
	s.SetClock(func() time.Time { return start.Add(time.Duration(elapsed.Load())) })
	c := f.client("alpha", s)
	type question = fleetwire.Question
	const day = 24 * time.Hour
	for i, step := range []struct {
		after time.Duration
		q     question
		want  string
	}{
		{0, question{Holder: "a"}, "claim"},
		{10 * time.Second, question{Holder: "a"}, "claim"},
		{10 * time.Second, question{Holder: "b"}, ""},
		{10 * time.Second, question{Holder: "b"}, "claim"}, // a has died
		{0, question{Holder: "a", Done: true}, ""},
		{0, question{Holder: "c"}, ""},
		{0, question{Holder: "b", Scope: "job 0", Done: true, Failure: "exit 1"}, "exit 1"},
		{0, question{Holder: "c", Scope: "job 0"}, "exit 1"},
		{0, question{Holder: "c", Scope: "job 1"}, "claim"},
		{0, question{Holder: "a", Done: true, Value: "first"}, "first"},
		{0, question{Holder: "c", Done: true, Value: "second"}, "first"},
		{0, question{Holder: "d", Lost: "second"}, "first"},
		{0, question{Holder: "d", Lost: "first"}, "claim"},
		{0, question{Holder: "d", Done: true, Value: "third"}, "third"},
		{60 * day, question{Holder: "e"}, "third"},
		{60 * day, question{Holder: "e"}, "third"},
		{91 * day, question{Holder: "e"}, "claim"},
	} {
		elapsed.Add(int64(step.after))
		must(t, s.Sweep(t.Context()))
		var answer fleetwire.Answer
		step.q.Key = "layer"
		must(t, c.Call(t.Context(), http.MethodPost, fleetwire.MemoPath, step.q, &answer))
		got := answer.Value + answer.Failure
		if answer.Lease > 0 {
			got += "claim"
		}
		if got != step.want {
			t.Fatalf("step %d: got %q, want %q", i, got, step.want)
		}
	}
}
