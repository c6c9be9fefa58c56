package api

import (
	"context"
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/livewire"
	"github.com/rollfarm/rollfarm/orchestrator/access"
	"github.com/rollfarm/rollfarm/orchestrator/direct"
)

// censusWorker stands in for one with more sandboxes than a test could start.
type censusWorker struct {
	mu    sync.Mutex
	alive map[string]bool
	down  bool
}

func (c *censusWorker) RoundTrip(r *http.Request) (*http.Response, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.down {
		return nil, errUnreachable
	}
	var answer any
	if strings.HasSuffix(r.URL.Path, livewire.CensusPath) {
		var ids []string
		census := map[string]bool{}
		_ = json.NewDecoder(r.Body).Decode(&ids)
		for _, id := range ids {
			if alive, known := c.alive[id]; known {
				census[id] = alive
			}
		}
		answer = census
	} else {
		list := []map[string]string{{"id": livewire.NewID("w"), "owner": "bob"}}
		for id, alive := range c.alive {
			if alive {
				list = append(list, map[string]string{"id": id, "owner": "ann"})
			}
		}
		answer = map[string]any{"sandboxes": list}
	}
	w := httptest.NewRecorder()
	err := json.NewEncoder(w).Encode(answer)
	return w.Result(), err
}

type quotaFixture struct {
	*sandboxes
	*censusWorker
	t   *testing.T
	ctx context.Context
	bus *bus.Bus
}

func newQuotaFixture(t *testing.T, quota int) quotaFixture {
	f, worker := newFixture(t), &censusWorker{alive: map[string]bool{}}
	f.Hosts, f.Claims = &direct.Hosts{RoundTripper: worker}, NewClaims(f.bus)
	ctx := access.With(t.Context(), access.Principal{User: "ann", Role: access.User, Quota: quota})
	return quotaFixture{&sandboxes{server: f.server}, worker, t, ctx, f.bus}
}

func (q quotaFixture) start(count int, stayAlive bool) error {
	ids := make([]string, count)
	for i := range ids {
		ids[i] = livewire.NewID("w")
	}
	return q.withinQuota(q.ctx, ids, func() error {
		for _, id := range ids {
			q.alive[id] = stayAlive
		}
		return nil
	})
}

func (q quotaFixture) wantRoomFor(count int) {
	q.t.Helper()
	if err := q.start(count+1, true); !livewire.Quota.Has(err) {
		q.t.Fatalf("%d more gave %v", count+1, err)
	} else if err := q.start(count, true); err != nil {
		q.t.Fatalf("%d more gave %v", count, err)
	}
}

func TestALargeQuotaOutlastsManyCreations(t *testing.T) {
	for _, stayAlive := range []bool{false, true} {
		q := newQuotaFixture(t, 20_100)
		for i := range 20 {
			if err := q.start(1000, stayAlive); err != nil {
				t.Fatalf("after %d creations: %v", 1000*i, err)
			}
		}
		if stayAlive {
			q.wantRoomFor(100)
		}
	}
}

func TestAQuotaCountsWhatIsAlive(t *testing.T) {
	q := newQuotaFixture(t, 10)
	q.wantRoomFor(10)
	q.wantRoomFor(0)
	for id := range q.alive {
		q.alive[id] = false
		break
	}
	q.down = true
	q.wantRoomFor(0)
	q.down = false
	q.wantRoomFor(1)
}

func TestClaimsOfTheFirstReleaseStillCount(t *testing.T) {
	q, claims := newQuotaFixture(t, 17_000), map[string]time.Time{}
	for i := range 17_000 { // as many as NATS would take
		id := livewire.NewID("w")
		if claims[id] = time.Now().UTC().Add(-time.Hour); i >= 50 {
			q.alive[id] = true
		}
	}
	table := bus.NewTable[map[string]time.Time](q.bus, "sandbox-claims-v1")
	must(table.Swap(t.Context(), markOf(blob.Digest([]byte("ann"))), claims, 0))(t)
	q.wantRoomFor(50)
}
