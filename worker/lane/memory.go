package lane

import (
	"bytes"
	"io"
	"net/http"

	"github.com/rollfarm/rollfarm/internal/lanewire"
)

// In bytes for each of the worker's slots.
const (
	// rememberedTasks is how much of large tasks need not be sent again. A task's completions mostly come together.
	rememberedTasks = 2 << 20
	requestMemory   = 32 << 20
)

// keptCopies is about how many times its size a request takes while it runs.
const keptCopies = 3

// hold waits until size bytes of the request may be in memory. Unless ok, it has answered.
func (l *lane) hold(w http.ResponseWriter, r *http.Request, size int64) (release func(), ok bool) {
	release, err := l.memory.Hold(r.Context(), r.Header.Get(lanewire.UserHeader), keptCopies*max(0, size))
	if err != nil {
		http.Error(w, "the worker is stopping", lanewire.StatusDraining)
	}
	return release, err == nil
}

// readRest returns the last size bytes of a body. It reads to the end, after which a hang-up is noticed.
func readRest(body io.Reader, size int64) ([]byte, error) {
	rest := bytes.NewBuffer(make([]byte, 0, max(0, size)+bytes.MinRead))
	_, err := rest.ReadFrom(body)
	return rest.Bytes(), err
}
