package api

import (
	"bytes"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/rollfarm/rollfarm/internal/budget"
	"github.com/rollfarm/rollfarm/internal/budget/budgettest"
	"github.com/rollfarm/rollfarm/orchestrator/access"
)

func TestCostlyBodiesAreRefusedBeforeTheyAreDecoded(t *testing.T) {
	admin := newFixture(t).as("ann", access.Admin)
	numbers := "[" + strings.Repeat("1,", 500_000) + "1]"
	for _, route := range []string{"POST /v1/tokens", "POST /v1/blobs/missing", "POST /v1/jobs"} {
		budgettest.AtMost(t, route, 16<<20, func() {
			admin.expect(http.StatusRequestEntityTooLarge, route, `{"digests":`+numbers+"}", "Content-Type",
				"application/json")
		})
	}
	budgettest.AtMost(t, "YAML", 16<<20, func() {
		admin.expect(http.StatusUnprocessableEntity, "POST /v1/jobs", jobText+"x-numbers: "+numbers)
	})
	// The same characters in a text are no values.
	admin.expect(http.StatusCreated, "POST /v1/jobs", jobText+"x-text: |\n  "+numbers)
}

func TestRequestsTakeTurnsAndNoSlowClientHoldsOne(t *testing.T) {
	f := newFixture(t)
	ann := f.as("ann", access.User)
	var atOnce atomic.Int64
	f.handle("POST /bulk", rule{role: access.User, cost: budget.DefaultSize},
		http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if atOnce.Add(1) > 1 {
				t.Error("two requests have a user's whole share at once")
			}
			defer atOnce.Add(-1)
			for range 256 { // more than a socket takes
				_, _ = w.Write(make([]byte, 64<<10))
			}
		}))
	post := func(body io.Reader) *http.Response {
		request := must(http.NewRequestWithContext(t.Context(), http.MethodPost, f.url+"/bulk", body))(t)
		request.Header.Set("Authorization", "Bearer "+ann.secret)
		response, _ := http.DefaultClient.Do(request)
		return response
	}
	unread := post(nil)
	defer func() { _ = unread.Body.Close() }()
	stalled, sender := io.Pipe()
	defer func() { _ = sender.CloseWithError(io.ErrUnexpectedEOF) }()
	go post(stalled)
	must(sender.Write(bytes.Repeat([]byte("a"), 512<<10)))(t)

	var others sync.WaitGroup
	for range 3 {
		others.Go(func() {
			if got := ann.expect(http.StatusOK, "POST /bulk", nil); len(got.body) != 16<<20 {
				t.Errorf("got %d bytes", len(got.body))
			}
		})
	}
	others.Wait()
}
