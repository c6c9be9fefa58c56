package bus

import (
	"context"
	"encoding/json"
	"errors"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/nats-io/nats.go"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/tasks"
)

// gate is a log that stores each record only once it is told the outcome.
type gate struct {
	jetstream.JetStream
	offered  chan Record
	outcomes chan error
}

func (g gate) PublishMsg(ctx context.Context, msg *nats.Msg, _ ...jetstream.PublishOpt) (*jetstream.PubAck, error) {
	g.offered <- newRecord(Range{}, &jetstream.RawStreamMsg{Header: msg.Header, Data: msg.Data})
	select {
	case err := <-g.outcomes:
		return nil, err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func TestResultsShareARecordAndItsOutcome(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		g := gate{offered: make(chan Record), outcomes: make(chan error)}
		c := &committer{js: g, latest: map[Range]*batch{}}
		outcomes := map[int64]chan error{}
		commit := func(ctx context.Context, index int64) {
			outcome := make(chan error, 1)
			outcomes[index] = outcome
			go func() { outcome <- c.Commit(ctx, Range{}, index, tasks.Result{Sample: index}) }()
			synctest.Wait()
		}
		wantRecord := func(want ...int64) {
			t.Helper()
			record := <-g.offered
			rows, _, err := unpackRows(record.tail, len(record.Indexes))
			if err != nil || !slices.Equal(slices.Sorted(slices.Values(record.Indexes)), want) {
				t.Fatalf("a record of %v (%v), want %v", record.Indexes, err, want)
			}
			synctest.Wait()
			for i, index := range record.Indexes {
				if rows[i].Sample != index || len(outcomes[index]) > 0 {
					t.Fatalf("rollout %d has row %d, and %d outcomes before it is stored", index, rows[i].Sample, len(outcomes[index]))
				}
			}
		}
		wantOutcome := func(want error, indexes ...int64) {
			t.Helper()
			for _, index := range indexes {
				if err := <-outcomes[index]; !errors.Is(err, want) {
					t.Fatalf("rollout %d: %v, want %v", index, err, want)
				}
			}
		}

		commit(t.Context(), 0)
		wantRecord(0)
		stopped, stop := context.WithCancel(t.Context())
		commit(stopped, 1)
		commit(t.Context(), 2)
		commit(t.Context(), 3)
		g.outcomes <- nil
		wantOutcome(nil, 0)
		wantRecord(1, 2, 3)

		stop() // the sender, whose fellows must go on without it
		wantOutcome(context.Canceled, 1)
		wantRecord(2, 3)
		commit(t.Context(), 4)
		wantRecord(4) // it does not wait for ever behind a record that was lost

		full := errors.New("full")
		g.outcomes <- full
		g.outcomes <- full
		wantOutcome(full, 2, 3, 4)
		if len(c.latest) > 0 || c.pending != 0 {
			t.Errorf("%d batches and %d rows are left", len(c.latest), c.pending)
		}
	})
}

// fill gives every field below v a value that is not its zero.
func fill(v reflect.Value) {
	switch v.Kind() {
	case reflect.Pointer:
		v.Set(reflect.New(v.Type().Elem()))
		fill(v.Elem())
	case reflect.Slice:
		v.Set(reflect.MakeSlice(v.Type(), 1, 1))
		fill(v.Index(0))
	case reflect.Struct:
		if v.Type() == reflect.TypeFor[time.Time]() {
			v.Set(reflect.ValueOf(time.Unix(1e9, 123456789).UTC()))
			return
		}
		for i := range v.NumField() {
			fill(v.Field(i))
		}
	case reflect.String:
		v.SetString("é\xff")
	case reflect.Bool:
		v.SetBool(true)
	default:
		v.Set(reflect.ValueOf(7).Convert(v.Type()))
	}
}

func TestRowsComeBackWholeOrNotAtAll(t *testing.T) {
	want := []tasks.Result{{}, {}, {Reward: new(0.0), Passed: new(false), ExitCode: new(int64(0)), Patch: []byte{}}, {Stdout: strings.Repeat("x", packFrom)}}
	fill(reflect.ValueOf(&want[0]).Elem())
	var all []byte
	for i := range want {
		row, _ := encodeRow(&want[i])
		if got, _, err := unpackRows(packRows(row), 1); err != nil || !reflect.DeepEqual(got[0], want[i]) {
			t.Errorf("row %d came back as %+v (%v)", i, got, err)
		}
		all = append(all, row...)
	}
	packed := packRows(all)
	if got, _, err := unpackRows(packed, len(want)); err != nil || !reflect.DeepEqual(got, want) {
		t.Errorf("the rows came back as %+v (%v)", got, err)
	}
	asJSON, _, _ := encode(want[2])
	if got, _, err := unpackRows(asJSON, 1); err != nil || !reflect.DeepEqual(got[0], want[2]) {
		t.Errorf("a row of JSON came back as %+v (%v)", got, err)
	}
	for name, bad := range map[string]struct {
		data  []byte
		count int
	}{"empty": {nil, 1}, "cut": {packed[:len(packed)-1], 4}, "more": {packed, 3}, "fewer": {packed, 5}, "format": {[]byte{9, 0xa0}, 1}} {
		if _, _, err := unpackRows(bad.data, bad.count); !errors.Is(err, ErrBadResult) {
			t.Errorf("%s: %v", name, err)
		}
	}
	if _, err := encodeRow(&tasks.Result{Reward: new(math.Inf(1))}); !errors.Is(err, ErrBadResult) {
		t.Errorf("an endless reward: %v", err)
	}
}

func TestOrdersAreFoldedWithoutLoss(t *testing.T) {
	first, retry := Work{Ref: Ref{Job: "a"}, Plan: "p", Attempt: 1}, Work{Ref: Ref{Job: "a", Index: 9}, Plan: "p", Attempt: 2}
	want := Orders{Start: []Work{first, first.at(4), first.at(2), retry, first.at(5)}, Stop: []Ref{{Job: "b"}}, Interval: time.Second}
	var got foldedOrders
	data, _ := json.Marshal(fold(want))
	if err := json.Unmarshal(data, &got); err != nil || len(got.Start) != 3 || !reflect.DeepEqual(got.unfold(), want) {
		t.Errorf("%s became %+v (%v)", data, got.unfold(), err)
	}
}
