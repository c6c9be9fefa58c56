package e2e

import (
	"errors"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/rollfarm/rollfarm/internal/client"
)

// This covers the routes that only a whole server has.
func TestNoRouteAdmitsStrangersOrWorkersAndViewersChangeNothing(t *testing.T) {
	t.Parallel()
	f := startFarmWith(t, []string{"ROLLFARM_ADMIN_TOKEN=roles-0123456789abcdef"})
	callers := map[string]*client.Client{}
	callers["nobody"], _ = client.New(f.url, "", "")
	for _, role := range []string{"viewer", "worker"} {
		callers[role], _ = client.New(f.url, f.expect(0, "token", "create", role, "--role", role), "")
	}
	var document struct{ Paths map[string]map[string]any }
	if err := callers["viewer"].Call(t.Context(), http.MethodGet, "/openapi.json", nil, &document); err != nil || document.Paths["/v1/score"] == nil {
		t.Fatalf("the document has %d paths (%v)", len(document.Paths), err)
	}
	document.Paths["/mcp"] = map[string]any{"post": nil}
	delete(document.Paths, "/healthz")
	delete(document.Paths, "/v1/whoami")
	for path, methods := range document.Paths {
		for method := range methods {
			for name, caller := range callers {
				if name == "viewer" && method == "get" && !strings.Contains(path, "{token}") {
					continue
				}
				err := caller.Call(t.Context(), strings.ToUpper(method), regexp.MustCompile(`\{.*?\}`).ReplaceAllString(path, "x"), nil, nil)
				refusal, _ := errors.AsType[*client.Refusal](err)
				// Many failures from one address are told to slow down.
				if refusal == nil || refusal.Status != http.StatusUnauthorized && refusal.Status != http.StatusForbidden && (name != "nobody" || refusal.Status != http.StatusTooManyRequests) {
					t.Errorf("%s %s as %s: %v", method, path, name, err)
				}
			}
		}
	}
}
