package fleet

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"net/http"
	"time"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/fleetwire"
)

const (
	// claimLease is how long others wait for a builder that has died. If it has
	// not, or servers' clocks differ, two may build, and still the first value stays.
	claimLease = 15 * time.Second
	day        = 24 * time.Hour
	// memoLife is how long an entry stays after its last use.
	memoLife = 90 * day
)

// memo gives each key one value for the whole fleet, and has one worker work it out.
type memo struct {
	table bus.Table[entry]
	now   func() time.Time
}

// entry is a value, or else a claim.
type entry struct {
	Value   string    `json:"value,omitempty"`
	Holder  string    `json:"holder,omitempty"`
	Written time.Time `json:"written"`
}

// The table's name has the version of its entries.
func newMemo(b *bus.Bus) *memo { return &memo{bus.NewTable[entry](b, "memo1"), time.Now} }

func (f *Fleet) remember(w http.ResponseWriter, r *http.Request) {
	var q fleetwire.Question
	if err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 128<<10)).Decode(&q); err != nil || q.Key == "" || q.Holder == "" {
		refuse(w, http.StatusBadRequest, "send at most 128 KiB of JSON, with a key and a holder")
		return
	}
	answer, err := f.memo.answer(r.Context(), q)
	for errors.Is(err, bus.ErrConflict) {
		answer, err = f.memo.answer(r.Context(), q)
	}
	if err != nil {
		f.storeFailed(w, r, err)
		return
	}
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(answer)
}

func tableKey(parts ...string) string {
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%q", parts)))
}

func (m *memo) get(ctx context.Context, key string) (entry, bus.Revision, error) {
	e, revision, err := m.table.Get(ctx, key)
	if errors.Is(err, fs.ErrNotExist) {
		err = nil
	}
	return e, revision, err
}

// answer may be repeated. It fails with bus.ErrConflict when it must be.
func (m *memo) answer(ctx context.Context, q fleetwire.Question) (answer fleetwire.Answer, err error) {
	key, now := tableKey(q.Key), m.now()
	e, revision, err := m.get(ctx, key)
	if err != nil {
		return answer, err
	}
	if e.Value != "" && e.Value != q.Lost {
		if now.Sub(e.Written) > day {
			_, _ = m.table.Swap(ctx, key, entry{Value: e.Value, Written: now}, revision)
		}
		return fleetwire.Answer{Value: e.Value}, nil
	}
	if answer.Failure, err = m.failure(ctx, q); err != nil {
		return answer, err
	}
	next := entry{Written: now}
	switch {
	case q.Done && q.Value != "":
		next.Value, answer = q.Value, fleetwire.Answer{Value: q.Value}
	case q.Done && e.Holder == q.Holder:
	case q.Done, answer.Failure != "", e.Holder != "" && e.Holder != q.Holder && now.Sub(e.Written) < claimLease:
		return answer, nil
	default:
		next.Holder, answer.Lease = q.Holder, claimLease
	}
	_, err = m.table.Swap(ctx, key, next, revision)
	return answer, err
}

// failure keeps a job's workers from each repeating, in turn, a build that fails.
func (m *memo) failure(ctx context.Context, q fleetwire.Question) (string, error) {
	key := tableKey(q.Key, q.Scope)
	e, _, err := m.get(ctx, key)
	if err != nil || e.Value != "" || !q.Done || q.Failure == "" {
		return e.Value, err
	}
	_, err = m.table.Swap(ctx, key, entry{Value: q.Failure, Written: m.now()}, 0)
	return q.Failure, err
}

func (m *memo) sweepDaily(ctx context.Context, log *slog.Logger) {
	for wait := time.Hour; ; wait = day {
		select {
		case <-time.After(wait):
		case <-ctx.Done():
			return
		}
		if err := m.sweep(ctx); err != nil && ctx.Err() == nil {
			log.Warn("could not forget old builds", "error", err)
		}
	}
}

func (m *memo) sweep(ctx context.Context) error {
	var failed error
	err := m.table.Each(ctx, func(key string, e entry, _ bus.Revision) {
		if failed == nil && m.now().Sub(e.Written) > memoLife {
			failed = m.table.Delete(ctx, key)
		}
	})
	return errors.Join(err, failed)
}
