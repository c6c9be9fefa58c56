package egress

import (
	"bytes"
	"cmp"
	"io"
	"net/http"
	"strings"
	"sync/atomic"
	"testing"
	"time"
)

func TestAPathThatCannotTakeTheControl(t *testing.T) {
	const chat, tool = `{"model": "ours", "messages": [{}]}`, `{"input": "good"}`
	type paths = map[string]int
	for _, c := range []struct {
		name   string
		worked map[string]string // bodies by path
		failed string
		// then is what paths answer after those have worked. Others answer 404.
		then   paths
		outage bool
	}{
		{"beside a chat path", map[string]string{"/embed": tool, "/messages": chat}, "/embed", paths{"/embed": 500, "/messages": 200}, false},
		{"another path failed", map[string]string{"/embed": tool, "/messages": chat}, "/odd", paths{"/odd": 500, "/embed": 500, "/messages": 200}, false},
		{"before any chat", map[string]string{"/embed": tool}, "/embed", paths{"/embed": 500, "/chat/completions": 200}, false},
		{"before any chat, with a forbidden model", map[string]string{"/embed": tool}, "/embed", paths{"/embed": 500, "/chat/completions": 403}, false},
		{"a first chat was to blame", map[string]string{"/embed": tool}, "/messages", paths{"/embed": 500, "/messages": 200}, false},
		{"not a model's server", map[string]string{"/run": tool}, "/run", paths{"/run": 500}, false},
		{"a body that poses as a chat", map[string]string{"/run": chat}, "/run", paths{"/run": 500}, false},
		{"a path that is named like a chat's", map[string]string{"/messages": tool}, "/messages", paths{"/messages": 500}, false},

		{"all is down", map[string]string{"/embed": tool}, "/embed", paths{"/embed": 500, "/chat/completions": 500}, true},
		{"chat is down too", map[string]string{"/embed": tool, "/messages": chat}, "/embed", paths{"/embed": 500, "/messages": 500}, true},
		{"chat alone is down", map[string]string{"/embed": tool, "/api/chat": chat}, "/api/chat", paths{"/embed": 200, "/api/chat": 500}, true},
		{"chat is down from the start", map[string]string{"/embed": tool}, "/messages", paths{"/embed": 500, "/messages": 503}, true},
		{"the path alone is unavailable", map[string]string{"/embed": tool, "/messages": chat}, "/embed", paths{"/embed": 503, "/messages": 200}, true},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			var later atomic.Bool
			w, s, inside := model(t, time.Hour, func(w http.ResponseWriter, r *http.Request) {
				if body, _ := io.ReadAll(r.Body); bytes.Contains(body, []byte("bad-body")) {
					w.WriteHeader(http.StatusInternalServerError)
				} else if later.Load() {
					w.WriteHeader(cmp.Or(c.then[strings.TrimPrefix(r.URL.Path, "/v1")], http.StatusNotFound))
				}
			})
			for path, body := range c.worked {
				post(t, w.real(inside)+path, body)
			}
			later.Store(true)
			status := post(t, w.real(inside)+c.failed, `{"messages": ["bad-body"]}`)
			if err := s.Outage(t.Context()); status != 500 || (err != nil) != c.outage {
				t.Errorf("the agent got %d; outage: %v", status, err)
			}
		})
	}
}

func TestAControlBorrowsOnlyTheKeysThatAServerReads(t *testing.T) {
	c := call{body: []byte(`{"model": "real", "Model": "planted", "Messages": [{}]}`)}
	c.url.Path = "/v1/chat/completions"
	if got := useOf(c); got.model != "real" || got.chat {
		t.Errorf("got %+v", got)
	}
}
