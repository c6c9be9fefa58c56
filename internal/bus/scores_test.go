package bus_test

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/nats-io/nats.go/jetstream"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
	"github.com/rollfarm/rollfarm/tasks"
)

func openScores(t *testing.T) (*bus.Scores, jetstream.JetStream, jetstream.Stream) {
	b, connect := bustest.OpenShared(t)
	scores, err := b.OpenScores(t.Context())
	js, failed := jetstream.New(connect())
	if err = errors.Join(err, failed); err != nil {
		t.Fatal(err)
	}
	calls, err := js.Stream(t.Context(), "ROLLFARM_V1_CALLS")
	if err != nil {
		t.Fatal(err)
	}
	return scores, js, calls
}

func wantAdded(t *testing.T, rows *bus.CallRows, index int, offered, want string) {
	t.Helper()
	if row, err := rows.Add(t.Context(), index, tasks.Result{Stdout: offered}, nil); err != nil || row.Stdout != want {
		t.Fatalf("item %d has the row %q, %v; want %q", index, row.Stdout, err, want)
	}
}

// NATS keeps each subject in memory.
func TestACallsRowsShareSubjectsAndTheFirstOfEachWins(t *testing.T) {
	scores, _, calls := openScores(t)
	const items = 300
	call := bus.Call{ID: "a", Strands: bus.Strands(items)}
	servers := []*bus.CallRows{scores.Rows(call), scores.Rows(call)}
	for i := range items {
		first := fmt.Sprint("first ", i)
		wantAdded(t, servers[i%2], i, first, first)
		if i%7 == 0 {
			wantAdded(t, servers[1-i%2], i, "second", first)
		}
	}
	if info, err := calls.Info(t.Context()); err != nil || info.State.Msgs != items ||
		info.State.NumSubjects > items/100 {
		t.Errorf("%v, %+v", err, info)
	}
	if row, err := scores.Rows(call).Get(t.Context(), 17); err != nil || row.Stdout != "first 17" {
		t.Error(row.Stdout, err)
	}
	if _, err := servers[0].Get(t.Context(), items); !errors.Is(err, fs.ErrNotExist) {
		t.Error(err)
	}

	// A call may outlast its first rows.
	if err := calls.Purge(t.Context()); err != nil {
		t.Fatal(err)
	}
	wantAdded(t, servers[0], items, "late", "late")
}

func TestACallOfTheFirstReleaseCanBeRepeated(t *testing.T) {
	scores, js, _ := openScores(t)
	packer, _ := zstd.NewWriter(nil)
	row, _ := json.Marshal(tasks.Result{Stdout: "stored"})
	for subject, data := range map[string][]byte{"key": []byte(`{"id":"a","fingerprint":"f"}`),
		"-.a.1": packer.EncodeAll(row, nil)} {
		if _, err := js.Publish(t.Context(), "rollfarm.v1.call."+subject, data); err != nil {
			t.Fatal(err)
		}
	}
	call, err := scores.Claim(t.Context(), "key", bus.Call{ID: "b", Fingerprint: "f", Strands: 1})
	if err != nil {
		t.Fatal(err)
	}
	rows := scores.Rows(call)
	wantAdded(t, rows, 0, "new", "new")
	wantAdded(t, rows, 1, "new", "stored")
}
