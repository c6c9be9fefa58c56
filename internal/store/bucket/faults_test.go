package bucket

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/parquet-go/parquet-go"

	"github.com/rollfarm/rollfarm/internal/store"
	"github.com/rollfarm/rollfarm/internal/store/storetest"
)

var faults = map[string]func(*testing.T, *storetest.Seaweed){
	"Unconditional": unconditional, "LostAnswer": lostAnswer, "Silence": silence, "Footer": footer, "WrongBucketOrKey": wrongBucketOrKey,
}

// through opens the server by way of handle, which may pass a request on to next.
func through(t *testing.T, server *storetest.Seaweed, options string, handle func(w http.ResponseWriter, r *http.Request, next http.Handler)) store.Store {
	target, err := url.Parse(server.Endpoint)
	must(t, err)
	next := httputil.NewSingleHostReverseProxy(target)
	proxy := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { handle(w, r, next) }))
	t.Cleanup(proxy.Close)
	return open(t, "s3://"+storetest.Bucket+"/"+t.Name()+"?endpoint="+proxy.URL+options)
}

func unconditional(t *testing.T, server *storetest.Seaweed) {
	s := through(t, server, "", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method != http.MethodPut {
			next.ServeHTTP(w, r)
		} else if !strings.Contains(r.URL.Path, probePrefix) { // every write succeeds
			t.Errorf("%s was written", r.URL.Path)
		}
	})
	if err := s.Create(t.Context(), "f", store.Bytes(nil)); !errors.Is(err, errUnconditional) {
		t.Errorf("got %v", err)
	}
}

func lostAnswer(t *testing.T, server *storetest.Seaweed) {
	var lost atomic.Bool
	s := through(t, server, "", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if r.Method == http.MethodPut && strings.HasSuffix(r.URL.Path, "/f") && !lost.Swap(true) {
			next.ServeHTTP(httptest.NewRecorder(), r)
			w.WriteHeader(http.StatusServiceUnavailable)
			return
		}
		next.ServeHTTP(w, r)
	})
	must(t, s.Create(t.Context(), "f", store.Bytes([]byte("mine"))))
	if holds(t, s, "f", []byte("mine")); !lost.Load() {
		t.Error("no answer was lost")
	}
}

func silence(t *testing.T, server *storetest.Seaweed) {
	var silent atomic.Bool
	s := through(t, server, "&timeout=2s", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		if !silent.Load() {
			next.ServeHTTP(w, r)
			return
		}
		_, _ = io.Copy(io.Discard, r.Body)
		<-r.Context().Done()
	})
	must(t, s.Create(t.Context(), "old", store.Bytes(noise(2*blockSize))))
	must(t, s.Create(t.Context(), "spare", store.Bytes(nil)))
	f, err := s.Open(t.Context(), "old")
	must(t, err)
	calls := []func() error{
		func() error { return s.Create(t.Context(), "new", store.Bytes(nil)) },
		func() error { return s.Replace(t.Context(), "other", store.Bytes(nil)) },
		func() error { return s.Remove(t.Context(), "spare") },
		func() error { _, err := s.Open(t.Context(), "old"); return err },
		func() error { _, err := s.List(t.Context(), ""); return err },
		func() error { _, err := f.ReadAt(make([]byte, 1), 0); return err },
	}
	silent.Store(true)
	errs := make(chan error)
	for _, call := range calls {
		go func() { errs <- call() }()
	}
	for range calls {
		if err := <-errs; err == nil || !strings.Contains(err.Error(), "no answer") {
			t.Errorf("a silent store gave %v", err)
		}
	}
	silent.Store(false)
	for _, call := range calls {
		must(t, call())
	}
}

func footer(t *testing.T, server *storetest.Seaweed) {
	var requests atomic.Int64
	s := through(t, server, "", func(w http.ResponseWriter, r *http.Request, next http.Handler) {
		requests.Add(1)
		next.ServeHTTP(w, r)
	})
	for size, most := range map[int]int64{100: 1, 8 * blockSize: 2} {
		var part bytes.Buffer
		must(t, parquet.Write(&part, []struct{ Data []byte }{{noise(size)}}, parquet.SkipPageBounds("Data")))
		must(t, s.Replace(t.Context(), "part", store.Bytes(part.Bytes())))
		requests.Store(0)
		f, err := s.Open(t.Context(), "part")
		must(t, err)
		opened, err := parquet.OpenFile(f, f.Size(), parquet.SkipPageIndex(true))
		must(t, err)
		if opened.NumRows() != 1 || requests.Load() > most {
			t.Errorf("a footer of %d rows, after %d bytes, took %d requests", opened.NumRows(), size, requests.Load())
		}
	}
}

func wrongBucketOrKey(t *testing.T, server *storetest.Seaweed) {
	if _, err := Open(t.Context(), "s3://absent?endpoint="+server.Endpoint); err == nil || errors.Is(err, fs.ErrNotExist) || !strings.Contains(err.Error(), "NoSuchBucket") {
		t.Errorf("a missing bucket gave %v", err)
	}
	t.Setenv("AWS_SECRET_ACCESS_KEY", "mistyped")
	if _, err := Open(t.Context(), server.Location("")); err == nil || !strings.Contains(err.Error(), "SignatureDoesNotMatch") {
		t.Errorf("a wrong key gave %v", err)
	}
}
