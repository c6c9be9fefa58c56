package egress

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
)

// throughTape returns a function that posts to a handler behind a tape.
func throughTape(t *testing.T, tape Tape, handler http.HandlerFunc) func(path, body string) (string, error) {
	server := httptest.NewServer((&Session{tape: tape}).taped(handler))
	t.Cleanup(server.Close)
	return func(path, body string) (string, error) {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, server.URL+path, strings.NewReader(body))
		request.Header.Set("X-Api-Key", "a-key-of-the-agents")
		response, err := server.Client().Do(request)
		if err != nil {
			return "", err
		}
		defer func() { _ = response.Body.Close() }()
		text, err := io.ReadAll(response.Body)
		return string(text), err
	}
}

func TestTapeKeepsOddRepliesWithinItsBounds(t *testing.T) {
	recorder := new(Recorder)
	post := throughTape(t, recorder, func(w http.ResponseWriter, r *http.Request) {
		switch r.URL.Path {
		case "/early":
			_, _ = io.WriteString(w, "unread")
		case "/large":
			_, _ = w.Write(make([]byte, maxRecordedBytes+1))
		case "/broken":
			_, _ = io.WriteString(w, "half")
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		default:
			_, _ = io.WriteString(w, r.Header.Get("X-Api-Key")[:5])
			_, _ = io.WriteString(w, r.Header.Get("X-Api-Key")[5:])
		}
	})
	if text, _ := post("/large", ""); len(text) != maxRecordedBytes+1 {
		t.Errorf("recording cut a reply to %d bytes", len(text))
	}
	for _, path := range []string{"/early", "/broken", "/echo"} {
		_, _ = post(path, "body")
	}
	recording := recorder.Recording()
	if !recording.Truncated || len(recording.Replies[0].Body) > 0 {
		t.Error("the large reply was kept")
	}

	player := NewPlayer(recording, false)
	post = throughTape(t, player, func(http.ResponseWriter, *http.Request) { t.Error("a request went out") })
	for _, c := range []struct {
		path, body, want string
		broken           bool
	}{
		{"/echo", "body", "*******************", false},
		{"/echo", "body", "no recording", false},
		{"/early", "body", "unread", false},
		{"/broken", "body", "half", true},
		{"/large", "", missingLarge, false},
	} {
		if text, err := post(c.path, c.body); !strings.Contains(text, c.want) || (err != nil) != c.broken {
			t.Errorf("%s: got %q and %v, want %q", c.path, text, err, c.want)
		}
	}
	if missed := player.Unrecorded(); len(missed) != 2 {
		t.Errorf("unrecorded: %q", missed)
	}
}

func TestTapeKeepsAPlaceholderInBodies(t *testing.T) {
	const placeholder = "not-needed-here"
	recorder, request := new(Recorder), httptest.NewRequest(http.MethodGet, "/", nil)
	request.Header.Set("Authorization", "Bearer "+placeholder)
	recorder.handle(httptest.NewRecorder(), request, addressee{}, http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		_, _ = io.WriteString(w, placeholder)
	}))
	if got := string(recorder.Recording().Replies[0].Body); got != placeholder {
		t.Errorf("a replay would get %q", got)
	}
}
