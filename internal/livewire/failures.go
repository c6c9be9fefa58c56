package livewire

import (
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strings"

	"github.com/rollfarm/rollfarm/internal/jsonio"
)

// Kind is a failure that clients tell apart.
type Kind struct {
	status int
	name   string
}

// The kinds, as docs/sandboxes.md explains them.
var (
	SandboxNotFound  = Kind{http.StatusNotFound, "sandbox_not_found"}
	SnapshotNotFound = Kind{http.StatusNotFound, "snapshot_not_found"}
	ProcessNotFound  = Kind{http.StatusNotFound, "process_not_found"}
	SandboxEnded     = Kind{http.StatusGone, "sandbox_ended"}
	SandboxLost      = Kind{http.StatusGone, "sandbox_lost"}
	SandboxBroken    = Kind{http.StatusConflict, "sandbox_broken"}
	SandboxBusy      = Kind{http.StatusConflict, "sandbox_busy"}
	FileNotFound     = Kind{http.StatusNotFound, "file_not_found"}
	IsADirectory     = Kind{http.StatusConflict, "is_a_directory"}
	NotADirectory    = Kind{http.StatusConflict, "not_a_directory"}
	PermissionDenied = Kind{http.StatusForbidden, "permission_denied"}
	TooLarge         = Kind{http.StatusRequestEntityTooLarge, "too_large"}
	FileError        = Kind{http.StatusConflict, "file_error"}
	Invalid          = Kind{http.StatusUnprocessableEntity, "invalid"}
	BuildFailed      = Kind{http.StatusUnprocessableEntity, "build_failed"}
	Quota            = Kind{http.StatusTooManyRequests, "quota"}
	NoRoom           = Kind{http.StatusServiceUnavailable, "no_room"}
	FarmFault        = Kind{http.StatusServiceUnavailable, "farm_fault"}
)

const typePrefix = "urn:rollfarm:"

// Failure is an error in the form of RFC 9457.
type Failure struct {
	Type   string `json:"type,omitempty"`
	Title  string `json:"title"`
	Status int    `json:"status"`
	Detail string `json:"detail"`
}

func (f *Failure) Error() string { return f.Detail }

// Errorf returns a *Failure. Word it "what is wrong; what to do".
func (k Kind) Errorf(format string, args ...any) error {
	return &Failure{typePrefix + k.name, http.StatusText(k.status), k.status, fmt.Sprintf(format, args...)}
}

// Has reports whether err is of this kind.
func (k Kind) Has(err error) bool {
	f, ok := errors.AsType[*Failure](err)
	return ok && f.Type == typePrefix+k.name
}

// NoSandbox is the one answer for a sandbox that never was and for another user's.
func NoSandbox(id string) error {
	return SandboxNotFound.Errorf("you have no sandbox %.200q; check the id, or create one", id)
}

// NoSnapshot is like NoSandbox.
func NoSnapshot(id string) error {
	return SnapshotNotFound.Errorf("you have no snapshot %.200q; it may have expired, or ended with its worker", id)
}

// AsFailure takes any other error to be the farm's.
func AsFailure(err error) *Failure {
	if f, ok := errors.AsType[*Failure](err); ok {
		return f
	}
	return AsFailure(FarmFault.Errorf("the farm cannot do this at present: %v; try again", err))
}

// WriteFailure answers with err.
func WriteFailure(w http.ResponseWriter, err error) {
	f := AsFailure(err)
	w.Header().Set("Content-Type", "application/problem+json")
	w.WriteHeader(f.Status)
	_ = json.NewEncoder(w).Encode(f)
}

// ReadFailure reads an answer whose status is 300 or more.
func ReadFailure(response *http.Response) *Failure {
	f := new(Failure)
	if json.NewDecoder(io.LimitReader(response.Body, 1<<20)).Decode(f) != nil || f.Detail == "" {
		f.Detail = "the farm answered " + http.StatusText(response.StatusCode)
	}
	f.Status = response.StatusCode
	return f
}

// Decode reads a request's JSON, which may be left out, and refuses fields that into lacks.
func Decode(body io.Reader, into any) error {
	decoder := json.NewDecoder(body)
	decoder.DisallowUnknownFields()
	err := decoder.Decode(into)
	if err == nil {
		// Only once a body has been read to its end does a server notice that its client has gone.
		if _, err = decoder.Token(); err == nil {
			err = errors.New("it goes on after its first value")
		}
	}
	if err == io.EOF {
		return nil
	} else if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return Invalid.Errorf("the body has a JSON %s at %q; /openapi.json says what belongs there", wrong.Value, wrong.Field)
	}
	return Invalid.Errorf("the body is not the JSON that this route takes (%.200s); /openapi.json lists its fields", strings.TrimPrefix(err.Error(), "json: "))
}

// Write answers with JSON.
func Write(w http.ResponseWriter, status int, value any) error {
	w.Header().Set("Content-Type", "application/json")
	w.WriteHeader(status)
	if jsonio.Encode(w, value) == nil { // or else the client has gone, or sees that the JSON is cut short
		_, _ = io.WriteString(w, "\n")
	}
	return nil
}
