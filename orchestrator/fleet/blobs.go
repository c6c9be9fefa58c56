package fleet

import (
	"errors"
	"io/fs"
	"net/http"
	"time"

	"github.com/rollfarm/rollfarm/internal/blob"
)

// maxBlob is the size of the largest layer that a worker builds.
const maxBlob = 128 << 30

var errMismatch = errors.New("the content does not have that digest")

func digestOf(w http.ResponseWriter, r *http.Request) (digest string, ok bool) {
	digest = r.PathValue("digest")
	if ok = blob.Valid(digest); !ok {
		refuse(w, http.StatusBadRequest, "a digest is sha256: and 64 hex digits")
	}
	return digest, ok
}

func (f *Fleet) hasBlob(w http.ResponseWriter, r *http.Request) {
	if digest, ok := digestOf(w, r); ok {
		has, err := f.config.Blobs.Has(r.Context(), digest)
		if err != nil {
			f.storeFailed(w, r, err)
		} else if !has {
			w.WriteHeader(http.StatusNotFound)
		}
	}
}

func (f *Fleet) getBlob(w http.ResponseWriter, r *http.Request) {
	digest, ok := digestOf(w, r)
	if !ok {
		return
	}
	file, err := f.config.Blobs.Open(r.Context(), digest)
	if errors.Is(err, fs.ErrNotExist) {
		refuse(w, http.StatusNotFound, "the farm has no blob %s", digest)
		return
	} else if err != nil {
		f.storeFailed(w, r, err)
		return
	}
	defer func() { _ = file.Close() }()
	w.Header().Set("Content-Type", "application/octet-stream")
	http.ServeContent(w, r, "", time.Time{}, file) // with ranges, so that a download can resume
}

func (f *Fleet) putBlob(w http.ResponseWriter, r *http.Request) {
	digest, ok := digestOf(w, r)
	if !ok {
		return
	}
	_, _, err := f.config.Blobs.Put(r.Context(), blob.Verify(http.MaxBytesReader(w, r.Body, maxBlob), digest, func(string) error { return errMismatch }))
	if tooLarge, ok := errors.AsType[*http.MaxBytesError](err); ok {
		refuse(w, http.StatusRequestEntityTooLarge, "a blob may have at most %d bytes", tooLarge.Limit)
	} else if errors.Is(err, errMismatch) {
		refuse(w, http.StatusBadRequest, "%v", errMismatch)
	} else if err != nil {
		f.storeFailed(w, r, err)
	} else {
		w.WriteHeader(http.StatusNoContent)
	}
}

// storeFailed makes the worker wait and ask again.
func (f *Fleet) storeFailed(w http.ResponseWriter, r *http.Request, err error) {
	if r.Context().Err() == nil {
		f.config.Log.Warn("a worker waits for the farm's storage", "path", r.URL.Path, "error", err)
	}
	refuse(w, http.StatusServiceUnavailable, "the farm's storage does not work at present: %v", err)
}
