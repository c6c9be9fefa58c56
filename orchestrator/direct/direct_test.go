package direct_test

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/nats-io/nats.go"

	"github.com/rollfarm/rollfarm/internal/bus"
	"github.com/rollfarm/rollfarm/internal/bus/bustest"
	"github.com/rollfarm/rollfarm/orchestrator/direct"
	"github.com/rollfarm/rollfarm/orchestrator/schedule"
	"github.com/rollfarm/rollfarm/tasks"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// start returns the way to a worker named "w", and that worker's connection.
func start(t *testing.T, handler http.HandlerFunc) (*direct.Hosts, *nats.Conn) {
	b, connect := bustest.OpenShared(t)
	_, err := schedule.Start(t.Context(), schedule.Config{Bus: b})
	must(t, err)
	hosts, err := direct.Open(t.Context(), b)
	must(t, err)
	_, err = schedule.Workers(t.Context(), b) // so that NATS has the scheduler's subscriptions
	must(t, err)

	conn := connect()
	link, err := bus.NewLink(conn, "w")
	must(t, err)
	listener, err := link.Listen(t.Context())
	must(t, err)
	go func() { _ = http.Serve(listener, handler) }()
	must(t, link.Report(bus.Report{Beat: &bus.Beat{Offer: bus.Offer{Runtimes: []bus.Runtime{{Isolation: tasks.IsolationGVisor}}}}}))
	link.Flush()
	return hosts, conn
}

func post(ctx context.Context, hosts *direct.Hosts, body io.Reader) (*http.Response, error) {
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, "http://w/", body)
	return hosts.RoundTrip(request)
}

func TestBodiesOfAnySizeArriveWhole(t *testing.T) {
	t.Parallel()
	hosts, _ := start(t, func(w http.ResponseWriter, r *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		_, _ = io.Copy(w, r.Body)
	})
	var calls sync.WaitGroup
	for _, size := range []int{0, 1, 4096, 65537, 1 << 20, 20 << 20} {
		calls.Go(func() {
			sent := make([]byte, size)
			_, _ = rand.NewChaCha8([32]byte{byte(size)}).Read(sent)
			response, err := post(t.Context(), hosts, bytes.NewReader(sent))
			if err != nil {
				t.Error(err)
				return
			}
			defer func() { _ = response.Body.Close() }()
			if got, err := io.ReadAll(response.Body); err != nil || !bytes.Equal(got, sent) {
				t.Errorf("%d of %d bytes came back (%v)", len(got), size, err)
			}
		})
	}
	calls.Wait()
}

func TestEachSideLearnsThatTheOtherIsGone(t *testing.T) {
	t.Parallel()
	began, ended := make(chan struct{}), make(chan struct{})
	hosts, conn := start(t, func(_ http.ResponseWriter, r *http.Request) {
		began <- struct{}{}
		<-r.Context().Done()
		ended <- struct{}{}
	})
	ctx, hangUp := context.WithCancel(t.Context())
	defer hangUp()
	for _, end := range []func(){hangUp, conn.Close} {
		go func() { <-began; end() }()
		if response, err := post(ctx, hosts, nil); err == nil {
			_ = response.Body.Close()
			t.Fatal("it answered")
		}
		<-ended
		ctx = t.Context()
	}
}

func TestSuitedSaysWhyThereAreNone(t *testing.T) {
	t.Parallel()
	hosts, _ := start(t, nil)
	for workers := []schedule.WorkerStatus(nil); len(workers) == 0; {
		workers, _ = hosts.Suited(t.Context(), bus.Terms{Isolation: tasks.IsolationNamespace})
	}
	if _, err := hosts.Suited(t.Context(), bus.Terms{Isolation: tasks.IsolationMicroVM}); err == nil || !strings.Contains(err.Error(), "microvm") {
		t.Error(err)
	}
}
