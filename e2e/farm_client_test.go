package e2e

import (
	"encoding/json"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/rollfarm/rollfarm/internal/store"
)

const someJob = "aaaaaaaaaaaaaaaa"

func TestResultsAreFetchedWholeWhilePartsChange(t *testing.T) {
	t.Parallel()
	made := filepath.Join(t.TempDir(), "made")
	expectExit(t, 0, "run", answersJob(t, 6), "--out", made)
	parts, _ := filepath.Glob(filepath.Join(made, "part-*"))
	files := map[string][]byte{}
	for _, part := range parts {
		files[filepath.Base(part)], _ = os.ReadFile(part)
	}
	// At first one part is also there under another name, and has other bytes of the same size.
	first, doubled := filepath.Base(parts[0]), "part-0000000000-9999.parquet"
	right := files[first]
	files[doubled], files[first], files["../escaped"] = right, make([]byte, len(right)), []byte("x")

	var mu sync.Mutex
	listings, cut := 0, false
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		mu.Lock()
		defer mu.Unlock()
		switch name := filepath.Base(r.URL.Path); {
		case name == someJob:
			_ = json.NewEncoder(w).Encode(map[string]string{"id": someJob})
		case name == "files":
			if listings++; listings == 2 {
				delete(files, doubled)
				files[first] = right
			}
			var list []store.Entry
			for name, data := range files {
				list = append(list, store.Entry{Name: name, Size: int64(len(data)), Modified: time.Unix(int64(min(listings, 2)), 0)})
			}
			_ = json.NewEncoder(w).Encode(map[string]any{"files": list})
		case listings == 2 && !cut:
			cut = true
			_, _ = w.Write(files[name][:10])
			_ = http.NewResponseController(w).Flush()
			panic(http.ErrAbortHandler)
		default:
			_, _ = w.Write(files[name])
		}
	}))
	defer server.Close()
	out := filepath.Join(t.TempDir(), "out")
	expectExit(t, 0, "results", someJob, "--out", out, "--server", server.URL)
	wantEachOnce(t, readRows(t, out), 6)
	if beside, _ := os.ReadDir(filepath.Dir(out)); len(beside) != 1 {
		t.Errorf("the server placed a file outside the folder: %v", beside)
	}
}

func TestAServerCannotDriveTheTerminal(t *testing.T) {
	t.Parallel()
	const text = "odd\x1b[2J\u202e\nforged"
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		item := map[string]any{"id": text, "name": text, "owner": text, "state": text, "reason": text, "results": text, "user": text, "last_fault": text}
		item["summary"] = map[string]any{"name": text, "errors": []string{text}}
		if r.URL.Path == "/v1/jobs/refused" {
			w.WriteHeader(http.StatusNotFound)
			item["detail"] = text
		} else if strings.Count(r.URL.Path, "/") == 2 {
			item = map[string]any{filepath.Base(r.URL.Path): []any{item}}
		}
		_ = json.NewEncoder(w).Encode(item)
	}))
	defer server.Close()
	for command, status := range map[string]int{
		"jobs": 0, "jobs --json": 0, "jobs a": 0, "jobs refused": 2, "watch a": 0, "watch a --json": 0, "cancel a": 0, "retry a": 0,
		"workers": 0, "token list": 0, "token revoke 0123456789abcdef": 0,
	} {
		output := expectExit(t, status, append(strings.Fields(command), "--server", server.URL)...)
		if !strings.Contains(output, "forged") || strings.ContainsAny(output, "\x1b\u202e") || strings.Contains(output, "\nforged") {
			t.Errorf("%s printed %q", command, output)
		}
	}
}
